"""`HindsightReplay`: rows are drawn as if their goal had been one that was reached later."""

import json
from typing import Any, Protocol

import numpy as np

from kerasrl_cb.data.futures import Futures
from kerasrl_cb.data.replay import ReplayBuffer
from kerasrl_cb.data.sample_batch import SampleBatch, object_column
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.trees import Tree, tree_map, tree_rows

ACHIEVED, DESIRED = "achieved_goal", "desired_goal"
# Four relabelled rows to one real one (Andrychowicz et al., 2017).
RELABELLED_SHARE = 0.8
_IDS = ("eps_id", "agent_index", "t", "terminateds", "truncateds")
_ARRAY = "__array__"


class GoalJudge(Protocol):
    """The env's word on rows of achieved goals, desired goals and infos."""

    def rewards(self, achieved: Tree, desired: Tree, infos: np.ndarray) -> np.ndarray: ...
    def terminated(self, achieved: Tree, desired: Tree, infos: np.ndarray) -> np.ndarray | None: ...


class HindsightReplay(ReplayBuffer):
    """Relabels as it draws, so it stores no more rows. Only finished episodes are relabelled.

    Attributes:
        judge: set by the run that has the env.
    """

    judge: GoalJudge

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._futures = Futures(self.capacity)

    def add(self, batch: SampleBatch, *, as_single_steps: bool = False) -> None:
        batch = self._newest(batch).copy(shallow=True)
        if missing := [name for name in ("eps_id", "t") if name not in batch]:
            raise ValueError(f"With `hindsight`, replay's rows need the column `{missing[0]}`.")
        if "infos" not in batch:
            batch["infos"] = [{}] * batch.count
        for name in {"terminateds", "truncateds"} - batch.keys():
            batch[name] = batch[name]
        super().add(batch, as_single_steps=as_single_steps)
        if batch.count:
            self._futures.add(batch, self.num_added - batch.count)

    def _goals(self, column: str, key: str, rows: np.ndarray) -> Tree:
        return tree_map(lambda store: store.read(rows), self._stores[column][key])

    def _outcomes(self, rows: np.ndarray, goals: Tree) -> tuple[np.ndarray, np.ndarray]:
        """The rewards and terminations that these steps would have had."""
        achieved, infos = self._goals("new_obs", ACHIEVED, rows), self._read("infos", rows)
        rewards, ended = self.judge.rewards(achieved, goals, infos), self._read("terminateds", rows)
        if (reached := self.judge.terminated(achieved, goals, infos)) is None:
            return rewards, ended
        if (real := np.flatnonzero(ended)).size:
            # An end that the real goal does not explain, such as a crash, holds for any goal.
            first_goals = self._goals("obs", DESIRED, rows[real])
            by_goal = self.judge.terminated(tree_rows(achieved, real), first_goals, infos[real])
            assert by_goal is not None
            reached[real] |= ~by_goal
        return rewards, reached

    def _sample(self, count: int) -> SampleBatch:
        rows = self._draw(count)
        is_chosen = self.generator.random(count) < RELABELLED_SHARE
        chosen = np.flatnonzero(is_chosen & self._futures.are_known(rows))
        windows, is_real = self._onward(rows, self.n_step)
        rewards, ends = self._read("rewards", windows), self._read("terminateds", windows)
        if len(chosen):
            goals = self._goals(
                "new_obs", ACHIEVED, self._futures.draw(rows[chosen], self.generator)
            )
            owners, steps = np.nonzero(is_real[chosen])
            at = chosen[owners], steps
            rewards[at], ends[at] = self._outcomes(windows[at], tree_rows(goals, owners))
        # A window stops where its goal would have ended the episode.
        is_real[:, 1:] &= ~np.logical_or.accumulate(ends, axis=1)[:, :-1]
        lengths = is_real.sum(axis=1)
        last = np.arange(count), lengths - 1
        extra = self._prioritized_columns(rows) | {
            "rewards": ((rewards * is_real) @ self.gamma ** np.arange(self.n_step)).astype(
                np.float32
            ),
            "discounts": (self.gamma**lengths).astype(np.float32),
            "terminateds": ends[last],
        }
        batch = self._assemble(rows, windows[last], extra)
        if "dones" in batch:
            batch["dones"] = batch["terminateds"] | batch["truncateds"]
        for name in ("obs", "new_obs") if len(chosen) else ():
            tree_map(lambda own, new: own.__setitem__(chosen, new), batch[name][DESIRED], goals)
        return batch

    def get_state(self) -> dict[str, Any]:
        """With the infos' numbers, text and arrays, since `compute_reward` may read them."""
        infos = self._stores["infos"].rows[: len(self)].tolist() if len(self) else []
        text = json.dumps(infos, default=_to_json, skipkeys=True)
        return super().get_state() | {"infos": np.frombuffer(text.encode(), np.uint8)}

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        if not len(self):
            return
        infos = object_column(json.loads(state["infos"].tobytes(), object_hook=_from_json))
        self._match_columns({"infos": infos[:1]}, 0)
        self._stores["infos"].write(slice(len(infos)), infos)
        first = self.num_added - len(self)
        rows = np.arange(first, self.num_added) % self.capacity
        ids = {name: self._read(name, rows) for name in _IDS if name in self._stores}
        self._futures.add(SampleBatch.from_arrays(ids), first)


def _to_json(value: object) -> object:
    if isinstance(value, np.ndarray):
        return {_ARRAY: value.tolist(), "dtype": value.dtype.str}
    return value.item() if isinstance(value, np.generic) else None


def _from_json(value: dict[str, Any]) -> object:
    return np.array(value[_ARRAY], value["dtype"]) if _ARRAY in value else value

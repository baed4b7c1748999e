"""`ReplayBuffer`: a ring of past transitions for off-policy learning."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import psutil
import tensorflow as tf

from kerasrl_cb.data.priorities import SumTree
from kerasrl_cb.data.sample_batch import (
    SampleBatch,
    Seed,
    blank_rows,
    follow_on,
    is_numeric,
    object_column,
)
from kerasrl_cb.data.stores import ArrayStore, FramePool, FrameStore, picture_axes
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.trees import Tree, tree_items, tree_leaves, tree_map

# What `_successors` holds for a row without one.
_ENDED, _AWAITED = -1, -2
_FROM_WINDOW_END = ("new_", "terminateds", "truncateds", "dones")
_MIN_PRIORITY = 1e-6
_ROWS_PER_COPY = 4096


class ReplayBuffer:
    """Keeps the latest `capacity` rows of any columns, from any number of envs and agents.

    A sampled row spans `n_step` steps, or fewer at an episode's end: `rewards` is their discounted
    sum, `new_obs` and the end flags are the last step's, and `discounts` is γ to their number.
    Prioritised samples (Schaul et al., 2016) also have `weights` and `batch_indexes`.

    Args:
        capacity: rows to keep. One that cannot fit in the machine's memory is refused.
        n_step: steps per sampled row.
        gamma: the discount per step.
        prioritized: whether to draw rows in proportion to |TD error| ** `alpha`.
        beta: how fully `weights` undo that preference, from 0 to 1.
        seed: an integer or a NumPy generator.

    >>> buffer = ReplayBuffer(100, n_step=2, gamma=0.5)
    >>> buffer.add(SampleBatch(obs=[0, 1], new_obs=[1, 2], rewards=[1.0, 1.0], dones=[0, 0]))
    >>> buffer.sample(1)["rewards"]
    array([1.5], dtype=float32)
    """

    # Whether rows know their successors even for 1-step targets.
    _always_links = False

    def __init__(
        self,
        capacity: int,
        n_step: int = 1,
        gamma: float = 0.99,
        prioritized: bool = False,
        alpha: float = 0.6,
        beta: float = 0.4,
        seed: Seed = None,
    ) -> None:
        self.capacity = arguments.positive_count("capacity", capacity)
        self.n_step = arguments.positive_count("n_step", n_step)
        self.gamma = arguments.fraction("gamma", gamma)
        self.alpha = arguments.non_negative("alpha", alpha)
        self.beta = arguments.fraction("beta", beta)
        self.prioritized = arguments.boolean("prioritized", prioritized)
        self.generator = np.random.default_rng(seed)
        self.num_added = 0
        self._stores: dict[str, Tree] = {}
        self._pool = FramePool()
        self._refuse_if_too_large(0)
        self._tree = SumTree(self.capacity) if self.prioritized else None
        self._max_priority = 1.0
        self._links = self.n_step > 1 or self._always_links
        self._successors = np.zeros(self.capacity * self._links, np.int64)
        # Both count rows from the first ever added: those whose window is still short of steps,
        # and each open trajectory's last, by (episode, agent, next t).
        self._waiting = np.zeros(0, np.int64)
        self._tails: dict[tuple[int, ...], int] = {}

    def __len__(self) -> int:
        return min(self.num_added, self.capacity)

    @property
    def can_sample(self) -> bool:
        return len(self) > len(self._waiting)

    def _store_for(self, example: np.ndarray) -> ArrayStore:
        axes = picture_axes(example)
        return FrameStore(example, axes, self._pool) if axes else ArrayStore(example)

    def check_fits(self, columns: Mapping[str, Tree]) -> None:
        """Refuses at once if `capacity` rows like these would not fit in memory."""
        row_bytes = 0
        seen: set[bytes] = set()
        for path, leaf in tree_items(dict(columns)):
            store = self._store_for(leaf)
            row_bytes += store.row_bytes
            if isinstance(store, FrameStore) and path[0] != "new_obs":
                seen.update(store.split(leaf[:1]))
        for leaf in tree_leaves(columns.get("new_obs", ())):
            if isinstance(store := self._store_for(leaf), FrameStore):
                row_bytes += store.frame_bytes * max(1, len(set(store.split(leaf[:1])) - seen))
        self._refuse_if_too_large(row_bytes)

    def _refuse_if_too_large(self, row_bytes: int) -> None:
        needed, present = self.capacity * (row_bytes + 16), psutil.virtual_memory().total
        if needed > present:
            raise ValueError(
                f"A replay buffer of {self.capacity:,} rows needs at least {needed / 1e9:,.1f} GB, "
                f"but this machine has {present / 1e9:,.1f} GB. Lower `replay_capacity`."
            )

    def _match_columns(self, columns: dict[str, Tree], count: int) -> None:
        """Adds stores for new columns. Rows from before a column, or without it, hold zeros."""
        if new := [name for name in columns if name not in self._stores]:
            self.check_fits(columns)
        for name in new:
            self._stores[name] = tree_map(self._store_for, columns[name])
            for store in tree_leaves(self._stores[name]):
                store.allocate(self.capacity)
                if name.endswith("action_mask"):
                    store.rows[: len(self)] = True
        for name in self._stores.keys() - columns.keys():
            blank = blank_rows(self._read(name, np.zeros(1, int)), count)
            columns[name] = ~blank if name.endswith("action_mask") else blank

    def _newest(self, batch: SampleBatch) -> SampleBatch:
        """As many of the last rows as there is room for."""
        batch = batch if isinstance(batch, SampleBatch) else SampleBatch(batch)
        return batch[-self.capacity :] if batch.count > self.capacity else batch

    def add(self, batch: SampleBatch, *, as_single_steps: bool = False) -> None:
        """A trajectory may come over several calls: `eps_id`, `agent_index` and `t` join it up.

        With `as_single_steps`, these rows are drawn as they are, whatever `n_step` is.
        """
        batch = self._newest(batch)
        if not (count := batch.count):
            return
        columns = batch.row_columns()
        if self._links:
            columns |= {name: batch[name] for name in ("rewards", "terminateds", "truncateds")}
        if columns.keys() != self._stores.keys():
            self._match_columns(columns, count)
        start = self.num_added % self.capacity
        wraps = start + count > self.capacity
        index = (
            np.arange(start, start + count) % self.capacity
            if wraps
            else slice(start, start + count)
        )
        for name, column in columns.items():
            if type(column) is np.ndarray:
                self._stores[name].write(index, column)
            else:
                tree_map(lambda store, leaf: store.write(index, leaf), self._stores[name], column)
        self._pool.age()
        self.num_added += count
        if self._links or self._tree:
            added = np.arange(self.num_added - count, self.num_added)
            if self._links and as_single_steps:
                self._successors[index] = _ENDED
            elif self._links:
                self._link(batch, added)
            self._admit(added)

    def take_over(self, other: "ReplayBuffer") -> None:
        """Fills a new buffer with another's latest rows, and their priorities."""
        self.alpha, self.beta = other.alpha, other.beta
        count = min(len(other), self.capacity)
        rows = np.arange(other.num_added - count, other.num_added) % other.capacity
        if self.n_step > 1 and count and not {"eps_id", "t"} <= other._stores.keys():
            raise ValueError("With n_step > 1, replay's rows need the columns `eps_id` and `t`.")
        for start in range(0, count, _ROWS_PER_COPY):
            part = rows[start : start + _ROWS_PER_COPY]
            self.add(SampleBatch.from_arrays({n: other._read(n, part) for n in other._stores}))
        if self._tree and other._tree:
            priorities, self._max_priority = other._tree.priorities[rows], other._max_priority
            # Zero marks a row whose window is still short of steps.
            is_drawn = self._tree.priorities[:count] > 0
            priorities = np.where(priorities > 0, priorities, self._max_priority) * is_drawn
            self._tree.set(np.arange(count), priorities)

    def _admit(self, added: np.ndarray) -> None:
        """A row can be drawn once all the steps of its window have arrived."""
        priorities = self._max_priority
        if self.n_step > 1:
            oldest = self.num_added - self.capacity
            added = np.concatenate([self._waiting[self._waiting >= oldest], added])
            is_whole = self._windows(added % self.capacity)[-1]
            self._waiting, priorities = added[~is_whole], priorities * is_whole
            if len(self._waiting) == self.capacity:
                raise ValueError(
                    f"A replay buffer of {self.capacity} rows holds no {self.n_step} steps "
                    "in a row. Raise `replay_capacity`, or lower `n_step`."
                )
        if self._tree:
            self._tree.set(added % self.capacity, priorities)

    def _link(self, batch: SampleBatch, added: np.ndarray) -> None:
        ends, dones = batch.trajectory_ends(), batch["dones"].astype(bool)
        if "t" not in batch and "obs" in batch and "new_obs" in batch:
            # Rows without times may be shuffled ones, which only look like a trajectory.
            is_broken = np.append(~follow_on(batch["obs"], batch["new_obs"]), False)
            ends, dones = ends | is_broken, dones | is_broken.any()
        following = np.where(ends, np.where(dones, _ENDED, _AWAITED), (added + 1) % self.capacity)
        self._join(added % self.capacity, following)

        def keys(rows: np.ndarray, ahead: int) -> Iterator[tuple[int, ...]]:
            ids = [batch[n][rows] if n in batch else 0 * rows for n in ("eps_id", "agent_index")]
            times = batch["t"][rows] + ahead if "t" in batch else 0 * rows
            return zip(*(column.tolist() for column in (*ids, times)), strict=True)

        oldest = self.num_added - self.capacity
        firsts, lasts = np.flatnonzero(np.append(True, ends[:-1])), np.flatnonzero(ends)
        for first, last, key, next_key in zip(
            firsts, lasts, keys(firsts, 0), keys(lasts, 1), strict=True
        ):
            if (tail := self._tails.pop(key, -1)) >= max(oldest, 0):
                self._join(tail % self.capacity, added[first] % self.capacity)
            if not dones[last]:
                self._tails[next_key] = int(added[last])
        while self._tails and self._tails[key := next(iter(self._tails))] < oldest:
            del self._tails[key]

    def _join(self, rows: np.ndarray | int, successors: np.ndarray | int) -> None:
        self._successors[rows] = successors

    def _onward(self, rows: np.ndarray, length: int) -> tuple[np.ndarray, np.ndarray]:
        """[rows, length] of each row and those after it, and which are real. The last repeats."""
        steps, is_real = [rows], [np.ones(len(rows), bool)]
        for _ in range(length - 1):
            following = self._successors[steps[-1]]
            is_real.append(following >= 0)
            steps.append(np.where(is_real[-1], following, steps[-1]))
        return np.stack(steps, axis=1), np.stack(is_real, axis=1)

    def _windows(self, rows: np.ndarray) -> tuple[np.ndarray, ...]:
        """Each window's last row, summed rewards and discount, and whether it is whole."""
        rewards = self._stores["rewards"].rows
        sums, discounts = rewards[rows].astype(float), np.full(len(rows), self.gamma)
        is_whole = np.ones(len(rows), bool)
        for _ in range(self.n_step - 1):
            following = self._successors[rows]
            is_whole &= following != _AWAITED
            goes_on = following >= 0
            rows = np.where(goes_on, following, rows)
            sums += np.where(goes_on, discounts * rewards[rows], 0.0)
            discounts[goes_on] *= self.gamma
        return rows, sums.astype(np.float32), discounts.astype(np.float32), is_whole

    def _draw(self, count: int) -> np.ndarray:
        if self._tree:
            return self._tree.draw(count, self.generator)
        ranks = (self.generator.random(count) * (len(self) - len(self._waiting))).astype(np.intp)
        if len(self._waiting):
            skipped = np.sort(self._waiting % self.capacity)
            ranks += np.searchsorted(skipped - np.arange(len(skipped)), ranks, side="right")
        return ranks

    def _read(self, name: str, rows: np.ndarray) -> Tree:
        stores = self._stores[name]
        if isinstance(stores, ArrayStore):
            return stores.read(rows)
        return tree_map(lambda store: store.read(rows), stores)

    def sample(self, count: int) -> SampleBatch:
        """`count` rows, drawn with replacement."""
        if not self.can_sample:
            raise ValueError(f"The replay buffer holds no {self.n_step}-step transition yet.")
        return self._sample(count)

    def _sample(self, count: int) -> SampleBatch:
        rows = lasts = self._draw(count)
        extra = self._prioritized_columns(rows)
        if self.n_step > 1:
            lasts, extra["rewards"], extra["discounts"], _ = self._windows(rows)
        else:
            extra["discounts"] = np.full(count, self.gamma, np.float32)
        return self._assemble(rows, lasts, extra)

    def _prioritized_columns(self, rows: np.ndarray) -> dict[str, np.ndarray]:
        if not self._tree:
            return {}
        priorities = self._tree.priorities[rows]
        weights = (priorities.min() / priorities) ** self.beta
        return {"weights": weights.astype(np.float32), "batch_indexes": rows}

    def _assemble(self, rows: np.ndarray, lasts: np.ndarray, extra: dict[str, Tree]) -> SampleBatch:
        columns = {
            name: self._read(name, lasts if name.startswith(_FROM_WINDOW_END) else rows)
            for name in self._stores
        }
        return SampleBatch.from_arrays(columns | extra)

    def update_priorities(self, batch_indexes: np.ndarray, td_errors: np.ndarray) -> None:
        if self._tree is None:
            raise ValueError("This buffer is uniform. Make it with prioritized=True.")
        errors = np.abs(np.asarray(td_errors, float))
        usable = np.isfinite(errors)
        priorities = (errors[usable] + _MIN_PRIORITY) ** self.alpha
        self._tree.set(np.asarray(batch_indexes)[usable], priorities)
        self._max_priority = float(priorities.max(initial=self._max_priority))

    def as_dataset(self, batch_size: int) -> tf.data.Dataset:
        """Endless minibatches of the numeric columns, each drawn from the rows held by then."""
        batch_size = arguments.positive_count("batch_size", batch_size)

        def minibatches() -> Iterator[dict[str, Tree]]:
            while True:
                yield {name: c for name, c in self.sample(batch_size).items() if is_numeric(c)}

        signature = tree_map(lambda x: tf.TensorSpec(x.shape, x.dtype), next(minibatches()))
        return tf.data.Dataset.from_generator(minibatches, output_signature=signature)

    def get_state(self) -> dict[str, Any]:
        """Arrays and JSON values. Columns of Python objects, such as `infos`, are left out."""
        numbers: dict[bytes, int] = {}

        def state_of(store: ArrayStore) -> np.ndarray:
            if isinstance(store, FrameStore):
                return store.number_frames(len(self), numbers)
            return store.rows[: len(self)]

        examples = {name: self._read(name, np.zeros(1, int)) for name in self._stores}
        examples = {name: example for name, example in examples.items() if is_numeric(example)}
        return {
            "shape": [self.capacity, self.n_step, self.prioritized],
            "examples": examples,
            "columns": {name: tree_map(state_of, self._stores[name]) for name in examples},
            "frame_sizes": np.array([len(frame) for frame in numbers], np.int64),
            "frames": np.frombuffer(b"".join(numbers), np.uint8),
            "num_added": self.num_added,
            "successors": self._successors[: len(self)],
            "waiting": self._waiting,
            "priorities": self._tree.priorities[: len(self)] if self._tree else None,
            "max_priority": self._max_priority,
        }

    def set_state(self, state: Json) -> None:
        """Fills a new buffer from `get_state`."""
        if list(state["shape"]) != (own := [self.capacity, self.n_step, self.prioritized]):
            raise ValueError(
                f"The saved replay buffer has (capacity, n_step, prioritized) = {state['shape']}, "
                f"but this one has {own}."
            )
        ends = np.cumsum(state["frame_sizes"])
        starts = ends - state["frame_sizes"]
        frames = object_column(
            [state["frames"][a:b].tobytes() for a, b in zip(starts, ends, strict=True)]
        )
        self._match_columns(dict(state["examples"]), 0)
        for name, columns in state["columns"].items():
            for store, rows in zip(
                tree_leaves(self._stores[name]), tree_leaves(columns), strict=True
            ):
                store.rows[: len(rows)] = frames[rows] if isinstance(store, FrameStore) else rows
        self.num_added, self._waiting = state["num_added"], state["waiting"]
        self._successors[: len(state["successors"])] = state["successors"]
        self._max_priority = state["max_priority"]
        if self._tree:
            self._tree.set(np.arange(len(self)), state["priorities"])

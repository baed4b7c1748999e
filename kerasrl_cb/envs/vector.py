"""A Gymnasium `VectorEnv`, in any autoreset mode, as a source of real steps only."""

import contextlib
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, cast

import gymnasium as gym
import numpy as np
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv, VectorEnv
from gymnasium.wrappers.vector import RecordEpisodeStatistics

from kerasrl_cb.data.sample_batch import object_column
from kerasrl_cb.envs.base import (
    AGENT_ID,
    Env,
    reward_array,
    snapshot,
)
from kerasrl_cb.envs.copying import layers_of
from kerasrl_cb.envs.single_agent import SingleAgentEnvs, Starts, Steps
from kerasrl_cb.envs.vector_infos import EndingInfos, Infos, SplitInfos, StartInfos, as_columns
from kerasrl_cb.spaces.layout import MASK_KEY
from kerasrl_cb.spaces.masks import flat_mask, stack_masks
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length, tree_map, tree_rows


def _masks_method(env: VectorEnv) -> Callable[[], Iterable[object]] | None:
    """Gives each copy's `action_masks()`, if the vector or its copies have that method."""
    for layer in layers_of(env):
        if callable(method := getattr(layer, "action_masks", None)):
            return method
    vector = env.unwrapped
    if not isinstance(vector, SyncVectorEnv | AsyncVectorEnv):
        return None
    has_method = all(vector.call("has_wrapper_attr", "action_masks"))
    return (lambda: vector.call("action_masks")) if has_method else None


class VectorEnvs(SingleAgentEnvs):
    """A call that only resets a copy is not reported as a step of that copy."""

    can_pause = False

    def __init__(
        self, env: VectorEnv, name: str, seed: int, make: Callable[[int], Env] | None
    ) -> None:
        self._attach(env)
        super().__init__(self._sub_environments(), name, seed, make)

    def _attach(self, env: VectorEnv) -> None:
        self.vector_env = env
        # Vector envs of one env class can share a `metadata` dict, so the attribute goes first.
        declared = env.metadata.get("autoreset_mode", AutoresetMode.NEXT_STEP)
        self._mode = AutoresetMode(getattr(env.unwrapped, "autoreset_mode", declared))
        self._latest: tuple[Tree, Infos] | None = None
        self._fresh = np.zeros(env.num_envs, bool)
        self._reset_keys: set[str] = set()
        recorders = (
            layer for layer in layers_of(env) if isinstance(layer, RecordEpisodeStatistics)
        )
        self._statistics_keys = [vars(own).get("_stats_key", "episode") for own in recorders]
        self._ask_for_masks = _masks_method(env)
        self._resetting = np.zeros(env.num_envs, bool)

    def reseed(self, seed: int, *, insists: bool = False) -> None:
        self.num_envs = self.vector_env.num_envs
        super().reseed(seed, insists=insists)
        self._attach(self.vector_env)

    @property
    def outermost(self) -> list[Env]:
        return [self.vector_env]

    def _sub_environments(self) -> list[Env]:
        return list(getattr(self.vector_env.unwrapped, "envs", []))

    def agent_spaces(self) -> dict[Hashable, tuple[gym.Space, gym.Space]]:
        env = self.vector_env
        return {AGENT_ID: (env.single_observation_space, env.single_action_space)}

    def start(self, indices: list[int]) -> Starts | None:
        if self._latest is None:
            self._reset(np.ones(self.num_envs, bool), seed=self._seed)
        elif self._mode is AutoresetMode.DISABLED and self._resetting.any():
            self._reset(self._resetting, options={"reset_mask": self._resetting.copy()})
        ready = np.array(indices)[self._fresh[indices]]
        if self.faults or not len(ready):
            return None
        assert self._latest is not None
        observations, infos = self._latest
        self._fresh[ready] = False
        masks = self._vector_masks(infos)
        return Starts(
            ready,
            tree_rows(observations, ready),
            None if masks is None else masks[ready],
            StartInfos(infos, ready, self._statistics_keys),
        )

    def _reset(self, which: np.ndarray, **options: Any) -> None:
        try:
            observations, infos = self.vector_env.reset(**options)
        except Exception as error:
            self.faults = dict.fromkeys(range(self.num_envs), error)
            return
        with self._naming_the_env():
            observations, infos = self.observations.batch(observations), self._completed(infos)
            if (count := tree_length(observations)) != self.num_envs:
                raise ValueError(
                    f"it has {self.num_envs} copies, but answered for {count}. All must step "
                    "together, so give ALE no `batch_size` below `num_envs`"
                )
        self._latest = observations, infos
        self._reset_keys |= infos.keys()
        self._fresh = which
        self._resetting = np.zeros(self.num_envs, bool)

    def step(self, actions: Tree, running: np.ndarray | None) -> Steps | None:
        self.steps_taken += 1
        try:
            result = self.vector_env.step(tree_map(np.copy, actions))
        except Exception as error:
            self.faults = dict.fromkeys(range(self.num_envs), error)
            return None
        with self._naming_the_env():
            observations, rewards = self.observations.batch(result[0]), reward_array(result[1])
        terminated, truncated = np.array(result[2], bool), np.array(result[3], bool)
        infos, ended = self._completed(result[4]), terminated | truncated
        masks = self._vector_masks(infos)
        assert self._latest is not None
        previous, self._latest = self._latest[1], (observations, infos)
        same_step = self._mode is AutoresetMode.SAME_STEP
        if same_step:
            self._fresh = ended.copy()
            if ended.any():
                observations, masks = self._with_final(observations, masks, infos, ended)
        else:
            self._fresh, self._resetting = self._resetting, ended
        columns = (rewards, terminated, truncated)
        if running is not None:
            if not len(running):
                return None
            observations, columns = tree_rows((observations, columns), running)
            masks = None if masks is None else masks[running]
        indices = range(self.num_envs) if running is None else running
        split = SplitInfos(infos, indices)
        if same_step:
            split = EndingInfos(infos, indices, ended, previous, self._reset_keys)
        any_ended = bool(np.count_nonzero(columns[1] | columns[2]))
        return Steps(running, observations, masks, split, *columns, any_ended)

    def _completed(self, infos: Infos | list[Infos]) -> Infos:
        columns = as_columns(infos)
        if self._ask_for_masks is None or MASK_KEY in columns:
            return columns
        return {**columns, MASK_KEY: object_column(list(self._ask_for_masks()))}

    def _with_final(
        self, observations: Tree, masks: np.ndarray | None, infos: Infos, ended: np.ndarray
    ) -> tuple[Tree, np.ndarray | None]:
        """Puts the true last observations in place of those that the reset gave."""
        indices = np.flatnonzero(ended)
        with self._naming_the_env():
            if "final_obs" not in infos:
                raise ValueError("it resets in the same step, but its info has no `final_obs`")
            final = self.observations.stack([tree_rows(infos["final_obs"], i) for i in indices])
            observations = snapshot(observations)
            for target, source in zip(tree_leaves(observations), tree_leaves(final), strict=True):
                target[indices] = source
            if masks is not None:
                last = [
                    info.get(MASK_KEY) for info in SplitInfos(infos.get("final_info", {}), indices)
                ]
                masks[indices] = stack_masks(last, self.actions)
        return observations, masks

    def _vector_masks(self, infos: Infos) -> np.ndarray | None:
        self._has_masks = self._has_masks or MASK_KEY in infos
        if not self._has_masks:
            return None
        masks = infos.get(MASK_KEY)
        with self._naming_the_env():
            if isinstance(masks, np.ndarray) and masks.dtype != object:
                given = infos.get(f"_{MASK_KEY}", np.ones(self.num_envs, bool))
                return flat_mask(masks, self.actions) | ~given[:, None]
            split = SplitInfos(infos, range(self.num_envs))
            return stack_masks([info.get(MASK_KEY) for info in split], self.actions)

    @contextlib.contextmanager
    def _naming_the_env(self) -> Iterator[None]:
        try:
            yield
        except ValueError as error:
            raise self.bad_output(error) from None

    def remake(self, index: int) -> None:
        # All copies fail together, so the first stands for the whole.
        if index == 0:
            assert self.make is not None
            with contextlib.suppress(Exception):
                self.vector_env.close()
            self._attach(cast(VectorEnv, self.make(0)))
            self.envs = self._sub_environments()
            self._seed += self._seed_step

    def close(self) -> None:
        if self.make is not None:
            self.vector_env.close()

"""Single-agent environments, stepped together."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any, NamedTuple

import gymnasium as gym
import numpy as np

from kerasrl_cb.envs.base import (
    AGENT_ID,
    SUCCESS_KEYS,
    BaseEnv,
    Env,
    check_is_one_agent,
    mask_method,
    reward_array,
    success_in,
    with_mask,
)
from kerasrl_cb.envs.vector_infos import Infos, SplitInfos
from kerasrl_cb.spaces.layout import MASK_KEY, Layout
from kerasrl_cb.spaces.masks import stack_masks
from kerasrl_cb.utils.trees import Tree


class Starts(NamedTuple):
    """The first observations of the copies at `indices`."""

    indices: np.ndarray
    observations: Tree
    masks: np.ndarray | None
    infos: Sequence[Infos]


class Steps(NamedTuple):
    """One real step of the copies at `indices`, or of all if that is None."""

    indices: np.ndarray | None
    observations: Tree
    masks: np.ndarray | None
    infos: Sequence[Infos]
    rewards: np.ndarray
    terminated: np.ndarray
    truncated: np.ndarray
    any_ended: bool

    def successes(self, rows: np.ndarray) -> list[float | None]:
        if isinstance(self.infos, SplitInfos) and not self.infos.may_have(SUCCESS_KEYS):
            return [None] * len(rows)
        return [success_in(self.infos[row]) for row in rows.tolist()]


class SingleAgentEnvs(BaseEnv):
    """Separate Gymnasium envs, which we step and reset ourselves.

    An exception from a copy lands in `faults`, and that copy is left out of the result.
    """

    def __init__(
        self, envs: list[Env], name: str, seed: int, make: Callable[[int], Env] | None
    ) -> None:
        super().__init__(envs, name, seed, make)
        observation_space, action_space = self.agent_spaces()[AGENT_ID]
        self.observations = Layout(observation_space, "observation")
        self.actions = Layout(action_space, "action")
        self.faults: dict[int, Exception] = {}
        self._has_masks = False
        self._asks_for_masks = bool(envs) and mask_method(envs[0]) is not None

    def agent_spaces(self) -> dict[Hashable, tuple[gym.Space, gym.Space]]:
        names = ("observation_space", "action_space")
        observation_space, action_space = (getattr(self.envs[0], name) for name in names)
        return {AGENT_ID: (observation_space, action_space)}

    def start(self, indices: list[int]) -> Starts | None:
        """Begins an episode in as many of these copies as can begin one now."""
        started, results = [], []
        for index in indices:
            try:
                result = self.envs[index].reset(seed=self.next_seed(index))
            except Exception as error:
                self.faults[index] = error
                continue
            if not self.steps_taken:
                check_is_one_agent(result, self.observations.space)
            if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], dict)):
                raise self.bad_output("`reset` must return (observation, info), as in Gymnasium")
            started.append(index)
            results.append(self._with_mask(result, index) if self._asks_for_masks else result)
        if not started:
            return None
        observations, infos = zip(*results, strict=True)
        stacked = self.checked(self.observations.stack, observations, started)
        return Starts(np.array(started), stacked, self._masks(infos, started), infos)

    def step(self, actions: Tree, running: np.ndarray | None) -> Steps | None:
        """Steps the `running` copies, or all. `actions` has a row for every copy."""
        self.steps_taken += 1
        envs, per_env = self.envs, self.actions.unstack(actions)
        indices: Sequence[int] = range(self.num_envs) if running is None else running.tolist()
        results = []
        for index in indices:
            try:
                results.append(envs[index].step(per_env[index]))
            except Exception as error:
                self.faults[index] = error
        if self.faults:
            indices = [index for index in indices if index not in self.faults]
            running = np.array(indices)
        if not results:
            return None
        if self._asks_for_masks:
            results = list(map(self._with_mask, results, indices, strict=True))
        try:
            observations, rewards, terminated, truncated, infos = zip(*results, strict=True)
        except TypeError, ValueError:
            raise self.bad_output(
                "`step` must return five values (observation, reward, terminated, truncated, "
                "info); old Gym's four values do not tell a time limit from a real end"
            ) from None
        any_ended = any(terminated) or any(truncated)
        return Steps(
            running,
            self.checked(self.observations.stack, observations, indices),
            self._masks(infos, indices),
            infos,
            self.checked(reward_array, rewards, indices),
            _flags(terminated) if any_ended else _none_of(len(results)),
            _flags(truncated) if any_ended else _none_of(len(results)),
            any_ended,
        )

    def _with_mask(self, result: Any, index: int) -> Any:
        method = mask_method(self.envs[index])
        return with_mask(result, method) if method else result

    def _masks(self, infos: Sequence[Infos], indices: Sequence[int]) -> np.ndarray | None:
        if not self._has_masks:
            if not [info for info in infos if info and MASK_KEY in info]:
                return None
            self._has_masks = True
        masks = [info.get(MASK_KEY) for info in infos]
        return self.checked(lambda rows: stack_masks(rows, self.actions), masks, indices)


def _flags(values: Sequence[Any]) -> np.ndarray:
    return np.fromiter(map(bool, values), bool, len(values))


@functools.cache
def _none_of(count: int) -> np.ndarray:
    """Read-only, so that every step without an end can share it."""
    return np.frombuffer(bytes(count), bool)

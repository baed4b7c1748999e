"""Copies of a `TensorEnv` that are stepped from Python, for a run or as a Gymnasium env."""

from collections.abc import Hashable
from typing import Any, cast

import gymnasium as gym
import numpy as np

from kerasrl_cb.envs.base import AGENT_ID, Env, reward_array
from kerasrl_cb.envs.single_agent import SingleAgentEnvs, Starts, Steps
from kerasrl_cb.envs.tensor_dynamics import Dynamics, Position
from kerasrl_cb.envs.tensor_env import TensorEnv
from kerasrl_cb.utils.trees import Tree, tree_rows


class TensorEnvs(SingleAgentEnvs):
    """All copies step together, and each begins its next episode as soon as one ends.

    Attributes:
        position: where the copies are, or None before the first start.
    """

    can_pause = False

    def __init__(self, env: TensorEnv, count: int, seed: int) -> None:
        name = type(env).__name__
        for needed in ("observation_space", "action_space", "noise_size"):
            if not hasattr(env, needed):
                raise ValueError(f"The `TensorEnv` {name} must have `{needed}`.")
        self._env, self._count = env, count
        super().__init__([cast(Env, env)], name, seed, None)
        if self.observations.sets:
            raise ValueError(
                f"{name} cannot observe a `Sequence`, since tensors have fixed shapes."
            )
        self._compile()

    def _compile(self) -> None:
        self._dynamics = Dynamics(self._env, self._count, self.observations, self.actions)

    def take_up_changes(self) -> None:
        if self._dynamics.misses_any_change():
            self._compile()

    @property
    def dynamics(self) -> Dynamics:
        if self._dynamics.misses_assignment:
            self._compile()
        return self._dynamics

    def agent_spaces(self) -> dict[Hashable, tuple[gym.Space, gym.Space]]:
        return {AGENT_ID: (self._env.observation_space, self._env.action_space)}

    def reseed(self, seed: int, *, insists: bool = False) -> None:
        """A generator for each copy is slow, so only a seeded evaluation gets those."""
        self.num_envs = self._count
        seeds = range(seed, seed + (self._count if insists else 1))
        self._generators = list(map(np.random.default_rng, seeds))
        self.position: Position | None = None

    def noise(self, steps: int) -> np.ndarray:
        """For each step: the transition's, and that of the episodes which start after it."""
        rows = self._count // len(self._generators)
        shape = steps, 2, rows, self.dynamics.noise_size
        draws = [generator.random(shape, np.float32) for generator in self._generators]
        return draws[0] if len(draws) == 1 else np.concatenate(draws, axis=2)

    def move_to(self, position: Position, observations: Tree) -> None:
        self.position, self._observed = position, observations

    def start(self, indices: list[int]) -> Starts:
        if self.position is None:
            self.move_to(*self.dynamics.begin(self.noise(1)[0, 1]))
        rows = np.array(indices)
        observations = self.checked_observations(tree_rows(self._observed, rows), "initial")
        return Starts(rows, observations, None, [{}] * len(rows))

    def step(self, actions: Tree, running: np.ndarray | None) -> Steps:
        assert self.position is not None
        assert running is None, "Every copy can start at once, so none is idle."
        self.steps_taken += 1
        position, observed, outcome = self.dynamics.step(self.position, actions, self.noise(1)[0])
        self.move_to(position, observed)
        ends = outcome["terminateds"], outcome["truncateds"]
        return Steps(
            None,
            self.checked_observations(outcome["new_obs"], "transition"),
            None,
            [{}] * self._count,
            self.checked_rewards(outcome["rewards"]),
            *ends,
            not position.steps.all(),
        )

    def checked_observations(self, observations: Tree, source: str) -> Tree:
        try:
            return self.observations.batch(observations)
        except ValueError as error:
            raise self.bad_output(f"in `observation` of a state from `{source}`, {error}") from None

    def checked_rewards(self, rewards: np.ndarray) -> np.ndarray:
        try:
            return reward_array(rewards)
        except ValueError as error:
            raise self.bad_output(f"in `transition`, {error}") from None


class OneTensorEnv(gym.Env):
    def __init__(self, env: TensorEnv) -> None:
        self.tensor_env = env
        self._copies = TensorEnvs(env, 1, 0)
        self.observation_space, self.action_space = env.observation_space, env.action_space
        self._is_running = False

    def __reduce__(self) -> tuple[type, tuple[TensorEnv]]:
        return type(self), (self.tensor_env,)

    def reset(
        self, *, seed: int | None = None, options: dict[str, Any] | None = None
    ) -> tuple[Tree, dict[str, Any]]:
        super().reset(seed=seed)
        copies, self._is_running = self._copies, True
        copies.take_up_changes()
        copies.reseed(int(self.np_random.integers(2**62)) if seed is None else seed)
        return copies.observations.unstack(copies.start([0]).observations)[0], {}

    def step(self, action: Tree) -> tuple[Tree, float, bool, bool, dict[str, Any]]:
        if not self._is_running:
            raise gym.error.ResetNeeded("No episode is running. Call `reset`.")
        copies = self._copies
        steps = copies.step(copies.actions.stack([action]), None)
        self._is_running = not steps.any_ended
        observation = copies.observations.unstack(steps.observations)[0]
        return (
            observation,
            steps.rewards.item(),
            steps.terminated.item(),
            steps.truncated.item(),
            {},
        )

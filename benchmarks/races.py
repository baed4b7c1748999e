"""The races to a score, and each peer's entries."""

import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import gymnasium as gym
import numpy as np

EPISODES = 10


@dataclass(frozen=True)
class Race:
    policy: str
    env: str
    score: float
    steps_per_check: int
    # By library, algorithm and settings, the likeliest winner first.
    peers: tuple[str, ...]
    target: float = 3


_SAC_PEERS = ("sbx SAC ours", "sbx TQC ours", "sbx SAC defaults", "sbx SAC zoo")
_DQN_PEERS = ("sbx DQN ours", "sb3 DQN ours", "sbx DQN zoo", "sb3 DQN zoo", "sbx DQN defaults")
RACES = {
    "sac-hopper": Race("SAC", "Hopper-v5", 2000, 2000, _SAC_PEERS),
    "sac-halfcheetah": Race("SAC", "HalfCheetah-v5", 3500, 2000, _SAC_PEERS),
    "sac-pendulum": Race("SAC", "Pendulum-v1", -200, 400, _SAC_PEERS),
    "dqn-lunarlander": Race("DQN", "LunarLander-v3", 150, 4000, _DQN_PEERS),
}


class Judge:
    """Times training, from when it is made, and stops the clock while it plays greedy episodes."""

    def __init__(self, race: Race, limit: float) -> None:
        self._race, self._limit = race, limit
        self._envs = [gym.make(race.env) for _ in range(EPISODES)]
        self._checks, self._has_reached = 0, False
        self.result: dict[str, float] | None = None
        self._started = time.perf_counter()

    def is_due(self, steps: int) -> bool:
        return steps >= (self._checks + 1) * self._race.steps_per_check

    def is_over(self, steps: int, act: Callable[[np.ndarray], Any]) -> bool:
        """The result is that of the second check in a row that reaches the score."""
        paused = time.perf_counter()
        if (seconds := paused - self._started) > self._limit:
            return True
        self._checks += 1
        has_reached = self._mean_return(act) >= self._race.score
        if has_reached and self._has_reached:
            self.result = {"seconds": seconds, "steps": steps}
        self._has_reached = has_reached
        self._started += time.perf_counter() - paused
        return self.result is not None

    def _mean_return(self, act: Callable[[np.ndarray], Any]) -> float:
        observations = np.array([env.reset(seed=i)[0] for i, env in enumerate(self._envs)])
        total, running = 0.0, set(range(EPISODES))
        while running:
            actions = act(observations)
            for index in sorted(running):
                observations[index], reward, *ends, _ = self._envs[index].step(actions[index])
                total += float(reward)
                if any(ends):
                    running.remove(index)
        return total / EPISODES

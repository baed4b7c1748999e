"""`Tally`: the one place where env steps, and episodes' lengths and returns, are added up."""

from collections.abc import Hashable

import numpy as np

from kerasrl_cb.callbacks.metrics import EpisodeSummary
from kerasrl_cb.sampling.episode import Episode


class Tally:
    """Counts an episode either in its `Episode`, or, if no hook will see one, in an array.

    Attributes:
        env_steps: the steps of all envs since the collector's last batch.
    """

    def __init__(self, num_envs: int) -> None:
        self.env_steps = 0
        self._returns = np.zeros(num_envs)

    def take_env_steps(self) -> int:
        env_steps, self.env_steps = self.env_steps, 0
        return env_steps

    def add_step(self, episode: Episode) -> None:
        self.env_steps += 1
        episode.length += 1

    def add_reward(
        self, episode: Episode, agent_id: Hashable, policy_id: str, reward: float
    ) -> None:
        episode.total_reward += reward
        episode.agent_rewards[agent_id, policy_id] += reward

    def start_unwatched(self, envs: np.ndarray) -> None:
        self._returns[envs] = 0.0

    def add_unwatched(self, envs: np.ndarray | None, rewards: np.ndarray) -> None:
        """One step of each of `envs`, or of all if that is None."""
        self.env_steps += len(rewards)
        if envs is None:
            # Faster than adding in place, for a few envs.
            self._returns = self._returns + rewards
        else:
            self._returns[envs] += rewards

    def add_stretch(self, rewards: list[np.ndarray]) -> None:
        """`add_unwatched` for all envs, once per step."""
        self.env_steps += len(rewards) * len(self._returns)
        # Added in order, so that a return has the same bits as a watched episode's.
        self._returns = np.add.accumulate([self._returns, *rewards])[-1]

    def add_unwatched_steps(self, rewards: np.ndarray, ended: np.ndarray) -> np.ndarray:
        """Of time × envs. Gives the returns of the episodes that ended, in order of time."""
        self.env_steps += rewards.size
        # Each episode that these steps touch gets a number of its own.
        counts = np.count_nonzero(ended, axis=0) + 1
        lasts = np.cumsum(counts) - 1
        firsts = lasts - counts + 1
        episodes = firsts + np.cumsum(ended, axis=0) - ended
        totals = np.bincount(episodes.ravel(), rewards.ravel(), lasts[-1] + 1)
        totals[firsts] += self._returns
        self._returns = totals[lasts]
        return totals[episodes[ended]]

    def unwatched_summaries(
        self, envs: np.ndarray, lengths: np.ndarray, successes: list[float | None]
    ) -> list[EpisodeSummary]:
        episodes = zip(self._returns[envs].tolist(), lengths.tolist(), successes, strict=True)
        return [EpisodeSummary(total, length, success=won) for total, length, won in episodes]

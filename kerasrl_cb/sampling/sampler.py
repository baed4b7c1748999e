"""The life of episodes in a batch of envs. Subclasses start and step one kind of env."""

import itertools
import logging
import math
from collections.abc import Callable, Hashable, Iterable
from concurrent.futures import CancelledError
from typing import TYPE_CHECKING

import numpy as np

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.callbacks.metrics import EpisodeSummary
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.envs.base import BaseEnv
from kerasrl_cb.sampling.actor import Actor
from kerasrl_cb.sampling.collector import BatchedCollector
from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.sampling.held_noise import HeldNoise
from kerasrl_cb.sampling.options import RoundShape, Trial
from kerasrl_cb.utils.overrides import is_stock

if TYPE_CHECKING:
    from kerasrl_cb.sampling.worker import RolloutWorker

_logger = logging.getLogger(__name__)

# Waiting for whole episodes would never end in an endless env.
MAX_EPISODE_STEPS = 100_000
MAX_FAULTS_IN_A_ROW = 10
_STEPS_BETWEEN_DISCARDS = 32
_STEPS_BETWEEN_RECORDINGS = 256
_EPISODE_HOOKS = ("on_episode_created", "on_episode_start", "on_episode_step", "on_episode_end")


class Sampler:
    def __init__(self, worker: "RolloutWorker", env: BaseEnv, num_timesteps: int) -> None:
        self.worker = worker
        self.env = env
        self.policy_map = worker.acting_policies
        self.collector = BatchedCollector(
            self.policy_map, worker.hooks, env.num_envs, num_timesteps
        )
        self.collector.hook_arguments = {"worker": worker, "metrics_logger": worker.metrics_logger}
        self.tally = self.collector.tally
        self.explore = True
        self.keeps_infos = False
        self.episodes: list[Episode | None] = [None] * self.env.num_envs
        self.idle = list(range(self.env.num_envs))
        # Envs that cannot wait play on after their share of an evaluation, unseen.
        self.muted: set[int] = set()
        self._quotas: list[int] | None = None
        # In a seeded evaluation, a generator for each env's episode.
        self.seeded: list[np.random.Generator] = []
        self._ended_in: list[int] = []
        self._is_recorded = False
        self._num_finished = 0
        self._faults: dict[int, list[Exception]] = {}
        self._held_noise: dict[str, HeldNoise] = {}

    @property
    def hooks(self) -> Hooks:
        return self.collector.hooks

    def _start(self, indices: list[int]) -> None:
        """Begins episodes in those of these idle envs that can, and takes them off `idle`."""
        raise NotImplementedError

    def _play(self, length: int) -> None:
        for _ in range(length):
            self._advance()

    def _step(self) -> None:
        raise NotImplementedError

    def _estimate_values(self, policy_id: str, slots: np.ndarray) -> np.ndarray:
        raise NotImplementedError

    def _abandon(self, index: int) -> None:
        """Ends the rows of an env that failed."""
        raise NotImplementedError

    def _prepare(self, *, keeps_rows: bool) -> None:
        custom = not all(is_stock(p.postprocess_trajectory) for p in self.policy_map.values())
        by_trajectory = keeps_rows and (custom or "on_postprocess_trajectory" in self.hooks)
        self.collector.by_trajectory = by_trajectory
        self.collector.estimate_values = self._estimate_values if keeps_rows else None
        judges = any(p.learner.experience.needs_goal_methods for p in self.policy_map.values())
        self.keeps_infos |= by_trajectory or self.worker.shows_batches or (keeps_rows and judges)
        self.is_watched = by_trajectory or any(name in self.hooks for name in _EPISODE_HOOKS)
        self.generator = self.worker.stream("actions")
        trained = () if self.worker.in_evaluation else self.worker.model.roster.trained()
        for policy_id, policy in self.policy_map.items():
            if policy.built:
                policy.action_runner.begin_round(is_trained=policy_id in trained)
            # Estimates from a recording need each action to be drawn independently.
            holds = policy_id in trained and not self.worker.recorders
            share = policy.learner.experience.held_noise_share if holds else 0.0
            self.held_noise(policy_id).share = share

    def held_noise(self, policy_id: str) -> HeldNoise:
        if policy_id not in self._held_noise:
            stream = self.worker.stream("holds")
            self._held_noise[policy_id] = HeldNoise(stream, self.env.num_envs)
        return self._held_noise[policy_id]

    def _advance(self, *, may_start: bool = True) -> int:
        """Gives the steps that each running env has taken."""
        if self.worker.is_cancelled:
            raise CancelledError
        if self.idle and may_start:
            self._start(self.idle[:] if self._quotas is None else self._within_quota())
        if len(self.idle) < self.env.num_envs or not self.env.can_pause:
            self._step()
        return 1

    def _within_quota(self) -> list[int]:
        assert self._quotas is not None
        spent = {index for index in self.idle if not self._quotas[index]}
        if self.env.can_pause:
            return [index for index in self.idle if index not in spent]
        self.muted |= spent
        return self.idle[:]

    def sample(self, shape: RoundShape) -> MultiAgentBatch:
        self._prepare(keeps_rows=True)
        limit, num_envs, tally = shape.most_steps, self.env.num_envs, self.tally
        length = math.ceil(min(shape.length, limit / num_envs))
        finished_before = self._num_finished
        self._play(length)
        while not tally.env_steps:
            self._advance()
        if shape.complete_episodes and self.env.can_pause:
            self._play_until(
                lambda: len(self.idle) == num_envs or tally.env_steps >= limit, may_start=False
            )
        elif shape.complete_episodes:
            self._play_until(
                lambda: self._num_finished > finished_before or tally.env_steps >= limit
            )
        return self.collector.release(finished_only=shape.complete_episodes)

    def evaluate(self, trial: Trial, keep: Callable[[MultiAgentBatch], object] | None) -> None:
        """Shares the episodes evenly among the envs, since the first to end are the short ones.

        With a seed, each env plays at most one.
        """
        self._prepare(keeps_rows=keep is not None)
        num_envs, self.explore = self.env.num_envs, trial.explore
        if trial.seed is not None:
            self.env.reseed(trial.seed, insists=True)
            # An env's own generator has the bare seed.
            self.seeded = [np.random.default_rng([trial.seed + i, 1]) for i in range(num_envs)]
            self.generator = np.random.default_rng([trial.seed, 2])
        share, extra = divmod(trial.num_episodes, num_envs)
        self._quotas = quotas = [share + (index < extra) for index in range(num_envs)]
        self._ended_in, self._is_recorded, calls = [], keep is not None, itertools.count(1)

        def is_over() -> bool:
            over = not any(quotas)
            if keep and (over or next(calls) % _STEPS_BETWEEN_RECORDINGS == 0):
                keep(self.collector.release())
            elif not keep and (over or next(calls) % _STEPS_BETWEEN_DISCARDS == 0):
                self.collector.discard()
            return over

        self._play_until(is_over)
        if self.seeded:
            episodes, count = self.worker.metrics_store.new_episodes, trial.num_episodes
            episodes[-count:] = [episodes[i - count] for i in np.argsort(self._ended_in)]

    def seeded_noise(self, actor: Actor, envs: Iterable[int]) -> np.ndarray:
        return np.concatenate([actor.noise(self.seeded[index], 1) for index in envs])

    def _play_until(self, is_over: Callable[[], bool], *, may_start: bool = True) -> None:
        waited, finished = 0, self._num_finished
        while not is_over():
            steps = self._advance(may_start=may_start)
            waited = waited + steps if finished == self._num_finished else 0
            finished = self._num_finished
            if waited > MAX_EPISODE_STEPS:
                raise RuntimeError(
                    f"An episode of {self.env.name} has run for {MAX_EPISODE_STEPS:,} steps, and "
                    "whole episodes are needed here. Wrap it in `gymnasium.wrappers.TimeLimit`."
                )

    def draw_episode_ids(self, indices: list[int]) -> np.ndarray:
        draws = self.worker.stream("episodes").random(len(indices))
        if self.seeded:
            # A mapping may choose seats by the id. In recordings, two runs' ids must differ.
            fixed = np.array([self.seeded[index].random() for index in indices])
            draws = draws if self._is_recorded else fixed
        # Below 2**53, an id survives a trip through a float.
        return (draws * 2**53).astype(np.int64)

    def create_episode(
        self,
        index: int,
        episode_id: int,
        choose_policy: Callable[[Hashable, Episode], str] | None = None,
    ) -> Episode:
        episode = self.episodes[index] = Episode(episode_id, index, self.policy_map, choose_policy)
        self.fire("on_episode_created", index, episode)
        return episode

    def fire(self, name: str, index: int, episode: Episode | Exception) -> None:
        if name in self.hooks and index not in self.muted:
            arguments = {**self.worker.episode_arguments, "episode": episode, "env_index": index}
            if name == "on_episode_end":
                arguments["prev_episode_chunks"] = []
            self.hooks.fire(name, arguments)

    def count_finished(self, indices: list[int], summaries: list[EpisodeSummary]) -> None:
        """Reports the episodes that ended in these envs, and leaves the envs idle."""
        self.idle += indices
        if self.muted:
            counted = [index not in self.muted for index in indices]
            indices = list(itertools.compress(indices, counted))
            summaries = list(itertools.compress(summaries, counted))
        self.worker.metrics_store.new_episodes += summaries
        self._num_finished += len(indices)
        for index in indices if self._quotas or self._faults else ():
            self._faults.pop(index, None)
            if self._quotas:
                self._quotas[index] -= 1
                self._ended_in.append(index)

    def end_episode(self, episode: Episode) -> None:
        index = episode.env_id
        self.collector.end_episode(episode)
        self.fire("on_episode_end", index, episode)
        self.count_finished([index], [episode.summary()])
        self.episodes[index] = None

    def handle_faults(self, faults: dict[int, Exception]) -> None:
        """Raises an env's error, or with `restart_failed_envs` makes the env again."""
        for index, error in faults.items():
            try:
                self.fire("on_episode_end", index, error)
            except Exception:
                _logger.warning(
                    "A callback failed on the error of %s.", self.env.name, exc_info=True
                )
            error.add_note(f"Raised by the env {self.env.name} at step {self.env.steps_taken}.")
            if not self.worker.restarts_failed_envs:
                raise error
            # An env that got somewhere before it failed is flaky, not broken. A seeded episode
            # is played again, and may fail at the same step for ever.
            streak = self._faults.setdefault(index, [])
            if self._steps_into_episode(index) > 1 and not self.seeded:
                streak.clear()
            streak.append(error)
            if len(streak) >= MAX_FAULTS_IN_A_ROW:
                streak[0].add_note(
                    f"The env was made again, and failed {len(streak)} times in a row."
                )
                raise streak[0]
            self._restart(index)

    def _steps_into_episode(self, index: int) -> int:
        raise NotImplementedError

    def _restart(self, index: int) -> None:
        self._abandon(index)
        if (episode := self.episodes[index]) is not None:
            self.collector.end_episode(episode)
        self.episodes[index] = None
        if index not in self.idle:
            self.idle.append(index)
        self.worker.metrics_store.num_faulty_episodes += 1
        self.env.remake(index)
        self.worker.announce_sub_environment(index)

    def blocked_agent(self, source: object) -> ValueError:
        return self.env.bad_output("`action_mask` allows nothing to an agent that must act", source)

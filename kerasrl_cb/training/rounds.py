"""A round: sample one fragment from every env, then learn."""

import time
from collections.abc import Mapping
from typing import Any

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.callbacks.metrics import MetricsLogger
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.sampling.edits import RewardWatch
from kerasrl_cb.sampling.worker import round_shape
from kerasrl_cb.sampling.worker_set import WorkerSet
from kerasrl_cb.training.results import Logs, episode_figures, headline_figures, mean_of_rounds

# Keeps the rows drawn for one compiled call, and so its memory, bounded.
_MAX_BYTES_PER_CALL = 256_000_000


class Rounds:
    """What rounds in an env and on recorded data share: learning, and the record of it."""

    def __init__(self, model: Any, hooks: Hooks, metrics_logger: MetricsLogger) -> None:
        self.model, self._hooks, self._metrics_logger = model, hooks, metrics_logger
        self.latest_stats: dict[str, Mapping[str, Any]] = {}
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._stats: dict[str, list[Mapping[str, Any]]] = {}
        self._custom_metrics: dict[str, list[Mapping[str, Any]]] = {}
        self.seconds = {"sample_time_s": 0.0, "learn_time_s": 0.0}

    def run(self) -> int:
        """One round. Returns its steps."""
        raise NotImplementedError

    def is_epoch_over(self, steps: int) -> bool:
        raise NotImplementedError

    @property
    def steps_per_epoch(self) -> int | None:
        raise NotImplementedError

    @property
    def steps_per_round(self) -> int:
        raise NotImplementedError

    def recent_figures(self) -> Logs:
        return {}

    def epoch_figures(self) -> dict[str, Any]:
        return self._metrics_logger.store.nested()

    def learner_results(self) -> dict[str, Any]:
        return {
            policy_id: {
                "learner_stats": mean_of_rounds(rounds),
                "custom_metrics": mean_of_rounds(self._custom_metrics.get(policy_id, ())),
            }
            for policy_id, rounds in self._stats.items()
        }

    def learn(
        self, policy_id: str, policy: Any, batch: SampleBatch, *, cloning: bool = False
    ) -> Any:
        if "on_learn_on_batch" in self._hooks:
            result: dict[str, Any] = {}
            arguments = {"policy": policy, "train_batch": batch, "result": result}
            arguments["metrics_logger"] = self._metrics_logger
            self._hooks.fire("on_learn_on_batch", arguments, RewardWatch(policy, batch).refresh)
            batch.check_lengths()
            self._custom_metrics.setdefault(policy_id, []).append(result)
        stats = policy.clone_on_batch(batch) if cloning else policy.learn_on_batch(batch)
        if not isinstance(stats, Mapping):
            raise TypeError(f"`learn_on_batch` must return its stats, not {stats!r:.80}.")
        self.latest_stats[policy_id] = {k: v for k, v in stats.items() if not getattr(v, "ndim", 0)}
        self._stats.setdefault(policy_id, []).append(self.latest_stats[policy_id])
        return stats

    def learn_from_replay(self, policy_id: str, policy: Any, updates: int) -> None:
        replay, size = policy.replay_buffer, policy.config["train_batch_size"]
        most = max(1, _MAX_BYTES_PER_CALL // (2 * size * policy.observation_layout.row_bytes))
        for done in range(0, updates, most):
            batch = replay.sample(min(most, updates - done) * size)
            stats = self.learn(policy_id, policy, batch)
            if replay.prioritized:
                if "td_error" not in stats:
                    raise ValueError(
                        "Prioritised replay needs `td_error`, per row, in the loss's stats."
                    )
                replay.update_priorities(batch["batch_indexes"], stats["td_error"])


class EnvRounds(Rounds):
    def __init__(
        self,
        model: Any,
        hooks: Hooks,
        metrics_logger: MetricsLogger,
        workers: WorkerSet,
        steps: int,
    ) -> None:
        super().__init__(model, hooks, metrics_logger)
        self._workers, self._steps = workers, steps
        self._recent: tuple[Any, Logs] = (None, {})
        self._num_workers = workers.local_worker().options.num_workers

    @property
    def steps_per_epoch(self) -> int:
        return self._steps

    @property
    def steps_per_round(self) -> int:
        return round_shape(self.model, self._num_workers)[0] * self._workers.num_envs

    def is_epoch_over(self, steps: int) -> bool:
        return steps >= self._steps

    def recent_figures(self) -> Logs:
        store = self._metrics_logger.store
        # Most rounds of an off-policy learner finish no episode.
        if store.new_episodes and store.new_episodes[-1] is not self._recent[0]:
            self._recent = store.new_episodes[-1], headline_figures(store.latest_episodes())
        return self._recent[1]

    def epoch_figures(self) -> dict[str, Any]:
        return episode_figures(self._metrics_logger.store)

    def run(self) -> int:
        started = time.perf_counter()
        length, complete_episodes = round_shape(self.model, self._num_workers)
        samples = self._workers.collect(length, complete_episodes)
        sampled = time.perf_counter()
        self.model.advance(samples.count, samples.agent_steps())
        self.latest_stats = {}
        for policy_id, policy in self.model.trained_policies().items():
            batch = samples.policy_batches.get(policy_id)
            if batch is None or not batch.count:
                continue
            if not policy.off_policy:
                self.learn(policy_id, policy, batch)
                continue
            policy.replay_buffer.add(batch)
            if (
                policy.timestep >= policy.config["learning_starts"]
                and policy.replay_buffer.can_sample
            ):
                self.learn_from_replay(policy_id, policy, policy.updates_for(samples.count, length))
        self.seconds["sample_time_s"] += sampled - started
        self.seconds["learn_time_s"] += time.perf_counter() - sampled
        return samples.count

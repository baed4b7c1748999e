"""A round: sample one fragment from every env, then learn."""

import functools
import math
import statistics
import time
from collections.abc import Callable, Mapping

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.callbacks.keras_bridge import rate_conflict
from kerasrl_cb.callbacks.metrics_logger import MetricsLogger
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.coefficients import RATE
from kerasrl_cb.learning.experience import Learn
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.sampling.edits import RewardWatch
from kerasrl_cb.sampling.options import RoundShape
from kerasrl_cb.training.goals import GoalSupply
from kerasrl_cb.training.protocols import SampleSource, TrainedModel, TrainedPolicy
from kerasrl_cb.training.results import (
    Logs,
    Result,
    episode_figures,
    headline_figures,
    mean_of_rounds,
)


class Rounds:
    """What rounds in an env and on recorded data share: learning, and the record of it."""

    def __init__(self, model: TrainedModel, hooks: Hooks, metrics_logger: MetricsLogger) -> None:
        self.model, self._hooks, self._metrics_logger = model, hooks, metrics_logger
        self.latest_stats: dict[str, Stats] = {}
        self._clear_records()

    def begin_epoch(self) -> None:
        self._clear_records()
        for policy in self.model.roster.trained().values():
            policy.learner.average.begin_epoch()

    def end_epoch(self) -> None:
        for policy in self.model.roster.trained().values():
            policy.learner.average.end_epoch()

    def _clear_records(self) -> None:
        self._stats: dict[str, list[Stats]] = {}
        self._custom_metrics: dict[str, list[Stats]] = {}
        self._lags: list[float] = []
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

    @property
    def steps_left(self) -> float:
        """Until `max_steps`."""
        return math.inf

    def recent_figures(self) -> Logs:
        return {}

    def epoch_figures(self) -> Result:
        return self._metrics_logger.store.nested()

    def learner_results(self) -> Result:
        return {
            policy_id: {
                "learner_stats": mean_of_rounds(rounds),
                "custom_metrics": mean_of_rounds(self._custom_metrics.get(policy_id, ())),
            }
            for policy_id, rounds in self._stats.items()
        }

    def _learn(self, policy_id: str, learn: Learn, batch: SampleBatch) -> Stats:
        self._announce(policy_id, batch)
        return self._update(policy_id, learn, batch)

    def _announce(self, policy_id: str, batch: SampleBatch) -> None:
        if "on_learn_on_batch" in self._hooks:
            policy = self.model.roster.policies[policy_id]
            result: Stats = {}
            arguments = {"policy": policy, "train_batch": batch, "result": result}
            arguments["metrics_logger"] = self._metrics_logger
            self._hooks.fire("on_learn_on_batch", arguments, RewardWatch(policy, batch).refresh)
            batch.check_lengths()
            self._custom_metrics.setdefault(policy_id, []).append(result)

    def _update(self, policy_id: str, learn: Learn, batch: SampleBatch) -> Stats:
        stats = learn(batch)
        if not isinstance(stats, Mapping):
            raise TypeError(f"`learn_on_batch` must return its stats, not {stats!r:.80}.")
        self.latest_stats[policy_id] = {k: v for k, v in stats.items() if not getattr(v, "ndim", 0)}
        self._stats.setdefault(policy_id, []).append(self.latest_stats[policy_id])
        return stats


def check_rate_is_on_schedule(policy: TrainedPolicy) -> None:
    if policy.learner.coefficients.has_left_schedule(RATE):
        raise rate_conflict("a callback")


class EnvRounds(Rounds):
    def __init__(
        self,
        model: TrainedModel,
        hooks: Hooks,
        metrics_logger: MetricsLogger,
        source: SampleSource,
        goals: GoalSupply,
        steps: int,
        max_steps: int | None,
    ) -> None:
        super().__init__(model, hooks, metrics_logger)
        for policy in model.roster.trained().values():
            if policy.learner.needs_recorded_data and source.num_envs:
                raise ValueError(
                    f"{type(policy).__name__} learns from recorded data, not in an env. For an "
                    "env, use PPO."
                )
        self._source, self._goals, self._steps = source, goals, steps
        self._max_steps = math.inf if max_steps is None else max_steps
        self._reports_lag = may_sample_ahead(model)
        self._recent: tuple[object, Logs] = (None, {})

    @property
    def steps_per_epoch(self) -> int:
        return self._steps

    @property
    def steps_per_round(self) -> int:
        return self._source.round_shape().length * self._source.num_envs

    def is_epoch_over(self, steps: int) -> bool:
        return steps >= self._steps or self.steps_left <= 0

    @property
    def steps_left(self) -> float:
        return self._max_steps - self.model.run_state.clocks.timestep

    def recent_figures(self) -> Logs:
        store = self._metrics_logger.store
        # Most rounds of an off-policy learner finish no episode.
        if store.new_episodes and store.new_episodes[-1] is not self._recent[0]:
            self._recent = store.new_episodes[-1], headline_figures(store.latest_episodes())
        return self._recent[1]

    def epoch_figures(self) -> Result:
        figures = episode_figures(self._metrics_logger.store)
        if self._lags:
            dropped, self._source.num_dropped_steps = self._source.num_dropped_steps, 0
            figures |= {"policy_lag": statistics.fmean(self._lags), "num_dropped_steps": dropped}
        return figures

    def _advance_clocks(self, samples: MultiAgentBatch) -> None:
        clocks = self.model.run_state.clocks
        timestep = clocks.timestep + samples.count
        for policy in self.model.roster.trained().values():
            check_rate_is_on_schedule(policy)
            own = policy.run_state.clocks.timestep + samples.count
            policy.on_global_var_update({"timestep": own})
        clocks.timestep = timestep
        clocks.agent_steps += samples.agent_steps()

    def _hand_out(
        self,
        samples: MultiAgentBatch,
        length: int,
        learn: Callable[[str, Learn, SampleBatch], Stats],
    ) -> None:
        for policy_id, policy in self.model.roster.trained().items():
            rows = samples.policy_batches.get(policy_id)
            if rows is not None and rows.count:
                own = functools.partial(learn, policy_id, policy.learn_on_batch)
                policy.learner.experience.learn_from_env(rows, samples.count, length, own)

    def _learn_beside_sampling(self, samples: MultiAgentBatch, shape: RoundShape) -> None:
        """The learner's hooks fire first, so that none runs at the same time as a sampler's."""
        if "on_learn_on_batch" not in self._hooks:
            whole = functools.partial(self._hand_out, samples, shape.length, self._update)
            return self._source.sample_beside(whole, self._shape())
        updates = []

        def put_off(policy_id: str, learn: Learn, batch: SampleBatch) -> Stats:
            self._announce(policy_id, batch)
            updates.append((policy_id, learn, batch))
            return {}

        def catch_up() -> None:
            for update in updates:
                self._update(*update)

        self._hand_out(samples, shape.length, put_off)
        self._source.sample_beside(catch_up, self._shape())

    def _shape(self) -> RoundShape:
        length, complete_episodes, _, max_lag = self._source.round_shape()
        return RoundShape(length, complete_episodes, self.steps_left, max_lag)

    def run(self) -> int:
        started, shape = time.perf_counter(), self._shape()
        samples = self._source.collect(shape)
        sampled = time.perf_counter()
        self._advance_clocks(samples)
        self._goals.refresh()
        self.latest_stats = {}
        if shape.max_lag:
            self._learn_beside_sampling(samples, shape)
        else:
            self._hand_out(samples, shape.length, self._learn)
        if self._reports_lag:
            self._lags.append(self._source.lag)
        for policy_id in self.latest_stats:
            self.model.roster.policies[policy_id].learner.average.after_round()
        self.seconds["sample_time_s"] += sampled - started
        self.seconds["learn_time_s"] += time.perf_counter() - sampled
        return samples.count


def may_sample_ahead(model: TrainedModel) -> bool:
    return any("max_policy_lag" in policy.config for policy in model.roster.trained().values())

"""Training on recorded data."""

import functools
import re
import time
from collections.abc import Iterator

import numpy as np

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.callbacks.metrics_logger import MetricsLogger
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.inputs import MISSING_COLUMN
from kerasrl_cb.spaces.precision import check_float32_holds
from kerasrl_cb.training.protocols import TrainedModel
from kerasrl_cb.training.recorded_rows import in_policy_terms, lone_policy, open_data
from kerasrl_cb.training.rounds import Rounds, check_rate_is_on_schedule

_ROWS_PER_ROUND = 4096


class DataRounds(Rounds):
    """An epoch is one pass, or `steps` rows. Off-policy learners take the rows through replay."""

    def __init__(
        self,
        model: TrainedModel,
        hooks: Hooks,
        metrics_logger: MetricsLogger,
        data: object,
        steps: int | None,
    ) -> None:
        super().__init__(model, hooks, metrics_logger)
        self._policy = lone_policy(model)
        self._data, self._steps = open_data(self._policy, data), steps
        if self._data.is_endless and steps is None:
            raise ValueError("An endless dataset needs `steps_per_epoch`, in rows.")
        self._pass: Iterator[SampleBatch] = iter(())
        self._next: SampleBatch | None = None

    @property
    def steps_per_epoch(self) -> int | None:
        return self._steps or self._data.count

    @property
    def steps_per_round(self) -> int:
        return min(_ROWS_PER_ROUND, self._steps or _ROWS_PER_ROUND)

    def is_epoch_over(self, steps: int) -> bool:
        return steps >= self._steps if self._steps else steps > 0 and self._next is None

    def _one_pass(self) -> Iterator[SampleBatch]:
        policy = self._policy
        shuffler = policy.learner.experience.data_shuffler()
        for rows in self._data.windows(shuffler):
            window = in_policy_terms(policy, rows)
            if not policy.run_state.clocks.progress:
                # Guessed spaces are float32, so the learner would see only what is left.
                check_float32_holds(policy.observation_layout, rows["obs"])
            if "action_mask" in window:
                policy.run_state.has_seen_info_mask = True
            order = self._shuffled(window.count, shuffler) if shuffler else np.arange(window.count)
            for part in np.array_split(order, -(-window.count // self.steps_per_round)):
                yield window.select(part)

    def _shuffled(self, count: int, shuffler: np.random.Generator) -> np.ndarray:
        """With memory, runs of rows stay together."""
        run = self._policy.builder.sequence_length
        order = (shuffler.permutation(-(-count // run))[:, None] * run + np.arange(run)).ravel()
        return order[order < count]

    def run(self) -> int:
        started, policy = time.perf_counter(), self._policy
        if self._next is None:
            self._pass = self._one_pass()
            self._next = next(self._pass)
        batch, self._next = self._next, next(self._pass, None)
        self.latest_stats = {}
        learner = policy.learner
        if learner.is_trained:
            check_rate_is_on_schedule(policy)
            policy.run_state.clocks.recorded_rows += batch.count
            learner.coefficients.follow_schedules()
            step = learner.clone if learner.clones_recorded_data else self._with_own_loss
            learn = functools.partial(self._learn, DEFAULT_POLICY_ID, step)
            policy.learner.experience.learn_from_data(batch, learn)
            learner.average.after_round()
        self.seconds["learn_time_s"] += time.perf_counter() - started
        return batch.count

    def _with_own_loss(self, batch: SampleBatch) -> Stats:
        try:
            return self._policy.learn_on_batch(batch)
        except KeyError as error:
            # AutoGraph would not pass on an exception class of our own.
            if not (reason := re.search(rf"{MISSING_COLUMN}.*\.", str(error))):
                raise
            raise ValueError(
                f"{type(self._policy).__name__} learns from recorded data with its own loss. "
                f"{reason[0]} Add that column to the data, or clone its actions with `rl.BC`."
            ) from None

"""Training on recorded data."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.callbacks.metrics import MetricsLogger
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from kerasrl_cb.training.recorded_rows import in_policy_terms, open_data
from kerasrl_cb.training.rounds import Rounds

_ROWS_PER_ROUND = 4096


class DataRounds(Rounds):
    """An epoch is one pass, or `steps` rows. Off-policy learners take the rows through replay."""

    def __init__(
        self, model: Any, hooks: Hooks, metrics_logger: MetricsLogger, data: Any, steps: int | None
    ) -> None:
        super().__init__(model, hooks, metrics_logger)
        self._data, self._steps = open_data(model, data), steps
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
        policy, generator = self.model, self.model.streams["recorded data"]
        # Replay draws at random anyway, and joins up trajectories only if they come in order.
        for rows in self._data.windows(None if policy.off_policy else generator):
            window = in_policy_terms(policy, rows)
            if "action_mask" in window:
                policy.note_info_mask()
            if (
                policy.off_policy
                and policy.config["n_step"] > 1
                and not {"eps_id", "t"} <= window.keys()
            ):
                raise ValueError("With n_step > 1, the data needs the columns `eps_id` and `t`.")
            order = (
                np.arange(window.count)
                if policy.off_policy
                else generator.permutation(window.count)
            )
            for part in np.array_split(order, -(-window.count // self.steps_per_round)):
                yield window.select(part)

    def run(self) -> int:
        started, policy = time.perf_counter(), self.model
        if self._next is None:
            self._pass = self._one_pass()
            self._next = next(self._pass)
        batch, self._next = self._next, next(self._pass, None)
        self.latest_stats = {}
        if policy.off_policy:
            policy.replay_buffer.add(batch)
            updates = -(-batch.count // policy.config["train_batch_size"])
            policy.counters["offline_steps"] += updates * policy.steps_per_update
            self.learn_from_replay(DEFAULT_POLICY_ID, policy, updates)
        else:
            self.learn(DEFAULT_POLICY_ID, policy, batch, cloning=policy.learns_from_rewards)
        self.seconds["learn_time_s"] += time.perf_counter() - started
        return batch.count

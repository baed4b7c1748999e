"""`ThreadWorkerSet`: a second thread learns while the first samples."""

import contextvars
from collections import deque
from collections.abc import Callable, Sequence
from concurrent.futures import CancelledError, ThreadPoolExecutor
from typing import cast

from kerasrl_cb.callbacks.metrics import MetricsStore
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.remote.replicas import Mirror, ReplicatedModel
from kerasrl_cb.sampling.options import RoundShape, WorkerOptions
from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.sampling.worker_set import WorkerSet


class ThreadWorkerSet(WorkerSet):
    """Copies of the policies sample ahead, and only during a round's updates.

    So the lag is fixed, a seed reproduces, and no hook of the driver's ever meets a busy env. Envs
    stay in the caller's thread, to which a renderer or a database connection may be tied.
    """

    def __init__(
        self,
        model: ReplicatedModel,
        options: WorkerOptions,
        callbacks: Sequence[object],
        config: RunConfig,
        metrics: MetricsStore,
    ) -> None:
        copy = cast(ReplicatedModel, model.persistence.blueprint()())
        self._own, self._copy = Mirror(model, is_near=True), Mirror(copy)
        self._thread = ThreadPoolExecutor(1, "kerasrl_cb learner")
        # Each with the number of rounds that had been learned when it was sampled.
        self._waiting: deque[tuple[int, MultiAgentBatch]] = deque()
        self._rounds, self._has_thread = 0, False
        super().__init__(model, options, callbacks, config, metrics)
        self._local.acting_policies = copy.roster.policies
        self._send_weights()

    def _send_weights(self) -> None:
        self._copy.follow(self._own.update())

    def _sample(self, shape: RoundShape, rounds: int) -> None:
        left = shape.most_steps - sum(samples.count for _, samples in self._waiting)
        if left > 0:
            self._waiting.append((rounds, self._local.collect(shape._replace(most_steps=left))))

    def collect(self, shape: RoundShape) -> MultiAgentBatch:
        # Only a lowered `max_policy_lag` leaves any that are too old.
        while self._waiting and self._rounds - self._waiting[0][0] > shape.max_lag:
            self.num_dropped_steps += self._waiting.popleft()[1].count
        if len(self._waiting) < max(shape.max_lag, 1):
            self._send_weights()
            self._sample(shape, self._rounds)
        self._own.take_findings(self._copy.findings())
        sampled_at, samples = self._waiting.popleft()
        self.lag = self._rounds - sampled_at
        self._rounds += not shape.max_lag
        return samples

    def sample_beside(self, updates: Callable[[], None], shape: RoundShape) -> None:
        def learn() -> None:
            try:
                updates()
            except BaseException:
                self._local.is_cancelled = True
                raise

        self._send_weights()
        # The pool cannot wait for a thread whose start was interrupted, so that one does nothing.
        if not self._has_thread:
            self._has_thread = self._thread.submit(lambda: True).result()
        try:
            learning = self._thread.submit(contextvars.copy_context().run, learn)
            try:
                self._sample(shape, self._rounds)
            except CancelledError:
                if not self._local.is_cancelled:
                    raise
            learning.result()
        except BaseException:
            # No update may still run while the run is being closed.
            self._thread.shutdown()
            raise
        self._rounds += 1

    def start_afresh(self) -> None:
        self._waiting.clear()
        super().start_afresh()

    def stop(self) -> None:
        self._thread.shutdown()
        super().stop()

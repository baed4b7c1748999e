"""`WorkerSet`: a run's workers, when they are all in this process."""

from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kerasrl_cb.callbacks.metrics import MetricsStore
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.sampling.options import RoundShape, Trial, WorkerOptions
from kerasrl_cb.sampling.protocols import PolicyHolder
from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.sampling.worker import RolloutWorker, round_shape
from kerasrl_cb.sampling.worker_aliases import WorkerGroup


class WorkerSet(WorkerGroup):
    """What hooks reach as `algorithm.workers` and `algorithm.env_runner_group`.

    Attributes:
        lag: the mean age, in rounds, of the weights behind what `collect` last gave.
        num_dropped_steps: sampled since it was last cleared, but too old to learn from.
    """

    lag = 0.0
    num_dropped_steps = 0

    def __init__(
        self,
        model: PolicyHolder,
        options: WorkerOptions,
        callbacks: Sequence[object],
        config: RunConfig,
        metrics: MetricsStore,
    ) -> None:
        self._local = RolloutWorker(
            model, options, callbacks, config, metrics, model.run_state.streams
        )
        super().__init__(self._local, self._call_on_remote, self._healthy_ids)
        self._evaluator: RolloutWorker | None = None
        self.evaluators: WorkerGroup | None = None
        self._callbacks = callbacks

    @property
    def num_envs(self) -> int:
        return self._local.num_envs

    def local_worker(self) -> RolloutWorker:
        return self._local

    def _healthy_ids(self) -> list[int]:
        return []

    def _call_on_remote(
        self, function: Callable[[RolloutWorker], object], ids: Collection[int] | None
    ) -> list[Any]:
        return []

    def round_shape(self) -> RoundShape:
        return round_shape(self._local.model, self._local.options.num_workers)

    def collect(self, shape: RoundShape) -> MultiAgentBatch:
        return self._local.collect(shape)

    def sample_beside(self, updates: Callable[[], None], shape: RoundShape) -> None:
        """Runs a round's `updates`. A source that can samples the next round meanwhile."""
        updates()

    def prepare_evaluation(self, options: WorkerOptions) -> None:
        """Opens the envs before training, so that a bad one costs no epoch."""
        local = self._local
        self._evaluator = RolloutWorker(
            local.model,
            replace(options, in_evaluation=True),
            self._callbacks,
            local.config,
            MetricsStore(),
            local.model.run_state.streams,
            beside=local,
        )
        self.evaluators = WorkerGroup(self._evaluator)

    def evaluate(self, metrics: MetricsStore, trial: Trial) -> None:
        assert self._evaluator is not None
        self._evaluator.evaluate(metrics, trial)

    def map_over_model[Result](
        self, function: Callable[..., Result], items: Iterable[object]
    ) -> Iterator[Result]:
        """`function(model, item)` for each item, in order."""
        return (function(self._local.model, item) for item in items)

    def start_afresh(self) -> None:
        """After a restore: drops the episodes in progress."""
        self._local.forget_episodes()

    def stop(self) -> None:
        try:
            self._local.stop()
        finally:
            if self._evaluator is not None:
                self._evaluator.stop()

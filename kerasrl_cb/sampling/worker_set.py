"""`WorkerSet`: a run's workers, when they are all in this process."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from kerasrl_cb.callbacks.metrics import MetricsStore
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.sampling.options import WorkerOptions
from kerasrl_cb.sampling.protocols import PolicyHolder
from kerasrl_cb.sampling.worker import RolloutWorker, round_shape

_Result = TypeVar("_Result")


class WorkerSet:
    """What hooks reach as `algorithm.workers` and `algorithm.env_runner_group`."""

    def __init__(
        self,
        model: PolicyHolder,
        options: WorkerOptions,
        callbacks: Sequence[object],
        config: Mapping[str, object],
        metrics: MetricsStore,
    ) -> None:
        self._local = RolloutWorker(
            model, options, callbacks, config, metrics, model.run_state.streams
        )
        self._evaluator: RolloutWorker | None = None
        self._callbacks = callbacks

    @property
    def num_envs(self) -> int:
        return self._local.base_env.num_envs if self._local.base_env else 0

    def num_healthy_workers(self) -> int:
        """Remote workers that are alive."""
        return 0

    def local_worker(self) -> RolloutWorker:
        return self._local

    def foreach_worker(self, function: Callable[[RolloutWorker], _Result]) -> list[_Result]:
        """The local worker's result first, then each remote worker's."""
        return [function(self._local)]

    def foreach_env_runner(self, function: Callable[[RolloutWorker], _Result]) -> list[_Result]:
        return self.foreach_worker(function)

    def foreach_env(self, function: Callable[[Any], _Result]) -> list[list[_Result]]:
        """A list of results per worker."""
        return self.foreach_worker(lambda worker: worker.foreach_env(function))

    def foreach_policy(self, function: Callable[[Any, str], _Result]) -> list[_Result]:
        results = self.foreach_worker(lambda worker: worker.foreach_policy(function))
        return [result for own in results for result in own]

    def sync_weights(self, policies: Sequence[str] | None = None) -> None:
        """Sends the weights to remote workers now. Each round begins with that anyway."""

    def round_shape(self) -> tuple[int, bool]:
        return round_shape(self._local.model, self._local.options.num_workers)

    def collect(self, length: int, complete_episodes: bool) -> MultiAgentBatch:
        return self._local.collect(length, complete_episodes)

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

    def evaluate(
        self, metrics: MetricsStore, num_episodes: int, explore: bool, records: bool
    ) -> None:
        assert self._evaluator is not None
        self._evaluator.evaluate(metrics, num_episodes, explore, records)

    def map_over_model(
        self, function: Callable[..., _Result], items: Iterable[object]
    ) -> Iterator[_Result]:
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

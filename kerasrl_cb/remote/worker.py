"""What runs in a Ray actor: the same `RolloutWorker`, on copies of the model and callbacks."""

import copy
import pickle
import sys
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import gymnasium as gym

from kerasrl_cb.callbacks.binding import Hooks, label_of
from kerasrl_cb.callbacks.hooks import WORKER_HOOKS
from kerasrl_cb.callbacks.keras_bridge import release_resources
from kerasrl_cb.callbacks.metrics import MetricsStore
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.remote.replicas import Findings, Mirror, ReplicatedModel, Update, packed
from kerasrl_cb.sampling.options import RoundShape, Trial, WorkerOptions
from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.sampling.worker import RolloutWorker
from kerasrl_cb.utils.random import RandomStreams


def packed_options(options: WorkerOptions) -> bytes:
    """With an id goes its spec, since the program may have registered it."""
    spec = gym.registry.get(options.env) if isinstance(options.env, str) else None
    packed(options.env_config, "`env_config`")
    return packed((options, spec), f"The env {options.env!r:.100}")


def _unpacked_options(data: bytes) -> WorkerOptions:
    options, spec = pickle.loads(data)
    if spec is not None:
        gym.registry[spec.id] = spec
    return options


def packed_callbacks(callbacks: Sequence[object]) -> list[bytes]:
    """Only those with a hook that runs on workers, and without the model that they were given."""
    sent = []
    for callback in callbacks:
        if Hooks([callback], WORKER_HOOKS):
            duplicate = copy.copy(callback)
            if hasattr(duplicate, "set_model"):
                duplicate.set_model(None)
            sent.append(packed(duplicate, label_of(callback).replace("the", "The", 1)))
    return sent


class Setup(NamedTuple):
    """Packed, so that the worker can set its import path before it unpacks the user's classes."""

    import_path: list[str]
    blueprint: bytes
    options: bytes
    callbacks: list[bytes]
    config: bytes


class Reply(NamedTuple):
    result: Any
    metrics: Any
    findings: dict[str, Findings]
    stops_training: bool


class RemoteWorker:
    def open(self, setup: Setup, update: Update, index: int, seed: int, recreated: bool) -> Reply:
        sys.path += [entry for entry in setup.import_path if entry not in sys.path]
        self.model: ReplicatedModel = pickle.loads(setup.blueprint)()
        self._mirror = Mirror(self.model)
        self._mirror.follow(update)
        self.callbacks = list(map(pickle.loads, setup.callbacks))
        for callback in self.callbacks:
            if hasattr(callback, "set_model"):
                callback.set_model(self.model)
        self.streams = RandomStreams(seed)
        self._make: Callable[..., RolloutWorker] = lambda options, beside=None: RolloutWorker(
            self.model,
            options,
            self.callbacks,
            RunConfig(self.model, pickle.loads(setup.config)),
            MetricsStore(keeps_journal=True),
            self.streams,
            index,
            recreated,
            beside,
        )
        self.worker = self._make(_unpacked_options(setup.options))
        self.evaluator: RolloutWorker | None = None
        return self._reply(self.worker.num_envs)

    def _reply(self, result: object) -> Reply:
        stops, self.model.stop_training = self.model.stop_training, False
        return Reply(result, self.worker.metrics_store.drain(), self._mirror.findings(), stops)

    def run(self, update: Update, task: Callable[..., object], *arguments: object) -> Reply:
        self._mirror.follow(update)
        return self._reply(task(self, *arguments))

    def collect(self, shape: RoundShape) -> MultiAgentBatch:
        return self.worker.collect(shape)

    def open_evaluator(self, options: bytes) -> RolloutWorker:
        if self.evaluator is None:
            self.evaluator = self._make(
                replace(_unpacked_options(options), in_evaluation=True), self.worker
            )
        return self.evaluator

    def check_evaluator(self, options: bytes) -> None:
        self.open_evaluator(options)

    def evaluate(self, options: bytes, trial: Trial) -> object:
        store = MetricsStore(keeps_journal=True)
        self.open_evaluator(options).evaluate(store, trial)
        return store.drain()

    def call_with_worker(
        self, function: bytes, ids: Collection[int] | None, options: bytes | None
    ) -> list[object]:
        """The result in a list, which is empty if this worker is not among `ids`."""
        worker = self.worker if options is None else self.open_evaluator(options)
        return [pickle.loads(function)(worker)] if ids is None or worker.worker_index in ids else []

    def call_with_model(self, function: Callable[..., object], item: object) -> object:
        return function(self.model, item)

    def start_afresh(self, seed: int) -> None:
        self.streams.reseed(seed)
        self.worker.forget_episodes()

    def stop(self) -> None:
        release_resources(self.callbacks)
        for worker in filter(None, (self.worker, self.evaluator)):
            worker.stop()

"""`RayWorkerSet`: rollout workers as Ray actors, replaced when they die or hang."""

import contextlib
import functools
import itertools
import sys
import warnings
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

from kerasrl_cb.callbacks.metrics import MetricsStore
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.remote.cluster import Cluster
from kerasrl_cb.remote.replicas import Mirror, ReplicatedModel, packed
from kerasrl_cb.remote.worker import (
    RemoteWorker,
    Reply,
    Setup,
    packed_callbacks,
    packed_options,
)
from kerasrl_cb.sampling.options import RoundShape, Trial, WorkerOptions
from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.sampling.worker import RolloutWorker
from kerasrl_cb.sampling.worker_aliases import WorkerGroup
from kerasrl_cb.sampling.worker_set import WorkerSet

MAX_FAILURES_IN_A_ROW = 3
# Importing TensorFlow, and a first task's tracing, are not the env's slowness.
_SECONDS_TO_START, _SECONDS_TO_TRACE = 120.0, 15.0
_SECONDS_TO_STOP = 3.0


class RayWorkerSet(WorkerSet):
    """Results are joined in the order of the workers, so that a seed reproduces."""

    def __init__(
        self,
        model: ReplicatedModel,
        options: WorkerOptions,
        callbacks: Sequence[object],
        config: RunConfig,
        metrics: MetricsStore,
        timeout_s: float,
        on_recreated: Callable[[list[int], str], None],
    ) -> None:
        super().__init__(model, replace(options, env=None), callbacks, config, metrics)
        self._model, self._metrics = model, metrics
        self._timeout_s, self._on_recreated = timeout_s, on_recreated
        self._seeds = "evaluation workers" if options.env is None else "workers"
        shown = {
            k: v
            for k, v in config.items()
            if k not in (*model.config, "validation_env", "validation_data")
        }
        self._setup = Setup(
            list(sys.path),
            packed(model.persistence.blueprint(), "The policy"),
            packed_options(options),
            packed_callbacks(callbacks),
            packed(shown, "A setting"),
        )
        self._mirror = Mirror(model)
        # What cannot be sent is refused before Ray starts.
        self._mirror.update()
        self._indices = list(range(1, options.num_workers + 1))
        self._actors: dict[int, Any] = {}
        self._envs_per_worker = 0
        self._warmed_up: set[tuple[int, object]] = set()
        self._failures: dict[int, list[Exception]] = {index: [] for index in self._indices}
        self._cluster = Cluster(options.num_workers)
        self._ray = self._cluster.ray
        try:
            self._start(self._indices, recreated=False)
        except BaseException:
            self.stop()
            raise

    @property
    def num_envs(self) -> int:
        return self._envs_per_worker * len(self._indices)

    def _healthy_ids(self) -> list[int]:
        return sorted(self._actors)

    def _update(self) -> object:
        """Weights, normalisers and schedules, put in the object store once for all workers."""
        return self._ray.put(self._mirror.update())

    def _start(self, indices: list[int], *, recreated: bool) -> None:
        while indices:
            update, pending = self._update(), {}
            for index in indices:
                self._actors[index] = actor = self._cluster.start_actor(RemoteWorker)
                seed = self._model.run_state.streams.draw_seed(self._seeds)
                pending[index] = actor.open.remote(self._setup, update, index, seed, recreated)
            opened = self._gather(pending, max(self._timeout_s, _SECONDS_TO_START))
            self._envs_per_worker = next(iter(opened.values()), self._envs_per_worker)
            indices = [index for index in indices if index not in opened]

    def _gather(self, pending: dict[int, Any], timeout_s: float) -> dict[int, Any]:
        """The results of the workers that answered. An error in the user's code is raised."""
        ray, results = self._ray, {}
        ready, _ = ray.wait(list(pending.values()), num_returns=len(pending), timeout=timeout_s)
        for index, reference in pending.items():
            if reference not in ready:
                self._note_failure(
                    index, TimeoutError(f"No answer within worker_timeout_s={self._timeout_s:g}.")
                )
                continue
            try:
                reply: Reply = ray.get(reference)
            except ray.exceptions.RayTaskError:
                raise
            except ray.exceptions.RayError as error:
                self._note_failure(index, error)
                continue
            self._metrics.absorb(reply.metrics)
            self._mirror.take_findings(reply.findings)
            if reply.stops_training:
                self._model.stop_training = True
            results[index] = reply.result
        return results

    def _time_allowed(self, task: object, indices: Iterable[int]) -> float:
        is_first = any((index, task) not in self._warmed_up for index in indices)
        return self._timeout_s + is_first * _SECONDS_TO_TRACE

    def _note_success(self, index: int, task: object) -> None:
        self._warmed_up.add((index, task))
        if task is not RemoteWorker.call_with_worker:
            self._failures[index].clear()

    def _note_failure(self, index: int, cause: Exception) -> None:
        self._ray.kill(self._actors.pop(index))
        self._warmed_up = {key for key in self._warmed_up if key[0] != index}
        failures = self._failures[index]
        failures.append(cause)
        if len(failures) >= MAX_FAILURES_IN_A_ROW:
            raise RuntimeError(
                f"Worker {index} failed {len(failures)} times in a row. "
                f"The first cause: {failures[0]}"
            ) from failures[0]

    def _replace_missing(self, purpose: str, *, just_failed: bool) -> None:
        """Without room for a worker, the run goes on with the others until there is."""
        missing = [index for index in self._indices if index not in self._actors]
        while missing and not self._cluster.has_room(len(missing), wait=just_failed):
            index = missing.pop()
            if not missing and not self._actors:
                cause = self._failures[index][0]
                raise RuntimeError(
                    f"No worker is left, and the cluster has no free CPU. The first cause: {cause}"
                ) from cause
            if just_failed:
                warnings.warn(
                    f"The cluster has no free CPU to replace worker {index} yet.", stacklevel=2
                )
        if missing:
            self._start(missing, recreated=True)
            self._on_recreated(missing, purpose)

    def _run(
        self,
        task: Callable[..., object],
        jobs: Sequence[tuple[object, ...]],
        purpose: str = "training",
    ) -> list[Any]:
        """Job i goes to the i-th healthy worker. A failed worker's job is done again."""
        results: dict[int, Any] = {}
        while waiting := [number for number in range(len(jobs)) if number not in results]:
            update, healthy = self._update(), sorted(self._actors)
            # Filled backwards, so that of two jobs for one worker the earlier goes first.
            assigned = {healthy[number % len(healthy)]: number for number in reversed(waiting)}
            pending = {
                i: self._actors[i].run.remote(update, task, *jobs[assigned[i]])
                for i in sorted(assigned)
            }
            answers = self._gather(pending, self._time_allowed(task, pending))
            for index, answer in answers.items():
                results[assigned[index]] = answer
                self._note_success(index, task)
            if len(answers) < len(pending):
                self._replace_missing(purpose, just_failed=True)
        return [results[number] for number in range(len(jobs))]

    def _run_on_each(
        self, task: Callable[..., object], *arguments: object, purpose: str = "training"
    ) -> list[Any]:
        return self._run(task, [arguments] * len(self._actors), purpose)

    def collect(self, shape: RoundShape) -> MultiAgentBatch:
        self._replace_missing("training", just_failed=False)
        share = shape._replace(most_steps=shape.most_steps / len(self._actors))
        return MultiAgentBatch.concat_samples(self._run_on_each(RemoteWorker.collect, share))

    def _call_on_remote(
        self,
        function: Callable[[RolloutWorker], object],
        ids: Collection[int] | None,
        options: bytes | None = None,
    ) -> list[Any]:
        """On the evaluators that have these `options`, or else on the workers that sample."""
        sent = packed(function, "The function")
        replies = self._run_on_each(RemoteWorker.call_with_worker, sent, ids, options)
        return [result for results in replies for result in results]

    def prepare_evaluation(self, options: WorkerOptions) -> None:
        self._evaluation = packed_options(options)
        self._run_on_each(RemoteWorker.check_evaluator, self._evaluation, purpose="evaluation")
        call = functools.partial(self._call_on_remote, options=self._evaluation)
        self.evaluators = WorkerGroup(None, call, self._healthy_ids)

    def evaluate(self, metrics: MetricsStore, trial: Trial) -> None:
        count = len(self._actors)
        bounds = sorted({-(-trial.num_episodes * number // count) for number in range(count + 1)})
        jobs = [(self._evaluation, trial.part(*pair)) for pair in itertools.pairwise(bounds)]
        for report in self._run(RemoteWorker.evaluate, jobs, "evaluation"):
            metrics.absorb(report)

    def map_over_model[Result](
        self, function: Callable[..., Result], items: Iterable[object]
    ) -> Iterator[Result]:
        remaining = iter(items)
        while jobs := [(function, item) for item in itertools.islice(remaining, len(self._actors))]:
            yield from self._run(RemoteWorker.call_with_model, jobs, "offline")

    def start_afresh(self) -> None:
        seeds = [(self._model.run_state.streams.draw_seed(self._seeds),) for _ in self._actors]
        self._run(RemoteWorker.start_afresh, seeds)

    def stop(self) -> None:
        actors, self._actors = list(self._actors.values()), {}
        with contextlib.ExitStack() as stack:
            stack.callback(self._cluster.leave)
            for actor in actors:
                stack.callback(self._ray.kill, actor)
            if stopping := [actor.stop.remote() for actor in actors]:
                self._ray.wait(stopping, num_returns=len(stopping), timeout=_SECONDS_TO_STOP)

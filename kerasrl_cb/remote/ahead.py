"""`AheadWorkerSet`: Ray workers that sample on while the learner takes what is ready."""

import math
import statistics
import time
from collections.abc import Iterable
from typing import Any, NamedTuple

from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.remote.worker import RemoteWorker
from kerasrl_cb.remote.workers import RayWorkerSet
from kerasrl_cb.sampling.options import RoundShape

# A finished fragment may still have to come from another machine.
_SECONDS_TO_FETCH = 5.0


class _Job(NamedTuple):
    """A fragment that was asked for after `rounds` rounds of learning."""

    reference: object
    rounds: int
    deadline: float


class AheadWorkerSet(RayWorkerSet):
    """A round is as many fragments as there are workers, from whichever are first.

    A worker has one fragment under way, and waits when it is done, so memory stays flat.
    """

    def __init__(self, *arguments: Any) -> None:
        self._jobs: dict[int, _Job] = {}
        self._rounds = 0
        super().__init__(*arguments)

    def _note_failure(self, index: int, cause: Exception) -> None:
        self._jobs.pop(index, None)
        super()._note_failure(index, cause)

    def _time_allowed(self, task: object, indices: Iterable[int]) -> float:
        """Any other task first waits for the fragment under way."""
        return super()._time_allowed(task, indices) * (1 if task is RemoteWorker.collect else 2)

    def _give_jobs(self, update: object, shape: RoundShape, taken: int) -> None:
        size = shape.length * self._envs_per_worker
        for index in sorted(self._actors.keys() - self._jobs.keys()):
            if taken + size * (len(self._jobs) + 1) <= shape.most_steps:
                share = shape._replace(most_steps=size if shape.most_steps < math.inf else math.inf)
                reference = self._actors[index].run.remote(update, RemoteWorker.collect, share)
                deadline = time.monotonic() + self._time_allowed(RemoteWorker.collect, [index])
                self._jobs[index] = _Job(reference, self._rounds, deadline)

    def _next_fragment(self) -> tuple[_Job, MultiAgentBatch | None]:
        """The oldest that is ready, or None from a worker that has failed."""
        jobs = dict(sorted(self._jobs.items(), key=lambda item: item[1].rounds))
        references = [job.reference for job in jobs.values()]
        index = min(jobs, key=lambda index: jobs[index].deadline)
        if (seconds := jobs[index].deadline - time.monotonic()) > 0:
            ready, _ = self._ray.wait(references, timeout=seconds)
            index = next((i for i, job in jobs.items() if job.reference in ready), index)
        job = self._jobs.pop(index)
        if (samples := self._gather({index: job.reference}, _SECONDS_TO_FETCH).get(index)) is None:
            self._replace_missing("training", just_failed=True)
        else:
            self._note_success(index, RemoteWorker.collect)
        return job, samples

    def collect(self, shape: RoundShape) -> MultiAgentBatch:
        self._replace_missing("training", just_failed=False)
        update, fragments, lags = self._update(), list[MultiAgentBatch](), []
        while True:
            if shape.max_lag:
                self._give_jobs(update, shape, sum(samples.count for samples in fragments))
            if len(fragments) >= len(self._actors) or not self._jobs:
                break
            job, samples = self._next_fragment()
            if samples is not None and self._rounds - job.rounds > shape.max_lag:
                self.num_dropped_steps += samples.count
            elif samples is not None:
                fragments.append(samples)
                lags.append(self._rounds - job.rounds)
        self._rounds += 1
        self.lag = statistics.fmean(lags or [0])
        # Without any, the workers take turns with the learner, or less than a fragment is left.
        return MultiAgentBatch.concat_samples(fragments) if fragments else super().collect(shape)

    def start_afresh(self) -> None:
        self._jobs.clear()
        super().start_afresh()

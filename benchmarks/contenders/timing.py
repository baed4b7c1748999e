"""The clock that every library is timed by."""

import json
import sys
import time
from collections.abc import Callable

from benchmarks.workloads import LEARNING_STARTS, WORKLOADS, Workload

WARM_UP_SECONDS = 2.0


class Stopwatch:
    """Is told of each finished round. It starts once compiling is over and the caches are warm."""

    def __init__(self, workload: Workload, seconds: float) -> None:
        self._seconds = seconds
        self._compiled_after = LEARNING_STARTS + workload.warm_up_rounds * workload.steps_per_round
        self._warm_at: float | None = None
        self._start: tuple[float, int] | None = None
        self.steps_per_second = 0.0

    def is_done(self, steps: int) -> bool:
        now = time.perf_counter()
        if self._warm_at is None:
            self._warm_at = now + WARM_UP_SECONDS if steps >= self._compiled_after else None
        elif self._start is None:
            self._start = (now, steps) if now >= self._warm_at else None
        elif now - self._start[0] >= self._seconds:
            self.steps_per_second = (steps - self._start[1]) / (now - self._start[0])
        return self.steps_per_second > 0


def main(run: Callable[[Workload, Stopwatch, int], None]) -> None:
    """Arguments: workload, seconds, threads."""
    workload = WORKLOADS[sys.argv[1]]
    stopwatch = Stopwatch(workload, float(sys.argv[2]))
    run(workload, stopwatch, int(sys.argv[3]))
    print(json.dumps(stopwatch.steps_per_second))

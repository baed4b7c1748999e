"""The clock that every library is timed by."""

import sys
import time
from collections.abc import Callable

from benchmarks.workloads import LEARNING_STARTS, WORKLOADS, Workload

# Starts the lines that are meant for `benchmarks.speed`, among a library's own.
MARK = "steps a second: "
WARM_UP_SECONDS = 0.5


class Stopwatch:
    """Is told of each finished round, and waits in that call for its library's next turn.

    It first waits when compiling is over. A line of input starts a turn, and their end stops it.
    """

    def __init__(self, workload: Workload, seconds: float) -> None:
        self._seconds = seconds
        self._compiled_after = LEARNING_STARTS + workload.warm_up_rounds * workload.steps_per_round
        self._warm_at: float | None = None
        self._start: tuple[float, int] | None = None
        self._is_done = False

    def is_done(self, steps: int) -> bool:
        now = time.perf_counter()
        if self._warm_at is None:
            if steps >= self._compiled_after:
                self._report_and_wait(0.0)
        elif self._start is None:
            self._start = (now, steps) if now >= self._warm_at else None
        elif now - self._start[0] >= self._seconds:
            self._report_and_wait((steps - self._start[1]) / (now - self._start[0]))
        return self._is_done

    def _report_and_wait(self, speed: float) -> None:
        print(f"\n{MARK}{speed}", flush=True)
        self._is_done = not sys.stdin.readline()
        self._warm_at, self._start = time.perf_counter() + WARM_UP_SECONDS, None


def main(run: Callable[[Workload, Stopwatch, int], None]) -> None:
    """Arguments: workload, seconds, threads."""
    workload = WORKLOADS[sys.argv[1]]
    run(workload, Stopwatch(workload, float(sys.argv[2])), int(sys.argv[3]))

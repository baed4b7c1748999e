"""SBX: Stable-Baselines3's interface on JAX."""

import os

from benchmarks.contenders.timing import Stopwatch, main
from benchmarks.workloads import Workload


def run(workload: Workload, stopwatch: Stopwatch, threads: int) -> None:
    # JAX sizes its thread pools, as it loads, by the cores that the process may use.
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:threads])
    import sbx

    from benchmarks.contenders.sb3 import learn

    learn(sbx, workload, stopwatch)


if __name__ == "__main__":
    main(run)

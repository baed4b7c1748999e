"""Times each workload beside its peers, and writes a table and a chart.

python -m benchmarks.speed [WORKLOAD ...]
"""

import argparse
import contextlib
import functools
import operator
import os
import statistics
import subprocess
from collections.abc import Callable
from typing import Any

from benchmarks.contenders.timing import MARK
from benchmarks.harness import OUTPUTS, Results, module_call, write_table
from benchmarks.workloads import WORKLOADS

type Turn = Callable[[], float]
PEERS = {"sb3": "SB3", "sbx": "SBX", "rllib": "RLlib", "rejax": "rejax"}


class Contender:
    """A library's process, which trains only while it warms up and in its turns."""

    def __init__(self, library: str, workload: str, seconds: float, threads: int) -> None:
        self._name = f"{workload}: {library} with {threads} threads"
        module = f"benchmarks.contenders.{library}"
        call = module_call(module, workload, seconds, threads, peer=library in PEERS)
        self.process = subprocess.Popen(**call, stdin=subprocess.PIPE, stderr=subprocess.STDOUT)

    def next_speed(self) -> float:
        others = []
        for line in self.process.stdout:
            if line.startswith(MARK):
                return float(line.removeprefix(MARK))
            others.append(line)
        raise RuntimeError(f"{self._name} failed:\n{''.join(others)[-3000:]}")

    def take_turn(self) -> float:
        print(file=self.process.stdin, flush=True)
        speed = self.next_speed()
        print(f"{self._name}, {speed:,.0f} steps/s", flush=True)
        return speed


def turn_alone(library: str, workload: str, seconds: float, threads: int) -> float:
    entry = Contender(library, workload, seconds, threads)
    try:
        entry.next_speed()
        return entry.take_turn()
    finally:
        entry.process.communicate()


def turn_taker(stack: contextlib.ExitStack, library: str, workload: str, *options: Any) -> Turn:
    if WORKLOADS[workload].algorithm == "APPO":
        # RLlib's keeps a core busy while it waits, so no process may outlive its turn.
        return functools.partial(turn_alone, library, workload, *options)
    entry = Contender(library, workload, *options)
    stack.callback(entry.process.communicate)
    entry.next_speed()
    return entry.take_turn


def measure(workload: str, repeats: int, seconds: float) -> list[dict[str, float]]:
    """The libraries take turns. One more turn first finds each peer's better number of threads."""
    cores = os.process_cpu_count() or 1
    with contextlib.ExitStack() as stack:
        best = {"ours": turn_taker(stack, "ours", workload, seconds, cores)}
        for peer in WORKLOADS[workload].peers:
            takers = [turn_taker(stack, peer, workload, seconds, count) for count in {1, cores}]
            best[peer] = max(takers, key=operator.call)
        return [{name: take() for name, take in best.items()} for _ in range(repeats)]


def ratios(turns: list[dict[str, float]]) -> list[float]:
    return [turn["ours"] / max(v for k, v in turn.items() if k != "ours") for turn in turns]


def report(results: Results) -> None:
    from matplotlib.figure import Figure

    names = [name for name in WORKLOADS if name in results]
    medians = [statistics.median(ratios(results[name])) for name in names]
    rows = []
    for name, median in zip(names, medians, strict=True):
        turns, own = results[name], ratios(results[name])
        speeds = [
            f"{statistics.median(turn[library] for turn in turns):,.0f}"
            if library in turns[0]
            else ""
            for library in ("ours", *PEERS)
        ]
        spread = f"{min(own):.2f}–{max(own):.2f}" if len(own) > 1 else ""
        rows.append([name, *speeds, f"**{median:.2f}×**", spread])
    write_table("speed", ["Workload", "kerasrl_cb", *PEERS.values(), "Ratio", "Range"], rows)

    figure = Figure(figsize=(7.5, 0.4 * len(names) + 1), layout="constrained")
    axis = figure.add_subplot(xlabel="steps per second, as a multiple of the fastest peer's")
    axis.bar_label(axis.barh(names, medians, height=0.6), fmt="{:.1f}×", padding=4)
    axis.axvline(1, color="gray", linewidth=1)
    axis.margins(x=0.1)
    axis.invert_yaxis()
    figure.savefig(OUTPUTS / "speed.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=2.0, help="the least, per turn")
    options = parser.parse_args()
    results = Results("speed")
    for workload in options.workloads or WORKLOADS:
        results[workload] = measure(workload, options.repeats, options.seconds)
    report(results)


if __name__ == "__main__":
    main()

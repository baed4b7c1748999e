"""Times each workload beside its peers, and writes a table and a chart.

python -m benchmarks.speed [WORKLOAD ...]
"""

import argparse
import os
import statistics

from benchmarks.harness import OUTPUTS, Results, run_module, write_table
from benchmarks.workloads import WORKLOADS

PEERS = {"sb3": "SB3", "sbx": "SBX", "rllib": "RLlib", "rejax": "rejax"}


def time_once(library: str, workload: str, seconds: float, threads: int) -> float:
    module = f"benchmarks.contenders.{library}"
    speed = run_module(module, workload, seconds, threads, peer=library in PEERS)
    print(f"{workload}: {library} with {threads} threads, {speed:,.0f} steps/s", flush=True)
    return speed


def measure(workload: str, repeats: int, seconds: float) -> list[dict[str, float]]:
    """The libraries take turns. The first turn finds each peer's better number of threads."""
    cores = os.process_cpu_count() or 1
    options = dict.fromkeys(WORKLOADS[workload].peers, sorted({1, cores}))
    turns = []
    for _ in range(repeats):
        turn = {"ours": time_once("ours", workload, seconds, cores)}
        for peer, choices in options.items():
            turn[peer], best = max((time_once(peer, workload, seconds, n), n) for n in choices)
            options[peer] = [best]
        turns.append(turn)
    return turns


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
        rows.append([name, *speeds, f"**{median:.2f}×**", spread, f"{WORKLOADS[name].target}×"])
    write_table(
        "speed", ["Workload", "kerasrl_cb", *PEERS.values(), "Ratio", "Range", "Target"], rows
    )

    figure = Figure(figsize=(7.5, 0.4 * len(names) + 1), layout="constrained")
    axis = figure.add_subplot(xlabel="steps per second, as a multiple of the fastest peer's")
    axis.barh(names, medians, height=0.6)
    for name, median in zip(names, medians, strict=True):
        axis.text(max(median, WORKLOADS[name].target) + 0.3, name, f"{median:.1f}×", va="center")
    axis.scatter(
        [WORKLOADS[n].target for n in names], names, marker="|", s=300, c="k", label="target"
    )
    axis.axvline(1, color="gray", linewidth=1)
    axis.margins(x=0.1)
    axis.invert_yaxis()
    axis.legend(loc="center right", markerscale=0.6)
    figure.savefig(OUTPUTS / "speed.png", dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("workloads", nargs="*", help=f"default: all of {', '.join(WORKLOADS)}")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--seconds", type=float, default=4.0, help="timed, per run, after warm-up")
    options = parser.parse_args()
    results = Results("speed")
    for workload in options.workloads or WORKLOADS:
        results[workload] = measure(workload, options.repeats, options.seconds)
    report(results)


if __name__ == "__main__":
    main()

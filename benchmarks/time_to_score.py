"""Seconds of training until the greedy return holds a score, beside the peers. One core a run.

python -m benchmarks.time_to_score [RACE ...]
"""

import argparse
import math
import os
import queue
import statistics

from benchmarks.harness import ONE_THREAD, Results, on_all_cores, run_module, write_table
from benchmarks.learning_tasks import FIRST_SEED
from benchmarks.races import RACES

SEEDS = range(FIRST_SEED, FIRST_SEED + 3)
MOST_SECONDS = 600.0


def shown(times: list[float]) -> str:
    return "; ".join("over" if math.isinf(time) else f"{time:.1f}" for time in times)


def row_of(results: Results, name: str, core: int) -> list[str]:
    """The peer's entry that is best on the first seed runs on all. None runs past the target."""
    race = RACES[name]

    def seconds(entry: str, seed: int, limit: float) -> float:
        if (key := f"{name} {entry} {seed}") not in results:
            arguments = name, entry, seed, limit, core
            results[key] = run_module(
                "benchmarks.race_run", *arguments, peer=entry != "ours", variables=ONE_THREAD
            )
            print(key, results[key], flush=True)
        return results[key]["seconds"] if results[key] else math.inf

    ours = [seconds("ours", seed, MOST_SECONDS) for seed in SEEDS]
    limit = min(MOST_SECONDS, race.target * statistics.median(ours))
    firsts: dict[str, float] = {}
    for entry in race.peers:
        firsts[entry] = seconds(entry, FIRST_SEED, min([limit, *firsts.values()]))
    winner = min(firsts, key=firsts.__getitem__)
    theirs = [seconds(winner, seed, limit) for seed in SEEDS]
    median = statistics.median(theirs)
    ratio = f"{'over ' * math.isinf(median)}{min(median, limit) / statistics.median(ours):.1f}×"
    score = f"{race.score:,}".replace("-", "−")
    return [race.policy, race.env, score, shown(ours), winner, shown(theirs), f"**{ratio}**"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=f"default: all of {', '.join(RACES)}")
    parser.add_argument("--resume", action="store_true", help="keep the runs already measured")
    options, results = parser.parse_args(), Results("time-to-score")
    names = options.races or list(RACES)
    for key in [] if options.resume else [key for key in results if key.split()[0] in names]:
        del results[key]
    rows, free_cores = {}, queue.SimpleQueue()
    for core in os.sched_getaffinity(0):
        free_cores.put(core)

    def run(name: str) -> None:
        rows[name] = row_of(results, name, core := free_cores.get())
        free_cores.put(core)

    on_all_cores(run, [(name,) for name in names])
    header = ["Policy", "Env", "Score", "Ours, s", "Best peer", "Its s", "Ratio"]
    write_table("time-to-score", header, [rows[name] for name in names])


if __name__ == "__main__":
    main()

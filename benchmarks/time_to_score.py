"""Seconds of training until the greedy return holds a score, beside the peers. One run at a time.

python -m benchmarks.time_to_score [RACE ...]
"""

import argparse
import math
import statistics

from benchmarks.harness import Results, run_module, write_table
from benchmarks.learning_tasks import FIRST_SEED
from benchmarks.races import RACES

SEEDS = range(FIRST_SEED, FIRST_SEED + 3)
MOST_SECONDS = 300.0


def seconds_of(results: Results, name: str, entry: str, limit: float) -> list[float]:
    """Each seed's time, or infinity past `limit`. Two of those settle the median."""
    times: list[float] = []
    for seed in SEEDS:
        if (key := f"{name} {entry} {seed}") not in results:
            if times.count(math.inf) == 2:
                break
            arguments = name, entry, seed, limit
            results[key] = run_module("benchmarks.race_run", *arguments, peer=entry != "ours")
            print(key, results[key], flush=True)
        times.append(results[key]["seconds"] if results[key] else math.inf)
    return times


def shown(times: list[float]) -> str:
    return "; ".join("over" if math.isinf(time) else f"{time:.1f}" for time in times)


def row_of(results: Results, name: str) -> list[str]:
    """A peer's entry is stopped when it is too late to be the best."""
    race = RACES[name]
    ours = seconds_of(results, name, "ours", MOST_SECONDS)
    winner, best, times = "none", min(MOST_SECONDS, 4 * statistics.median(ours)), [math.inf]
    for entry in race.peers:
        theirs = seconds_of(results, name, entry, best)
        if statistics.median(theirs) < best:
            winner, best, times = entry, statistics.median(theirs), theirs
    ratio = f"{'over ' * (winner == 'none')}{best / statistics.median(ours):.1f}×"
    score = f"{race.score:,}".replace("-", "−")
    figures = [shown(ours), winner, shown(times), f"**{ratio}**", f"{race.target:g}×"]
    return [race.policy, race.env, score, *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("races", nargs="*", help=f"default: all of {', '.join(RACES)}")
    parser.add_argument("--resume", action="store_true", help="keep the runs already measured")
    options, results = parser.parse_args(), Results("time-to-score")
    names = options.races or list(RACES)
    for key in [] if options.resume else [key for key in results if key.split()[0] in names]:
        del results[key]
    header = ["Policy", "Env", "Score", "Ours, s", "Best peer", "Its s", "Ratio", "Target"]
    write_table("time-to-score", header, [row_of(results, name) for name in names])


if __name__ == "__main__":
    main()

"""Offline RL beside d3rlpy on the same logs, and fitted Q evaluation beside the truth.

python -m benchmarks.offline [scores] [speed] [estimates] [table]
"""

import argparse
import statistics
import time
import tracemalloc

import numpy as np

from benchmarks.harness import ONE_THREAD, Results, on_all_cores, run_module, write_table
from benchmarks.learning import shown
from benchmarks.learning_tasks import FIRST_SEED
from benchmarks.offline_logs import ENVS, KINDS, LOGS, path_of

UPDATES = 5000
LEARNERS = ("ours BC", "ours IQL", "ours CQL", "d3rlpy IQL", "d3rlpy CQL")
_TILTS = (0.0, 0.5, 0.6, 0.7, 1.0)


def train(learner: str, *arguments: object, variables: dict[str, str] | None = None) -> dict:
    options = {"peer": learner.startswith("d3rlpy"), "suffix": "-offline", "variables": variables}
    return run_module("benchmarks.offline_run", *learner.split(), *arguments, **options)


def scores(results: Results) -> None:
    def seeds(learner: str, env: str) -> range:
        """The peer has no discrete IQL. It, and continuous CQL, are too slow for several seeds."""
        is_slow = learner.startswith("d3rlpy") or (learner, env) == ("ours CQL", ENVS[1])
        count = 0 if (learner, env) == ("d3rlpy IQL", ENVS[0]) else 1 if is_slow else 3
        return range(FIRST_SEED, FIRST_SEED + count)

    def run(learner: str, env: str, kind: str, seed: int) -> None:
        if (key := f"{learner} {env} {kind} {seed}") not in results:
            results[key] = train(learner, env, kind, seed, UPDATES, "own", variables=ONE_THREAD)

    logs = [(env, kind) for env in ENVS for kind in KINDS]
    on_all_cores(
        run, [(x, *log, seed) for x in LEARNERS[::-1] for log in logs for seed in seeds(x, log[0])]
    )

    def cell(learner: str, env: str, kind: str) -> str:
        return "; ".join(
            shown(results[f"{learner} {env} {kind} {s}"]["score"]) for s in seeds(learner, env)
        )

    rows = [
        [env, kind, shown(results[env][kind]), *(cell(x, env, kind) for x in LEARNERS)]
        for env, kind in logs
    ]
    write_table("offline-scores", ["Env", "Log", "Its return", *LEARNERS], rows)


def speed(results: Results) -> None:
    rows = []
    for algorithm, env, updates in [
        ("IQL", ENVS[1], 600),
        ("CQL", ENVS[1], 100),
        ("CQL", ENVS[0], 3000),
    ]:
        arguments = env, KINDS[0], 0, updates, "peer's"
        own = train(f"ours {algorithm}", *arguments)["rate"]
        peer = max(
            train(f"d3rlpy {algorithm}", *arguments, variables=x)["rate"]
            for x in (None, ONE_THREAD)
        )
        rows.append([algorithm, env, f"{own:,.0f}", f"{peer:,.0f}", f"**{own / peer:.1f}×**"])
    write_table("offline-speed", ["Policy", "Env", "Updates a second", "d3rlpy's", "Ratio"], rows)


def estimates(results: Results) -> None:
    """From the whole run on CartPole: of an early policy, tilted more and more to one side."""
    import keras

    import kerasrl_cb as rl

    data, rows = dict(np.load(path_of(ENVS[0], KINDS[1]))), []
    for tilt in _TILTS:
        policy = keras.models.load_model(LOGS / f"{ENVS[0]} 02.keras")
        policy.policy_network.head.bias.assign_add([tilt, 0.0])
        lengths = policy.evaluate(ENVS[0], num_episodes=200, seed=0, per_episode=True)[
            "episode_lengths"
        ]
        truth = statistics.fmean(100 * (1 - 0.99**length) for length in lengths)
        found = rl.fitted_q_evaluation(policy, data)
        figures = (truth, *(found[name] for name in ("value", "low", "high")))
        rows.append([f"{tilt:g}", *(f"{x:.1f}" for x in figures), f"{found['stray_chance']:.0%}"])
    write_table(
        "offline-estimates",
        ["Tilt", "True value", "Estimate", "Low", "High", "Stray chance"],
        rows,
    )


def table(results: Results) -> None:
    import pandas as pd

    import kerasrl_cb as rl

    random, count = np.random.default_rng(0), 10_000_000
    order = random.permutation(count)
    frame = pd.DataFrame(
        {name: random.random(count) for name in "abcdr"} | {"id": order // 20, "t": order % 20}
    )
    frame["offer"] = pd.Categorical.from_codes(random.integers(3, size=count), list("xyz"))
    tracemalloc.start()
    started = time.perf_counter()
    rl.load_table(frame, list("abcd"), "offer", "r", "id", time="t")
    seconds, peak = time.perf_counter() - started, tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    ratio = peak / frame.memory_usage(deep=True).sum()
    print(f"{count:,} shuffled rows: {seconds:.1f} s, {ratio:.1f}× their memory")


def main() -> None:
    parts = {part.__name__: part for part in (scores, speed, estimates, table)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", help="default: all")
    names, results = parser.parse_args().parts or parts, Results("offline")
    for env in ENVS:
        if env not in results:
            results[env] = run_module("benchmarks.offline_logs", env, variables=ONE_THREAD)
    for name in names:
        parts[name](results)


if __name__ == "__main__":
    main()

"""Learning results beyond the table of scores: exploration, self-play, teams, cloning, failures.

python -m benchmarks.experiments [NAME ...]
"""

import argparse
import json
import os
import random
import signal
import subprocess
import sys
import tempfile
import time
from typing import Any

from benchmarks.harness import ONE_THREAD, Results, on_all_cores, run_module
from benchmarks.workloads import WORKLOADS, make_env

SPREAD_ROUNDS = 40
KILLS = 20


def mountain_car(seed: int, with_bonus: bool) -> Any:
    from examples import re3

    return re3.main(seed=seed, with_bonus=with_bonus, verbose=0)


def self_play(seed: int) -> Any:
    from examples import self_play

    return self_play.main(seed=seed, verbose=0)


def cloning(seed: int) -> Any:
    from examples import record_clone_finetune

    return record_clone_finetune.main(seed=seed, verbose=0)


def spread(seed: int) -> Any:
    """The mean return of the last 100 training episodes, which is what RLlib reports."""
    from benchmarks.contenders.ours import make_policy

    workload = WORKLOADS["ppo-multi-agent"]
    history = make_policy(workload, seed).fit(
        lambda: make_env(workload),
        epochs=SPREAD_ROUNDS,
        steps_per_epoch=workload.steps_per_round,
        verbose=0,
    )
    return history.history["episode_return_mean"][-1]


def spread_rllib(seed: int) -> Any:
    from benchmarks.contenders.rllib import ppo

    with ppo(WORKLOADS["ppo-multi-agent"], threads=1, seed=seed) as algorithm:
        results = [algorithm.train() for _ in range(SPREAD_ROUNDS)]
    return float(results[-1]["env_runners"]["episode_return_mean"])


def soak(seed: int, algorithm: str = "PPO") -> Any:
    """Kills the worker after each of the first rounds, and goes on to 100,000 steps."""
    import kerasrl_cb as rl

    policy, replaced = getattr(rl, algorithm)(seed=seed), []

    def kill(algorithm: Any) -> None:
        if algorithm.iteration <= KILLS:
            os.kill(algorithm.workers.foreach_worker(lambda _: os.getpid())[1], signal.SIGKILL)

    hooks = {"on_train_result": kill, "on_workers_recreated": lambda: replaced.append(1)}
    policy.fit(
        "CartPole-v1", epochs=48, steps_per_epoch=1, num_workers=1, callbacks=hooks, verbose=0
    )
    score = policy.evaluate("CartPole-v1", num_episodes=50)["episode_return_mean"]
    return {"replaced": len(replaced), "return": score}


DRIVER = """
import sys, keras, kerasrl_cb as rl
policy = rl.APPO(seed=int(sys.argv[2]))
# An epoch begins only once the one before it is saved.
tell = keras.callbacks.LambdaCallback(on_epoch_begin=lambda *_: print(policy.timestep, flush=True))
callbacks = [rl.callbacks.Checkpoint(sys.argv[1]), tell]
policy.fit("CartPole-v1", epochs=10**6, steps_per_epoch=1, callbacks=callbacks, verbose=0)
"""


def driver_soak(seed: int) -> dict[str, Any]:
    """Kills APPO's process at random moments, and counts the starts that are behind a save."""
    generator, saved, lost = random.Random(seed), 0, 0
    with tempfile.TemporaryDirectory() as folder:
        for _ in range(KILLS + 1):
            command = [sys.executable, "-c", DRIVER, folder, str(seed)]
            with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as driver:
                assert driver.stdout is not None
                told = (int(line) for line in driver.stdout if line.strip().isdigit())
                lost += next(told) < saved
                second = next(told)
                time.sleep(generator.uniform(0, 0.5))
                driver.kill()
                saved = max([second, *told])
    return {"lost": lost, "steps": saved}


# By name: the function, and its number of seeds.
EXPERIMENTS = {
    "re3": (lambda seed: mountain_car(seed, with_bonus=True), 5),
    "re3-off": (lambda seed: mountain_car(seed, with_bonus=False), 5),
    "self-play": (self_play, 3),
    "cloning": (cloning, 3),
    "spread": (spread, 3),
    "spread-rllib": (spread_rllib, 3),
    "soak": (soak, 1),
    "soak-appo": (lambda seed: soak(seed, "APPO"), 1),
    "soak-driver": (driver_soak, 1),
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(EXPERIMENTS)}")
    parser.add_argument("--seed", type=int, help="run one seed here, and print its result")
    options = parser.parse_args()
    if options.seed is not None:
        print(json.dumps(EXPERIMENTS[options.names[0]][0](options.seed)))
        return
    results = Results("experiments")

    def run(name: str, seed: int) -> None:
        is_peer = name.endswith("rllib")
        result = run_module(
            "benchmarks.experiments", name, "--seed", seed, peer=is_peer, variables=ONE_THREAD
        )
        results[f"{name} {seed}"] = result
        print(f"{name}, seed {seed}: {result}", flush=True)

    on_all_cores(
        run, [(n, seed) for n in options.names or EXPERIMENTS for seed in range(EXPERIMENTS[n][1])]
    )


if __name__ == "__main__":
    main()

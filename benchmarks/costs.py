"""What callbacks, start-up, prediction, memory and workers cost, each in a new process.

python -m benchmarks.costs [NAME ...]
"""

import argparse
import contextlib
import io
import json
import resource
import statistics
import tempfile
import time
import timeit
from collections.abc import Callable
from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np
import psutil

from benchmarks.harness import Results, run_module
from benchmarks.workloads import WORKLOADS, WaitingCartPole, make_env
from kerasrl_cb.remote.replicas import Mirror

TURNS = 9


def share_of_speed(name: str, steps: int, make_callbacks: Callable[[], Any], verbose: int) -> float:
    """Epochs with and without the callbacks take turns, so that drift in the machine cancels."""
    import kerasrl_cb as rl
    from benchmarks.contenders.ours import make_policy

    class Terminal(io.StringIO):
        def isatty(self) -> bool:
            return True

    workload = WORKLOADS[name]
    options = {"num_envs": workload.num_envs, "steps_per_epoch": steps}
    with contextlib.ExitStack() as stack:
        stack.enter_context(contextlib.redirect_stdout(Terminal()))
        runs = [
            stack.enter_context(
                rl.Algorithm(make_policy(workload), lambda: make_env(workload), **options, **extra)
            )
            for extra in ({}, {"callbacks": make_callbacks(), "verbose": verbose})
        ]
        seconds = [[timeit.timeit(run.train, number=1) for run in runs] for _ in range(TURNS + 1)]
    return statistics.median(bare / watched for bare, watched in seconds[1:])


def empty_hooks() -> Any:
    hooks = ("on_episode_step", "on_episode_end", "on_postprocess_trajectory")
    return share_of_speed("ppo-cartpole", 8192, lambda: dict.fromkeys(hooks, lambda **_: None), 0)


def bar_and_logger() -> Any:
    import keras

    with tempfile.TemporaryDirectory() as folder:

        def callbacks() -> list[Any]:
            stopping = keras.callbacks.EarlyStopping("episode_return_mean", patience=99)
            return [keras.callbacks.CSVLogger(Path(folder, "log.csv")), stopping]

        sizes = {"ppo-cartpole": 8192, "dqn-cartpole": 2000, "ppo-wide": 100_000}
        return {name: share_of_speed(name, steps, callbacks, 1) for name, steps in sizes.items()}


def first_round() -> Any:
    import tensorflow  # noqa: F401

    started = time.perf_counter()
    import kerasrl_cb as rl

    rl.PPO().fit("CartPole-v1", steps_per_epoch=1, verbose=0)
    return time.perf_counter() - started


def microseconds(function: Callable[[], Any]) -> float:
    function()
    return min(timeit.repeat(function, number=200, repeat=5)) / 200 * 1e6


def predict() -> Any:
    import tensorflow as tf

    import kerasrl_cb as rl

    env = gym.make("CartPole-v1")
    policy = rl.PPO(observation_space=env.observation_space, action_space=env.action_space)
    observation = np.zeros((1, 4), np.float32)
    tensor = tf.constant(observation)
    bare = tf.function(lambda x: policy(x), jit_compile=True).get_concrete_function(tensor)
    return {
        "predict": microseconds(lambda: policy.predict(observation)),
        "bare": microseconds(lambda: bare(tensor).numpy()),
    }


def memory() -> Any:
    """Resident megabytes after each million steps."""
    from benchmarks.contenders.ours import make_policy

    workload, sizes = WORKLOADS["ppo-wide"], []
    note = {"on_epoch_end": lambda *_: sizes.append(psutil.Process().memory_info().rss / 1e6)}
    make_policy(workload).fit(
        make_env(workload), epochs=6, steps_per_epoch=10**6, callbacks=note, verbose=0
    )
    return sizes


def atari_replay() -> Any:
    """Bytes per step that replay holds, of ALE's stacked frames."""
    import tracemalloc

    import kerasrl_cb as rl

    policy = rl.DQN(replay_capacity=6000, learning_starts=10**9, rollout_fragment_length=16)
    # The average's copy of the weights would count as replay.
    policy.configure(weight_averaging_steps=0)
    with rl.Algorithm(policy, lambda: make_env(WORKLOADS["ppo-pong"]), steps_per_epoch=1) as run:
        run.train()
        tracemalloc.start()
        while policy.timestep < 2000:
            run.train()
        return tracemalloc.get_traced_memory()[0] / (policy.timestep - 128)


def re3_memory() -> Any:
    """Seconds, and the peak of the whole process in megabytes, for 50,000 embeddings."""
    from kerasrl_cb.callbacks.re3 import nearest_distances

    points = np.random.default_rng(0).standard_normal((50_000, 128), np.float32)
    seconds = timeit.timeit(lambda: nearest_distances(points, 50), number=1)
    return {"seconds": seconds, "peak": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e3}


def workers() -> Any:
    """PPO's defaults on an env that waits 5 ms a step, two copies per worker."""
    import cloudpickle

    import kerasrl_cb as rl
    from kerasrl_cb.sampling.options import RoundShape

    figures = {}
    for count in (1, 4):
        policy = rl.PPO(seed=0)
        with rl.Algorithm(
            policy,
            lambda: WaitingCartPole(0.005),
            num_workers=count,
            num_envs=2,
            steps_per_epoch=1,
        ) as run:
            results = [run.train() for _ in range(4)][1:]
            figures[count] = {
                "steps_per_second": statistics.median(r["steps_per_second"] for r in results),
                "learn_seconds": statistics.median(r["timers"]["learn_time_s"] for r in results),
                "empty_trip_seconds": timeit.timeit(run.workers.sync_weights, number=20) / 20,
                "bytes_out": len(cloudpickle.dumps(Mirror(policy).update())),
                "bytes_in_per_row": len(
                    cloudpickle.dumps(run.workers.collect(RoundShape(64, False)))
                )
                / (128 * count),
            }
    return figures


COSTS = {
    f.__name__: f
    for f in (
        empty_hooks,
        bar_and_logger,
        first_round,
        predict,
        memory,
        atari_replay,
        re3_memory,
        workers,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", help=f"default: all of {', '.join(COSTS)}")
    parser.add_argument("--here", action="store_true", help="measure one in this process")
    options = parser.parse_args()
    if options.here:
        print(json.dumps(COSTS[options.names[0]]()))
        return
    results = Results("costs")
    for name in options.names or COSTS:
        # A process starts only once, and one timing says little on a noisy machine.
        count = TURNS if name == "first_round" else 1
        runs = [run_module("benchmarks.costs", name, "--here") for _ in range(count)]
        results[name] = statistics.median(runs) if count > 1 else runs[0]
        print(f"{name}: {results[name]}", flush=True)


if __name__ == "__main__":
    main()

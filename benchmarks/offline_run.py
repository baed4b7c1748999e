"""Trains one learner on one log. Arguments: library, algorithm, env, log, seed, updates, sizes."""

import json
import sys
import time
from collections.abc import Callable
from typing import Any

import gymnasium as gym
import numpy as np

from benchmarks.offline_logs import path_of

EPISODES = 20
type Act = Callable[[np.ndarray], Any]
# d3rlpy's own sizes for its IQL and CQL, and for its discrete CQL.
_BATCHES, _WIDTHS = {False: 256, True: 32}, [256, 256]


def ours(
    algorithm: str, env: gym.Env, rows: dict, seed: int, updates: int, like_peer: bool
) -> tuple[Act, float]:
    import kerasrl_cb as rl

    is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
    settings = {"observation_space": env.observation_space, "action_space": env.action_space}
    if like_peer:
        settings |= {"hidden_units": _WIDTHS, "train_batch_size": _BATCHES[is_discrete]}
        if algorithm == "CQL":
            # The peer tries 30 actions a row.
            settings["num_action_samples"] = 15
    policy = getattr(rl, algorithm)(seed=seed, **settings)
    size = policy.config.get("train_batch_size") or policy.config["minibatch_size"]
    if like_peer:
        policy.fit(rows, verbose=0)
    before, started = int(policy.optimizer.iterations), time.perf_counter()
    policy.fit(rows, steps_per_epoch=updates * size, verbose=0)
    return policy.predict, (int(policy.optimizer.iterations) - before) / (
        time.perf_counter() - started
    )


def d3rlpy(
    algorithm: str, env: gym.Env, rows: dict, seed: int, updates: int, _: bool
) -> tuple[Act, float]:
    import d3rlpy as peer

    peer.seed(seed)
    is_discrete = isinstance(env.action_space, gym.spaces.Discrete)
    columns = (rows[name] for name in ("obs", "actions", "rewards", "terminateds", "truncateds"))
    data = peer.dataset.MDPDataset(*columns)
    config = getattr(peer.algos, f"{'Discrete' * is_discrete}{algorithm}Config")
    model = config(observation_scaler=peer.preprocessing.StandardObservationScaler()).create()
    options = {"logger_adapter": peer.logging.NoopAdapterFactory(), "show_progress": False}
    model.fit(data, n_steps=5, n_steps_per_epoch=5, **options)
    started = time.perf_counter()
    model.fit(data, n_steps=updates, n_steps_per_epoch=updates, **options)
    return model.predict, updates / (time.perf_counter() - started)


def mean_return(env: gym.Env, act: Act) -> float:
    total = 0.0
    for seed in range(EPISODES):
        (observation, _), ends = env.reset(seed=seed), [False]
        while not any(ends):
            observation, reward, *ends, _ = env.step(act(np.float32(observation)[None])[0])
            total += float(reward)
    return total / EPISODES


if __name__ == "__main__":
    library, name, env_id, kind, *numbers, sizes = sys.argv[1:]
    made, log = gym.make(env_id), dict(np.load(path_of(env_id, kind)))
    train = ours if library == "ours" else d3rlpy
    predict, rate = train(name, made, log, *map(int, numbers), sizes == "peer's")
    print(
        json.dumps(
            {"rate": rate, "score": None if sizes == "peer's" else mean_return(made, predict)}
        )
    )

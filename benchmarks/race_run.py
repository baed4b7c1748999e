"""Runs one entry of a race. Arguments: race, entry, seed, most seconds, core."""

import json
import os
import sys
from typing import Any

from benchmarks.races import RACES, Judge, Race

_ENDLESS = 10**7


def run_ours(race: Race, seed: int, limit: float) -> Judge:
    import kerasrl_cb as rl

    judge = Judge(race, limit)
    policy = getattr(rl, race.policy)(seed=seed)

    def check(*_: Any) -> None:
        policy.stop_training = judge.is_over(policy.timestep, policy.predict)

    policy.fit(
        race.env,
        epochs=_ENDLESS,
        steps_per_epoch=race.steps_per_check,
        callbacks={"on_epoch_end": check},
        verbose=0,
    )
    return judge


def _like_ours(algorithm: str) -> dict[str, Any]:
    """As near to our defaults as the peer's options go. It also gets `VecNormalize`."""
    network: dict[str, Any] = {"net_arch": [128, 128]}
    settings = {"batch_size": 128, "learning_starts": 1000, "policy_kwargs": network}
    if algorithm == "DQN":
        settings |= {"learning_rate": 2e-3, "n_steps": 3, "train_freq": 16, "gradient_steps": 4}
        settings |= {"buffer_size": 100_000, "target_update_interval": 250}
        return settings | {"exploration_fraction": 1e4 / _ENDLESS, "exploration_final_eps": 0.02}
    network["layer_norm"] = True
    settings |= {"learning_rate": 2e-3, "n_steps": 2, "train_freq": 8, "gradient_steps": 8}
    return settings | {"tau": 0.04, "ent_coef": "auto_0.1"}


# RL Baselines3 Zoo's.
_ZOO: dict[str, dict[str, Any]] = {
    "Pendulum-v1": {"learning_rate": 1e-3},
    "HalfCheetah-v5": {"learning_starts": 10_000},
    "Hopper-v5": {"learning_starts": 10_000},
    "LunarLander-v3": {
        "learning_rate": 6.3e-4,
        "batch_size": 128,
        "buffer_size": 50_000,
        "learning_starts": 0,
        "target_update_interval": 250,
        "gradient_steps": -1,
        "exploration_fraction": 12_000 / _ENDLESS,
        "exploration_final_eps": 0.1,
        "policy_kwargs": {"net_arch": [256, 256]},
    },
}


def run_peer(race: Race, entry: str, seed: int, limit: float) -> Judge:
    import sbx
    import stable_baselines3
    import torch
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.vec_env import VecNormalize

    library, algorithm, kind = entry.split()
    # On networks this small, a second thread slows PyTorch down.
    torch.set_num_threads(1)
    judge, env = Judge(race, limit), make_vec_env(race.env, seed=seed)
    settings = {"exploration_fraction": 1e4 / _ENDLESS} if algorithm == "DQN" else {}
    if kind == "ours":
        settings, env = _like_ours(algorithm), VecNormalize(env, norm_reward=False)
    elif kind == "zoo":
        settings = _ZOO[race.env]
    cls = getattr(sbx if library == "sbx" else stable_baselines3, algorithm)
    model = cls("MlpPolicy", env, seed=seed, device="cpu", **settings)

    def act(observations: Any) -> Any:
        seen = env.normalize_obs(observations) if kind == "ours" else observations
        return model.predict(seen, deterministic=True)[0]

    def goes_on(*_: Any) -> bool:
        steps = model.num_timesteps
        return not (judge.is_due(steps) and judge.is_over(steps, act))

    model.learn(_ENDLESS, callback=goes_on, log_interval=None)
    return judge


if __name__ == "__main__":
    os.sched_setaffinity(0, {int(sys.argv[5])})
    chosen, entered = RACES[sys.argv[1]], sys.argv[2]
    options = int(sys.argv[3]), float(sys.argv[4])
    ran = run_ours(chosen, *options) if entered == "ours" else run_peer(chosen, entered, *options)
    print(json.dumps(ran.result))

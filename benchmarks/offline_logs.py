"""Records the offline benchmark's logs. Argument: an env's id."""

import json
import sys
from pathlib import Path

import numpy as np

from benchmarks.harness import OUTPUTS

LOGS = OUTPUTS / "logs"
ENVS = ("CartPole-v1", "Hopper-v5")
KINDS = ("half-trained", "whole run")
# By env: the algorithm, its steps, and the exploring return that counts as half-trained.
_TEACHERS = {"CartPole-v1": ("PPO", 50_000, 120), "Hopper-v5": ("SAC", 30_000, 900)}
_ROWS_OF_HALF_TRAINED = 30_000
_COLUMNS = ("obs", "new_obs", "env_actions", "rewards", "terminateds", "truncateds", "eps_id", "t")


def path_of(env: str, kind: str) -> Path:
    return LOGS / f"{env} {kind}.npz"


def _write(env: str, kind: str, batches: list) -> float:
    """By episode, each marked at its end. Returns their mean return."""
    rows = batches[0].concat_samples(batches)
    rows = rows.select(np.lexsort((rows["t"], rows["eps_id"])))
    rows["truncateds"] = rows.trajectory_ends() & ~rows["terminateds"]
    np.savez(path_of(env, kind), **{name.removeprefix("env_"): rows[name] for name in _COLUMNS})
    return float(rows["rewards"].sum() / len(np.unique(rows["eps_id"])))


def record(env: str) -> dict[str, float]:
    """Also saves the policy after its second epoch, for fitted Q evaluation to judge."""
    import kerasrl_cb as rl

    LOGS.mkdir(parents=True, exist_ok=True)
    name, steps, half = _TEACHERS[env]
    policy, whole, returns = getattr(rl, name)(seed=0, held_noise=0), [], {}

    def after_epoch(algorithm: rl.Algorithm) -> None:
        if algorithm.iteration == 2:
            policy.save(LOGS / f"{env} 02.keras")
        if not returns and policy.evaluate(env, explore=True)["episode_return_mean"] > half:
            copy = policy.from_config(policy.get_config())
            copy.set_state(policy.get_state())
            with rl.Algorithm(
                copy.configure(rollout_fragment_length=_ROWS_OF_HALF_TRAINED // 8), env, num_envs=8
            ) as run:
                returns[KINDS[0]] = _write(env, KINDS[0], [run.env_runner.sample()])

    hooks = {"on_sample_end": lambda samples: whole.append(samples), "on_train_result": after_epoch}
    policy.fit(env, max_steps=steps, steps_per_epoch=2000, callbacks=hooks, verbose=0)
    return returns | {KINDS[1]: _write(env, KINDS[1], whole)}


if __name__ == "__main__":
    print(json.dumps(record(sys.argv[1])))

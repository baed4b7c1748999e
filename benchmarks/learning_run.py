"""Trains one seed of one task, and prints its score and curve. Arguments: task, seed."""

import json
import sys
from typing import Any

from benchmarks.learning_tasks import NO_VELOCITIES, TASKS, Task

EPISODES = 50
POINTS = 20


def train_ours(task: Task, seed: int) -> dict[str, Any]:
    import kerasrl_cb as rl
    from examples.lstm import cartpole_without_velocities

    env = cartpole_without_velocities if task.env == NO_VELOCITIES else task.env
    policy = getattr(rl, task.policy)(seed=seed, **task.settings)

    def stop_within_budget(*_: Any) -> None:
        round_steps, last[0] = policy.timestep - last[0], policy.timestep
        if policy.timestep + round_steps > task.steps:
            policy.stop_training = True

    last = [0]
    logs = policy.fit(
        env,
        epochs=POINTS,
        steps_per_epoch=task.steps // POINTS,
        num_envs=task.num_envs,
        callbacks={"on_train_batch_end": stop_within_budget},
        verbose=0,
    ).history
    score = policy.evaluate(env, num_episodes=EPISODES)["episode_return_mean"]
    return {
        "score": score,
        "steps": logs["timesteps_total"],
        "returns": logs["episode_return_mean"],
    }


def train_sbx(task: Task, seed: int) -> dict[str, Any]:
    import sbx
    from stable_baselines3.common.env_util import make_vec_env
    from stable_baselines3.common.evaluation import evaluate_policy

    model = sbx.SAC("MlpPolicy", task.env, seed=seed).learn(task.steps)
    score, _ = evaluate_policy(model, make_vec_env(task.env, 10, seed=seed + 1000), EPISODES)
    return {"score": float(score), "steps": [], "returns": []}


if __name__ == "__main__":
    chosen = TASKS[sys.argv[1]]
    train = train_sbx if chosen.policy.startswith("SBX") else train_ours
    print(json.dumps(train(chosen, int(sys.argv[2]))))

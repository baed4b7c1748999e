"""Trains one seed of one task, and prints its score and curve. Arguments: task, seed."""

import json
import sys
from typing import Any

from benchmarks.learning_tasks import TASKS, Task

EPISODES = 50
POINTS = 20


def train(task: Task, seed: int) -> dict[str, Any]:
    import kerasrl_cb as rl

    env = task.make_env
    policy = getattr(rl, task.policy)(seed=seed, **task.settings)
    logs = policy.fit(
        env, max_steps=task.steps, steps_per_epoch=task.steps // POINTS, verbose=0
    ).history
    figures = policy.evaluate(env, num_episodes=EPISODES)
    score = figures.get("success_rate", figures["episode_return_mean"])
    return {
        "score": score / task.reward_scale,
        "steps": logs["timesteps_total"],
        "returns": logs["episode_return_mean"],
    }


if __name__ == "__main__":
    print(json.dumps(train(TASKS[sys.argv[1]], int(sys.argv[2]))))

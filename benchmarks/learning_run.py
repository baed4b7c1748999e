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

    def stop_within_budget(*_: Any) -> None:
        round_steps, last[0] = policy.timestep - last[0], policy.timestep
        if policy.timestep + round_steps > task.steps:
            policy.stop_training = True

    last = [0]
    logs = policy.fit(
        env,
        epochs=POINTS,
        steps_per_epoch=task.steps // POINTS,
        callbacks={"on_train_batch_end": stop_within_budget},
        verbose=0,
    ).history
    score = policy.evaluate(env, num_episodes=EPISODES)["episode_return_mean"]
    return {
        "score": score / task.reward_scale,
        "steps": logs["timesteps_total"],
        "returns": logs["episode_return_mean"],
    }


if __name__ == "__main__":
    print(json.dumps(train(TASKS[sys.argv[1]], int(sys.argv[2]))))

"""Custom metrics from a dict of functions that take RLlib's `info` dict."""

import numpy as np

import kerasrl_cb as rl


def on_episode_start(info):
    info["episode"].user_data["pole_angles"] = []


def on_episode_step(info):
    episode = info["episode"]
    episode.user_data["pole_angles"].append(abs(episode.last_observation_for()[2]))


def on_postprocess_traj(info):
    metrics = info["episode"].custom_metrics
    metrics["num_batches"] = metrics.get("num_batches", 0) + 1


def on_episode_end(info):
    episode = info["episode"]
    episode.hist_data["pole_angles"] = episode.user_data["pole_angles"]
    episode.custom_metrics["pole_angle"] = np.mean(episode.user_data["pole_angles"])


def on_train_result(info):
    info["result"]["callback_ok"] = True


def main(epochs=3, steps_per_epoch=10_000):
    hooks = (
        on_episode_start,
        on_episode_step,
        on_postprocess_traj,
        on_episode_end,
        on_train_result,
    )
    callbacks = {hook.__name__: hook for hook in hooks}
    with rl.Algorithm(
        rl.PPO(seed=0), "CartPole-v1", callbacks=callbacks, steps_per_epoch=steps_per_epoch
    ) as algorithm:
        for _ in range(epochs):
            result = algorithm.train()
            print(result["custom_metrics"], len(result["hist_stats"]["pole_angles"]), "angles")
    return result


if __name__ == "__main__":
    main()

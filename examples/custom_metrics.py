"""Custom metrics from a callback class."""

import numpy as np

import kerasrl_cb as rl


class PoleAngle(rl.DefaultCallbacks):
    def on_episode_start(self, *, episode, **kwargs):
        episode.user_data["angles"] = []

    def on_episode_step(self, *, episode, **kwargs):
        episode.user_data["angles"].append(abs(episode.last_observation_for()[2]))

    def on_episode_end(self, *, episode, metrics_logger, **kwargs):
        episode.custom_metrics["pole_angle"] = np.mean(episode.user_data["angles"])
        metrics_logger.log_value("falls", episode.is_terminated, reduce="sum")


def main(epochs=3, steps_per_epoch=10_000):
    history = rl.PPO(seed=0).fit(
        "CartPole-v1", epochs=epochs, steps_per_epoch=steps_per_epoch, callbacks=PoleAngle
    )
    print("Mean angle:", history.history["pole_angle_mean"], "Falls:", history.history["falls"])
    return {key: history.history[key][-1] for key in ("pole_angle_mean", "falls")}


if __name__ == "__main__":
    main()

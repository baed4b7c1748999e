"""A bonus for novel states leads PPO up MountainCar's hill, where rewards give no hint."""

import gymnasium as gym
import numpy as np

import kerasrl_cb as rl


def mountain_car():
    return gym.wrappers.RescaleObservation(
        gym.make("MountainCar-v0"), np.float32(-1), np.float32(1)
    )


class Goals(rl.DefaultCallbacks):
    count = 0

    def on_episode_end(self, *, episode, **kwargs):
        self.count += episode.is_terminated
        episode.custom_metrics["range"] = np.ptp(
            [position for position, _ in episode.get_observations()]
        )


def main(epochs=10, steps_per_epoch=10_000, seed=0, with_bonus=True, verbose="auto"):
    goals, bonus = Goals(), rl.callbacks.RE3UpdateCallbacks(embeds_dim=32, k_nn=10, beta=0.5)
    callbacks = [goals, bonus] if with_bonus else [goals]
    # Held noise would find the hill's top by itself.
    policy = rl.PPO(normalize_observations=False, normalize_rewards=False, held_noise=0, seed=seed)
    history = policy.fit(
        mountain_car,
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        callbacks=callbacks,
        verbose=verbose,
    )
    last = {key: values[-1] for key, values in history.history.items()}
    return {
        "goals": goals.count,
        "return": last["episode_return_mean"],
        "range": last["range_mean"],
    }


if __name__ == "__main__":
    print(main())

"""A bonus for novel states leads PPO up MountainCar's hill, where rewards give no hint."""

import kerasrl_cb as rl


class Goals(rl.DefaultCallbacks):
    count = 0

    def on_episode_end(self, *, episode, **kwargs):
        self.count += episode.is_terminated


def main(epochs=10, steps_per_epoch=10_000, seed=0, with_bonus=True, verbose="auto"):
    goals, bonus = Goals(), rl.callbacks.RE3UpdateCallbacks(embeds_dim=32, k_nn=10, beta=0.5)
    callbacks = [goals, bonus] if with_bonus else [goals]
    history = rl.PPO(seed=seed).fit(
        "MountainCar-v0",
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        callbacks=callbacks,
        verbose=verbose,
    )
    return {"goals": goals.count, "return": history.history["episode_return_mean"][-1]}


if __name__ == "__main__":
    print(main())

"""Shortens the pole, which makes it harder to balance, whenever the policy has caught up."""

import kerasrl_cb as rl


class ShorterPole(rl.DefaultCallbacks):
    def __init__(self, threshold):
        self.threshold, self.length = threshold, 0.5

    def on_train_result(self, *, algorithm, result, **kwargs):
        if result["episode_reward_mean"] >= self.threshold:
            length = self.length = 0.7 * self.length

            def shorten(env):
                pole = env.unwrapped
                pole.length, pole.polemass_length = length, pole.masspole * length

            algorithm.workers.foreach_env(shorten)
        result["pole_length"] = self.length


def main(epochs=8, steps_per_epoch=10_000, threshold=100):
    history = rl.PPO(seed=0).fit(
        "CartPole-v1",
        epochs=epochs,
        steps_per_epoch=steps_per_epoch,
        callbacks=ShorterPole(threshold),
    )
    print("Pole lengths:", history.history["pole_length"])
    return history.history["pole_length"][-1]


if __name__ == "__main__":
    main()

"""Advantage-weighted regression (Peng et al., 2019), on each round's own samples.

Mixins and a loss are all that it takes. The compiled loop, both kinds of callback, saving and
export come with `rl.Policy`.
"""

import keras
import tensorflow as tf
from kerasrl_cb.mixins import LearningRateSchedule, ValueNetworkMixin

import kerasrl_cb as rl


@keras.saving.register_keras_serializable("examples")
class AWR(ValueNetworkMixin, LearningRateSchedule, rl.Policy):
    # `batch.mean` leaves out padding, so batches of any size can share one compiled program.
    loss_ignores_padding = True
    settings = {
        "temperature": rl.Setting(1.0, "Lower values copy only the very best actions."),
        "max_weight": rl.Setting(20.0, "Keeps one lucky step from ruling an update."),
        "minibatch_size": rl.Setting(256, "Rows per update."),
        "num_sgd_iter": rl.Setting(4, "Passes over each round's rows."),
        # A plain value changes an inherited default.
        "normalize_observations": True,
        "normalize_rewards": True,
        "lr": 1e-3,
    }

    def build_networks(self):
        # The mixin adds the critic.
        self.actor = self.make_network(self.distribution_size, gain=0.01)

    def action_distribution(self, inputs):
        return self.make_distribution(self.actor(inputs), inputs)

    def compute_loss(self, batch):
        advantages = batch["advantages"] - batch.mean(batch["advantages"])
        advantages /= tf.sqrt(batch.mean(advantages**2)) + 1e-8
        weights = tf.minimum(
            tf.exp(advantages / self.config["temperature"]), self.config["max_weight"]
        )
        log_probs = self.action_distribution(batch).log_prob(batch["actions"])
        stats = {"policy_loss": -batch.mean(weights * log_probs), "vf_loss": self.value_loss(batch)}
        return stats["policy_loss"] + self.config["vf_loss_coeff"] * stats["vf_loss"], stats


def main(epochs=6, steps_per_epoch=10_000):
    policy = AWR(seed=0)
    stopping = keras.callbacks.EarlyStopping("episode_return_mean", patience=3)
    policy.fit("CartPole-v1", epochs=epochs, steps_per_epoch=steps_per_epoch, callbacks=stopping)
    return policy.evaluate("CartPole-v1", num_episodes=30, explore=True)["episode_return_mean"]


if __name__ == "__main__":
    print(main())

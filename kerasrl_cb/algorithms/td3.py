"""Twin delayed deep deterministic policy gradients (Fujimoto et al., 2018)."""

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.learning.protocols import Columns, Stats
from kerasrl_cb.networks.exploration import NoisyAction
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.networks.network import Network
from kerasrl_cb.policy.twin_critics import (
    TwinCriticPolicy,
    climbing,
    require_bounded_boxes,
)
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.arguments import non_negative, positive_count
from kerasrl_cb.utils.config import Setting


@keras.saving.register_keras_serializable("kerasrl_cb")
class TD3(TwinCriticPolicy):
    """A deterministic actor that climbs a critic. For bounded Boxes.

    ```python
    rl.TD3(seed=0).fit("Pendulum-v1", epochs=2)
    ```
    """

    settings = {
        "learning_starts": None,
        "exploration_noise": Setting(
            0.1, "Deviation of the noise in acting, where the range is ±1.", non_negative
        ),
        "target_noise": Setting(
            0.2, "Deviation of the noise on the target's action.", non_negative
        ),
        "target_noise_clip": Setting(0.5, "Limit of that noise.", non_negative),
        "policy_delay": Setting(2, "Critic updates per actor update.", positive_count),
        "target_network_update_freq": 2,
    }

    def _check_spaces(self, observations: Layout, actions: Layout) -> None:
        require_bounded_boxes(
            "TD3", actions, "It serves float Boxes; DQN serves a Discrete, and PPO any."
        )

    def build_networks(self) -> None:
        self.policy_network = self.make_network(self.action_size, gain=None, name="policy")
        self.target_policy_network = self.make_network(
            self.action_size, gain=None, name="target_policy"
        )
        self._build_critics(1, takes_actions=True)

    def target_pairs(self) -> list[tuple[Network, Network]]:
        return [(self.policy_network, self.target_policy_network), *super().target_pairs()]

    def action_distribution(self, inputs: Inputs) -> NoisyAction:
        actions = tf.tanh(self.policy_network(self.as_inputs(inputs)))
        return NoisyAction(self.action_layout, actions, self.config["exploration_noise"])

    def loss_noise(self, count: int, generator: np.random.Generator) -> Columns:
        return {"noise": generator.standard_normal((count, self.action_size), np.float32)}

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """critics: ½ (Q - r - γⁿ min Q_target(s', μ_target(s') + noise))²; actor: -Q₁(s, μ(s))"""
        batch = self.as_inputs(batch)
        limit = self.config["target_noise_clip"]
        noise = tf.clip_by_value(self.config["target_noise"] * batch["noise"], -limit, limit)
        next_actions = tf.tanh(self.target_policy_network(batch.following)) + noise
        next_q = self._next_q(batch, tf.clip_by_value(next_actions, -1.0, 1.0))
        stats = self._critic_stats(batch, self._recorded_q(batch), next_q[:, 0])

        actions = tf.tanh(self.policy_network(batch))
        stats["actor_loss"] = -batch.mean(
            climbing(lambda chosen: self.critics[0](batch, chosen), actions)
        )
        return stats["critic_loss"] + stats["actor_loss"], stats

    def train_step(self, minibatch: Inputs) -> Stats:
        minibatch = self.as_inputs(minibatch, training=True)
        critics = [variable for critic in self.critics for variable in critic.trainable_variables]
        # Each branch gets a copy, since the tensors that inputs cache cannot leave a branch.
        return tf.cond(
            self.optimizer.iterations % self.config["policy_delay"] == 0,
            lambda: self.minimize(self.compute_loss, minibatch.copy()),
            lambda: self.minimize(self.compute_loss, minibatch.copy(), critics),
        )

"""`QEnsemble`: several critics of one fixed policy, each on its own resampling of the episodes."""

import numpy as np
import tensorflow as tf

from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.distributions import ActionDistribution
from kerasrl_cb.networks.inputs import Inputs, encode_actions, join_features
from kerasrl_cb.networks.network import Network
from kerasrl_cb.policy.mixins import LearningRateSchedule, TargetNetworkMixin
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.utils.config import Setting
from kerasrl_cb.utils.trees import Tree, tree_leaves

MEMBERS = 5


class QEnsemble(TargetNetworkMixin, LearningRateSchedule, Policy):
    """Each member learns the return, and the discounted chance of reaching a stray action.

    Its rows also have `new_choice`, the policy's next action; `new_is_stray`, whether the data
    lacks that; and `member_weights`, how often each member's resampling has the row's episode.
    """

    off_policy = True
    loss_ignores_padding = True
    steps_per_update = 1
    settings = {
        "value_scale": Setting(1.0, "Multiplies the outputs, so that long returns are in reach."),
        "activation": "relu",
        "layer_norm": True,
        "train_batch_size": 256,
        "target_network_update_freq": 1,
        "tau": 0.1,
        "normalize_observations": True,
        "normalize_rewards": True,
    }

    def build_networks(self) -> None:
        self.members, self.target_members = (
            [self.make_network(2, gain=0.01, takes_actions=True) for _ in range(MEMBERS)]
            for _ in range(2)
        )

    def target_pairs(self) -> list[tuple[Network, Network]]:
        return list(zip(self.members, self.target_members, strict=True))

    def action_distribution(self, inputs: Inputs) -> ActionDistribution:
        """It never acts."""
        return self.make_distribution(tf.zeros((1, self.distribution_size)))

    def _estimates(self, members: list[Network], inputs: Inputs, actions: Tree) -> list[tf.Tensor]:
        """Returns, then chances of straying, each as [members, rows]."""
        features = join_features(tree_leaves(encode_actions(self.action_layout, actions)))
        outputs = tf.stack([member(inputs, features) for member in members])
        return [self.config["value_scale"] * outputs[..., 0], outputs[..., 1]]

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        q, strays = self._estimates(self.members, batch, batch["actions"])
        next_q, later = self._estimates(self.target_members, batch.following, batch["new_choice"])
        later = tf.where(batch["new_is_stray"], 1.0, tf.clip_by_value(later, 0.0, 1.0))
        stray_targets = tf.where(batch["terminateds"], 0.0, batch["discounts"] * later)
        errors = (q - self.td_targets(batch, next_q)) / self.config["value_scale"]
        squares = tf.square(errors) + tf.square(strays - stray_targets)
        return batch.mean(tf.reduce_sum(tf.transpose(batch["member_weights"]) * squares, 0)), {}

    def estimates(self, observations: Tree, actions: Tree) -> tuple[np.ndarray, np.ndarray]:
        inputs = self.as_inputs({"obs": observations, "actions": actions})
        q, strays = self._estimates(self.members, inputs, inputs["actions"])
        return self._in_env_units(q).numpy(), strays.numpy().clip(0, 1)

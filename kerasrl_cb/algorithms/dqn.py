"""Deep Q-learning (Mnih et al., 2015)."""

import keras
import tensorflow as tf

from kerasrl_cb.learning.critics import QUANTILE_SETTINGS, critic_kind
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.distributions import masked
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.networks.network import Network
from kerasrl_cb.policy.mixins import TargetNetworkMixin
from kerasrl_cb.policy.q_learning import QPolicy
from kerasrl_cb.policy.settings import COMMON_SETTINGS
from kerasrl_cb.utils.arguments import boolean
from kerasrl_cb.utils.config import Setting


@keras.saving.register_keras_serializable("kerasrl_cb")
class DQN(TargetNetworkMixin, QPolicy):
    """Q-learning from replay, for one `Discrete` action.

    ```python
    rl.DQN(seed=0).fit("CartPole-v1", epochs=10)
    ```
    """

    off_policy = True
    settings = {
        **QUANTILE_SETTINGS,
        "double_q": Setting(
            True,
            "Let the online network pick the target's action (van Hasselt et al., 2016).",
            boolean,
        ),
        "dueling": Setting(
            True, "Learn a value and advantages apart (Wang et al., 2016).", boolean, fixed=True
        ),
        "hidden_units": (128, 128),
        "lr": COMMON_SETTINGS["lr"].with_default(2e-3, for_other_networks=5e-4),
        "train_batch_size": 128,
        "rollout_fragment_length": 16,
        "n_step": 3,
        "weight_averaging_steps": 5000,
        "target_network_update_freq": 250,
    }

    def build_networks(self) -> None:
        self._critic = critic_kind(self.config["num_quantiles"])
        outputs = (self.action_size + self.config["dueling"]) * self._critic.width
        self.q_network = self.make_network(outputs, gain=None, name="q")
        self.target_q_network = self.make_network(outputs, gain=None, name="target_q")

    def target_pairs(self) -> list[tuple[Network, Network]]:
        return [(self.q_network, self.target_q_network)]

    @property
    def q_func_vars(self) -> list[keras.Variable]:
        return self.q_network.weights

    @property
    def target_q_func_vars(self) -> list[keras.Variable]:
        return self.target_q_network.weights

    def _estimates(self, network: Network, inputs: Inputs) -> tf.Tensor:
        outputs = self._critic.estimates(network(inputs))
        if not self.config["dueling"]:
            return outputs
        value, advantages = tf.split(outputs, [1, self.action_size], axis=-1)
        return value + advantages - tf.reduce_mean(advantages, axis=-1, keepdims=True)

    def q_values(self, network: Network, inputs: Inputs) -> tf.Tensor:
        return self._critic.mean(self._estimates(network, inputs))

    def _action_values(self, inputs: Inputs) -> tf.Tensor:
        return self._in_env_units(self.q_values(self.q_network, inputs))

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """½ (Q(s, a) - r - γⁿ Q_target(s', a'))², where a' is the best allowed action.

        The Huber loss, or a `grad_clip` that most updates reach, would play down the few terminal
        rows that anchor the values, which can then grow without bound.
        """
        batch = self.as_inputs(batch)
        following, critic = batch.following, self._critic
        next_q = self._estimates(self.target_q_network, following)
        chooser = self._estimates(self.q_network, following) if self.config["double_q"] else next_q
        allowed = masked(critic.mean(chooser), following.usable_action_mask)
        best = tf.argmax(allowed, axis=1, output_type=tf.int32)
        q = self._pick(self._estimates(self.q_network, batch), batch["actions"])
        targets = self.td_targets(batch, self._pick(next_q, best))

        return batch.mean(batch.get("weights", 1.0) * critic.loss(q, targets)), {
            "mean_q": self._in_env_units(batch.mean(critic.mean(q))),
            "td_error": self._in_env_units(critic.mean(q - targets)),
        }

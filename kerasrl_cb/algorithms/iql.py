"""Implicit Q-learning (Kostrikov et al., 2021)."""

import keras
import tensorflow as tf

from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.distributions import ActionDistribution, with_log_stds
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.twin_critics import (
    OFFLINE_DEFAULTS,
    TwinCriticPolicy,
    require_offline_actions,
)
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.arguments import non_negative, number
from kerasrl_cb.utils.config import Setting

_MAX_WEIGHT = 100.0
# Over a long horizon, advantages are wide and noisy, and a few rows would get all the weight.
_MAX_SPREAD = 2 / 3


@keras.saving.register_keras_serializable("kerasrl_cb")
class IQL(TwinCriticPolicy):
    """Copies the better of the recorded actions, and never values one that the data lacks.

    For a `Discrete` or bounded Boxes. It can go on in an env afterwards.

    ```python
    rl.IQL(seed=0).fit(data, epochs=50)
    ```
    """

    settings = {
        **OFFLINE_DEFAULTS,
        # Values pass through V as well, and until they have spread, the actor is short-sighted.
        "tau": 0.05,
        "expectile": Setting(
            0.7,
            "From 0.5, which values the recorded policy, towards 1, its best actions.",
            number(0.5, 1),
        ),
        "advantage_weight": Setting(
            3.0, "How strongly the actor prefers better actions; 0 copies all alike.", non_negative
        ),
    }

    def _check_spaces(self, observations: Layout, actions: Layout) -> None:
        require_offline_actions("IQL", actions)

    def build_networks(self) -> None:
        size, is_discrete = self.action_size, self._is_discrete
        self.policy_network = self.make_network(size, gain=0.01, name="policy")
        self.value_network = self.make_network(1, gain=None, is_critic=True, name="value")
        self._build_critics(size if is_discrete else 1, takes_actions=not is_discrete)
        if not is_discrete:
            start = keras.initializers.Constant(-1.0)
            self.log_std = self.add_weight(
                (size,), start, "float32", autocast=False, name="log_std"
            )

    def action_distribution(self, inputs: Inputs) -> ActionDistribution:
        inputs = self.as_inputs(inputs)
        parameters = self.policy_network(inputs)
        if not self._is_discrete:
            log_std = tf.clip_by_value(self.log_std.value, -4.0, 0.0)
            parameters = with_log_stds(self.action_layout, tf.tanh(parameters), log_std)
        return self.make_distribution(parameters, inputs)

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """With A = min Q_target(s, a) - V(s), the sum of three losses.

        value: |τ - [A < 0]| A²
        critics: ½ (Q - r - γⁿ V(s'))², for both
        actor: -min(exp(β A), 100) log π(a|s), with A's root mean square scaled down to ⅔ at most
        """
        batch = self.as_inputs(batch)
        target_q = tf.minimum(*self._recorded_q(batch, self.target_critics))
        advantages = tf.stop_gradient(target_q) - self.value_network(batch)[:, 0]
        expectile = self.config["expectile"]
        sides = tf.where(advantages < 0.0, 1.0 - expectile, expectile)
        excess = tf.maximum(tf.sqrt(batch.mean(advantages * advantages)) / _MAX_SPREAD, 1.0)
        weights = tf.exp(self.config["advantage_weight"] * tf.stop_gradient(advantages / excess))
        log_probs = self.action_distribution(batch).log_prob(batch["actions"])

        next_values = self.value_network(batch.following)[:, 0]
        stats = self._critic_stats(batch, self._recorded_q(batch), next_values) | batch.means(
            vf_loss=sides * advantages * advantages,
            actor_loss=-tf.minimum(weights, _MAX_WEIGHT) * log_probs,
        )
        return stats["critic_loss"] + stats["vf_loss"] + stats["actor_loss"], stats

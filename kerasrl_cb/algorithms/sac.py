"""Soft actor-critic (Haarnoja et al., 2018), and its discrete form (Christodoulou, 2019)."""

import math

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.learning.critics import QUANTILE_SETTINGS
from kerasrl_cb.learning.protocols import Columns, Stats
from kerasrl_cb.networks.distributions import Categorical, Distribution
from kerasrl_cb.networks.exploration import SquashedGaussian
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.twin_critics import (
    TwinCriticPolicy,
    climbing,
    require_bounded_boxes,
)
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.arguments import number, optional, positive
from kerasrl_cb.utils.config import Setting

_DISCRETE_ENTROPY_SHARE = 0.4
# Per row: each critic's Q(s, a), the soft V(s'), the actor's Q(s, π), and its entropy.
_Terms = tuple[list[tf.Tensor], tf.Tensor, tf.Tensor, tf.Tensor]


@keras.saving.register_keras_serializable("kerasrl_cb")
class SAC(TwinCriticPolicy):
    """Maximises reward plus entropy, with a learned temperature. For bounded Boxes or a `Discrete`.

    ```python
    rl.SAC(seed=0).fit("Pendulum-v1", epochs=2)
    ```
    """

    settings = {
        **QUANTILE_SETTINGS,
        "learning_starts": None,
        "initial_alpha": Setting(
            0.1,
            "First temperature: the reward, as the critics see it, for a nat of entropy.",
            positive,
            fixed=True,
        ),
        "target_entropy": Setting(
            None,
            "The entropy that the temperature steers towards. None is minus the number of "
            "continuous actions, or 0.4 of the most that the allowed discrete ones can have.",
            optional(number(-math.inf)),
        ),
    }

    def _check_spaces(self, observations: Layout, actions: Layout) -> None:
        if not isinstance(actions.space, spaces.Discrete):
            require_bounded_boxes(
                "SAC", actions, "It serves one Discrete, or float Boxes; PPO serves any."
            )

    def _add_coefficients(self) -> None:
        super()._add_coefficients()
        self.log_alpha = self.add_scalar("log_alpha", 0.0, trainable=True)

    def _complete_networks(self) -> None:
        super()._complete_networks()
        self.log_alpha.assign(math.log(self.config["initial_alpha"]))

    def build_networks(self) -> None:
        size = self.action_size
        self.policy_network = self.make_network(
            size if self._is_discrete else 2 * size, gain=None, name="policy"
        )
        self._build_critics(size if self._is_discrete else 1, takes_actions=not self._is_discrete)

    def action_distribution(self, inputs: Inputs) -> Distribution:
        inputs = self.as_inputs(inputs)
        if self._is_discrete:
            return self.make_distribution(self.policy_network(inputs), inputs)
        return SquashedGaussian(self.action_layout, self.policy_network(inputs))

    def loss_noise(self, count: int, generator: np.random.Generator) -> Columns:
        if self._is_discrete:
            return {}
        return {"noise": generator.standard_normal((count, 2, self.action_size), np.float32)}

    def _continuous_terms(self, batch: Inputs, alpha: tf.Tensor) -> _Terms:
        def sampled(inputs: Inputs, draw: int) -> tuple[tf.Tensor, tf.Tensor]:
            distribution = SquashedGaussian(self.action_layout, self.policy_network(inputs))
            return distribution.reparameterized(batch["noise"][:, draw])

        q = self._recorded_q(batch)
        next_actions, next_log_prob = sampled(batch.following, 0)
        next_q = self._next_q(batch, next_actions)[..., 0]
        actions, log_prob = sampled(batch, 1)
        actor_q = climbing(
            lambda chosen: self._critic.for_actor(*self._estimates(self.critics, batch, chosen)),
            actions,
        )
        return q, next_q - alpha * next_log_prob, actor_q, -log_prob

    def _discrete_terms(self, batch: Inputs, alpha: tf.Tensor) -> _Terms:
        """Expectations over few actions are exact, and need no sample."""

        def expected(inputs: Inputs, q_values: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
            choice = Categorical(self.policy_network(inputs), inputs.usable_action_mask)
            return tf.reduce_sum(
                choice.probs * tf.stop_gradient(q_values), axis=-1
            ), choice.entropy()

        next_q, next_entropy = expected(batch.following, self._next_q(batch))
        actor_terms = expected(batch, self._critic.for_actor(*self._estimates(self.critics, batch)))
        return self._recorded_q(batch), next_q + alpha * next_entropy, *actor_terms

    def _target_entropy(self, batch: Inputs) -> float | tf.Tensor:
        if self.config["target_entropy"] is not None:
            return self.config["target_entropy"]
        if not self._is_discrete:
            return -float(self.action_size)
        mask = batch.usable_action_mask
        options = (
            float(self.action_size) if mask is None else tf.reduce_sum(tf.cast(mask, tf.float32), 1)
        )
        return _DISCRETE_ENTROPY_SHARE * tf.math.log(options)

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """The sum of three losses, each of which moves only its own weights.

        critics: ½ (Q - r - γⁿ (min Q_target(s', a') + α H'))², for both
        actor: -(min Q(s, π) + α H)
        temperature: log α (H - target)
        """
        batch = self.as_inputs(batch)
        alpha = tf.stop_gradient(tf.exp(self.log_alpha.value))
        terms = self._discrete_terms if self._is_discrete else self._continuous_terms
        q, next_values, actor_q, entropy = terms(batch, alpha)
        stats = self._critic_stats(batch, q, next_values) | batch.means(
            actor_loss=-(actor_q + alpha * entropy),
            alpha_loss=self.log_alpha * tf.stop_gradient(entropy - self._target_entropy(batch)),
            entropy=entropy,
        )
        return stats["critic_loss"] + stats["actor_loss"] + stats["alpha_loss"], stats | {
            "alpha": alpha
        }

"""Conservative Q-learning (Kumar et al., 2020)."""

import math

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.algorithms.sac import SAC
from kerasrl_cb.learning.protocols import Columns, Stats
from kerasrl_cb.networks.distributions import masked
from kerasrl_cb.networks.exploration import SquashedGaussian
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.twin_critics import OFFLINE_DEFAULTS, require_offline_actions
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.arguments import non_negative, optional, positive_count
from kerasrl_cb.utils.config import Setting


@keras.saving.register_keras_serializable("kerasrl_cb")
class CQL(SAC):
    """SAC whose critics learn to rate low the actions that the data lacks.

    For a `Discrete` or bounded Boxes. It can go on in an env afterwards.

    ```python
    rl.CQL(seed=0).fit(data, epochs=50)
    ```
    """

    settings = {
        "learning_starts": 1000,
        **OFFLINE_DEFAULTS,
        "conservative_weight": Setting(
            None,
            "How hard other actions are pushed down. None is 1 for a `Discrete`, else 0.5.",
            optional(non_negative),
        ),
        "num_action_samples": Setting(
            3,
            "Continuous actions to try per row, from the policy and as many at random.",
            positive_count,
        ),
    }

    def _check_spaces(self, observations: Layout, actions: Layout) -> None:
        require_offline_actions("CQL", actions)

    def loss_noise(self, count: int, generator: np.random.Generator) -> Columns:
        if self._is_discrete:
            return {}
        shape = count, self.config["num_action_samples"], self.action_size
        return super().loss_noise(count, generator) | {
            "policy_noise": generator.standard_normal(shape, np.float32),
            "random_actions": 2 * generator.random(shape, np.float32) - 1,
        }

    def _soft_maxima(self, batch: Inputs) -> list[tf.Tensor]:
        """Each critic's log Σ exp Q over the allowed actions; for Boxes, by importance sampling."""
        if self._is_discrete:
            values = map(self._critic.mean, self._estimates(self.critics, batch))
            return [tf.reduce_logsumexp(masked(q, batch.usable_action_mask), 1) for q in values]
        distribution = SquashedGaussian(
            self.action_layout, tf.stop_gradient(self.policy_network(batch))
        )
        tried = [distribution.reparameterized(x) for x in tf.unstack(batch["policy_noise"], axis=1)]
        uniform = tf.zeros_like(tried[0][1]) - self.action_size * math.log(2.0)
        tried += [(actions, uniform) for actions in tf.unstack(batch["random_actions"], axis=1)]
        actions, log_probs = map(tf.stack, zip(*tried, strict=True))
        values = map(self._critic.mean, self._estimates(self.critics, batch, actions))
        terms = (tf.reshape(q, [len(tried), -1]) - log_probs for q in values)
        return [tf.reduce_logsumexp(own, 0) - math.log(len(tried)) for own in terms]

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """SAC's, plus w (log Σ exp Q(s, ·) - Q(s, a)) for both critics."""
        batch = self.as_inputs(batch)
        loss, stats = super().compute_loss(batch)
        recorded = map(self._critic.mean, self._recorded_q(batch))
        stats["conservative_loss"] = batch.mean(sum(self._soft_maxima(batch)) - sum(recorded))
        if (weight := self.config["conservative_weight"]) is None:
            weight = 1.0 if self._is_discrete else 0.5
        return loss + weight * stats["conservative_loss"], stats

"""Deep Q-learning (Mnih et al., 2015)."""

import functools

import keras
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.learning.coefficients import Coefficient
from kerasrl_cb.learning.critics import QUANTILE_SETTINGS, critic_kind
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.learning.schedules import PiecewiseSchedule, check_points
from kerasrl_cb.networks.distributions import Distribution, masked
from kerasrl_cb.networks.exploration import EpsilonGreedy
from kerasrl_cb.networks.inputs import Inputs, one_hot
from kerasrl_cb.networks.network import Network
from kerasrl_cb.policy.mixins import LearningRateSchedule, TargetNetworkMixin
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.policy.settings import COMMON_SETTINGS, MEMORY_SETTINGS, NORMALIZED_RELU
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.arguments import boolean, fraction
from kerasrl_cb.utils.config import Setting
from kerasrl_cb.utils.trees import Tree


@keras.saving.register_keras_serializable("kerasrl_cb")
class DQN(TargetNetworkMixin, LearningRateSchedule, Policy):
    """Q-learning from replay, for one `Discrete` action.

    ```python
    rl.DQN(seed=0).fit("CartPole-v1", epochs=10)
    ```
    """

    off_policy = True
    loss_ignores_padding = True
    settings = {
        **MEMORY_SETTINGS,
        **QUANTILE_SETTINGS,
        "double_q": Setting(
            True,
            "Let the online network pick the target's action (van Hasselt et al., 2016).",
            boolean,
        ),
        "dueling": Setting(
            True, "Learn a value and advantages apart (Wang et al., 2016).", boolean, fixed=True
        ),
        "epsilon_schedule": Setting(
            ((0, 1.0), (10_000, 0.02)),
            "(timestep, chance of a random action) points.",
            functools.partial(check_points, check_value=fraction),
        ),
        "hidden_units": (128, 128),
        **NORMALIZED_RELU,
        "lr": COMMON_SETTINGS["lr"].with_default(2e-3, for_other_networks=5e-4),
        "train_batch_size": 128,
        "rollout_fragment_length": 16,
        "n_step": 3,
        "weight_averaging_steps": 5000,
        "normalize_observations": True,
        "normalize_rewards": True,
        "target_network_update_freq": 250,
    }

    def _check_spaces(self, observations: Layout, actions: Layout) -> None:
        if not isinstance(actions.space, spaces.Discrete):
            raise ValueError(
                f"DQN needs a Discrete action space, not {actions.space}. PPO serves any, and SAC "
                "and TD3 serve a bounded Box."
            )

    def _add_coefficients(self) -> None:
        super()._add_coefficients()
        self.epsilon = epsilon = self.add_scalar("epsilon", 0.0)
        coefficient = Coefficient(
            ("epsilon_schedule",),
            lambda: PiecewiseSchedule(self.config["epsilon_schedule"]),
            lambda: [epsilon],
            report=lambda: epsilon,
        )
        self.learner.coefficients.add("cur_epsilon", coefficient)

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

    def action_distribution(self, inputs: Inputs) -> EpsilonGreedy:
        inputs = self.as_inputs(inputs)
        q_values = self._in_env_units(self.q_values(self.q_network, inputs))
        return EpsilonGreedy(q_values, inputs.action_mask, self.epsilon.value)

    def _read_values(self, inputs: Inputs, distribution: Distribution, actions: Tree) -> Stats:
        q_values = self._in_env_units(self.q_values(self.q_network, inputs))
        q_values = masked(q_values, inputs.action_mask)
        return {"q_values": q_values, "value": tf.reduce_max(q_values, axis=1)}

    def _pick(self, q_values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(
            q_values * one_hot(tf.cast(actions, tf.int32), self.action_size), axis=-1
        )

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

"""What DQN and PQN share: ε-greedy choice among one `Discrete` action's values."""

import functools

import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.learning.coefficients import Coefficient
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.learning.schedules import PiecewiseSchedule, check_points
from kerasrl_cb.networks.distributions import Distribution, masked
from kerasrl_cb.networks.exploration import EpsilonGreedy
from kerasrl_cb.networks.inputs import Inputs, one_hot
from kerasrl_cb.policy.mixins import LearningRateSchedule
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.policy.settings import MEMORY_SETTINGS, NORMALIZED_RELU
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.arguments import fraction
from kerasrl_cb.utils.config import Setting
from kerasrl_cb.utils.trees import Tree


class QPolicy(LearningRateSchedule, Policy):
    """A subclass gives `_action_values`."""

    loss_ignores_padding = True
    settings = {
        **MEMORY_SETTINGS,
        "epsilon_schedule": Setting(
            ((0, 1.0), (10_000, 0.02)),
            "(timestep, chance of a random action) points.",
            functools.partial(check_points, check_value=fraction),
        ),
        **NORMALIZED_RELU,
        "normalize_observations": True,
        "normalize_rewards": True,
    }

    def _action_values(self, inputs: Inputs) -> tf.Tensor:
        """In the env's units."""
        raise NotImplementedError

    def _check_spaces(self, observations: Layout, actions: Layout) -> None:
        if not isinstance(actions.space, spaces.Discrete):
            raise ValueError(
                f"{type(self).__name__} needs a Discrete action space, not {actions.space}. PPO "
                "serves any, and SAC and TD3 serve a bounded Box."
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

    def action_distribution(self, inputs: Inputs) -> EpsilonGreedy:
        inputs = self.as_inputs(inputs)
        return EpsilonGreedy(self._action_values(inputs), inputs.action_mask, self.epsilon.value)

    def _read_values(self, inputs: Inputs, distribution: Distribution, actions: Tree) -> Stats:
        q_values = masked(self._action_values(inputs), inputs.action_mask)
        return {"q_values": q_values, "value": tf.reduce_max(q_values, axis=1)}

    def _pick(self, q_values: tf.Tensor, actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(
            q_values * one_hot(tf.cast(actions, tf.int32), self.action_size), axis=-1
        )

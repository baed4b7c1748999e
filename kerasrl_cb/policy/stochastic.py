"""The policy network that PG, A2C, PPO and BC share."""

import keras
import tensorflow as tf

from kerasrl_cb.data.returns import standardized
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.protocols import Columns, Stats
from kerasrl_cb.networks.distributions import ActionDistribution, with_log_stds
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.mixins import LearningRateSchedule
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.utils.arguments import boolean, number, optional
from kerasrl_cb.utils.config import Setting


class StochasticPolicy(LearningRateSchedule, Policy):
    """For every action space. Deviations of continuous actions do not depend on the state."""

    loss_ignores_padding = True
    settings = {
        "normalize_observations": True,
        "initial_log_std": Setting(
            -0.5,
            "Log of a continuous action's first deviation, where its range is ±1. None is minus a "
            "sixth of the number of such actions, kept from -1.3 to -0.5.",
            optional(number(-20, 5)),
            fixed=True,
        ),
    }

    def build_networks(self) -> None:
        self.policy_network = self.make_network(self.action_size, gain=0.01, name="policy")
        self.log_std = None
        if size := sum(leaf.size for leaf in self.action_layout.leaves if leaf.is_box):
            if (first := self.config["initial_log_std"]) is None:
                # Many actions' noise adds up, and would hide what any one of them does.
                first = min(max(-size / 6, -1.3), -0.5)
            start = keras.initializers.Constant(first)
            self.log_std = self.add_weight(
                (size,), start, "float32", autocast=False, name="log_std"
            )

    def action_distribution(self, inputs: Inputs) -> ActionDistribution:
        inputs = self.as_inputs(inputs)
        parameters = self.policy_network(inputs)
        if self.log_std is not None:
            parameters = with_log_stds(self.action_layout, parameters, self.log_std.value)
        return self.make_distribution(parameters, inputs)

    def prepare_batch(self, batch: SampleBatch) -> Columns:
        columns = super().prepare_batch(batch)
        if "advantages" in columns and self.config.get("standardize_advantages"):
            columns["standardized_advantages"] = standardized(columns["advantages"])
        return columns


def advantages_of(batch: Inputs) -> tf.Tensor:
    """Standardised over the whole round, if the settings say so."""
    return batch["standardized_advantages" if "standardized_advantages" in batch else "advantages"]


def policy_gradient_loss(
    policy: StochasticPolicy, batch: Inputs, entropy_coeff: keras.Variable
) -> tuple[tf.Tensor, Stats]:
    """-A log π - α H"""
    distribution = policy.action_distribution(batch)
    stats = batch.means(
        policy_loss=-advantages_of(batch) * distribution.log_prob(batch["actions"]),
        entropy=distribution.entropy(),
    )
    return stats["policy_loss"] - entropy_coeff * stats["entropy"], stats


ADVANTAGE_SETTINGS = {
    "standardize_advantages": Setting(
        True, "Shift and scale each round's advantages to mean 0 and deviation 1.", boolean
    )
}

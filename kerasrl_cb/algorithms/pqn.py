"""Parallelised Q-learning (Gallici et al., 2025)."""

import keras
import tensorflow as tf

from kerasrl_cb.data.returns import add_advantages
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.losses import clones_recorded_data
from kerasrl_cb.learning.protocols import Columns, Stats
from kerasrl_cb.networks.distributions import masked
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.q_learning import QPolicy
from kerasrl_cb.policy.settings import COMMON_SETTINGS, MINIBATCH_SETTINGS
from kerasrl_cb.utils.arguments import fraction
from kerasrl_cb.utils.config import Setting


def _check_is_sampled(batch: SampleBatch, column: str) -> None:
    if column not in batch:
        raise ValueError(
            f"PQN learns only from rows that it sampled, which have `{column}`. On recorded data, "
            "use `rl.CQL`, `rl.IQL` or `rl.DQN`."
        )


@keras.saving.register_keras_serializable("kerasrl_cb")
class PQN(QPolicy):
    """Q-learning from many envs' fresh rows, with no replay and no target network.

    ```python
    rl.PQN(seed=0).fit(rl.tensor_envs.CartPole(), epochs=30)
    ```

    Attributes:
        q_network: gives each action's value, in the units that it learns in.
    """

    _has_critic = True
    default_num_envs = 32
    settings = {
        "lambda_": Setting(0.65, "Q(λ)'s trade of bias (0) against variance (1).", fraction),
        "minibatch_size": MINIBATCH_SETTINGS["minibatch_size"].with_default(128),
        "num_sgd_iter": MINIBATCH_SETTINGS["num_sgd_iter"].with_default(4),
        "epsilon_schedule": ((0, 1.0), (100_000, 0.05)),
        "rollout_fragment_length": 32,
        "lr": COMMON_SETTINGS["lr"].with_default(1e-3, for_other_networks=3e-4),
        "grad_clip": 10.0,
        "weight_averaging_steps": 50_000,
    }

    def build_networks(self) -> None:
        self.q_network = self.make_network(self.action_size, gain=0.01, name="q")

    def _action_values(self, inputs: Inputs) -> tf.Tensor:
        values, moments = self.q_network(inputs), self.builder.reward_moments
        return values if moments is None else moments.denormalize(values)

    def extra_action_outputs(self, inputs: Inputs) -> dict[str, tf.Tensor]:
        allowed = masked(self._action_values(inputs), inputs.usable_action_mask)
        return super().extra_action_outputs(inputs) | {"vf_preds": tf.reduce_max(allowed, axis=1)}

    def compute_advantages(self, batch: SampleBatch) -> SampleBatch:
        """Peng's Q(λ) return is GAE's value target, with the best allowed Q as the value."""
        _check_is_sampled(batch, "vf_preds")
        return add_advantages(batch, self.config["gamma"], self.config["lambda_"])

    def prepare_batch(self, batch: SampleBatch) -> Columns:
        _check_is_sampled(batch, "value_targets")
        return super().prepare_batch(batch)

    # So recorded rows lose another policy's targets, and are refused.
    @clones_recorded_data
    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """½ (Q(s, a) - target)²"""
        batch = self.as_inputs(batch)
        targets, moments = batch["value_targets"], self.builder.reward_moments
        targets = targets if moments is None else moments.normalize(targets)
        errors = self._pick(self.q_network(batch), batch["actions"]) - targets
        mean_q = batch.mean(self._pick(self._action_values(batch), batch["actions"]))
        return 0.5 * batch.mean(tf.square(errors)), {"mean_q": mean_q}

"""Advantage actor-critic: the synchronous form of Mnih et al. (2016)."""

import keras
import tensorflow as tf

from kerasrl_cb.learning.losses import clones_recorded_data
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.mixins import EntropyCoeffSchedule, ValueNetworkMixin
from kerasrl_cb.policy.settings import COMMON_SETTINGS, MEMORY_SETTINGS, NORMALIZED_RELU
from kerasrl_cb.policy.stochastic import (
    ADVANTAGE_SETTINGS,
    StochasticPolicy,
    policy_gradient_loss,
)


@keras.saving.register_keras_serializable("kerasrl_cb")
class A2C(EntropyCoeffSchedule, ValueNetworkMixin, StochasticPolicy):
    """One policy-gradient update per short round, with a critic. It serves every space.

    ```python
    rl.A2C(seed=0).fit("CartPole-v1", epochs=20)
    ```
    """

    settings = {
        **MEMORY_SETTINGS,
        **ADVANTAGE_SETTINGS,
        **NORMALIZED_RELU,
        "activation": COMMON_SETTINGS["activation"].with_default("relu", for_other_networks="tanh"),
        "rollout_fragment_length": 32,
        "lr": 1e-3,
        "weight_averaging_steps": 20_000,
        "grad_clip": 0.5,
        "normalize_rewards": True,
    }

    @clones_recorded_data
    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """-A log π + c (V - target)² - α H"""
        batch = self.as_inputs(batch)
        loss, stats = policy_gradient_loss(self, batch, self.entropy_coeff)
        stats["vf_loss"] = self.value_loss(batch)
        return loss + self.config["vf_loss_coeff"] * stats["vf_loss"], stats

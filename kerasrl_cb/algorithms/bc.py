"""Behaviour cloning."""

from typing import Any

import keras
import tensorflow as tf

from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.settings import MINIBATCH_SETTINGS
from kerasrl_cb.policy.stochastic import StochasticPolicy


@keras.saving.register_keras_serializable("kerasrl_cb")
class BC(StochasticPolicy):
    """Makes recorded actions likely. It serves every space, and needs no rewards.

    ```python
    policy = rl.BC()
    policy.fit((observations, actions), epochs=10)
    ```
    """

    learns_from_rewards = False
    settings = {"minibatch_size": MINIBATCH_SETTINGS["minibatch_size"], "lr": 1e-3}

    def prepare_run(self, samples: bool) -> None:
        if samples:
            raise ValueError("BC learns from recorded data, not in an env. For an env, use PPO.")
        super().prepare_run(samples)

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, dict[str, Any]]:
        """-log π"""
        return self.cloning_loss(batch)

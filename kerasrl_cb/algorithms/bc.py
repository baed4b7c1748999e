"""Behaviour cloning."""

import keras
import tensorflow as tf

from kerasrl_cb.learning.losses import cloning_loss
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.settings import MEMORY_SETTINGS, MINIBATCH_SETTINGS
from kerasrl_cb.policy.stochastic import StochasticPolicy


@keras.saving.register_keras_serializable("kerasrl_cb")
class BC(StochasticPolicy):
    """Makes recorded actions likely. It serves every space, and needs no rewards.

    ```python
    policy = rl.BC()
    policy.fit((observations, actions), epochs=10)
    ```
    """

    _needs_recorded_data = True
    settings = {
        **MEMORY_SETTINGS,
        "minibatch_size": MINIBATCH_SETTINGS["minibatch_size"],
        "lr": 1e-3,
    }

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """-log π"""
        return cloning_loss(self, self.as_inputs(batch))

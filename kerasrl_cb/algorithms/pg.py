"""REINFORCE (Williams, 1992)."""

import keras
import tensorflow as tf

from kerasrl_cb.data.returns import add_advantages
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.losses import clones_recorded_data
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.mixins import EntropyCoeffSchedule
from kerasrl_cb.policy.settings import MEMORY_SETTINGS
from kerasrl_cb.policy.stochastic import (
    ADVANTAGE_SETTINGS,
    StochasticPolicy,
    policy_gradient_loss,
)
from kerasrl_cb.utils.config import Setting


def _whole_episodes(name: str, mode: object) -> str:
    if mode != "complete_episodes":
        raise ValueError(
            f"PG has no critic to value the rest of a cut episode, so `{name}` must be "
            f'"complete_episodes", not {mode!r}. A2C and PPO can learn from fragments.'
        )
    return "complete_episodes"


@keras.saving.register_keras_serializable("kerasrl_cb")
class PG(EntropyCoeffSchedule, StochasticPolicy):
    """The plain policy gradient, from the returns of whole episodes. It serves every space.

    ```python
    rl.PG(seed=0).fit("CartPole-v1", epochs=30)
    ```
    """

    settings = {
        **MEMORY_SETTINGS,
        **ADVANTAGE_SETTINGS,
        "batch_mode": Setting(
            "complete_episodes", "A cut would bias the returns.", _whole_episodes
        ),
        "rollout_fragment_length": 64,
        "lr": 3e-3,
    }

    def compute_advantages(self, batch: SampleBatch) -> SampleBatch:
        """Without a critic, a row's advantage is its discounted return."""
        return add_advantages(batch, self.config["gamma"], 1.0)

    @clones_recorded_data
    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        return policy_gradient_loss(self, self.as_inputs(batch), self.entropy_coeff)

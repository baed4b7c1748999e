"""Proximal policy optimisation (Schulman et al., 2017)."""

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.losses import clones_recorded_data
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.mixins import EntropyCoeffSchedule, KLCoeffMixin, ValueNetworkMixin
from kerasrl_cb.policy.settings import COMMON_SETTINGS, MEMORY_SETTINGS, MINIBATCH_SETTINGS
from kerasrl_cb.policy.stochastic import (
    ADVANTAGE_SETTINGS,
    StochasticPolicy,
    advantages_of,
)
from kerasrl_cb.utils.arguments import boolean, positive
from kerasrl_cb.utils.config import Setting

# exp() of more would overflow, and turn one far-off row into a NaN for all.
_MAX_LOG_RATIO = 20.0
_LEAST_RATE_SHARE = 0.01


@keras.saving.register_keras_serializable("kerasrl_cb")
class PPO(KLCoeffMixin, EntropyCoeffSchedule, ValueNetworkMixin, StochasticPolicy):
    """PPO with a clipped objective, an adaptive KL penalty and GAE. It serves every space.

    ```python
    policy = rl.PPO(seed=0)
    policy.fit("CartPole-v1", epochs=10)
    ```

    Attributes:
        policy_network: gives the logits and means, as in A2C, PG and BC.
        log_std: the weight that holds the logs of continuous actions' deviations, or None.
    """

    settings = {
        **MEMORY_SETTINGS,
        **ADVANTAGE_SETTINGS,
        "minibatch_size": MINIBATCH_SETTINGS["minibatch_size"].with_default(128),
        "num_sgd_iter": MINIBATCH_SETTINGS["num_sgd_iter"].with_default(10),
        "clip_param": Setting(
            0.2, "How far from 1 a probability ratio may usefully move.", positive
        ),
        "adaptive_lr": Setting(
            True, "Use only as much of the rate as keeps the KL near `kl_target`.", boolean
        ),
        "lr": COMMON_SETTINGS["lr"].with_default(1e-3, for_other_networks=3e-4),
        "kl_target": 0.02,
        "initial_log_std": None,
        "held_noise": ((30_000, 0.5), (60_000, 0.0)),
        "weight_averaging_steps": 20_000,
        "grad_clip": 0.5,
        "normalize_rewards": True,
    }

    @clones_recorded_data
    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """-min(ρA, clip(ρ, 1 ± ε)A) + β KL(old ‖ new) + c (V - target)² - α H; ρ = π / π_old"""
        batch = self.as_inputs(batch)
        distribution = self.action_distribution(batch)
        log_ratio = distribution.log_prob(batch["actions"]) - batch["action_logp"]
        ratio = tf.exp(tf.minimum(log_ratio, _MAX_LOG_RATIO))
        advantages, clip = advantages_of(batch), self.config["clip_param"]
        clipped = tf.clip_by_value(ratio, 1.0 - clip, 1.0 + clip)

        stats = batch.means(
            policy_loss=-tf.minimum(ratio * advantages, clipped * advantages),
            kl=self.make_distribution(batch["action_dist_inputs"]).kl(distribution),
            entropy=distribution.entropy(),
        )
        stats["vf_loss"] = self.value_loss(batch)
        loss = (
            stats["policy_loss"]
            + self.kl_coeff * stats["kl"]
            + self.config["vf_loss_coeff"] * stats["vf_loss"]
            - self.entropy_coeff * stats["entropy"]
        )
        return loss, stats

    def _finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        super()._finish_batch(batch, stats)
        if not self.config["adaptive_lr"]:
            return
        state = self.run_state
        stats["lr_share"] = state.rate_share
        if "kl" in stats and not stats["skipped_updates"]:
            factor = np.clip((self.kl_target / max(stats["kl"], 1e-9)) ** 0.3, 0.5, 1.3)
            state.rate_share = float(np.clip(state.rate_share * factor, _LEAST_RATE_SHARE, 1.0))

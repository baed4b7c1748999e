"""The two critics that SAC and TD3 share (Fujimoto et al., 2018)."""

from collections.abc import Callable
from typing import cast

import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.learning.critics import critic_kind
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.networks.distributions import ActionDistribution, Distribution, masked
from kerasrl_cb.networks.inputs import Inputs, encode_actions, join_features
from kerasrl_cb.networks.network import Network
from kerasrl_cb.policy.mixins import LearningRateSchedule, TargetNetworkMixin
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.policy.settings import (
    COMMON_SETTINGS,
    CRITIC_SETTINGS,
    MEMORY_SETTINGS,
    NORMALIZED_RELU,
)
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.scaled_box import ScaledBox
from kerasrl_cb.utils.trees import Tree, tree_leaves

# Without fresh rows to correct them, values must move more slowly.
OFFLINE_DEFAULTS = {
    "lr": COMMON_SETTINGS["lr"].with_default(1e-3, for_other_networks=3e-4),
    "train_batch_size": 256,
    "n_step": 1,
    "tau": 0.02,
    "held_noise": 0.0,
    "weight_averaging_steps": 100_000,
}


def require_bounded_boxes(algorithm: str, actions: Layout, others: str) -> None:
    for leaf in actions.leaves:
        if not leaf.is_box or leaf.dtype.kind != "f":
            raise ValueError(f"{algorithm} cannot serve the action space {actions.space}. {others}")
        if not leaf.bounded.all():
            raise ValueError(
                f"{algorithm} needs finite bounds, but {leaf.name} is {leaf.space}, with an "
                "infinite bound. Bound the space, or use PPO."
            )


def require_offline_actions(algorithm: str, actions: Layout) -> None:
    """Actions that were scaled by their range in the data stay within it."""
    if not isinstance(actions.space, spaces.Discrete | ScaledBox):
        require_bounded_boxes(
            algorithm, actions, "It serves one Discrete, or float Boxes; BC serves any."
        )


def climbing(values_of: Callable[[tf.Tensor], tf.Tensor], actions: tf.Tensor) -> tf.Tensor:
    """`values_of(actions)`, with gradients for the actions but none for the critic's weights."""
    fixed = tf.stop_gradient(actions)
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(fixed)
        values = values_of(fixed)[:, 0]
    slopes = tf.stop_gradient(tape.gradient(values, fixed))
    return tf.stop_gradient(values) + tf.reduce_sum(slopes * (actions - fixed), axis=1)


class TwinCriticPolicy(TargetNetworkMixin, LearningRateSchedule, Policy):
    """One optimizer covers actor and critics, so Keras's callbacks and checkpoints do too."""

    off_policy = True
    loss_ignores_padding = True
    steps_per_update = 1
    settings = {
        **MEMORY_SETTINGS,
        **CRITIC_SETTINGS,
        "hidden_units": (128, 128),
        **NORMALIZED_RELU,
        "lr": COMMON_SETTINGS["lr"].with_default(2e-3, for_other_networks=1e-3),
        "train_batch_size": 128,
        "rollout_fragment_length": 8,
        "replay_capacity": 1_000_000,
        "n_step": 2,
        "target_network_update_freq": 1,
        "tau": 0.04,
        "held_noise": ((2000, 1.0), (8000, 0.0)),
        "weight_averaging_steps": 1000,
        "normalize_observations": True,
        "normalize_rewards": True,
    }

    @property
    def _is_discrete(self) -> bool:
        return isinstance(self.action_layout.space, spaces.Discrete)

    def _build_critics(self, outputs: int, takes_actions: bool) -> None:
        self._critic = critic_kind(self.config.get("num_quantiles"))
        self._critics_take_actions = takes_actions
        outputs *= self._critic.width

        def pair(name: str) -> list[Network]:
            return [
                self.make_network(
                    outputs,
                    name=f"{name}_{n}",
                    gain=None,
                    takes_actions=takes_actions,
                    is_critic=True,
                )
                for n in (1, 2)
            ]

        self.critics, self.target_critics = pair("critic"), pair("target_critic")

    def target_pairs(self) -> list[tuple[Network, Network]]:
        return list(zip(self.critics, self.target_critics, strict=True))

    def _estimates(
        self, critics: list[Network], inputs: Inputs, actions: tf.Tensor | None = None
    ) -> list[tf.Tensor]:
        return [self._critic.estimates(critic(inputs, actions)) for critic in critics]

    def _next_q(self, batch: Inputs, actions: tf.Tensor | None = None) -> tf.Tensor:
        estimates = self._estimates(self.target_critics, batch.following, actions)
        return self._critic.cautious(*estimates)

    def _read_values(self, inputs: Inputs, distribution: Distribution, actions: Tree) -> Stats:
        """Of a continuous action, the one taken. Of a `Discrete`, every one, and their mean."""
        taken = join_features(tree_leaves(actions)) if self._critics_take_actions else None
        q_values = self._critic.for_actor(*self._estimates(self.critics, inputs, taken))
        q_values = self._in_env_units(q_values)
        if taken is not None:
            return dict.fromkeys(("q_values", "value"), q_values[:, 0])
        chances = cast(ActionDistribution, distribution).probabilities()
        value = tf.reduce_sum(chances * q_values, axis=1)
        return {"q_values": masked(q_values, inputs.action_mask), "value": value}

    def _recorded_q(self, batch: Inputs, critics: list[Network] | None = None) -> list[tf.Tensor]:
        """Each critic's value of the actions as the env got them."""
        taken = join_features(tree_leaves(encode_actions(self.action_layout, batch["actions"])))
        if not self._critics_take_actions:
            estimates = self._estimates(critics or self.critics, batch)
            return [tf.reduce_sum(values * taken, axis=-1) for values in estimates]
        # Unlike `clip_by_value`, this keeps a NaN, so that the update is skipped.
        taken = tf.where(tf.abs(taken) > 1.0, tf.sign(taken), taken)
        return [values[..., 0] for values in self._estimates(critics or self.critics, batch, taken)]

    def _critic_stats(self, batch: Inputs, q: list[tf.Tensor], next_values: tf.Tensor) -> Stats:
        targets, critic = self.td_targets(batch, next_values), self._critic
        losses = critic.loss(q[0], targets) + critic.loss(q[1], targets)
        stats = batch.means(
            critic_loss=batch.get("weights", 1.0) * losses,
            mean_q=self._in_env_units(critic.mean(q[0])),
        )
        first, second = (tf.abs(critic.mean(values) - critic.mean(targets)) for values in q)
        return stats | {"td_error": self._in_env_units(0.5 * (first + second))}

"""How the off-policy algorithms choose actions. All but `EpsilonGreedy` act within [-1, 1]."""

import math

import tensorflow as tf

from kerasrl_cb.networks.distributions import (
    MASKED_LOGIT,
    Gaussian,
    actions_from_columns,
    best_allowed,
    masked,
    softplus,
    standard_normal,
)
from kerasrl_cb.networks.inputs import join_features, one_hot
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.trees import Tree, tree_leaves


class EpsilonGreedy:
    """The best allowed action, or with probability `epsilon` any allowed one."""

    def __init__(self, q_values: tf.Tensor, mask: tf.Tensor | None, epsilon: tf.Tensor) -> None:
        self.parameters = masked(q_values, mask)
        self.noise_size = int(q_values.shape[1]) + 1
        self._mask, self._epsilon = mask, epsilon

    def mode(self) -> tf.Tensor:
        return best_allowed(self.parameters, self._mask)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        coin, scores = tf.split(noise, [1, self.noise_size - 1], axis=1)
        return best_allowed(tf.where(coin < self._epsilon, scores, self.parameters), self._mask)

    def probabilities(self) -> tf.Tensor:
        size = self.noise_size - 1
        if self._mask is None:
            by_chance = 1.0 / size
        else:
            allowed = tf.cast(self._mask, tf.float32)
            by_chance = allowed / tf.maximum(tf.reduce_sum(allowed, axis=1, keepdims=True), 1.0)
        return self._epsilon * by_chance + (1.0 - self._epsilon) * one_hot(self.mode(), size)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        taken = one_hot(tf.cast(actions, tf.int32), self.noise_size - 1)
        return tf.math.log(tf.reduce_sum(self.probabilities() * taken, axis=1))


def _as_actions(layout: Layout, flat: tf.Tensor) -> Tree:
    sizes = [leaf.size for leaf in layout.leaves]
    return actions_from_columns(layout, tf.split(flat, sizes, axis=1) if sizes[1:] else [flat])


class SquashedGaussian:
    """tanh of a normal (Haarnoja et al., 2018)."""

    def __init__(self, layout: Layout, parameters: tf.Tensor) -> None:
        self.layout, self.parameters = layout, parameters
        self.gaussian = Gaussian(parameters)
        self.noise_size = self.gaussian.noise_size

    def mode(self) -> Tree:
        return _as_actions(self.layout, tf.tanh(self.gaussian.mean))

    def sample(self, noise: tf.Tensor) -> Tree:
        return _as_actions(self.layout, tf.tanh(self.gaussian.sample(noise)))

    def reparameterized(self, normal: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        """From standard normal draws: flat, differentiable actions and their log-densities."""
        unsquashed = self.gaussian.mean + tf.exp(self.gaussian.log_std) * normal
        return tf.tanh(unsquashed), self._log_prob(unsquashed)

    def log_prob(self, actions: Tree) -> tf.Tensor:
        given = join_features(tree_leaves(actions))
        flat = tf.clip_by_value(given, -1 + 1e-6, 1 - 1e-6)
        inside = self._log_prob(0.5 * tf.math.log((1.0 + flat) / (1.0 - flat)))
        return tf.where(tf.reduce_max(tf.abs(given), axis=1) > 1 + 1e-4, MASKED_LOGIT, inside)

    def _log_prob(self, unsquashed: tf.Tensor) -> tf.Tensor:
        log_slope = 2.0 * (math.log(2.0) - unsquashed - softplus(-2.0 * unsquashed))
        return self.gaussian.log_prob(unsquashed) - tf.reduce_sum(log_slope, axis=1)


class NoisyAction:
    """A deterministic action plus normal noise, clipped. Densities ignore the clipping."""

    def __init__(self, layout: Layout, action: tf.Tensor, deviation: float) -> None:
        self.layout, self.parameters, self._deviation = layout, action, deviation
        self.noise_size = 2 * int(action.shape[1])

    def mode(self) -> Tree:
        return _as_actions(self.layout, self.parameters)

    def sample(self, noise: tf.Tensor) -> Tree:
        noisy = self.parameters + self._deviation * standard_normal(noise)
        return _as_actions(self.layout, tf.clip_by_value(noisy, -1.0, 1.0))

    def log_prob(self, actions: Tree) -> tf.Tensor:
        log_std = tf.zeros_like(self.parameters) + math.log(max(self._deviation, 1e-8))
        gaussian = Gaussian(tf.concat([self.parameters, log_std], axis=1))
        return gaussian.log_prob(join_features(tree_leaves(actions)))


def uniform_actions(layout: Layout, noise: tf.Tensor) -> tuple[Tree, tf.Tensor]:
    """Continuous actions from all over their range, and their log-density."""
    size = sum(leaf.size for leaf in layout.leaves)
    log_density = tf.zeros_like(noise[:, 0]) - size * math.log(2.0)
    return _as_actions(layout, 2.0 * noise[:, :size] - 1.0), log_density

"""Action distributions.

Randomness comes in as a matrix of uniform `noise`, so that every runtime draws the same action.
Continuous actions live in [-1, 1], which `env_actions` stretches to the space's bounds.
"""

import abc
import functools
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

import numpy as np
import tensorflow as tf

from kerasrl_cb.networks.inputs import flatten_rows, one_hot
from kerasrl_cb.spaces.layout import FLOAT32_MAX, Layout, Leaf
from kerasrl_cb.spaces.masks import mask_format
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map

# Finite, so that a masked option's 0 × log 0 is 0 and not NaN.
MASKED_LOGIT = -1e30
LOG_STD_RANGE = (-20.0, 10.0)
_LOG_SQRT_TAU = 0.5 * math.log(math.tau)


class Distribution(Protocol):
    """What `action_distribution` returns: a distribution per row. All its methods are traced.

    Actions have the space's nesting, in the sampler's terms: int32 choices from 0, and float32
    values where a Box's bounds are ±1. A2C, PG and PPO also call `entropy()`, and PPO `kl(other)`
    on `make_distribution(parameters)`. `probabilities()`, if there is one, serves `predict`.
    A distribution must obey `inputs.action_mask` itself. See `examples/custom_distribution.py`.

    Attributes:
        noise_size: the uniform numbers that one action takes.
        parameters: a float32 matrix, recorded as `action_dist_inputs`.
    """

    noise_size: int
    parameters: tf.Tensor

    @abc.abstractmethod
    def sample(self, noise: tf.Tensor) -> Tree:
        """From `noise` alone: [rows, `noise_size`], uniform in [0, 1)."""

    @abc.abstractmethod
    def mode(self) -> Tree:
        """The greedy actions."""

    @abc.abstractmethod
    def log_prob(self, actions: Tree) -> tf.Tensor:
        """One number per row."""


def _log(values: tf.Tensor) -> tf.Tensor:
    return tf.math.log(tf.maximum(values, 1e-30))


def _split(matrix: tf.Tensor, widths: list[int]) -> list[tf.Tensor]:
    return [matrix] if len(widths) == 1 else tf.split(matrix, widths, axis=1)


def _join(matrices: list[tf.Tensor]) -> tf.Tensor:
    return matrices[0] if len(matrices) == 1 else tf.concat(matrices, axis=1)


def standard_normal(noise: tf.Tensor) -> tf.Tensor:
    """Two uniform columns for each normal one (Box and Muller, 1958)."""
    radius, angle = tf.split(noise, 2, axis=1)
    return tf.sqrt(-2.0 * _log(1.0 - radius)) * tf.cos(math.tau * angle)


def masked(logits: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    return logits if mask is None else tf.where(mask, logits, MASKED_LOGIT)


def _above_masked(scores: tf.Tensor) -> tf.Tensor:
    """Finite, too. The ONNX converter turns any other test for NaN into arithmetic."""
    limit = -MASKED_LOGIT / 10
    return tf.clip_by_value(tf.where(tf.not_equal(scores, scores), -limit, scores), -limit, limit)


def best_allowed(scores: tf.Tensor, mask: tf.Tensor | None) -> tf.Tensor:
    """Each row's highest allowed score. Even among NaNs, the choice is an allowed one."""
    scores = scores if mask is None else masked(_above_masked(scores), mask)
    return tf.argmax(scores, axis=1, output_type=tf.int32)


class Categorical:
    def __init__(self, logits: tf.Tensor, mask: tf.Tensor | None = None) -> None:
        self.parameters = logits = masked(logits, mask)
        self._mask = mask
        self.noise_size = int(logits.shape[1])
        self.log_probs = tf.nn.log_softmax(logits)
        self.probs = tf.exp(self.log_probs)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return best_allowed(self.parameters - _log(-_log(noise)), self._mask)

    def mode(self) -> tf.Tensor:
        return best_allowed(self.parameters, self._mask)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        chosen = one_hot(tf.reshape(tf.cast(actions, tf.int32), [-1]), self.noise_size)
        return tf.reduce_sum(self.log_probs * chosen, axis=1)

    def probabilities(self) -> tf.Tensor:
        return self.probs

    def entropy(self) -> tf.Tensor:
        return -tf.reduce_sum(self.probs * self.log_probs, axis=1)

    def kl(self, other: "Categorical") -> tf.Tensor:
        return tf.reduce_sum(self.probs * (self.log_probs - other.log_probs), axis=1)


class Categoricals:
    """Several choices of one size. Each becomes a row, so that more of them add no operations."""

    def __init__(self, logits: tf.Tensor, mask: tf.Tensor | None, count: int) -> None:
        self.parameters, self._count = masked(logits, mask), count
        self.noise_size = int(logits.shape[1])
        own_mask = None if mask is None else self._by_choice(mask)
        self._choices = Categorical(self._by_choice(logits), own_mask)

    def _by_choice(self, matrix: tf.Tensor) -> tf.Tensor:
        return tf.reshape(matrix, [-1, self.noise_size // self._count])

    def _by_row(self, values: tf.Tensor) -> tf.Tensor:
        return tf.reshape(values, [-1, self._count])

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return self._by_row(self._choices.sample(self._by_choice(noise)))

    def mode(self) -> tf.Tensor:
        return self._by_row(self._choices.mode())

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        return tf.reduce_sum(self._by_row(self._choices.log_prob(actions)), axis=1)

    def probabilities(self) -> tf.Tensor:
        return tf.reshape(self._choices.probs, [-1, self.noise_size])

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self._by_row(self._choices.entropy()), axis=1)

    def kl(self, other: "Categoricals") -> tf.Tensor:
        return tf.reduce_sum(self._by_row(self._choices.kl(other._choices)), axis=1)


class Bernoulli:
    def __init__(self, logits: tf.Tensor, mask: tf.Tensor | None = None) -> None:
        """`mask` has two flags per bit: whether it may be 0, and whether it may be 1."""
        if mask is not None:
            logits = masked(_above_masked(logits), mask[:, 1::2])
            logits = tf.where(mask[:, ::2], logits, -MASKED_LOGIT)
        self.parameters = logits
        self.noise_size = int(logits.shape[1])
        self.log_on, self.log_off = -softplus(-logits), -softplus(logits)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.cast(noise < tf.sigmoid(self.parameters), tf.float32)

    def mode(self) -> tf.Tensor:
        return tf.cast(self.parameters > 0.0, tf.float32)

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        on = tf.cast(actions, tf.float32)
        return tf.reduce_sum(on * self.log_on + (1.0 - on) * self.log_off, axis=1)

    def probabilities(self) -> tf.Tensor:
        return tf.sigmoid(self.parameters)

    def entropy(self) -> tf.Tensor:
        return -self.log_prob(tf.sigmoid(self.parameters))

    def kl(self, other: "Bernoulli") -> tf.Tensor:
        return -self.entropy() - other.log_prob(tf.sigmoid(self.parameters))


def softplus(values: tf.Tensor) -> tf.Tensor:
    """Stable for any value, and made of operators that LiteRT has."""
    return 0.5 * (values + tf.abs(values)) + tf.math.log(1.0 + tf.exp(-tf.abs(values)))


class Gaussian:
    """Independent normals; `parameters` is the means, then the logs of the deviations."""

    def __init__(self, parameters: tf.Tensor) -> None:
        self.parameters = parameters
        self.noise_size = int(parameters.shape[1])
        self.mean, log_std = tf.split(parameters, 2, axis=1)
        self.log_std = tf.clip_by_value(log_std, *LOG_STD_RANGE)

    def sample(self, noise: tf.Tensor) -> tf.Tensor:
        return self.mean + tf.exp(self.log_std) * standard_normal(noise)

    def mode(self) -> tf.Tensor:
        return self.mean

    def log_prob(self, actions: tf.Tensor) -> tf.Tensor:
        scaled = (tf.cast(actions, tf.float32) - self.mean) * tf.exp(-self.log_std)
        return -tf.reduce_sum(0.5 * scaled * scaled + self.log_std + _LOG_SQRT_TAU, axis=1)

    def entropy(self) -> tf.Tensor:
        return tf.reduce_sum(self.log_std + _LOG_SQRT_TAU + 0.5, axis=1)

    def kl(self, other: "Gaussian") -> tf.Tensor:
        gap = (self.mean - other.mean) * tf.exp(-other.log_std)
        log_ratio = self.log_std - other.log_std
        return tf.reduce_sum(0.5 * (tf.exp(2.0 * log_ratio) + gap * gap - 1.0) - log_ratio, axis=1)


class _Part(NamedTuple):
    """An independent part of an action, and its number of parameters, columns and mask flags."""

    make: Callable[[tf.Tensor, tf.Tensor | None], Any]
    width: int
    columns: int
    flags: int


def _parts_of(leaf: Leaf) -> list[_Part]:
    if leaf.is_box:
        return [_Part(lambda parameters, _: Gaussian(parameters), 2 * leaf.size, leaf.size, 0)]
    if not leaf.is_categorical:
        return [_Part(Bernoulli, leaf.size, leaf.size, 2 * leaf.size)]
    if not leaf.shape:
        return [_Part(Categorical, leaf.choices[0], 1, leaf.choices[0])]
    runs = ((size, len(list(run))) for size, run in itertools.groupby(leaf.choices))
    return [
        _Part(functools.partial(Categoricals, count=count), size * count, count, size * count)
        for size, count in runs
    ]


def _masks_by_part(layout: Layout, mask: tf.Tensor) -> Iterator[tf.Tensor | None]:
    """By slicing, since LiteRT cannot split booleans."""
    for leaf in layout.leaves:
        start = mask_format(layout).places.get(leaf.path, slice(0, 0)).start
        for part in _parts_of(leaf):
            is_whole = part.flags == mask.shape[1]
            yield mask if is_whole else mask[:, start : start + part.flags] if part.flags else None
            start += part.flags


def actions_from_columns(layout: Layout, columns: list[tf.Tensor]) -> Tree:
    """One matrix per leaf as a batch of actions."""
    shaped = (tf.reshape(c, [-1, *f.shape]) for f, c in zip(layout.leaves, columns, strict=True))
    return tree_like(layout.tree, shaped)


class ActionDistribution:
    """Independent categorical, Bernoulli and normal parts, in the shape of any action space."""

    def __init__(self, layout: Layout, parameters: tf.Tensor, mask: tf.Tensor | None = None):
        self.layout = layout
        kinds = [part for leaf in layout.leaves for part in _parts_of(leaf)]
        masks = [None] * len(kinds) if mask is None else list(_masks_by_part(layout, mask))
        pieces = _split(parameters, [kind.width for kind in kinds])
        self.parts = [
            k.make(piece, own) for k, piece, own in zip(kinds, pieces, masks, strict=True)
        ]
        self.parameters = parameters if mask is None else _join([p.parameters for p in self.parts])
        self.noise_size = int(parameters.shape[1])

    @staticmethod
    def parameter_size(layout: Layout) -> int:
        return sum(part.width for leaf in layout.leaves for part in _parts_of(leaf))

    def _assemble(self, values: list[tf.Tensor]) -> Tree:
        remaining = iter(values)
        per_leaf = [[next(remaining) for _ in _parts_of(leaf)] for leaf in self.layout.leaves]
        return actions_from_columns(self.layout, list(map(_join, per_leaf)))

    def sample(self, noise: tf.Tensor) -> Tree:
        noises = _split(noise, [part.noise_size for part in self.parts])
        return self._assemble([p.sample(n) for p, n in zip(self.parts, noises, strict=True)])

    def mode(self) -> Tree:
        return self._assemble([part.mode() for part in self.parts])

    def log_prob(self, actions: Tree) -> tf.Tensor:
        columns = [
            column
            for leaf, values in zip(self.layout.leaves, tree_leaves(actions), strict=True)
            for column in _split(flatten_rows(values), [part.columns for part in _parts_of(leaf)])
        ]
        return _total([p.log_prob(c) for p, c in zip(self.parts, columns, strict=True)])

    def probabilities(self) -> Tree:
        """Per leaf: of each option, or that each bit is 1. Beside those, a Box has no columns."""
        if all(leaf.is_box for leaf in self.layout.leaves):
            return None
        parts, found = iter(self.parts), []
        for leaf in self.layout.leaves:
            own = [next(parts) for _ in _parts_of(leaf)]
            if leaf.is_box:
                found.append(own[0].mean[:, :0])
            else:
                chances = _join([part.probabilities() for part in own])
                found.append(
                    chances if leaf.is_categorical else tf.reshape(chances, [-1, *leaf.shape])
                )
        return tree_like(self.layout.tree, found)

    def entropy(self) -> tf.Tensor:
        return _total([part.entropy() for part in self.parts])

    def kl(self, other: "ActionDistribution") -> tf.Tensor:
        """KL(self ‖ other) for each row."""
        return _total([p.kl(q) for p, q in zip(self.parts, other.parts, strict=True)])


def _total(terms: list[tf.Tensor]) -> tf.Tensor:
    return sum(terms[1:], terms[0])


def with_log_stds(layout: Layout, outputs: tf.Tensor, log_std: tf.Tensor) -> tf.Tensor:
    """Completes a head's logits and means with deviations that do not depend on the state."""
    widths = [sum(leaf.choices) if leaf.is_categorical else leaf.size for leaf in layout.leaves]
    boxes = [leaf.size for leaf in layout.leaves if leaf.is_box]
    log_stds = iter(_split(log_std[None], boxes))
    pieces = []
    for leaf, piece in zip(layout.leaves, _split(outputs, widths), strict=True):
        pieces += [piece, next(log_stds) + tf.zeros_like(piece)] if leaf.is_box else [piece]
    return _join(pieces)


def _float32_inside(bound: np.ndarray, inward: float) -> np.ndarray:
    """Rounds towards the inside, so that a float64 Box contains the float32 action."""
    exact = np.clip(bound.astype(float), -FLOAT32_MAX, FLOAT32_MAX)
    rounded = exact.astype(np.float32)
    outside = (rounded - exact) * inward < 0
    return np.where(outside, np.nextafter(rounded, np.float32(inward * np.inf)), rounded)


def env_actions(layout: Layout, actions: Tree) -> Tree:
    """Sampled actions as the env takes them, still as float32 or int32."""

    def convert(leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
        if leaf.is_categorical:
            return values + leaf.low.astype(np.int32) if leaf.low.any() else values
        if not leaf.is_box:
            return values
        center, radius = (np.float32(part) for part in leaf.center_and_radius)
        values = center + radius * values
        if leaf.dtype.kind != "f":
            values = tf.round(values)
        values = tf.maximum(values, _float32_inside(leaf.low, 1.0))
        return tf.minimum(values, _float32_inside(leaf.high, -1.0))

    return tree_map(convert, layout.tree, actions)


def as_sampled(layout: Layout, actions: Tree) -> Tree:
    """`Layout.to_sample`, traced."""

    def convert(leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
        if leaf.is_categorical:
            return values - leaf.low.astype(np.int32)
        if not leaf.is_box:
            return values
        center, radius = leaf.center_and_radius
        return (values - np.float32(center)) / np.float32(np.where(radius > 0, radius, 1.0))

    return tree_map(convert, layout.tree, actions)

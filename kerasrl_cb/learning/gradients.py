"""Gradients that are clipped, and that never write a NaN into the weights."""

from collections.abc import Iterator, Sequence
from typing import Any, Protocol

import keras
import tensorflow as tf

from kerasrl_cb.compute.kernels import faster_gradients
from kerasrl_cb.learning.devices import Devices
from kerasrl_cb.learning.optimizers import is_small, join_flat, split_like
from kerasrl_cb.learning.protocols import Objective


class UpdateGuard:
    """Counts skipped updates in a variable, which also works inside a branch or a loop."""

    def __init__(self) -> None:
        with tf.init_scope():
            self.skips = tf.Variable(0, dtype=tf.int64, trainable=False)
        # Set while tracing, if the step applies its gradients only when they are finite.
        self.applies_safely = False


class _Learner(Protocol):
    guard: UpdateGuard
    devices: Devices


class Learning(Objective, Protocol):
    @property
    def learner(self) -> _Learner: ...


_Pair = tuple[tf.Tensor, keras.Variable]


class Gradients(Sequence[_Pair]):
    """(gradient, variable) pairs for `optimizer.apply_gradients`; zeros if any is not finite."""

    def __init__(self, policy: Learning, pairs: list[_Pair], loss: tf.Tensor) -> None:
        """The gradients in `pairs` are of the loss as the optimizer scales it."""
        self._policy, self._pairs = policy, pairs
        scale = policy.optimizer.scale_loss(tf.ones_like(loss))
        # As one vector, the small ones are measured and clipped in one operation each.
        self._small = [gradient for gradient, _ in pairs if is_small(gradient)]
        self._joined = join_flat(self._small)
        parts = [*(gradient for gradient, _ in pairs if not is_small(gradient)), self._joined]
        norm = tf.sqrt(tf.add_n([tf.reduce_sum(part * part) for part in parts])) / scale
        self.norm = tf.where(tf.math.is_finite(loss), norm, float("nan"))
        self.is_finite = tf.math.is_finite(self.norm)
        limit = policy.config["grad_clip"]
        self._shrink = None if limit is None else limit / tf.maximum(self.norm, limit)
        policy.learner.guard.skips.assign_add(tf.cast(~self.is_finite, tf.int64), read_value=False)

    def __len__(self) -> int:
        return len(self._pairs)

    def __getitem__(self, index: int | slice) -> Any:
        if isinstance(index, slice):
            return list(self)[index]
        gradient, variable = self._pairs[index]
        return tf.where(self.is_finite, self._clipped(gradient), tf.zeros_like(gradient)), variable

    def _clipped(self, gradient: tf.Tensor) -> tf.Tensor:
        return gradient if self._shrink is None else gradient * self._shrink

    def __iter__(self) -> Iterator[tuple[tf.Tensor, keras.Variable]]:
        return (self[index] for index in range(len(self)))

    def apply(self) -> None:
        """Has the policy's optimizer take its step, unless a gradient is not finite."""
        optimizer = self._policy.optimizer
        gradients, variables = map(list, zip(*self._pairs, strict=True))

        def step() -> None:
            # Clipping in here lets XLA fuse it with the update.
            small = iter(split_like(self._clipped(self._joined), self._small))
            clipped = [next(small) if is_small(g) else self._clipped(g) for g in gradients]
            self._policy.learner.devices.apply(optimizer, clipped, variables)

        self._policy.learner.guard.applies_safely = True
        if isinstance(optimizer, keras.optimizers.LossScaleOptimizer):
            # It skips by itself, and must see the overflow to lower its scale.
            step()
        else:
            tf.cond(self.is_finite, step, lambda: None)


def compute_gradients(
    policy: Learning,
    tape: tf.GradientTape,
    loss: tf.Tensor,
    variables: Sequence[keras.Variable] | None = None,
) -> Gradients:
    """The gradients of `loss`, clipped to the global norm `policy.config["grad_clip"]`.

    If one is not finite, the learner undoes or skips the whole update, and counts it in
    `skipped_updates`. Apply the result with its `apply()`, or with any optimizer.
    """
    variables = policy.trainable_variables if variables is None else variables
    found = scaled_gradients(policy, tape, loss, variables)
    return Gradients(policy, [(g, variables[place]) for place, g in found.items()], loss)


def scaled_gradients(
    policy: Objective, tape: tf.GradientTape, loss: tf.Tensor, variables: Sequence[keras.Variable]
) -> dict[int, tf.Tensor]:
    """By place in `variables`, for those that the loss depends on."""
    scale = policy.optimizer.scale_loss(tf.ones_like(loss))
    with faster_gradients():
        raw = tape.gradient(loss, variables, output_gradients=scale)
    found = {place: tf.convert_to_tensor(g) for place, g in enumerate(raw) if g is not None}
    if not found:
        raise ValueError(
            "The loss depends on no trainable weight. Compute it from the policy's networks, with "
            "TensorFlow or `keras.ops` operations."
        )
    return found

"""The default optimizer."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.utils.private_api import AdamInOneStep

# Above this, the arithmetic outweighs the cost of launching a kernel, and joining is a loss.
_SMALL = 8192


def is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= _SMALL


def join_flat(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors], axis=0)


@keras.saving.register_keras_serializable("kerasrl_cb")
class FusedAdam(AdamInOneStep):
    """Keras's Adam, with the moments of all small weights in one vector.

    The updates are the same. For a small network they run and compile in much less time.
    """

    def build(self, variables: list[keras.Variable]) -> None:
        if self.built:
            return
        if self.amsgrad:
            raise ValueError("For `amsgrad`, use `keras.optimizers.Adam`.")
        keras.optimizers.Optimizer.build(self, variables)
        sizes = [math.prod(v.shape) for v in variables if is_small(v)]
        shapes = [(sum(sizes),), *(v.shape for v in variables if not is_small(v))]
        self.moments = [
            [self.add_variable(shape, name=f"{kind}_{index}") for kind in ("momentum", "velocity")]
            for index, shape in enumerate(shapes)
        ]
        self._built_for = lambda: variables

    def _step(
        self, gradient: tf.Tensor, moments: list[Any], rate: tf.Tensor, live: Any = None
    ) -> tf.Tensor:
        momentum, velocity = moments
        first, second = 1 - self.beta_1, 1 - self.beta_2
        if live is not None:
            first, second, rate = first * live, second * live, rate * live
        new_momentum = momentum.value + (gradient - momentum.value) * first
        new_velocity = velocity.value + (gradient * gradient - velocity.value) * second
        momentum.value.assign(new_momentum, read_value=False)
        velocity.value.assign(new_velocity, read_value=False)
        return rate * new_momentum / (tf.sqrt(new_velocity) + self.epsilon)

    def update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        step = tf.cast(self.iterations + 1, tf.float32)
        rate = (
            tf.cast(learning_rate, tf.float32)
            * tf.sqrt(1 - self.beta_2**step)
            / (1 - self.beta_1**step)
        )
        given = {id(v): tf.convert_to_tensor(g) for g, v in zip(gradients, variables, strict=True)}
        large = [v for v in self._built_for() if not is_small(v)]
        for variable, moments in zip(large, self.moments[1:], strict=True):
            if id(variable) in given:
                variable.value.assign_sub(
                    self._step(given[id(variable)], moments, rate), read_value=False
                )

        if small := [v for v in self._built_for() if is_small(v)]:
            sizes, has_gradient = (
                [math.prod(v.shape) for v in small],
                [id(v) in given for v in small],
            )
            # A weight without a gradient keeps its value and its moments.
            live = None if all(has_gradient) else np.repeat(np.float32(has_gradient), sizes)
            joined = join_flat(
                [given[id(v)] if id(v) in given else tf.zeros(v.shape) for v in small]
            )
            changes = tf.split(self._step(joined, self.moments[0], rate, live), sizes)
            for variable, change in zip(small, changes, strict=True):
                if id(variable) in given:
                    variable.value.assign_sub(tf.reshape(change, variable.shape), read_value=False)

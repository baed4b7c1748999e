"""The default optimizer."""

import math
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_keras import AdamInOneStep

# Above this, the arithmetic outweighs the cost of launching a kernel, and joining is a loss.
_SMALL = 8192


def is_small(tensor: Any) -> bool:
    return math.prod(tensor.shape) <= _SMALL


def join_flat(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors] or [tf.zeros(0)], axis=0)


def split_like(joined: tf.Tensor, examples: list[Any]) -> list[tf.Tensor]:
    """Undoes `join_flat`."""
    parts = tf.split(joined, [math.prod(x.shape) for x in examples]) if examples else []
    return [tf.reshape(part, x.shape) for part, x in zip(parts, examples, strict=True)]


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

    def update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        step, rate = tf.cast(self.iterations + 1, tf.float32), tf.cast(learning_rate, tf.float32)
        powers = self.beta_1**step, self.beta_2**step
        given = {id(v): tf.convert_to_tensor(g) for g, v in zip(gradients, variables, strict=True)}
        large = [v for v in self._built_for() if not is_small(v)]
        for variable, (momentum, velocity) in zip(large, self.moments[1:], strict=True):
            if id(variable) in given:
                # One pass over memory, with or without XLA.
                tf.raw_ops.ResourceApplyAdam(
                    var=variable.value.handle,
                    m=momentum.value.handle,
                    v=velocity.value.handle,
                    beta1_power=powers[0],
                    beta2_power=powers[1],
                    lr=rate,
                    beta1=self.beta_1,
                    beta2=self.beta_2,
                    epsilon=self.epsilon,
                    grad=given[id(variable)],
                )
        if small := [v for v in self._built_for() if is_small(v)]:
            self._update_together(small, given, rate * tf.sqrt(1 - powers[1]) / (1 - powers[0]))

    def _update_together(
        self, variables: list[Any], given: dict[int, tf.Tensor], rate: tf.Tensor
    ) -> None:
        sizes = [math.prod(v.shape) for v in variables]
        has_gradient = [id(v) in given for v in variables]
        gradient = join_flat(
            [given[id(v)] if id(v) in given else tf.zeros(v.shape) for v in variables]
        )
        # A weight without a gradient keeps its moments.
        live: Any = (
            1.0 if all(has_gradient) else np.repeat(np.array(has_gradient, np.float32), sizes)
        )
        momentum, velocity = (moment.value for moment in self.moments[0])
        new_momentum = momentum + (gradient - momentum) * (live * (1 - self.beta_1))
        new_velocity = velocity + (gradient * gradient - velocity) * (live * (1 - self.beta_2))
        momentum.assign(new_momentum, read_value=False)
        velocity.assign(new_velocity, read_value=False)
        changes = rate * new_momentum / (tf.sqrt(new_velocity) + self.epsilon)
        for variable, change in zip(variables, split_like(changes, variables), strict=True):
            if id(variable) in given:
                variable.value.assign_sub(change, read_value=False)

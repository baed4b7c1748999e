"""The default optimizer."""

import math

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_keras import AdamInOneStep, optimized_variables

# Above this, the arithmetic outweighs the cost of launching a kernel, and joining is a loss.
_SMALL = 8192


def is_small(tensor: tf.Tensor | keras.Variable) -> bool:
    return math.prod(tensor.shape) <= _SMALL


def join_flat(tensors: list[tf.Tensor]) -> tf.Tensor:
    return tf.concat([tf.reshape(tensor, [-1]) for tensor in tensors] or [tf.zeros(0)], axis=0)


def split_like(joined: tf.Tensor, examples: list[tf.Tensor]) -> list[tf.Tensor]:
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

    def moments_by_weight(self) -> dict[int, np.ndarray]:
        """Under each weight's id, its flat momentum and velocity."""
        if not self.built:
            return {}
        small, large = self._small_and_large()
        joined, *apart = (np.stack([m.numpy().ravel() for m in pair]) for pair in self.moments)
        ends = np.cumsum([math.prod(v.shape) for v in small], dtype=int)
        parts = np.split(joined, ends, axis=1)[:-1]
        return dict(zip(map(id, [*small, *large]), [*parts, *apart], strict=True))

    def set_moments(self, moments: dict[int, np.ndarray]) -> None:
        """From `moments_by_weight`. A weight that is not among them starts from zero."""
        if not moments:
            return
        small, large = self._small_and_large()
        for group, pair in zip([small, *([v] for v in large)], self.moments, strict=True):
            parts = [moments.get(id(v), np.zeros((2, math.prod(v.shape)))) for v in group]
            for slot, values in zip(pair, np.hstack([np.zeros((2, 0)), *parts]), strict=True):
                slot.assign(values.reshape(slot.shape))

    def _small_and_large(self) -> tuple[list[keras.Variable], list[keras.Variable]]:
        variables = optimized_variables(self)
        return [v for v in variables if is_small(v)], [v for v in variables if not is_small(v)]

    def update_all(
        self, gradients: list[tf.Tensor], variables: list[keras.Variable], rate: tf.Tensor
    ) -> None:
        step, rate = tf.cast(self.iterations + 1, tf.float32), tf.cast(rate, tf.float32)
        powers = self.beta_1**step, self.beta_2**step
        given = {id(v): tf.convert_to_tensor(g) for g, v in zip(gradients, variables, strict=True)}
        small, large = self._small_and_large()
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
        if small:
            self._update_together(small, given, rate * tf.sqrt(1 - powers[1]) / (1 - powers[0]))

    def _update_together(
        self, variables: list[keras.Variable], given: dict[int, tf.Tensor], rate: tf.Tensor
    ) -> None:
        sizes = [math.prod(v.shape) for v in variables]
        has_gradient = [id(v) in given for v in variables]
        gradient = join_flat(
            [given[id(v)] if id(v) in given else tf.zeros(v.shape) for v in variables]
        )
        # A weight without a gradient keeps its moments.
        live = 1.0 if all(has_gradient) else np.repeat(np.array(has_gradient, np.float32), sizes)
        momentum, velocity = (moment.value for moment in self.moments[0])
        new_momentum = momentum + (gradient - momentum) * (live * (1 - self.beta_1))
        new_velocity = velocity + (gradient * gradient - velocity) * (live * (1 - self.beta_2))
        momentum.assign(new_momentum, read_value=False)
        velocity.assign(new_velocity, read_value=False)
        changes = rate * new_momentum / (tf.sqrt(new_velocity) + self.epsilon)
        for variable, change in zip(variables, split_like(changes, variables), strict=True):
            if id(variable) in given:
                variable.value.assign_sub(change, read_value=False)

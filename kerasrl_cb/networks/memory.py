"""The LSTM that gives a policy memory."""

from collections.abc import Callable

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.networks.inputs import Inputs


class Memory(keras.Layer):
    """An LSTM over rows of a batch.

    When acting, each row is one step from its own stored state. In a minibatch with a
    `trajectory_starts` column, each run of `sequence_length` rows is unrolled from its first
    row's state, and takes up the stored state again wherever a new trajectory starts. Runs
    therefore need no padding between episodes.

    The rows of `inputs.following` each take one step from the state after their window's last row.
    """

    def __init__(
        self, features: int, units: int, sequence_length: Callable[[], int], first_state: int
    ) -> None:
        super().__init__(dtype="float32")
        self.units, self.sequence_length, self.first_state = units, sequence_length, first_state
        self.kernel = self.add_weight((features, 4 * units), "glorot_uniform", name="kernel")
        self.recurrent_kernel = self.add_weight(
            (units, 4 * units), "orthogonal", name="recurrent_kernel"
        )
        self.bias = self.add_weight((4 * units,), "zeros", name="bias")
        # Remember by default (Jozefowicz et al., 2015).
        self.bias.assign(np.repeat([0.0, 1.0, 0.0, 0.0], units))
        self.built = True

    def _step(
        self, projected: tf.Tensor, hidden: tf.Tensor, cell: tf.Tensor, kernel: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        admit, keep, candidate, show = tf.split(projected + hidden @ kernel, 4, axis=1)
        cell = tf.sigmoid(keep) * cell + tf.sigmoid(admit) * tf.tanh(candidate)
        return tf.sigmoid(show) * tf.tanh(cell), cell

    def _projected(self, features: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        projected = tf.cast(features, tf.float32) @ self.kernel.value + self.bias.value
        return projected, tf.convert_to_tensor(self.recurrent_kernel.value)

    def run_following(self, features: tf.Tensor, preceding: Inputs) -> tf.Tensor:
        """`run` must have seen the `preceding` inputs."""
        state = preceding.states_after[id(self)]
        if "window_steps" in preceding:
            steps = preceding["window_steps"]
            rows = tf.range(steps.shape[0] or tf.shape(steps)[0]) + steps
            state = tuple(tf.gather(part, rows) for part in state)
        projected, kernel = self._projected(features)
        return self._step(projected, state[0], state[1], kernel)[0]

    def run(self, features: tf.Tensor, inputs: Inputs) -> tf.Tensor:
        numbers = (self.first_state, self.first_state + 1)
        stored = [inputs[f"state_in_{number}"] for number in numbers]
        projected, kernel = self._projected(features)
        if "trajectory_starts" not in inputs:
            state = inputs.states_after[id(self)] = self._step(
                projected, stored[0], stored[1], kernel
            )
            inputs.state_out.update(
                {f"state_out_{n}": s for n, s in zip(numbers, state, strict=True)}
            )
            return state[0]

        def by_time(rows: tf.Tensor) -> tf.Tensor:
            runs = tf.reshape(rows, [-1, self.sequence_length(), rows.shape[-1]])
            return tf.transpose(runs, [1, 0, 2])

        def advance(
            state: tuple[tf.Tensor, ...], row: tuple[tf.Tensor, ...]
        ) -> tuple[tf.Tensor, ...]:
            projection, starts, hidden, cell = row
            hidden, cell = tf.where(starts, hidden, state[0]), tf.where(starts, cell, state[1])
            return self._step(projection, hidden, cell, kernel)

        rows = tuple(map(by_time, (projected, inputs["trajectory_starts"][:, None], *stored)))
        states = tf.scan(advance, rows, (rows[2][0], rows[3][0]))
        by_row = tuple(tf.reshape(tf.transpose(x, [1, 0, 2]), [-1, self.units]) for x in states)
        inputs.states_after[id(self)] = by_row
        return by_row[0]

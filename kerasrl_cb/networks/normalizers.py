"""Running statistics that live in the model, so that they are saved and exported with it."""

from typing import Any

import keras
import tensorflow as tf


class RunningMoments(keras.Layer):
    """The mean and variance of all rows seen, merged by batch (Chan et al., 1979)."""

    def __init__(self, shape: tuple[int, ...] = (), **kwargs: Any) -> None:
        super().__init__(dtype="float32", **kwargs)
        self.mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
        self.variance = self.add_weight(shape, "ones", trainable=False, name="variance")
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.built = True

    @property
    def deviation(self) -> tf.Tensor:
        return tf.sqrt(self.variance.value + 1e-8)

    @property
    def root_mean_square(self) -> tf.Tensor:
        return tf.sqrt(self.variance.value + tf.square(self.mean.value) + 1e-8)

    def normalize(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.mean.value) / self.deviation

    def denormalize(self, values: tf.Tensor) -> tf.Tensor:
        return values * self.deviation + self.mean.value

    def update(self, rows: tf.Tensor, mask: tf.Tensor) -> None:
        rows = tf.cast(rows, tf.float32)
        weights = tf.reshape(mask, [-1] + [1] * len(self.mean.shape))
        added = tf.reduce_sum(mask)
        # Sums of offsets keep their precision where the values are large and close together.
        offsets = rows - rows[0]
        offset = tf.reduce_sum(offsets * weights, axis=0) / added
        variance = tf.reduce_sum(tf.square(offsets - offset) * weights, axis=0) / added

        share = added / (self.count.value + added)
        gap = rows[0] + offset - self.mean.value
        merged = (1 - share) * (self.variance.value + share * gap * gap) + share * variance
        usable = tf.reduce_all(tf.math.is_finite(merged))
        self.mean.assign(tf.where(usable, self.mean.value + share * gap, self.mean.value))
        self.variance.assign(tf.where(usable, merged, self.variance.value))
        self.count.assign(tf.where(usable, self.count.value + added, self.count.value))

"""Running statistics that live in the model, so that they are saved and exported with it."""

from typing import Any

import keras
import tensorflow as tf

_ROWS_IN_VALUE_MEAN = 2048.0


def merged_variance(earlier: Any, added: Any, share: Any, gap: Any) -> Any:
    """Of two groups, from their variances, the second's share of rows, and the gap in mean."""
    return (1 - share) * (earlier + share * gap * gap) + share * added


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
        mean, merged = self._merged(added, share, gap, variance)
        usable = tf.reduce_all(tf.math.is_finite(merged))
        self.mean.assign(tf.where(usable, mean, self.mean.value))
        self.variance.assign(tf.where(usable, merged, self.variance.value))
        self.count.assign(tf.where(usable, self.count.value + added, self.count.value))

    def _merged(
        self, added: tf.Tensor, share: tf.Tensor, gap: tf.Tensor, variance: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        """The new mean and variance, from a batch's size, share, gap in mean, and variance."""
        return self.mean.value + share * gap, merged_variance(
            self.variance.value, variance, share, gap
        )


class ValueMoments(RunningMoments):
    """For value targets: a mean that follows their drift, and the average spread around it.

    Bootstrapped targets drift for a long time. Counted as spread, the drift would swamp the
    differences between states. It also makes an episode's late states look better or worse than
    its early ones, which a policy then learns to chase.
    """

    def _merged(
        self, added: tf.Tensor, share: tf.Tensor, gap: tf.Tensor, variance: tf.Tensor
    ) -> tuple[tf.Tensor, tf.Tensor]:
        # A gap that is small beside the spread is mostly chance; following it shakes the critic.
        is_drift = gap * gap / (gap * gap + variance + 1e-8)
        step = tf.maximum(is_drift * tf.minimum(added / _ROWS_IN_VALUE_MEAN, 1.0), share)
        spread = variance + tf.square((1 - step) * gap)
        return self.mean.value + step * gap, (1 - share) * self.variance.value + share * spread

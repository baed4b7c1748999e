"""Running statistics that live in the model, so that they are saved and exported with it."""

import keras
import tensorflow as tf

from kerasrl_cb.utils.trees import Tree

_ROWS_IN_VALUE_MEAN = 2048.0
# Added to a variance, so that a constant feature can be divided by its deviation.
_FLOOR = 1e-8
# The floor of a variance of rewards that have all been zero.
_LEAST_VARIANCE = 1e-36
# A variance in this range is real, but the floor would swamp it.
_TINY_VARIANCES = (1e-30, 1e-10)
# In deviations from the mean: where outliers begin, and where the statistics take them to be.
_OUTLIER, _REPLACEMENT = 100.0, 10.0


def merged_variance(earlier: Tree, added: Tree, share: Tree, gap: Tree) -> Tree:
    """Of two groups, from their variances, the second's share of rows, and the gap in mean."""
    return (1 - share) * (earlier + share * gap * gap) + share * added


def _moments(
    rows: tf.Tensor, weights: tf.Tensor, total: tf.Tensor, origin: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """Offsets from a nearby `origin` keep their precision where the values are large and close."""
    offsets = rows - origin
    offset = tf.reduce_sum(offsets * weights, axis=0) / total
    return origin + offset, tf.reduce_sum(tf.square(offsets - offset) * weights, axis=0) / total


class RunningMoments(keras.Layer):
    """The mean and variance of all rows seen, merged by batch (Chan et al., 1979).

    The variance of an observed feature that was tiny from the start is stored negated, which turns
    the floor off for it. As part of a weight, that choice goes wherever the weights go.

    Args:
        of_rewards: makes the floor relative to the mean, so that no scale is too small.
    """

    def __init__(
        self, shape: tuple[int, ...] = (), name: str | None = None, *, of_rewards: bool = False
    ) -> None:
        super().__init__(dtype="float32", name=name)
        self._of_rewards = of_rewards
        self.mean = self.add_weight(shape, "zeros", trainable=False, name="mean")
        self.variance = self.add_weight(shape, "ones", trainable=False, name="variance")
        self.count = self.add_weight((), "zeros", trainable=False, name="count")
        self.built = True

    @property
    def _floor(self) -> tf.Tensor:
        if self._of_rewards:
            return _FLOOR * tf.square(self.mean.value) + _LEAST_VARIANCE
        # 0 for a negated variance. A comparison would split LiteRT's fused graph in two.
        return _FLOOR * tf.clip_by_value(1.0 + self.variance.value / _TINY_VARIANCES[0], 0.0, 1.0)

    @property
    def deviation(self) -> tf.Tensor:
        return tf.sqrt(tf.abs(self.variance.value) + self._floor)

    @property
    def root_mean_square(self) -> tf.Tensor:
        return tf.sqrt(self.variance.value + tf.square(self.mean.value) + self._floor)

    def normalize(self, values: tf.Tensor) -> tf.Tensor:
        return (values - self.mean.value) / self.deviation

    def denormalize(self, values: tf.Tensor) -> tf.Tensor:
        return values * self.deviation + self.mean.value

    def update(
        self,
        rows: tf.Tensor,
        mask: tf.Tensor,
        *,
        follows_drift: bool = False,
        may_be_tiny: bool = False,
    ) -> None:
        """With `follows_drift`, for value targets, the variance is the spread around a moving mean.

        Bootstrapped targets drift for a long time. Counted as spread, the drift would swamp the
        differences between states. It also makes an episode's late states look better or worse
        than its early ones, which a policy then learns to chase.
        """
        rows = tf.cast(rows, tf.float32)
        added, earlier = tf.reduce_sum(mask), tf.abs(self.variance.value)
        batch_mean, variance = _moments(rows, self._per_row(mask), added, rows[0])
        share, gap = added / (self.count.value + added), batch_mean - self.mean.value
        if follows_drift:
            # A gap that is small beside the spread is mostly chance, and would shake the critic.
            is_drift = gap * gap / (gap * gap + variance + self._floor)
            step = tf.maximum(is_drift * tf.minimum(added / _ROWS_IN_VALUE_MEAN, 1.0), share)
            merged = (1 - share) * earlier + share * (variance + tf.square((1 - step) * gap))
        else:
            step, merged = share, merged_variance(earlier, variance, share, gap)
        usable = tf.reduce_all(tf.math.is_finite(merged))
        self.mean.assign(tf.where(usable, self.mean.value + step * gap, self.mean.value))
        merged = self._negated_if_tiny(merged) if may_be_tiny else merged
        self.variance.assign(tf.where(usable, merged, self.variance.value))
        self.count.assign(tf.where(usable, self.count.value + added, self.count.value))

    def _per_row(self, mask: tf.Tensor) -> tf.Tensor:
        return tf.reshape(mask, [-1] + [1] * len(self.mean.shape))

    def _negated_if_tiny(self, merged: tf.Tensor) -> tf.Tensor:
        stored, (low, high) = self.variance.value, _TINY_VARIANCES
        is_first = tf.equal(self.count.value, 0.0) | tf.equal(stored, 0.0)
        # Below a millionth of the mean, a deviation is float32's rounding.
        is_tiny = (merged > low + 1e-12 * tf.square(self.mean.value)) & (merged < high)
        is_negated = (stored < 0.0) | (is_first & is_tiny)
        return tf.where(is_negated, -merged, merged)

    def update_with_observations(self, rows: tf.Tensor, mask: tf.Tensor) -> None:
        """An `update` that one faulty row cannot wreck, and that serves features of any size."""
        rows, weights = tf.cast(rows, tf.float32), self._per_row(mask)
        center, variance = tf.cond(
            self.count.value > 0.0,
            lambda: (tf.identity(self.mean.value), tf.abs(self.variance.value)),
            lambda: _trimmed_moments(rows, weights),
        )
        deviation, offsets = tf.sqrt(variance), rows - center
        # A feature that has been constant has no scale to judge by.
        is_far = (tf.abs(offsets) > _OUTLIER * deviation) & (deviation > 1e-6 * tf.abs(center))
        share = tf.reduce_sum(tf.cast(is_far, tf.float32) * weights, axis=0) / tf.reduce_sum(mask)
        # If many rows are far off, the feature has shifted, and they count in full.
        is_outlier = is_far & (share < 0.25) & tf.math.is_finite(rows)
        replaced = center + tf.sign(offsets) * _REPLACEMENT * deviation
        self.update(tf.where(is_outlier, replaced, rows), mask, may_be_tiny=True)


def _trimmed_moments(rows: tf.Tensor, weights: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    """Of the rows within three deviations."""
    mean, variance = _moments(rows, weights, tf.reduce_sum(weights), rows[0])
    kept = weights * tf.cast(tf.square(rows - mean) <= 9.0 * variance, tf.float32)
    total = tf.reduce_sum(kept, axis=0)
    return _moments(rows, kept, total, tf.reduce_sum(rows * kept, axis=0) / total)

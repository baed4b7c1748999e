"""What a critic says of a return: its mean, or its quantiles. A loss is written once for both."""

import numpy as np
import tensorflow as tf

from kerasrl_cb.utils.arguments import count, optional
from kerasrl_cb.utils.config import Setting

# Errors within this are squared. A wider band would pull the quantiles' mean off the true one.
_SMOOTHING = 0.1
_DROPPED_SHARE = 0.08


def _two_or_more(name: str, value: object) -> int:
    if (number := count(name, value)) < 2:
        raise ValueError(f"`{name}` must be at least 2, or None for the mean. Received: {value!r}")
    return number


QUANTILE_SETTINGS = {
    "num_quantiles": Setting(
        None,
        "Learn this many quantiles of the return, such as 25, in place of its mean.",
        optional(_two_or_more),
        fixed=True,
    )
}


class MeanCritic:
    """An estimate has a head's own shape: [rows, values].

    Attributes:
        width: a head's outputs per value.
    """

    width = 1

    def estimates(self, outputs: tf.Tensor) -> tf.Tensor:
        return outputs

    def mean(self, estimates: tf.Tensor) -> tf.Tensor:
        return estimates

    def loss(self, estimates: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """Per row, for one value in each."""
        errors = estimates - targets
        return 0.5 * errors * errors

    def cautious(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """One estimate from two, low enough to offset the excess that maximising them brings."""
        return tf.minimum(first, second)

    def for_actor(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """The mean return that an actor should climb."""
        return tf.minimum(first, second)


class QuantileCritic(MeanCritic):
    """QR-DQN (Dabney et al., 2018), and for two critics, TQC (Kuznetsov et al., 2020).

    The quantiles lie along a new first axis, so code for [rows, values] broadcasts over them.
    """

    def __init__(self, width: int) -> None:
        self.width = width

    def estimates(self, outputs: tf.Tensor) -> tf.Tensor:
        by_quantile = tf.reshape(outputs, [-1, self.width, outputs.shape[1] // self.width])
        return tf.transpose(by_quantile, [1, 0, 2])

    def mean(self, estimates: tf.Tensor) -> tf.Tensor:
        return tf.reduce_mean(estimates, axis=0)

    def loss(self, estimates: tf.Tensor, targets: tf.Tensor) -> tf.Tensor:
        """The quantile Huber loss, between each estimate and each target."""
        levels = ((np.arange(self.width, dtype=np.float32) + 0.5) / self.width)[:, None]
        errors = tf.stop_gradient(estimates[None] - targets[:, None])
        clipped = tf.clip_by_value(errors / _SMOOTHING, -1.0, 1.0)
        slopes = clipped * tf.where(errors > 0.0, 1.0 - levels, levels)
        values = tf.reduce_mean(slopes * (errors - 0.5 * _SMOOTHING * clipped), axis=0)
        # Given its slope, the gradient needs no second pass over all the pairs.
        change = estimates - tf.stop_gradient(estimates)
        return tf.reduce_mean(values + tf.reduce_mean(slopes, axis=0) * change, axis=0)

    def cautious(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        """Both critics' quantiles, without the highest few."""
        dropped = max(round(_DROPPED_SHARE * 2 * self.width), 1)
        return tf.sort(tf.concat([first, second], axis=0), axis=0)[:-dropped]

    def for_actor(self, first: tf.Tensor, second: tf.Tensor) -> tf.Tensor:
        return self.mean(0.5 * (first + second))


def critic_kind(num_quantiles: int | None) -> MeanCritic:
    return QuantileCritic(num_quantiles) if num_quantiles else MeanCritic()

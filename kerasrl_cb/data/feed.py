"""The `tf.data` pipeline that carries each round's samples to the learner."""

from collections import deque
from collections.abc import Sequence

import numpy as np
import tensorflow as tf


class BlockFeed:
    """One long-lived pipeline whose element is a round's whole block of minibatches.

    Making a dataset costs as much as dozens of small updates, and each element as much as two.
    """

    def __init__(self, dtypes: Sequence[tf.DType]) -> None:
        blocks: deque[Sequence[np.ndarray]] = deque(maxlen=1)
        self._blocks = blocks
        fetch = tf.autograph.experimental.do_not_convert(
            lambda _: tuple(tf.numpy_function(lambda: blocks.pop(), [], list(dtypes)))
        )
        # Nothing may read ahead: the next block is sampled with the weights that this one gives.
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False
        options.experimental_optimization.inject_prefetch = False
        self.dataset = tf.data.Dataset.from_tensors(0).repeat().map(fetch).with_options(options)
        self._iterator = iter(self.dataset)

    def carry(self, block: Sequence[np.ndarray]) -> Sequence[tf.Tensor]:
        self._blocks.append(list(block))
        return next(self._iterator)

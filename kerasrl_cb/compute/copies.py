"""A variable made under a `MirroredStrategy` is one copy per device."""

import tensorflow as tf


def copies_of(variable: tf.Variable) -> tuple[tf.Variable, ...]:
    return variable.values if isinstance(variable, tf.distribute.DistributedValues) else (variable,)

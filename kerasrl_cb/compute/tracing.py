"""Tracing, one thread at a time."""

import threading
from collections.abc import Callable, Sequence

import keras
import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute.copies import copies_of
from kerasrl_cb.compute.private_tensorflow import exempt_package_from_autograph
from kerasrl_cb.utils.config import Config

# Held while tracing or converting. Layers keep state as they are called, and the converters and
# file descriptor 2 belong to the whole process.
TRACING_LOCK = threading.RLock()
# From positional tensors to named ones: the form that converters take.
FlatFunction = Callable[..., dict[str, tf.Tensor]]


def trace(
    function: Callable[..., object], specs: Sequence[tf.TensorSpec], jit: bool = False
) -> ConcreteFunction:
    with TRACING_LOCK:
        exempt_package_from_autograph()
        Config.traces_in_progress += 1
        try:
            traced = tf.function(function, autograph=False, jit_compile=jit)
            return traced.get_concrete_function(*specs)
        finally:
            Config.traces_in_progress -= 1


def variables_read_by(
    function: ConcreteFunction, variables: Sequence[keras.Variable]
) -> list[keras.Variable]:
    read = {id(copy) for variable in function.variables for copy in copies_of(variable)}
    return [
        variable
        for variable in variables
        if not read.isdisjoint(map(id, copies_of(variable.value)))
    ]

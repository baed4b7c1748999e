"""Every use of TensorFlow's and Keras's private names. `tests/utils` pins their behaviour."""

from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras.src.callbacks.monitor_callback import MonitorCallback
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.eager import context, execute
from tensorflow.python.framework.ops import EagerTensor


class FlatCall:
    """Calls a concrete function of flat tensors that returns a flat list.

    The public call spends longer on checking its arguments than a small update takes to run.
    The caller must match the traced dtypes and shapes.
    """

    def __init__(self, function: Any) -> None:
        function.add_to_graph()
        self._function = function
        self._name = function.name.decode()
        self._captures = list(function.captured_inputs)
        self._num_outputs = len(function.outputs)
        self._context = context.context()
        options = self._context.function_call_options.as_attrs()
        self._attributes = tuple(item for pair in options.items() for item in pair)

    def __call__(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        tensors = [_as_tensor(x) if isinstance(x, np.ndarray) else x for x in arguments]
        outputs = execute.quick_execute(
            self._name, self._num_outputs, tensors + self._captures, self._attributes, self._context
        )
        return [output.numpy() for output in outputs]


def _as_tensor(array: np.ndarray) -> tf.Tensor:
    return EagerTensor(array, context.context().device_name)


def read_variable(variable: tf.Variable) -> np.ndarray:
    """A view of the variable's memory, to be copied before the variable next changes."""
    attributes = ("dtype", variable.dtype.as_datatype_enum)
    outputs = execute.quick_execute(
        "ReadVariableOp", 1, [variable.handle], attributes, context.context()
    )
    return np.asarray(outputs[0]._numpy())


def write_variable(variable: tf.Variable, value: Any) -> None:
    """Assigns a value of the right shape in a fraction of the time of `assign`."""
    inputs = [variable.handle, _as_tensor(np.array(value, variable.dtype.as_numpy_dtype))]
    attributes = ("dtype", variable.dtype.as_datatype_enum)
    execute.quick_execute("AssignVariableOp", 0, inputs, attributes, context.context())


class AdamInOneStep(keras.optimizers.Adam):
    """Hands a subclass all gradients at once, after Keras's clipping and weight decay."""

    def update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        raise NotImplementedError

    def _backend_update_step(
        self, grads: Any, trainable_variables: Any, learning_rate: Any
    ) -> None:
        self.update_all(grads, trainable_variables, learning_rate)


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a user's code branch on tensors. Ours does not, and traces faster without."""
    return autograph_api.convert(recursive=True)(function)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def is_monitor(callback: Any) -> bool:
    return isinstance(callback, MonitorCallback)


def resolve_monitor_direction(callback: Any) -> None:
    """Keras does this at the first epoch's end: too late for an error, or for a per-batch save."""
    if callback.monitor_op is None:
        callback._set_monitor_op()


def take_restored_epoch(model: keras.Model) -> int | None:
    """The epoch that `BackupAndRestore` has resumed, cleared so that no later run sees it."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def tensorboard_writer(callback: keras.callbacks.TensorBoard, *, validation: bool) -> Any:
    return callback._val_writer if validation else callback._train_writer

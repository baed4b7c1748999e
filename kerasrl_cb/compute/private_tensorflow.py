"""Every use of TensorFlow's private names. `tests/compute` pins their behaviour."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from tensorflow.compiler.tf2xla.ops import gen_xla_ops
from tensorflow.python.autograph.core import ag_ctx
from tensorflow.python.autograph.core import config as autograph_config
from tensorflow.python.autograph.impl import api as autograph_api
from tensorflow.python.eager import context, execute
from tensorflow.python.framework import op_def_registry
from tensorflow.python.framework.ops import EagerTensor, _gradient_registry

autograph_config.CONVERSION_RULES += (autograph_config.DoNotConvert("kerasrl_cb"),)

# Naming the device spares each new tensor a placement that costs more than the copy.
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_gradient_lock = threading.RLock()


def _execute(name: str, inputs: list[Any], attributes: tuple[Any, ...], outputs: int) -> list[Any]:
    return execute.quick_execute(name, outputs, inputs, attributes, context.context())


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
        options = context.context().function_call_options.as_attrs()
        self._attributes = tuple(item for pair in options.items() for item in pair)

    def __call__(self, arguments: Sequence[Any]) -> list[np.ndarray]:
        tensors = [EagerTensor(x, _HOST) if isinstance(x, np.ndarray) else x for x in arguments]
        outputs = _execute(
            self._name, tensors + self._captures, self._attributes, self._num_outputs
        )
        return [output.numpy() for output in outputs]


class VariableReader:
    """Gives views of the variables' memory, to be copied before the variables next change."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._handles = [variable.handle for variable in variables]
        dtypes = [variable.dtype.as_datatype_enum for variable in variables]
        self._attributes = ("N", len(dtypes), "dtypes", dtypes)

    def __call__(self) -> list[np.ndarray]:
        if not (count := len(self._handles)):
            return []
        values = _execute("_ReadVariablesOp", self._handles, self._attributes, count)
        return [np.asarray(value._numpy()) for value in values]


def read_scalar(variable: keras.Variable) -> float:
    return float(VariableReader([variable.value])()[0])


def write_variable(variable: keras.Variable, value: Any) -> None:
    """Assigns a value of the right shape in a fraction of the time of `assign`."""
    dtype = variable.value.dtype
    inputs = [variable.value.handle, EagerTensor(np.array(value, dtype.as_numpy_dtype), _HOST)]
    _execute("AssignVariableOp", inputs, ("dtype", dtype.as_datatype_enum), 0)


def in_onednn(result: tf.Tensor) -> tf.Tensor:
    """`result` from oneDNN's form of the traced operation that gave it, if this build has one.

    TensorFlow makes this swap by itself only on some CPUs, such as those with AVX-512.
    """
    stock, op_type = result.op, f"_MklNative{result.op.type}"
    if op_def_registry.get(op_type) is None or os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        return result
    label = tf.compat.v1.AttrValue(s=b"MklNameChangeOp")
    attributes = {**stock.node_def.attr, "_kernel": label}
    swapped = stock.graph.create_op(op_type, list(stock.inputs), name="onednn", attrs=attributes)
    return tf.ensure_shape(swapped.outputs[0], result.shape)


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """The same values, which XLA may not merge with the operations that follow."""
    return gen_xla_ops.xla_optimization_barrier([tensor])[0]


@contextlib.contextmanager
def replacing_gradient(op_type: str, rule: Callable[[Any, tf.Tensor], Any]) -> Iterator[None]:
    """In this thread, `rule(op, upstream)` gives each input's gradient, or None for the usual one.

    The public `gradient_override_map` has no effect on a `GradientTape`.
    """
    entry, thread = _gradient_registry._registry[op_type], threading.get_ident()

    def gradients(op: Any, upstream: tf.Tensor) -> Any:
        if threading.get_ident() != thread:
            return stock(op, upstream)
        ours = rule(op, upstream)
        if all(gradient is not None for gradient in ours):
            return ours
        usual = stock(op, upstream)
        return [old if new is None else new for new, old in zip(ours, usual, strict=True)]

    with _gradient_lock:
        stock, entry["type"] = entry["type"], gradients
        try:
            yield
        finally:
            entry["type"] = stock


def with_autograph(function: Callable[..., Any]) -> Callable[..., Any]:
    """Lets a user's traced code branch on tensors. Ours does not, and traces faster without."""

    @functools.wraps(function)
    def converted(*args: Any, **kwargs: Any) -> Any:
        return _call_converted(function, args, kwargs)

    return converted


def _call_converted(function: Callable[..., Any], args: Any, kwargs: Any) -> Any:
    if tf.executing_eagerly():
        return function(*args, **kwargs)
    enabled = ag_ctx.ControlStatusCtx(ag_ctx.Status.ENABLED)
    return autograph_api.convert(recursive=True, conversion_ctx=enabled)(function)(*args, **kwargs)

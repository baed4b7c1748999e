"""Every use of TensorFlow's private names.

Each is imported when it is used. If one has moved, TensorFlow's public route does the same work.
"""

import contextlib
import functools
import os
import threading
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import keras
import numpy as np
import numpy.typing as npt
import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute.copies import copies_of
from kerasrl_cb.compute.graphs import definitions_named_by_content

Gradients = Sequence[tf.Tensor | None]

# What Python raises for a name that is gone, or that takes other arguments now.
_MOVED = (ImportError, AttributeError, TypeError)
# Naming the device spares each new tensor a placement that costs more than the copy.
_HOST = "/job:localhost/replica:0/task:0/device:CPU:0"
_READ_VARIABLES = "_ReadVariablesOp"
_ONEDNN_PREFIX = "_MklNative"
_gradient_lock = threading.RLock()
_registration_lock = threading.Lock()


class _Executor(NamedTuple):
    """Runs an operator or a registered function without checking its arguments."""

    # From the operator's name, its number of outputs, its inputs and its attributes.
    run: Callable[[str, int, list[tf.Tensor], tuple[object, ...]], list[tf.Tensor]]
    to_tensor: Callable[[np.ndarray, str], tf.Tensor]
    call_attributes: Callable[[], dict[str, object]]


@functools.cache
def _executor() -> _Executor | None:
    try:
        from tensorflow.python.eager.context import context
        from tensorflow.python.eager.execute import quick_execute
        from tensorflow.python.framework.ops import EagerTensor

        executor = _Executor(
            lambda name, count, inputs, attrs: quick_execute(name, count, inputs, attrs, context()),
            EagerTensor,
            lambda: context().function_call_options.as_attrs(),
        )
        executor.call_attributes()
        trial = executor.to_tensor(np.zeros(1, np.float32), _HOST)
        executor.run("Identity", 1, [trial], ("T", tf.float32.as_datatype_enum))
    except _MOVED:
        return None
    return executor


class _Registration:
    """Keeps function definitions in TensorFlow's runtime for as long as it lives."""

    def __init__(self, definitions: Sequence[Any]) -> None:
        from tensorflow.python.eager.context import context

        runtime = context()
        for definition in definitions:
            weakref.finalize(
                self, runtime.remove_function, definition.signature.name
            ).atexit = False
            runtime.add_function_def(definition)


_registrations: weakref.WeakValueDictionary[str, _Registration] = weakref.WeakValueDictionary()


class FlatCall:
    """Calls a concrete function of flat tensors, and gives its outputs as a flat list.

    The public call spends longer on checking its arguments than a small update takes to run.
    The caller must match the traced dtypes and shapes.
    """

    def __init__(self, function: ConcreteFunction) -> None:
        self._function, self._executor = function, _executor()
        self._name = function.name.decode()
        self._captures = list(function.captured_inputs)
        self._num_outputs = len(function.outputs)
        options = self._executor.call_attributes() if self._executor else {}
        self._attributes = tuple(item for pair in options.items() for item in pair)

    def share_compiled_code(self) -> None:
        """From now on, calls a copy of the function whose name depends only on what it computes.

        XLA keeps what it compiles until the process ends, under the function's name. Each trace
        has a new name, so equal functions would each be compiled and kept.
        """
        definitions = definitions_named_by_content(self._function)
        name = definitions[-1].signature.name
        with _registration_lock, contextlib.suppress(*_MOVED, tf.errors.OpError):
            self._registration = _registrations.get(name) or _Registration(definitions)
            _registrations[name], self._name = self._registration, name

    def __call__(self, arguments: Sequence[np.ndarray | tf.Tensor]) -> list[np.ndarray]:
        if self._executor is None:
            outputs = tf.nest.flatten(self._function(*map(tf.convert_to_tensor, arguments)))
        else:
            run, to_tensor, _ = self._executor
            tensors = [to_tensor(x, _HOST) if isinstance(x, np.ndarray) else x for x in arguments]
            outputs = run(self._name, self._num_outputs, tensors + self._captures, self._attributes)
        return [output.numpy() for output in outputs]


class VariableReader:
    """Gives views of the variables' memory, to be copied before the variables next change."""

    def __init__(self, variables: Sequence[tf.Variable]) -> None:
        self._variables, self._executor = variables, _executor() if variables else None
        self._handles = [copies_of(variable)[0].handle for variable in variables]
        dtypes = [variable.dtype.as_datatype_enum for variable in variables]
        self._attributes = ("N", len(dtypes), "dtypes", dtypes)

    def __call__(self) -> list[np.ndarray]:
        if self._executor is not None:
            handles = self._handles
            try:
                values = self._executor.run(
                    _READ_VARIABLES, len(handles), handles, self._attributes
                )
                return [np.asarray(value._numpy()) for value in values]
            except (*_MOVED, tf.errors.OpError):
                self._executor = None
        return [np.asarray(variable.numpy()) for variable in self._variables]


def read_scalar(variable: keras.Variable) -> float:
    return float(VariableReader([variable.value])()[0])


def write_variable(variable: keras.Variable, value: npt.ArrayLike) -> None:
    """Assigns a value of the right shape in a fraction of the time of `assign`."""
    dtype = variable.value.dtype
    array = np.array(value, dtype.as_numpy_dtype)
    if (executor := _executor()) is None or copies_of(variable.value)[0] is not variable.value:
        variable.value.assign(array)
        return
    inputs = [variable.value.handle, executor.to_tensor(array, _HOST)]
    executor.run("AssignVariableOp", 0, inputs, ("dtype", dtype.as_datatype_enum))


def in_onednn(result: tf.Tensor) -> tf.Tensor:
    """`result` from oneDNN's form of the traced operation that gave it, if this build has one.

    TensorFlow makes this swap by itself only on some CPUs, such as those with AVX-512.
    """
    if os.environ.get("TF_ENABLE_ONEDNN_OPTS") == "0":
        return result
    stock, op_type = result.op, _ONEDNN_PREFIX + result.op.type
    try:
        from tensorflow.python.framework.kernels import get_registered_kernels_for_op

        labels = {kernel.label for kernel in get_registered_kernels_for_op(op_type).kernel}
    except _MOVED:
        return result
    if "MklNameChangeOp" not in labels:
        return result
    attributes = {**stock.node_def.attr, "_kernel": tf.compat.v1.AttrValue(s=b"MklNameChangeOp")}
    swapped = stock.graph.create_op(op_type, list(stock.inputs), name="onednn", attrs=attributes)
    return tf.ensure_shape(swapped.outputs[0], result.shape)


def optimization_barrier(tensor: tf.Tensor) -> tf.Tensor:
    """The same values, which XLA may not merge with the operations that follow."""
    try:
        from tensorflow.compiler.tf2xla.ops.gen_xla_ops import xla_optimization_barrier

        return xla_optimization_barrier([tensor])[0]
    except _MOVED:
        return tensor


@contextlib.contextmanager
def replacing_gradient(
    op_type: str, rule: Callable[[tf.Operation, tf.Tensor], Gradients]
) -> Iterator[None]:
    """In this thread, `rule(op, upstream)` gives each input's gradient, or None for the usual one.

    The public `gradient_override_map` has no effect on a `GradientTape`.
    """
    thread = threading.get_ident()

    def gradients(op: tf.Operation, upstream: tf.Tensor) -> Gradients:
        if threading.get_ident() != thread:
            return stock(op, upstream)
        ours = rule(op, upstream)
        if all(gradient is not None for gradient in ours):
            return ours
        usual = stock(op, upstream)
        return [old if new is None else new for new, old in zip(ours, usual, strict=True)]

    with _gradient_lock, contextlib.ExitStack() as undo:
        with contextlib.suppress(*_MOVED, KeyError):
            from tensorflow.python.framework.ops import _gradient_registry

            entry = _gradient_registry._registry[op_type]
            stock = entry["type"]
            entry["type"] = gradients
            undo.callback(entry.update, type=stock)
        yield


@functools.cache
def exempt_package_from_autograph() -> None:
    """Our traced code never branches on tensors, so converting it would only take time."""
    with contextlib.suppress(*_MOVED):
        from tensorflow.python.autograph.core import config

        config.CONVERSION_RULES += (config.DoNotConvert("kerasrl_cb"),)


def with_autograph[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    """Lets a user's traced code branch on tensors."""

    @functools.wraps(function)
    def converted(*args: P.args, **kwargs: P.kwargs) -> Result:
        return _as_graph_code(function)(*args, **kwargs)

    return tf.autograph.experimental.do_not_convert(converted)


def _as_graph_code[**P, Result](function: Callable[P, Result]) -> Callable[P, Result]:
    if tf.executing_eagerly():
        return function
    exempt_package_from_autograph()
    with contextlib.suppress(*_MOVED):
        from tensorflow.python.autograph.core.ag_ctx import ControlStatusCtx, Status
        from tensorflow.python.autograph.impl.api import convert

        return convert(recursive=True, conversion_ctx=ControlStatusCtx(Status.ENABLED))(function)
    try:
        return tf.autograph.to_graph(function)
    except Exception:
        # A function without source code cannot be converted, but runs if it does not branch.
        return function

"""Faster forms of the few operations that TensorFlow runs slowly on a CPU.

They apply only while a learner is traced, to any layer, a user's too. They sum the same products
in another order, so acting, exports and `run_eagerly` agree with them within float tolerance.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import tensorflow as tf

from kerasrl_cb.utils.private_api import in_onednn, optimization_barrier, replacing_gradient

# "xla": the whole update is compiled. "graph": it is not, but parts of it may be.
Target = Literal["xla", "graph", None]
_target: contextvars.ContextVar[Target] = contextvars.ContextVar("target", default=None)

# Past this size, a transposed copy pays only for layers that fill the faster kernel's tiles.
_MAX_TRANSPOSED_SIZE = 32_768
_TILE_WIDTH = 64
# Below this, oneDNN takes longer to set up than it saves.
_MIN_ONEDNN_PRODUCTS = 10_000_000


@contextlib.contextmanager
def tuned_for(target: Target) -> Iterator[None]:
    token = _target.set(target)
    try:
        yield
    finally:
        _target.reset(token)


def in_one_pass(function: Callable[[tf.Tensor], tf.Tensor], values: tf.Tensor) -> tf.Tensor:
    """`function(values)`, without a trip through memory for each of its operations."""
    if _target.get() == "graph" and values.shape.is_fully_defined():
        # Called directly, it would set off TensorFlow's warning about frequent tracing.
        compiled = tf.function(function, autograph=False, jit_compile=True)
        return compiled.get_concrete_function(values)(values)
    return function(values)


def faster_gradients() -> contextlib.AbstractContextManager[None]:
    """Goes around `tape.gradient`."""
    if _target.get() == "xla":
        return replacing_gradient("MatMul", _kernel_gradient)
    if _target.get() == "graph":
        return replacing_gradient("Conv2D", _filter_gradient)
    return contextlib.nullcontext()


def _is_static_float32(*tensors: tf.Tensor) -> bool:
    return all(x.dtype == tf.float32 and x.shape.is_fully_defined() for x in tensors)


def _transposed_copy(matrix: tf.Tensor) -> tf.Tensor:
    # A vector has only one layout, so XLA makes one copy and not two.
    flat = optimization_barrier(tf.reshape(tf.transpose(matrix), [-1]))
    return tf.reshape(flat, matrix.shape[::-1])


def _kernel_gradient(op: Any, upstream: tf.Tensor) -> tf.Tensor | None:
    """rowsᵀ upstream. Given the transposition too, XLA picks a kernel that waits on threads."""
    rows = op.inputs[0]
    if op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return None
    if not _is_static_float32(rows, upstream):
        return None
    narrow, wide = sorted((rows.shape[1], upstream.shape[1]))
    if rows.shape[0] * narrow > _MAX_TRANSPOSED_SIZE and wide % _TILE_WIDTH:
        return None
    if rows.shape[1] == narrow:
        return _transposed_copy(rows) @ upstream
    return tf.transpose(optimization_barrier(_transposed_copy(upstream) @ rows))


def _filter_gradient(op: Any, upstream: tf.Tensor) -> tf.Tensor | None:
    """TensorFlow's own kernel is up to three times slower than oneDNN's, which it ships."""
    images, filters = op.inputs
    settings = {name: op.get_attr(name) for name in ("strides", "padding", "dilations")}
    is_plain = (
        _is_static_float32(images, upstream)
        and tf.compat.as_str(op.get_attr("data_format")) == "NHWC"
        and tf.compat.as_str(settings["padding"]) != "EXPLICIT"
        and settings["dilations"] == [1, 1, 1, 1]
        and filters.shape[2] == images.shape[3]
    )
    if not is_plain or math.prod(upstream.shape + filters.shape[:3]) < _MIN_ONEDNN_PRODUCTS:
        return None
    return in_onednn(
        tf.raw_ops.Conv2DBackpropFilter(
            input=images, filter_sizes=filters.shape, out_backprop=upstream, **settings
        )
    )

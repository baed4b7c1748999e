"""Faster forms of the few operations that TensorFlow runs slowly on a CPU.

They apply only while a learner is traced, to any layer, a user's too. They sum the same products
in another order, so acting, exports and `run_eagerly` agree with them within float tolerance.
"""

import contextlib
import contextvars
import math
from collections.abc import Callable, Iterator
from typing import Literal

import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_tensorflow import (
    in_onednn,
    optimization_barrier,
    replacing_gradient,
)
from kerasrl_cb.compute.tracing import trace

# "xla": the whole update is compiled. "graph": it is not, but parts of it may be.
Target = Literal["xla", "graph", None]
_target: contextvars.ContextVar[Target] = contextvars.ContextVar("target", default=None)
# For an operation's two inputs.
_Gradients = tuple[tf.Tensor | None, tf.Tensor | None]
_USUAL = (None, None)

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
        return trace(function, [tf.TensorSpec.from_tensor(values)], jit=True)(values)
    return function(values)


def unit_rows(rows: tf.Tensor) -> tf.Tensor:
    """Each row over its root mean square."""

    def scaled(rows: tf.Tensor) -> tuple[tf.Tensor, Callable[[tf.Tensor], tf.Tensor]]:
        scales = tf.math.rsqrt(_row_means(rows * rows) + 1e-5)
        units = rows * scales
        return units, lambda upstream: scales * (upstream - units * _row_means(upstream * units))

    # The derived gradient makes several more passes over the rows.
    return tf.custom_gradient(scaled)(rows) if _target.get() else scaled(rows)[0]


def _row_means(matrix: tf.Tensor) -> tf.Tensor:
    return tf.reduce_mean(matrix, axis=-1, keepdims=True)


@contextlib.contextmanager
def faster_gradients() -> Iterator[None]:
    """Goes around `tape.gradient`."""
    rules = {
        "xla": {"MatMul": _plain_product, "Conv2D": _forward_convolutions},
        "graph": {"Conv2D": _onednn_filter},
        None: {},
    }
    with contextlib.ExitStack() as stack:
        for op_type, rule in rules[_target.get()].items():
            stack.enter_context(replacing_gradient(op_type, rule))
        yield


def _is_static_float32(*tensors: tf.Tensor) -> bool:
    return all(x.dtype == tf.float32 and x.shape.is_fully_defined() for x in tensors)


def _copy(values: tf.Tensor) -> tf.Tensor:
    """Keeps XLA from merging a transposition with a product or convolution next to it."""
    # A vector has only one layout, so XLA makes one copy and not two.
    return tf.reshape(optimization_barrier(tf.reshape(values, [-1])), values.shape)


def _plain_product(op: tf.Operation, upstream: tf.Tensor) -> _Gradients:
    """rowsᵀ upstream. Given the transposition too, XLA picks a kernel that waits on threads."""
    rows = op.inputs[0]
    is_transposed = op.get_attr("transpose_a") or op.get_attr("transpose_b")
    if is_transposed or not _is_static_float32(rows, upstream):
        return _USUAL
    narrow, wide = sorted((rows.shape[1], upstream.shape[1]))
    if rows.shape[0] * narrow > _MAX_TRANSPOSED_SIZE and wide % _TILE_WIDTH:
        return _USUAL
    if rows.shape[1] == narrow:
        return None, _copy(tf.transpose(rows)) @ upstream
    return None, tf.transpose(_copy(_copy(tf.transpose(upstream)) @ rows))


def _is_plain_convolution(op: tf.Operation, upstream: tf.Tensor) -> bool:
    images, filters = op.inputs
    return (
        _is_static_float32(images, upstream)
        and tf.compat.as_str(op.get_attr("data_format")) == "NHWC"
        and tf.compat.as_str(op.get_attr("padding")) != "EXPLICIT"
        and op.get_attr("dilations") == [1, 1, 1, 1]
        and filters.shape[2] == images.shape[3]
    )


def _forward_convolutions(op: tf.Operation, upstream: tf.Tensor) -> _Gradients:
    """Inside a loop, XLA has a fast kernel only for the layout of a forward convolution."""
    if not _is_plain_convolution(op, upstream) or op.get_attr("strides") != [1, 1, 1, 1]:
        return _USUAL
    images, filters = op.inputs
    reach = np.array(filters.shape[:2]) - 1
    padding = np.array(upstream.shape[1:3]) + reach - images.shape[1:3]
    margins = np.stack([padding // 2, padding - padding // 2], axis=1)

    def convolve(values: tf.Tensor, window: tf.Tensor, margins: np.ndarray) -> tf.Tensor:
        return tf.nn.conv2d(values, _copy(window), 1, [[0, 0], *margins.tolist(), [0, 0]])

    flipped = tf.transpose(filters[::-1, ::-1], [0, 1, 3, 2])
    # Rows and channels change places, so that the convolution sums over the rows.
    by_channel = _copy(tf.transpose(images, [3, 1, 2, 0]))
    summed = convolve(by_channel, tf.transpose(upstream, [1, 2, 0, 3]), margins)
    return (
        convolve(upstream, flipped, reach[:, None] - margins),
        tf.transpose(_copy(summed), [1, 2, 0, 3]),
    )


def _onednn_filter(op: tf.Operation, upstream: tf.Tensor) -> _Gradients:
    """TensorFlow's own kernel is up to three times slower than oneDNN's, which it ships."""
    images, filters = op.inputs
    if not _is_plain_convolution(op, upstream):
        return _USUAL
    if math.prod(upstream.shape + filters.shape[:3]) < _MIN_ONEDNN_PRODUCTS:
        return _USUAL
    settings = {name: op.get_attr(name) for name in ("strides", "padding")}
    stock = tf.raw_ops.Conv2DBackpropFilter(
        input=images, filter_sizes=filters.shape, out_backprop=upstream, **settings
    )
    return None, in_onednn(stock)

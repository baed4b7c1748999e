"""Faster forms of the few operations that TensorFlow runs slowly on a CPU.

They apply only while a learner is traced, to any layer, a user's too. They sum the same products
in another order, so acting, exports and `run_eagerly` agree with them within float tolerance.
"""

import contextlib
import contextvars
import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal

import tensorflow as tf

from kerasrl_cb.utils.private_api import optimization_barrier, replacing_gradient, uses_onednn

# "xla": the whole update is compiled. "graph": it is not, but parts of it may be.
Target = Literal["xla", "graph", None]
_target: contextvars.ContextVar[Target] = contextvars.ContextVar("target", default=None)

# Past this, a transposed copy costs more than it saves.
_MAX_TRANSPOSED_SIZE = 32_768
# The copies made for this many images stay in the cache.
_IMAGES_PER_CHUNK = 16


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
        return _compiled(function)(values)
    return function(values)


def faster_gradients() -> contextlib.AbstractContextManager[None]:
    """Goes around `tape.gradient`."""
    if _target.get() == "xla":
        return replacing_gradient("MatMul", _kernel_gradient)
    if _target.get() == "graph" and not uses_onednn():
        return replacing_gradient("Conv2D", _filter_gradient)
    return contextlib.nullcontext()


def _compiled(function: Callable[..., tf.Tensor]) -> Callable[..., tf.Tensor]:
    return tf.function(function, autograph=False, jit_compile=True)


def _is_static_float32(*tensors: tf.Tensor) -> bool:
    return all(x.dtype == tf.float32 and x.shape.is_fully_defined() for x in tensors)


def _summed_over_rows(left: tf.Tensor, right: tf.Tensor) -> tf.Tensor:
    """leftᵀ right. Given the transposition too, XLA picks a kernel that waits on other threads."""
    return optimization_barrier(tf.linalg.matrix_transpose(left)) @ right


def _kernel_gradient(op: Any, upstream: tf.Tensor) -> tf.Tensor | None:
    rows = op.inputs[0]
    if op.get_attr("transpose_a") or op.get_attr("transpose_b"):
        return None
    if not _is_static_float32(rows, upstream):
        return None
    if min(math.prod(rows.shape), math.prod(upstream.shape)) > _MAX_TRANSPOSED_SIZE:
        return None
    if rows.shape[1] <= upstream.shape[1]:
        return _summed_over_rows(rows, upstream)
    return tf.transpose(optimization_barrier(_summed_over_rows(upstream, rows)))


def _filter_gradient(op: Any, upstream: tf.Tensor) -> tf.Tensor | None:
    """For a square filter whose side is a multiple of its stride, as in the Atari network."""
    images, filters = op.inputs
    side, stride = filters.shape[0], op.get_attr("strides")[1]
    is_plain = (
        tf.compat.as_str(op.get_attr("padding")) == "VALID"
        and tf.compat.as_str(op.get_attr("data_format")) == "NHWC"
        and op.get_attr("dilations") == [1, 1, 1, 1]
        and op.get_attr("strides") == [1, stride, stride, 1]
        and filters.shape[:3] == (side, side, images.shape[3])
        and _is_static_float32(images, upstream)
    )
    if not (is_plain and stride > 1 and side % stride == 0):
        return None
    return _compiled(_by_tiles)(images, upstream, stride, side // stride)


def _by_tiles(images: tf.Tensor, upstream: tf.Tensor, stride: int, span: int) -> tf.Tensor:
    """A filter covers span × span tiles of stride × stride pixels.

    So its gradient is one matrix product: the tiles, with the upstream gradient shifted once for
    each place that a tile can have under the filter. No pixel is copied more than once.
    """
    count, channels, outputs = images.shape[0], images.shape[3], upstream.shape[3]
    height, width = (side + span - 1 for side in upstream.shape[1:3])
    chunk = math.gcd(count, _IMAGES_PER_CHUNK)
    groups = max(chunk // 2, 1)
    tile_size, shifted_size = stride * stride * channels, span * span * outputs
    images = tf.reshape(
        images[:, : height * stride, : width * stride],
        [-1, chunk, height, stride, width, stride * channels],
    )
    upstream = tf.reshape(upstream, [-1, chunk, *upstream.shape[1:]])

    def add_chunk(number: tf.Tensor, total: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        tiles = tf.transpose(images[number], [0, 1, 3, 2, 4])
        margins = [[before, span - 1 - before] for before in range(span)]
        shifted = [
            tf.pad(upstream[number], [[0, 0], down, across, [0, 0]])
            for down, across in itertools.product(margins, margins)
        ]
        return number + 1, total + _summed_over_rows(
            tf.reshape(tiles, [groups, -1, tile_size]),
            tf.reshape(tf.stack(shifted, axis=3), [groups, -1, shifted_size]),
        )

    start = (0, tf.zeros((groups, tile_size, shifted_size)))
    _, total = tf.while_loop(lambda number, _: number < count // chunk, add_chunk, start)
    total = tf.reshape(tf.reduce_sum(total, 0), [stride, stride, channels, span, span, outputs])
    side = span * stride
    return tf.reshape(tf.transpose(total, [3, 0, 4, 1, 2, 5]), [side, side, channels, outputs])

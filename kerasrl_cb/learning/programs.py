"""All of a round's updates as one compiled call."""

import logging
from collections.abc import Callable, Sequence
from typing import Literal, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute.graphs import NOT_FOR_XLA, convolved_products, operation_types
from kerasrl_cb.compute.kernels import Target, tuned_for
from kerasrl_cb.compute.private_tensorflow import FlatCall, optimization_barrier
from kerasrl_cb.compute.runners import XLA_ERRORS
from kerasrl_cb.compute.tracing import trace
from kerasrl_cb.data.feed import BlockFeed
from kerasrl_cb.data.minibatches import pad_rows
from kerasrl_cb.utils.trees import Tree, tree_get, tree_items, tree_leaves, tree_like

_logger = logging.getLogger(__name__)
Columns = dict[str, Tree]
# One update: a minibatch in; the stats' names, their values as a vector, and per-row stats out.
Update = Callable[[Columns], tuple[list[str], tf.Tensor, dict[str, tf.Tensor]]]
# Once per block, before its updates: the block and its mask in, the current coefficients out.
Observe = Callable[[Columns, tf.Tensor], dict[str, tf.Tensor]]

# On a CPU, XLA's larger convolutions are twice as slow as the graph's, and in a loop, those of its
# own gradients sixty times. Below this many products an update, the graph's overhead counts more.
_MAX_XLA_CONVOLVED_PRODUCTS = 120_000_000
# XLA takes as long for fewer filters.
_MIN_XLA_FILTERS = 32


class Totals(NamedTuple):
    sums: dict[str, float]
    coefficients: dict[str, float]
    # A row of values per update.
    tables: dict[str, np.ndarray]


def _rows_and_mask(planned: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
    return tf.maximum(planned, -1 - planned), tf.cast(planned >= 0, tf.float32)


class EagerProgram:
    """The same updates in a Python loop, where a debugger can follow them."""

    is_padded = True

    def __init__(self, update: Update, observe: Observe, columns: Columns, feeds: bool) -> None:
        self._update, self._observe = update, observe
        self._feed = (
            BlockFeed([tf.as_dtype(x.dtype) for x in tree_leaves(columns)]) if feeds else None
        )

    def run(self, columns: Columns, count: int, plan: np.ndarray | None) -> Totals:
        leaves = tree_leaves(columns)
        block = self._feed.carry(leaves) if self._feed else list(map(tf.constant, leaves))
        observed = self._observe(tree_like(columns, block), tf.ones(count))
        coefficients = {name: float(value) for name, value in observed.items()}
        results = []
        for planned in [np.arange(count)] if plan is None else plan:
            rows, mask = _rows_and_mask(tf.constant(planned))
            minibatch = tree_like(columns, [tf.gather(leaf, rows) for leaf in block])
            results.append(self._update({**minibatch, "mask": mask}))
        names, scalars, per_row = zip(*results, strict=True)
        return Totals(
            dict(zip(names[0], np.sum(scalars, axis=0).tolist(), strict=True)),
            coefficients,
            {k: np.stack([r[k] for r in per_row]) for k in per_row[0]},
        )


class Program:
    """For one shape of block. Only the columns that the loss reads are handed over.

    Args:
        size: rows per update, or None for any number.
        capacity: the rows that XLA's blocks are padded to, and `max_updates` the rows of its plan.
            With `max_updates=0`, the block is the only minibatch.
        is_padded: whether any minibatch has padding. Without, the compiler drops all masking.
        jit: True, False or "auto".
    """

    def __init__(
        self,
        update: Update,
        observe: Observe,
        columns: Columns,
        size: int | None,
        capacity: int | None,
        max_updates: int,
        is_padded: bool,
        jit: bool | Literal["auto"],
        feeds: bool,
    ) -> None:
        self._capacity, self._max_updates, self._size = capacity, max_updates, size
        self.is_padded = is_padded
        self._leaves = [(leaf.shape[1:], leaf.dtype) for leaf in tree_leaves(columns)]

        def flat_update(mask: tf.Tensor, *leaves: tf.Tensor) -> list[tf.Tensor]:
            self._names, scalars, per_row = update({**tree_like(columns, leaves), "mask": mask})
            self._per_row_names = list(per_row)
            return [scalars, *per_row.values()]

        def flat_observe(mask: tf.Tensor, *leaves: tf.Tensor) -> list[tf.Tensor]:
            coefficients = observe(tree_like(columns, leaves), mask)
            self._coefficient_names = list(coefficients)
            return [tf.reshape(tf.cast(x, tf.float32), [1]) for x in coefficients.values()]

        self._flat_update = flat_update
        jit = self._choose_compiler(jit)
        if max_updates and not jit:
            # A plain graph takes blocks of any length, and gains nothing by leaving masks out.
            self._capacity, self.is_padded = None, True

        self._observe = trace(flat_observe, self._specs(self._capacity))
        self._used = [
            index
            for index in range(len(self._leaves))
            if any(part.inputs[index + 1].consumers() for part in (self._update, self._observe))
        ]
        paths = [path for path, _ in tree_items(columns)]
        self._paths = [paths[index] for index in self._used]
        specs = self._compile(jit)
        self._feed = BlockFeed([spec.dtype for spec in specs]) if feeds else None

    def _choose_compiler(self, jit: bool | Literal["auto"]) -> bool:
        """Traces the update for whatever will run it, and says whether XLA gets the whole loop."""
        on_cpu = not tf.config.list_logical_devices("GPU")
        # Most updates go to XLA, and are then traced only this once.
        self._update = self._trace_update("xla" if jit and on_cpu else None)
        self._may_fall_back = jit == "auto"
        products = convolved_products(self._update, _MIN_XLA_FILTERS)
        convolves = on_cpu and products > _MAX_XLA_CONVOLVED_PRODUCTS
        if jit == "auto":
            is_refused = operation_types(self._update).keys() & NOT_FOR_XLA
            jit = not (convolves or self._size is None or is_refused)
            if on_cpu and not jit:
                self._update = self._trace_update("graph" if convolves else None)
        elif jit and convolves:
            self._update, jit = trace(self._flat_update, self._specs(self._size), jit=True), False
        return jit

    def _trace_update(self, target: Target) -> ConcreteFunction:
        with tuned_for(target):
            return trace(self._flat_update, self._specs(self._size))

    def _specs(self, rows: int | None) -> list[tf.TensorSpec]:
        """A mask, then every leaf."""
        return [
            tf.TensorSpec((rows, *shape), dtype)
            for shape, dtype in [((), "float32"), *self._leaves]
        ]

    def _compile(self, jit: bool) -> list[tf.TensorSpec]:
        specs = [self._specs(self._capacity)[index + 1] for index in self._used]
        if self._max_updates:
            specs += [
                tf.TensorSpec((self._max_updates, self._size), tf.int32),
                tf.TensorSpec((2,), tf.int32),
            ]
        self.uses_xla = jit
        self._may_fall_back &= jit
        self._call = FlatCall(trace(self._loop if self._max_updates else self._once, specs, jit))
        if jit:
            self._call.share_compiled_code()
        return specs

    def _with_unused(self, mask: tf.Tensor, used: Sequence[tf.Tensor]) -> list[tf.Tensor]:
        given = dict(zip(self._used, used, strict=True))
        rows = mask.shape[0] or tf.shape(mask)[0]
        # The zeros are never read, so the compiler removes them.
        return [mask] + [
            given[index] if index in given else tf.zeros((rows, *shape), dtype)
            for index, (shape, dtype) in enumerate(self._leaves)
        ]

    def _once(self, *block: tf.Tensor) -> list[tf.Tensor]:
        arguments = self._with_unused(tf.ones(self._size or tf.shape(block[0])[0]), block)
        coefficients = self._observe(*arguments)
        scalars, *per_row = self._update(*arguments)
        return [tf.concat([scalars, *coefficients], 0), *(values[None] for values in per_row)]

    def _loop(self, *tensors: tf.Tensor) -> list[tf.Tensor]:
        *block, plan, sizes = tensors
        real = tf.cast(tf.range(self._capacity or sizes[0]) < sizes[0], tf.float32)
        coefficients = self._observe(*self._with_unused(real, block))

        def body(number: tf.Tensor, totals: tf.Tensor, *tables: tf.Tensor) -> list[tf.Tensor]:
            planned = tf.gather(plan, number)
            # XLA would look the rows up again for every value that it gathers.
            planned = optimization_barrier(planned) if self.uses_xla else planned
            rows, mask = (
                _rows_and_mask(planned) if self.is_padded else (planned, tf.ones(self._size))
            )
            minibatch = self._with_unused(mask, [tf.gather(leaf, rows) for leaf in block])
            scalars, *per_row = self._update(*minibatch)
            filled = map(
                tf.tensor_scatter_nd_update,
                tables,
                [[[number]]] * len(tables),
                (v[None] for v in per_row),
                strict=False,
            )
            return [number + 1, totals + scalars, *filled]

        tables = [tf.zeros(plan.shape)] * len(self._per_row_names)
        start = [tf.constant(0), tf.zeros(len(self._names)), *tables]
        _, totals, *tables = tf.while_loop(
            lambda number, *_: number < sizes[1], body, start, parallel_iterations=1
        )
        return [tf.concat([totals, *coefficients], 0), *tables]

    def run(self, columns: Columns, count: int, plan: np.ndarray | None) -> Totals:
        block: Sequence[np.ndarray | tf.Tensor] = [tree_get(columns, path) for path in self._paths]
        if plan is not None:
            block = [
                *(pad_rows(leaf, self._capacity or count) for leaf in block),
                pad_rows(plan, self._max_updates),
                np.array([count, len(plan)], np.int32),
            ]
        if self._feed:
            block = self._feed.carry(block)
        try:
            totals, *per_row = self._call(block)
        except XLA_ERRORS as error:
            # Compiling comes before running, so nothing has changed yet.
            if not self._may_fall_back:
                raise
            _logger.info("Learning without XLA, which cannot compile this model: %s", error)
            self._update = self._trace_update(None)
            self._compile(jit=False)
            totals, *per_row = self._call(block)
        self._may_fall_back = False
        values, split = totals.tolist(), len(self._names)
        return Totals(
            dict(zip(self._names, values[:split], strict=True)),
            dict(zip(self._coefficient_names, values[split:], strict=True)),
            dict(zip(self._per_row_names, per_row, strict=True)),
        )

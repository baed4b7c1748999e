"""Running a converted policy beside TensorFlow, before its file is written."""

from collections.abc import Iterator, Sequence

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.agreement import Reference, overflows
from kerasrl_cb.compute.converters import Converted
from kerasrl_cb.compute.graphs import operation_types
from kerasrl_cb.compute.tracing import FlatFunction, trace
from kerasrl_cb.spaces.layout import MASK_KEY, Layout, Leaf
from kerasrl_cb.utils.trees import Tree, tree_leaves

_MAGNITUDES = (0.1, 1.0, 10.0, 100.0, 1e3, 1e4)
_MAX_ROWS = 32
_MAX_BYTES = 250_000


def _probe(leaf: Leaf, rows: int, magnitude: float | None, random: np.random.Generator) -> Tree:
    """Values of about this size within the leaf's bounds; without a size, from all between them."""
    shape = (rows, *leaf.shape)
    if leaf.path[:1] == (MASK_KEY,):
        return np.ones(shape, leaf.dtype)
    low, high = leaf.low.astype(float), leaf.high.astype(float)
    if magnitude is None or not leaf.is_box:
        center, radius = leaf.center_and_radius
        values = center + radius * random.uniform(-1, 1, shape)
    else:
        values = np.clip(0, low, high) + magnitude * random.standard_normal(shape)
    return np.clip(values if leaf.dtype.kind == "f" else values.round(), low, high)


def trial_observations(layout: Layout, seen: Sequence[Tree]) -> Iterator[list[np.ndarray]]:
    """The leaves of batches of several sizes: those `seen`, then probes of the whole space."""
    random = np.random.default_rng(0)
    rows = min(max(_MAX_BYTES // layout.row_bytes, 2), _MAX_ROWS)
    batches = [tree_leaves(batch) for batch in seen]
    for count, magnitude in [(1, None), (rows, None), *((rows, size) for size in _MAGNITUDES)]:
        batches.append([_probe(leaf, count, magnitude, random) for leaf in layout.leaves])
    for batch in batches:
        yield [x.astype(leaf.dtype) for x, leaf in zip(batch, layout.leaves, strict=True)]


def first_difference(
    converted: Converted,
    function: FlatFunction,
    specs: Sequence[tf.TensorSpec],
    weights: Sequence[tuple[keras.Variable, np.ndarray]],
    trials: Iterator[list[np.ndarray]],
) -> str | None:
    """Plays the trials as steps of an episode. `specs` starts with the observations' leaves."""
    variables, values = [pair[0] for pair in weights], [pair[1] for pair in weights]

    def with_weights(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        with keras.StatelessScope(list(zip(variables, tensors[len(specs) :], strict=True))):
            return function(*tensors[: len(specs)])

    all_specs = [*specs, *(tf.TensorSpec(x.shape, x.dtype) for x in values)]
    traced = trace(with_weights, all_specs)
    reference = Reference(traced)
    # Each runtime draws its own random numbers, so such a model is run but not compared.
    is_random = any("Random" in op or "Multinomial" in op for op in operation_types(traced))
    latest: dict[str, np.ndarray] = {}
    for observations in trials:
        rows = len(observations[0])
        inputs = observations + [_other_input(s, rows, latest) for s in specs[len(observations) :]]
        actual = converted.run({spec.name: x for spec, x in zip(specs, inputs, strict=True)})
        difference = None if is_random else reference.difference(inputs, values, actual)
        if difference is None:
            latest = reference(inputs, values)
        elif not overflows(with_weights, all_specs, [*inputs, *values]):
            largest = max(np.abs(x.astype(float)).max(initial=0) for x in observations)
            return f"on observations as large as {largest:.3g}, {difference}"
    return None


def _other_input(spec: tf.TensorSpec, rows: int, latest: dict[str, np.ndarray]) -> np.ndarray:
    """The state that the last step gave, a reward of 1, or a mask that allows all."""
    shape = (rows, *spec.shape[1:])
    if spec.name.startswith("state_in_"):
        state = latest.get(spec.name.replace("_in_", "_out_"), np.zeros(1, np.float32))
        return np.resize(state, shape)
    return np.ones(shape, spec.dtype.as_numpy_dtype)

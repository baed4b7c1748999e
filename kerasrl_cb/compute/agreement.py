"""Whether another runtime computes what TensorFlow does, apart from rounding."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute.private_tensorflow import FlatCall
from kerasrl_cb.compute.tracing import FlatFunction, trace

Arrays = Sequence[np.ndarray]

# Relative sizes: of a difference that is always accepted, and of a nudge that imitates rounding.
_FULL_PRECISION, _HALF_PRECISION = (1e-3, 1e-5), (3e-2, 1e-2)
_NUDGE_PAIRS = 8


class Reference:
    """A function of inputs and then weights, whose named outputs have a row per input row.

    Rounding can flip a tie, and some models amplify it. So a difference counts only if TensorFlow's
    own output moves much less when its inputs and weights are nudged.
    """

    def __init__(self, function: ConcreteFunction) -> None:
        self._call, self._names = FlatCall(function), sorted(function.structured_outputs)
        dtypes = {x.dtype for op in function.graph.get_operations() for x in op.outputs}
        is_half = dtypes & {tf.float16, tf.bfloat16}
        self._tolerance, self._nudge = _HALF_PRECISION if is_half else _FULL_PRECISION

    def __call__(self, inputs: Arrays, weights: Arrays) -> dict[str, np.ndarray]:
        return dict(zip(self._names, self._call([*inputs, *weights]), strict=True))

    def difference(
        self, inputs: Arrays, weights: Arrays, actual: Mapping[str, np.ndarray]
    ) -> str | None:
        """Describes a value of `actual` that is wrong, or gives None."""
        expected = self(inputs, weights)
        for name, values in expected.items():
            if (shape := actual[name].shape) != values.shape:
                return f"`{name}` has shape {shape} where TensorFlow gives {values.shape}"
        excess = {name: self._excess(actual[name], values) for name, values in expected.items()}
        if not any(values.any() for values in excess.values()):
            return None

        is_tied = np.zeros(len(inputs[0]), bool)
        for nudged in self._nudged_outputs(inputs, weights):
            for name, values in expected.items():
                moved = _distance(nudged[name], values)
                excess[name][excess[name] <= 4 * moved] = 0
                if values.dtype.kind != "f" and values.shape[:1] == is_tied.shape:
                    is_tied |= moved.reshape(len(is_tied), -1).any(axis=1)
        for name, values in excess.items():
            if values.shape[:1] == is_tied.shape:
                # Whatever follows from a tied choice differs with it.
                values[is_tied] = 0
            if values.any():
                got, wanted = (side[name].flat[values.argmax()] for side in (actual, expected))
                return f"`{name}` is {got:.6g} where TensorFlow gives {wanted:.6g}"
        return None

    def _excess(self, actual: np.ndarray, expected: np.ndarray) -> np.ndarray:
        """The distance between the two where it is beyond the tolerance, and otherwise 0."""
        distance = _distance(actual, expected)
        if expected.dtype.kind != "f":
            return distance
        size = np.abs(np.where(np.isfinite(expected), expected, 0))
        allowed = self._tolerance * (size + min(max(size.max(initial=0), 0.01), 1))
        return np.where(distance > allowed, distance, 0)

    def _nudged_outputs(self, inputs: Arrays, weights: Arrays) -> Iterator[dict[str, np.ndarray]]:
        # Nudges come in opposite pairs, so that one of each pair flips a tie.
        for seed in range(_NUDGE_PAIRS):
            for nudge in (self._nudge, -self._nudge):
                generator = np.random.default_rng(seed)
                yield self(
                    [_nudged(x, nudge, 0.0, generator) for x in inputs],
                    [_nudged(x, nudge, 0.1, generator) for x in weights],
                )


def _distance(first: np.ndarray, second: np.ndarray) -> np.ndarray:
    first, second = first.astype(np.float64), second.astype(np.float64)
    is_same = (first == second) | (np.isnan(first) & np.isnan(second))
    with np.errstate(invalid="ignore"):
        distance = np.abs(first - second)
    return np.where(is_same, 0, np.where(np.isnan(distance), np.inf, distance))


def _nudged(
    values: np.ndarray, nudge: float, floor: float, generator: np.random.Generator
) -> np.ndarray:
    """With a `floor`, zeros move too, but only upwards, since a weight may be a variance."""
    if values.dtype.kind != "f":
        return values
    change = nudge * generator.uniform(-1, 1, values.shape)
    return np.asarray(values * (1 + change) + floor * (abs(nudge) + change), values.dtype)


def overflows(function: FlatFunction, specs: Sequence[tf.TensorSpec], arguments: Arrays) -> bool:
    """Whether TensorFlow meets NaN or infinity on the way, so that no output is the right one."""

    def stays_finite(*tensors: tf.Tensor) -> list[tf.Tensor]:
        function(*tensors)
        steps = (x for op in tensors[0].graph.get_operations() for x in op.outputs)
        rows = [x for x in steps if x.dtype.is_floating and x.shape.rank and x.shape[0] is None]
        # Minus infinity is left out, because masks use it on purpose.
        return [tf.reduce_all([tf.reduce_all(x < np.inf) for x in rows])]

    return not FlatCall(trace(stays_finite, specs))(arguments)[0]

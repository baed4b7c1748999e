"""Ways to run one function of tensors on NumPy arrays: as a graph, eagerly, or in LiteRT."""

import importlib.util
import math
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_tensorflow import FlatCall, VariableReader
from kerasrl_cb.utils.files import quiet_stderr
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map

HAS_LITERT = importlib.util.find_spec("ai_edge_litert") is not None
Function = Callable[[Tree], Tree]


def operation_types(function: Any) -> Counter[str]:
    """The operators of a concrete function, those in its loops and branches included."""
    graph = function.graph.as_graph_def()
    inner = (node for definition in graph.library.function for node in definition.node_def)
    return Counter(node.op for node in (*graph.node, *inner))


def convolved_products(function: Any, min_filters: int = 1) -> float:
    """The multiplications in a concrete function's convolutions, per row if it takes any number.

    Each counts as having at least `min_filters`. The result is infinite unless all are forward
    2-D convolutions outside loops and branches.
    """
    plain = [op for op in function.graph.get_operations() if op.type == "Conv2D"]
    counts = operation_types(function)
    if len(plain) != sum(n for op, n in counts.items() if "Conv" in op and "Convert" not in op):
        return math.inf
    products = 0.0
    for op in plain:
        output, filters = op.outputs[0].shape, op.inputs[1].shape
        per_filter = (output[1:3] + filters[:3]).num_elements() or math.inf
        products += (output[0] or 1) * per_filter * max(filters[3] or math.inf, min_filters)
    return products


class EagerRunner:
    def __init__(self, function: Function, example: Tree) -> None:
        self._function, self._example = function, example

    def __call__(self, leaves: Sequence[np.ndarray]) -> Tree:
        outputs = self._function(tree_like(self._example, map(tf.constant, leaves)))
        return tree_map(np.array, outputs)


class GraphRunner:
    """One trace for any number of rows. It reads the live weights."""

    def __init__(self, function: Function, example: Tree) -> None:
        def flat(*leaves: tf.Tensor) -> list[tf.Tensor]:
            outputs = function(tree_like(example, leaves))
            self._template = tree_map(lambda _: None, outputs)
            return tree_leaves(outputs)

        specs = [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in tree_leaves(example)]
        self.concrete = tf.function(flat, autograph=False).get_concrete_function(*specs)
        self._call = FlatCall(self.concrete)

    def __call__(self, leaves: Sequence[np.ndarray]) -> Tree:
        return tree_like(self._template, self._call(leaves))


def to_litert(function: Any) -> bytes:
    """Converts a concrete function, with built-in operators only."""
    with quiet_stderr():
        # An empty module stands in for the owner of variables; the function has none.
        converter = tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module())
        return converter.convert()


def litert_interpreter(model: bytes) -> Any:
    from ai_edge_litert.interpreter import Interpreter

    with quiet_stderr():
        interpreter = Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
    return interpreter


class LiteRunner:
    """A fixed number of rows, on a copy of the weights that `load_weights` renews.

    A call costs a few microseconds, where TensorFlow's dispatch alone costs a hundred.
    """

    def __init__(
        self, function: Function, example: Tree, variables: Sequence[keras.Variable]
    ) -> None:
        inputs = tree_leaves(example)

        def flat(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
            weights = list(zip(variables, tensors[len(inputs) :], strict=True))
            with keras.StatelessScope(weights) as scope:
                before = [scope.get_current_value(variable) for variable in variables]
                outputs = function(tree_like(example, tensors[: len(inputs)]))
            if any(
                scope.get_current_value(v) is not b for v, b in zip(variables, before, strict=True)
            ):
                raise ValueError("The model changes its own state as it acts.")
            self._template = tree_map(lambda _: None, outputs)
            return {f"out{index}": leaf for index, leaf in enumerate(tree_leaves(outputs))}

        specs = [
            tf.TensorSpec(x.shape, x.dtype, f"in{index}")
            for index, x in enumerate([*inputs, *variables])
        ]
        concrete = tf.function(flat, autograph=False).get_concrete_function(*specs)
        if concrete.variables:
            raise ValueError("A variable outside Keras's tracking would be frozen.")
        self._interpreter = litert_interpreter(to_litert(concrete))

        # The converter reorders inputs and outputs, so both are matched by name.
        signature = self._interpreter.get_signature_runner()
        given, taken = signature.get_input_details(), signature.get_output_details()
        indices = [given[f"in{index}"]["index"] for index in range(len(specs))]
        self._inputs = indices[: len(inputs)]
        self._weights = indices[len(inputs) :]
        self._read_weights = VariableReader([variable.value for variable in variables])
        self._outputs = [taken[f"out{index}"]["index"] for index in range(len(taken))]
        is_flat = not any(self._template.values())
        self._names = sorted(self._template) if is_flat else None
        self.is_stale = True

    def load_weights(self) -> None:
        for index, value in zip(self._weights, self._read_weights(), strict=True):
            self._interpreter.set_tensor(index, value)
        self.is_stale = False

    def __call__(self, leaves: Sequence[np.ndarray]) -> Tree:
        if self.is_stale:
            self.load_weights()
        interpreter = self._interpreter
        for index, leaf in zip(self._inputs, leaves, strict=True):
            interpreter.set_tensor(index, leaf)
        interpreter.invoke()
        outputs = map(interpreter.get_tensor, self._outputs)
        if self._names:
            return dict(zip(self._names, outputs, strict=True))
        return tree_like(self._template, outputs)

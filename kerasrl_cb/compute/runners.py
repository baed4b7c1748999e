"""Ways to run one function of tensors on NumPy arrays: eagerly, as a graph, in XLA or LiteRT."""

import importlib.util
from collections.abc import Callable, Sequence

import keras
import numpy as np
import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute.agreement import Reference
from kerasrl_cb.compute.converters import litert_interpreter, litert_model
from kerasrl_cb.compute.graphs import content_name
from kerasrl_cb.compute.private_tensorflow import FlatCall, VariableReader
from kerasrl_cb.compute.tracing import TRACING_LOCK, trace
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map

HAS_LITERT = importlib.util.find_spec("ai_edge_litert") is not None
Function = Callable[[Tree], Tree]
# What a first call raises if XLA cannot compile the function.
XLA_ERRORS = (tf.errors.InvalidArgumentError, tf.errors.UnimplementedError)
_KEPT_LITE_MODELS = 64
# The least recently used comes first.
_lite_models: dict[tuple[object, ...], bytes] = {}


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

        self._trace(flat, tree_leaves(example))

    def _trace(self, flat: Callable[..., Tree], leaves: Sequence[np.ndarray]) -> None:
        self.concrete = trace(flat, [tf.TensorSpec((None, *x.shape[1:]), x.dtype) for x in leaves])
        self._call = FlatCall(self.concrete)

    def __call__(self, leaves: Sequence[np.ndarray]) -> Tree:
        return tree_like(self._template, self._call(leaves))


class XlaRunner(GraphRunner):
    """For just the example's shapes."""

    def _trace(self, flat: Callable[..., Tree], leaves: Sequence[np.ndarray]) -> None:
        self.concrete = trace(flat, [tf.TensorSpec(x.shape, x.dtype) for x in leaves], jit=True)
        self._call = FlatCall(self.concrete)
        self._call.share_compiled_code()


def _converted_once(function: ConcreteFunction, specs: Sequence[tf.TensorSpec]) -> bytes:
    """Weights are inputs, so clones, reloaded policies and a tuner's trials share one model."""
    if function.captured_inputs:
        # A conversion freezes these tensors, which are no part of the function's content.
        return litert_model(function, specs)
    key = content_name(function), *specs
    with TRACING_LOCK:
        _lite_models[key] = model = _lite_models.pop(key, None) or litert_model(function, specs)
        if len(_lite_models) > _KEPT_LITE_MODELS:
            del _lite_models[next(iter(_lite_models))]
    return model


class LiteRunner:
    """A fixed number of rows, on a copy of the weights that is renewed after `is_stale` is set.

    A call costs a few microseconds, where TensorFlow's dispatch alone costs a hundred. Only one
    thread may use it at a time.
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
        concrete = trace(flat, specs)
        if concrete.variables:
            raise ValueError("A variable outside Keras's tracking would be frozen.")
        self._interpreter = litert_interpreter(_converted_once(concrete, specs))
        self._reference = Reference(concrete)

        # The converter reorders inputs and outputs, so both are matched by name.
        signature = self._interpreter.get_signature_runner()
        given, taken = signature.get_input_details(), signature.get_output_details()
        indices = [given[f"in{index}"]["index"] for index in range(len(specs))]
        self._inputs = list(enumerate(indices[: len(inputs)]))
        self._weights = indices[len(inputs) :]
        self._read_weights = VariableReader([variable.value for variable in variables])
        self._outputs = [taken[f"out{index}"]["index"] for index in range(len(taken))]
        is_flat = isinstance(self._template, dict) and not any(
            isinstance(part, dict | tuple) for part in self._template.values()
        )
        names = sorted(self._template) if is_flat else []
        self._named_outputs = list(zip(names, self._outputs, strict=is_flat))
        self.is_stale = True
        self.num_calls, self.next_check = 0, 1

    def _load_weights(self) -> None:
        # Cleared first, so that a change which another thread marks meanwhile is not missed.
        self.is_stale = False
        for index, value in zip(self._weights, self._read_weights(), strict=True):
            self._interpreter.set_tensor(index, value)

    def __call__(self, leaves: Sequence[np.ndarray]) -> Tree:
        if self.is_stale:
            self._load_weights()
        self.num_calls += 1
        # Plain loops: between two env steps, `zip` and `map` cost more than LiteRT's copies.
        interpreter = self._interpreter
        for place, index in self._inputs:
            interpreter.set_tensor(index, leaves[place])
        interpreter.invoke()
        if self._named_outputs:
            return {name: interpreter.get_tensor(index) for name, index in self._named_outputs}
        return tree_like(self._template, map(interpreter.get_tensor, self._outputs))

    def difference(self, leaves: Sequence[np.ndarray], outputs: Tree) -> str | None:
        """How the latest call's outputs differ from TensorFlow's on the same weights."""
        weights = [np.asarray(self._interpreter.get_tensor(index)) for index in self._weights]
        named = {f"out{index}": leaf for index, leaf in enumerate(tree_leaves(outputs))}
        return self._reference.difference(leaves, weights, named)

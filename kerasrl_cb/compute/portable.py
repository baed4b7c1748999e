"""Other forms of what a converter lacks or gets wrong."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator, Mapping

import keras
import tensorflow as tf
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute.graphs import all_nodes, rename_functions
from kerasrl_cb.compute.tracing import TRACING_LOCK, FlatFunction, trace

Replacements = Mapping[str, Callable[[tf.Tensor], tf.Tensor]]
# Below this, two terms of a series are more exact than a sum with 1 in float32.
_TINY = 1e-3
_copies = itertools.count()


def _log1p(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < _TINY, x * (1 - x / 2), tf.math.log(1 + x))


def _expm1(x: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.abs(x) < _TINY, x * (1 + x / 2), tf.exp(x) - 1)


def _softplus(x: tf.Tensor) -> tf.Tensor:
    """LiteRT's own is log(1 + exp(x)), which overflows at 88. Mish and log-sigmoid use it too."""
    return tf.where(x > 20, x, _log1p(tf.exp(x)))


FOR_LITERT: Replacements = {"Softplus": _softplus, "Expm1": _expm1}
FOR_ONNX: Replacements = {"Erfc": lambda x: 1 - tf.math.erf(x), "Expm1": _expm1, "Log1p": _log1p}


def with_replacements(function: ConcreteFunction, replacements: Replacements) -> FlatFunction:
    """`function`, to be traced again, with these operators of one tensor replaced."""
    graph = function.graph.as_graph_def()
    _replace_operators(graph, replacements)
    names = [tensor.name for tensor in function.inputs]

    def replaced(*tensors: tf.Tensor) -> dict[str, tf.Tensor]:
        # The ONNX converter would take a captured tensor for an input.
        captured = [
            x if x.dtype == tf.resource else tf.constant(x.numpy())
            for x in function.captured_inputs
        ]
        inputs = dict(zip(names, map(tf.identity, [*tensors, *captured]), strict=True))
        outputs = tf.graph_util.import_graph_def(graph, inputs, [x.name for x in function.outputs])
        return tf.nest.pack_sequence_as(function.structured_outputs, outputs)

    return replaced


def _replace_operators(graph: GraphDef, replacements: Replacements) -> None:
    """Each such node becomes a call, which the converters inline."""
    for definition in graph.library.function:
        # Inside a function, a reference includes the name that the operator gives its output.
        changed = {node.name for node in definition.node_def if node.op in replacements}

        def renamed(reference: str, changed: set[str] = changed) -> str:
            name = reference.partition(":")[0]
            return f"{name}:output:0" if name in changed else reference

        for node in definition.node_def:
            node.input[:] = list(map(renamed, node.input))
        definition.ret.update({key: renamed(value) for key, value in definition.ret.items()})

    called: dict[tuple[str, int], ConcreteFunction] = {}
    for node in all_nodes(graph):
        if node.op in replacements:
            key = op, dtype = node.op, node.attr["T"].type
            if key not in called:
                called[key] = trace(replacements[op], [tf.TensorSpec(None, tf.as_dtype(dtype))])
            node.op = "PartitionedCall"
            node.ClearField("attr")
            node.attr["f"].func.name = called[key].name
            node.attr["Tin"].list.type.append(dtype)
            node.attr["Tout"].list.type.append(dtype)
    graph.library.function.extend(function.function_def for function in called.values())
    # Under their old names, the changed functions would displace those that are in use.
    copy, names = next(_copies), [f.signature.name for f in graph.library.function]
    rename_functions(graph, {name: f"{name}_portable_{copy}" for name in names})


@contextlib.contextmanager
def unrolled(layers: Iterable[keras.Layer]) -> Iterator[None]:
    """Traces Keras's recurrent layers without a loop, which needs a fixed batch size in LiteRT."""
    with TRACING_LOCK, contextlib.ExitStack() as undo:
        for layer in layers:
            if isinstance(layer, keras.layers.RNN):
                undo.callback(setattr, layer, "unroll", layer.unroll)
                layer.unroll = True
        yield

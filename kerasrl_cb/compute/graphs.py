"""Reading and renaming the definitions of traced functions."""

import hashlib
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import tensorflow as tf
from tensorflow.core.framework.function_pb2 import FunctionDef
from tensorflow.core.framework.graph_pb2 import GraphDef
from tensorflow.core.framework.node_def_pb2 import NodeDef
from tensorflow.types.experimental import ConcreteFunction

# XLA refuses these, or worse, drops them without a word.
NOT_FOR_XLA = {"Assert", "CheckNumerics", "EagerPyFunc", "PrintV2", "PyFunc", "PyFuncStateless"}


def all_nodes(graph: GraphDef) -> Iterator[NodeDef]:
    """Those in loops, branches and called functions are included."""
    yield from graph.node
    for definition in graph.library.function:
        yield from definition.node_def


def operation_types(function: ConcreteFunction) -> Counter[str]:
    return Counter(node.op for node in all_nodes(function.graph.as_graph_def()))


def convolved_products(function: ConcreteFunction, min_filters: int = 1) -> float:
    """The multiplications in a function's convolutions, per row if it takes any number.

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


def _calls(node: NodeDef) -> Iterator[tf.compat.v1.NameAttrList]:
    for _, value in sorted(node.attr.items()):
        yield from [value.func] if value.HasField("func") else value.list.func


def rename_functions(graph: GraphDef, names: Mapping[str, str]) -> None:
    """Renames the functions of the graph's library, and every call to them."""
    for definition in graph.library.function:
        definition.signature.name = names[definition.signature.name]
    for node in all_nodes(graph):
        node.op = names.get(node.op, node.op)
        for call in _calls(node):
            call.name = names.get(call.name, call.name)


def definitions_named_by_content(function: ConcreteFunction) -> list[FunctionDef]:
    """Copies of all that `function` calls, and last of itself. Equal functions get equal names."""
    library = {f.signature.name: f for f in function.graph.as_graph_def().library.function}
    ordered: dict[str, FunctionDef] = {}

    def visit(definition: FunctionDef) -> None:
        for node in definition.node_def:
            for name in (node.op, *(call.name for call in _calls(node))):
                if name in library and name not in ordered:
                    visit(library[name])
        ordered[definition.signature.name] = definition

    visit(function.function_def)
    graph = GraphDef(library={"function": ordered.values()})
    numbers = {name: f"function_{number}" for number, name in enumerate(ordered)}
    rename_functions(graph, numbers)
    digest = hashlib.sha256(b"".join(map(_content_digest, graph.library.function))).hexdigest()
    rename_functions(graph, {name: f"{name}_{digest[:32]}" for name in numbers.values()})
    return list(graph.library.function)


def constants_differ(first: ConcreteFunction, second: ConcreteFunction) -> bool:
    """Whether two traces with the same operations have other numbers built in."""
    ours, theirs = (function.graph.get_operations() for function in (first, second))
    return [op.type for op in ours] == [op.type for op in theirs] and any(
        own.get_attr("value") != other.get_attr("value")
        for own, other in zip(ours, theirs, strict=True)
        if own.type == "Const" and own.outputs[0].dtype != tf.string
    )


def content_name(function: ConcreteFunction) -> str:
    """The same for functions that compute the same, whatever their layers are called."""
    return definitions_named_by_content(function)[-1].signature.name


def _content_digest(original: FunctionDef) -> bytes:
    """Leaves out the names of nodes and arguments, which carry Keras's running layer numbers."""
    definition = FunctionDef()
    definition.CopyFrom(original)
    signature = definition.signature
    named = [*signature.input_arg, *definition.node_def]
    numbers = {item.name: str(number) for number, item in enumerate(named)}

    def renumbered(reference: str) -> str:
        name, colon, output = reference.removeprefix("^").partition(":")
        return "^" * reference.startswith("^") + numbers[name] + colon + output

    for node in definition.node_def:
        inputs = list(map(renumbered, node.input))
        # Control inputs come from a set, in any order.
        node.input[:] = [x for x in inputs if x[0] != "^"] + sorted(
            x for x in inputs if x[0] == "^"
        )
        node.ClearField("experimental_debug_info")
        node.attr.pop("_class", None)
    results = [renumbered(definition.ret[output.name]) for output in signature.output_arg]
    effects = sorted(map(renumbered, definition.control_ret.values()))
    for item in (*named, *signature.output_arg):
        item.name = ""
    for argument in definition.arg_attr.values():
        argument.attr.pop("_user_specified_name", None)
    definition.ret.clear()
    definition.control_ret.clear()
    signature.ClearField("control_output")
    content = definition.SerializeToString(deterministic=True) + repr((results, effects)).encode()
    return hashlib.sha256(content).digest()

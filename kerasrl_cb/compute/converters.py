"""From a traced function to LiteRT and ONNX, with built-in operators only."""

from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute import portable
from kerasrl_cb.compute.graphs import operation_types
from kerasrl_cb.compute.stderr import quiet_stderr
from kerasrl_cb.compute.tracing import trace
from kerasrl_cb.utils.arguments import import_extra

if TYPE_CHECKING:
    from ai_edge_litert.interpreter import Interpreter

Arrays = Mapping[str, np.ndarray]
_ONNX_OPSET = 17


class Converted(NamedTuple):
    """A file's content, and a function that runs it in its own runtime."""

    content: bytes
    run: Callable[[Arrays], Arrays]


def litert_model(function: ConcreteFunction, specs: Sequence[tf.TensorSpec]) -> bytes:
    with quiet_stderr():
        if operation_types(function).keys() & portable.FOR_LITERT.keys():
            function = trace(portable.with_replacements(function, portable.FOR_LITERT), specs)
        # An empty module stands in for the owner of variables; the function has none.
        return tf.lite.TFLiteConverter.from_concrete_functions([function], tf.Module()).convert()


def litert_interpreter(model: bytes) -> "Interpreter":
    from ai_edge_litert.interpreter import Interpreter

    with quiet_stderr():
        interpreter = Interpreter(model_content=model, num_threads=1)
        interpreter.allocate_tensors()
    return interpreter


def to_litert(function: ConcreteFunction, specs: Sequence[tf.TensorSpec]) -> Converted:
    import_extra("ai_edge_litert", "litert")
    model = litert_model(function, specs)

    def run(inputs: Arrays) -> Arrays:
        with quiet_stderr():
            return litert_interpreter(model).get_signature_runner()(**inputs)

    return Converted(model, run)


def to_onnx(function: ConcreteFunction, specs: Sequence[tf.TensorSpec]) -> Converted:
    tf2onnx, runtime = (import_extra(name, "onnx") for name in ("tf2onnx", "onnxruntime"))
    with quiet_stderr():
        replaced = portable.with_replacements(function, portable.FOR_ONNX)
        proto, _ = tf2onnx.convert.from_function(
            tf.function(replaced, autograph=False), specs, opset=_ONNX_OPSET
        )
        model = proto.SerializeToString()
        session = runtime.InferenceSession(model, providers=["CPUExecutionProvider"])
    names = [output.name for output in session.get_outputs()]

    def run(inputs: Arrays) -> Arrays:
        used = {given.name: inputs[given.name] for given in session.get_inputs()}
        return dict(zip(names, session.run(names, used), strict=True))

    return Converted(model, run)

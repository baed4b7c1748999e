"""A policy's real layers, as the table of `summary` and the graph that `plot_model` draws."""

import dataclasses
import html
import math
from collections.abc import Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

import keras
import tensorflow as tf

from kerasrl_cb.compute.tracing import trace, variables_read_by
from kerasrl_cb.networks.network import Network
from kerasrl_cb.utils.trees import tree_leaves

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy

ACTS, TRAINS = "acting", "training only"


@dataclasses.dataclass
class Part:
    """A layer, or a loose weight. `shape` is that of one output row, if it is known."""

    name: str
    kind: str
    shape: tuple[int, ...] | None
    weights: Sequence[keras.Variable]
    sources: Sequence["Part"] = ()

    @property
    def size(self) -> int:
        return sum(math.prod(weight.shape) for weight in self.weights)


def _shape_of(layer: keras.Layer) -> tuple[int, ...] | None:
    try:
        return tuple(layer.output.shape[1:])
    except AttributeError, ValueError:
        return (layer.units,) if hasattr(layer, "units") else None


def _steps_of(layer: keras.Layer) -> list[keras.Layer]:
    return layer.layers if isinstance(layer, keras.Sequential) else [layer]


class _Outline:
    """The parts in order. A layer that several networks share is listed under the first."""

    def __init__(self, policy: "Policy") -> None:
        self._by_layer: dict[int, Part] = {}
        builder = policy.builder
        self.parts = [
            Part(leaf.name, "Input", leaf.shape, ()) for leaf in builder.observations.leaves
        ]
        width = builder.as_inputs(builder.example_columns()).flat.shape[1]
        inputs = Part(
            "inputs", "InputEncoder", (width,), builder.input_encoder.weights, self.parts[:]
        )
        self.parts.append(inputs)
        for layer in policy.layers:
            if isinstance(layer, Network):
                torso = layer.torso
                models = (
                    [torso.encoder]
                    if torso.encoder is not None
                    else [*torso.convolutions, *torso.sets]
                )
                ends = [self._chain(layer.name, _steps_of(model), [inputs])[0] for model in models]
                rest = [*torso.hidden, *filter(None, [torso.memory]), layer.head]
                self._chain(layer.name, rest, ends or [inputs])
            elif layer not in builder.normalizers:
                self._chain(layer.name, _steps_of(layer), [inputs])
        listed = {id(weight) for part in self.parts for weight in part.weights}
        if moments := builder.reward_moments:
            self.parts.append(Part(moments.name, type(moments).__name__, None, moments.weights))
            listed |= set(map(id, moments.weights))
        loose = [weight for weight in policy.weights if id(weight) not in listed]
        self.parts += [Part(weight.name, "Variable", None, [weight]) for weight in loose]

    def _chain(self, owner: str, layers: Sequence[keras.Layer], sources: list[Part]) -> list[Part]:
        for layer in layers:
            if id(layer) not in self._by_layer:
                number = sum(part.name.startswith(f"{owner}.") for part in self.parts) + 1
                kind, shape = type(layer).__name__, _shape_of(layer)
                self.parts.append(Part(f"{owner}.{number}", kind, shape, layer.weights, sources))
                self._by_layer[id(layer)] = self.parts[-1]
            sources = [self._by_layer[id(layer)]]
        return sources


def _acting_weights(policy: "Policy") -> set[int]:
    """Those that exploring reads, and so that an export holds."""

    def act() -> list[tf.Tensor]:
        columns = policy.builder.example_columns() | {
            "noise": tf.zeros((1, policy.builder.noise_size))
        }
        return tree_leaves(policy.action_runner.outputs(columns, "sample", with_extras=False))

    return set(map(id, variables_read_by(trace(act, []), policy.weights)))


def _table(rows: Sequence[Sequence[str]]) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    for number, row in enumerate(rows):
        yield "  ".join(cell.ljust(width) for cell, width in zip(row, widths, strict=True)).rstrip()
        if number == 0:
            yield "  ".join("-" * width for width in widths)


def summary_lines(policy: "Policy", title: str) -> Iterator[str]:
    yield title
    if not policy.builder.has_networks:
        yield "It has no networks." if policy.built else "It is not built yet."
        return
    acting, totals = _acting_weights(policy), dict.fromkeys((ACTS, TRAINS), 0)
    rows = [("Layer", "Type", "Output shape", "Weights", "Trainable", "Used in")]
    for part in _Outline(policy).parts:
        use = ACTS if acting.intersection(map(id, part.weights)) else TRAINS
        totals[use] += part.size
        is_trainable = "yes" if any(weight.trainable for weight in part.weights) else "no"
        about = (f"{part.size:,}", is_trainable, use) if part.weights else ("", "", "")
        rows.append(
            (part.name, part.kind, "" if part.shape is None else str((None, *part.shape)), *about)
        )
    yield from _table(rows)
    yield f"Weights that act: {totals[ACTS]:,}. Weights that only train: {totals[TRAINS]:,}."


class _StandIn(keras.Layer):
    """Has a real layer's name and shape, and computes nothing."""

    shape: tuple[int | None, ...]

    def compute_output_spec(self, *_: object) -> keras.KerasTensor:
        return keras.KerasTensor(self.shape)

    def call(self, inputs: object) -> None:
        raise NotImplementedError("This model is only for drawing.")


def diagram(policies: Mapping[str, "Policy"]) -> keras.Model:
    """A functional model in the shape of the networks, each under its policy's prefix."""
    inputs, tensors, used = [], {}, set[int]()
    # Held to the end, so that their ids stay apart.
    outlines = {key: _Outline(p).parts for key, p in policies.items() if p.builder.has_networks}
    if not outlines:
        raise ValueError("There is nothing to draw: no policy here has networks.")
    for prefix, parts in outlines.items():
        for part in parts:
            # Keras refuses a slash in a name, and writes names into Graphviz's markup.
            name = html.escape(prefix + part.name, quote=False).replace("/", "&#47;")
            if part.kind == "Input":
                inputs.append(keras.Input(part.shape, name=name))
                tensors[id(part)] = inputs[-1]
            elif part.sources:
                shape = (None, *(part.shape or (None,)))
                layer = type(part.kind, (_StandIn,), {"shape": shape})(name=name)
                sources = [tensors[id(source)] for source in part.sources]
                tensors[id(part)] = layer(sources if sources[1:] else sources[0])
                used.update(map(id, part.sources))
    return keras.Model(inputs, [tensor for key, tensor in tensors.items() if key not in used])

"""An optimizer's per-weight state, kept as weights are frozen and thawed."""

from collections.abc import Iterator, Sequence
from typing import Any

import keras
import numpy as np

from kerasrl_cb.compute import private_keras
from kerasrl_cb.learning.optimizers import FusedAdam

type Optimizer = keras.optimizers.Optimizer
# By attribute, and then by the id of a weight or by a key.
_Slots = dict[tuple[str, object], keras.Variable]


def with_inner(optimizer: Optimizer) -> list[Optimizer]:
    """The optimizer, and those that a `LossScaleOptimizer` or `MultiOptimizer` wraps."""
    inner = getattr(optimizer, "optimizers", None) or [getattr(optimizer, "inner_optimizer", None)]
    return [optimizer, *(part for own in inner if own is not None for part in with_inner(own))]


def _variables_in(value: object) -> Iterator[keras.Variable]:
    if isinstance(value, keras.Variable):
        yield value
    elif isinstance(value, list | tuple | dict):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _variables_in(item)


def _slots(optimizer: Optimizer) -> _Slots:
    weights = list(map(id, private_keras.optimized_variables(optimizer)))
    found: dict[tuple[str, object], object] = {}
    for name, value in private_keras.slot_attributes(optimizer).items():
        if isinstance(value, dict):
            found |= {(name, key): slot for key, slot in value.items()}
        elif isinstance(value, list) and len(value) == len(weights):
            found |= {(name, key): slot for key, slot in zip(weights, value, strict=True)}
        else:
            found[name, None] = value
    return {key: slot for key, slot in found.items() if isinstance(slot, keras.Variable)}


def build_for(optimizer: Optimizer, weights: Sequence[keras.Variable]) -> None:
    """Builds it, or builds it again. Its step count, and the moments of weights that stay, last."""
    parts = with_inner(optimizer)
    earlier = [_slots(part) for part in parts]
    moments = [part.moments_by_weight() if isinstance(part, FusedAdam) else {} for part in parts]
    for part in parts:
        if part.built:
            slots = list(_variables_in(private_keras.slot_attributes(part)))
            private_keras.unbuild(part, slots)
    optimizer.build(list(weights))
    for part, old_slots, old_moments in zip(parts, earlier, moments, strict=True):
        if int(part.iterations.numpy()):
            # Otherwise a thawed weight's average would start from zero.
            own, averages = (
                private_keras.optimized_variables(part),
                private_keras.moving_averages(part),
            )
            for weight, average in zip(own, averages, strict=False):
                average.assign(weight)
        for key, slot in _slots(part).items():
            if key in old_slots and old_slots[key].shape == slot.shape:
                slot.assign(np.asarray(old_slots[key].numpy()))
        if isinstance(part, FusedAdam):
            part.set_moments(old_moments)


def get_decay_exclusions(optimizer: Optimizer, weights: Sequence[keras.Variable]) -> list[object]:
    """As JSON. Keras leaves them out of an optimizer's config."""
    return [private_keras.decay_exclusions(part, weights) for part in with_inner(optimizer)]


def set_decay_exclusions(
    optimizer: Optimizer, weights: Sequence[keras.Variable], exclusions: Sequence[Any]
) -> None:
    for part, (places, pattern) in zip(with_inner(optimizer), exclusions, strict=False):
        if places or pattern:
            part.exclude_from_weight_decay([weights[i] for i in places], pattern and [pattern])


def copy_optimizer(optimizer: Optimizer) -> Optimizer:
    """Unbuilt, and with the same names excluded from weight decay."""
    copy = type(optimizer).from_config(optimizer.get_config())
    set_decay_exclusions(copy, [], get_decay_exclusions(optimizer, []))
    return copy

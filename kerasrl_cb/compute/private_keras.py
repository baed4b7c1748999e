"""Every use of Keras's private names. `tests/compute` pins their behaviour."""

import contextlib
import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import keras
import tensorflow as tf

_DEFERRED_BUILDS = "serialization_deferred_build_state"


class AdamInOneStep(keras.optimizers.Adam):
    """Hands a subclass all gradients at once, after Keras's clipping and weight decay."""

    def update_all(
        self, gradients: list[tf.Tensor], variables: list[keras.Variable], rate: tf.Tensor
    ) -> None:
        raise NotImplementedError

    def _backend_update_step(
        self, grads: list[tf.Tensor], variables: list[keras.Variable], rate: tf.Tensor
    ) -> None:
        if tf.distribute.has_strategy():
            grads = tf.distribute.get_replica_context().all_reduce("sum", grads)
        self.update_all(grads, variables, rate)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def learnable_weights(model: keras.Layer) -> list[keras.Variable]:
    """Those that are trainable unless they are frozen."""
    return [weight for layer in all_layers(model) for weight in layer._trainable_variables]


def trainable_flags(items: Sequence[keras.Layer | keras.Variable]) -> list[bool]:
    """Their `trainable`, in a fifth of the time that the properties take."""
    return [item._trainable for item in items]


def set_own_trainable(layer: keras.Layer, trainable: bool) -> None:
    """Unlike the public setter, this leaves the layer's weights and sublayers as they are."""
    layer._trainable = trainable


def return_to_before_init(layer: keras.Layer) -> None:
    """Drops all but what `__new__` gave it. Keras starts a new tracker at the next assignment."""
    kept = {name: vars(layer)[name] for name in ("build", "_auto_config", "_lock")}
    vars(layer).clear()
    vars(layer).update(kept)


def take_added_losses(layers: Sequence[keras.Layer]) -> list[tf.Tensor]:
    """What the layers have passed to `add_loss`, which they then forget."""
    losses = [loss for layer in layers for loss in layer._losses]
    for layer in layers:
        layer._losses.clear()
    return losses


@contextlib.contextmanager
def building_at_once() -> Iterator[None]:
    """Inside a `from_config`, Keras 3.16 builds what is deserialised only after it has returned."""
    from keras.src.backend.common import global_state

    outer = global_state.get_global_attribute(_DEFERRED_BUILDS)
    global_state.set_global_attribute(_DEFERRED_BUILDS, None)
    try:
        yield
    finally:
        global_state.set_global_attribute(_DEFERRED_BUILDS, outer)


def optimized_variables(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    return list(optimizer._trainable_variables)


def unbuild(optimizer: keras.optimizers.Optimizer, slots: Sequence[keras.Variable]) -> None:
    """Lets `build` run again, on an optimizer that keeps all its variables except `slots`."""
    dropped = set(map(id, slots))
    optimizer._variables[:] = [v for v in optimizer._variables if id(v) not in dropped]
    for slot in slots:
        optimizer._tracker.untrack(slot)
    optimizer._tracker.unlock()
    optimizer._trainable_variables, optimizer._trainable_variables_indices = [], {}
    optimizer.built = False


def slot_attributes(optimizer: keras.optimizers.Optimizer) -> dict[str, object]:
    """Its attributes, except those that hold the model's variables or outlast a build."""
    others = ("_variables", "_trainable_variables", "_iterations", "_learning_rate")
    # TensorFlow lists every attribute again under names that start with `_self_`.
    attributes = vars(optimizer).items()
    return {n: value for n, value in attributes if n not in others and not n.startswith("_self_")}


def moving_averages(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    return list(getattr(optimizer, "_model_variables_moving_average", ()))


def decay_exclusions(
    optimizer: keras.optimizers.Optimizer, variables: Sequence[keras.Variable]
) -> tuple[list[int], str | None]:
    """What `exclude_from_weight_decay` was given: places in `variables`, and a pattern of names."""
    keys = getattr(optimizer, "_exclude_from_weight_decay", ())
    pattern: re.Pattern[str] | None = getattr(optimizer, "_exclude_from_weight_decay_pattern", None)
    places = [place for place, v in enumerate(variables) if optimizer._var_key(v) in keys]
    return places, pattern.pattern if pattern else None


def is_monitor(callback: object) -> bool:
    from keras.src.callbacks.monitor_callback import MonitorCallback

    return isinstance(callback, MonitorCallback)


def resolve_monitor_direction(callback: keras.callbacks.Callback) -> None:
    """Keras does this at the first epoch's end: too late for an error, or for a per-batch save."""
    if callback.monitor_op is None:
        callback._set_monitor_op()


EMA_SWAP_STATE = ["_ema_weights_in_model"]


def take_restored_epoch(model: object) -> int | None:
    """The epoch that `BackupAndRestore` has resumed, cleared so that no later run sees it."""
    epoch, vars(model)["_initial_epoch"] = vars(model)["_initial_epoch"], None
    return epoch


def tensorboard_writer(
    callback: keras.callbacks.TensorBoard, *, validation: bool
) -> tf.summary.SummaryWriter:
    return callback._val_writer if validation else callback._train_writer


def draw_in_place_of(kind: type, stand_in: Callable[[Any], keras.Model]) -> None:
    """Has `plot_model` draw `stand_in(model)`. Keras draws a subclassed model as a single box."""
    original = keras.utils.model_to_dot

    @functools.wraps(original)
    def model_to_dot(model: keras.Model, *rest: object, **named: object) -> object:
        return original(stand_in(model) if isinstance(model, kind) else model, *rest, **named)

    keras.utils.model_to_dot = keras.utils.plot_model.__globals__["model_to_dot"] = model_to_dot

"""Every use of Keras's private names. `tests/compute` pins their behaviour."""

from typing import Any

import keras
from keras.src.callbacks.monitor_callback import MonitorCallback


class AdamInOneStep(keras.optimizers.Adam):
    """Hands a subclass all gradients at once, after Keras's clipping and weight decay."""

    def update_all(self, gradients: list[Any], variables: list[Any], learning_rate: Any) -> None:
        raise NotImplementedError

    def _backend_update_step(
        self, grads: Any, trainable_variables: Any, learning_rate: Any
    ) -> None:
        self.update_all(grads, trainable_variables, learning_rate)


def all_layers(layer: keras.Layer) -> list[keras.Layer]:
    return layer._flatten_layers()


def is_monitor(callback: Any) -> bool:
    return isinstance(callback, MonitorCallback)


def resolve_monitor_direction(callback: Any) -> None:
    """Keras does this at the first epoch's end: too late for an error, or for a per-batch save."""
    if callback.monitor_op is None:
        callback._set_monitor_op()


def take_restored_epoch(model: keras.Model) -> int | None:
    """The epoch that `BackupAndRestore` has resumed, cleared so that no later run sees it."""
    epoch, model._initial_epoch = model._initial_epoch, None
    return epoch


def tensorboard_writer(callback: keras.callbacks.TensorBoard, *, validation: bool) -> Any:
    return callback._val_writer if validation else callback._train_writer

"""Calls Keras's hooks, through adapters where a stock callback assumes supervised learning."""

import contextlib
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import keras

from kerasrl_cb.callbacks.binding import label_of
from kerasrl_cb.callbacks.csv_columns import CsvColumns
from kerasrl_cb.callbacks.hooks import KERAS_HOOKS, defines
from kerasrl_cb.callbacks.stop_at import StopAt, usual_direction
from kerasrl_cb.compute import private_keras

Logs = dict[str, float]
_OLD_NAMES = {"on_train_batch_begin": "on_batch_begin", "on_train_batch_end": "on_batch_end"}
_SETS_RATE = (keras.callbacks.LearningRateScheduler, keras.callbacks.ReduceLROnPlateau)
_HOLDS_FILES = (keras.callbacks.CSVLogger, keras.callbacks.TensorBoard)


def _is_real(value: Any) -> bool:
    return value is not None and bool(value == value)


def _set_direction(callback: Any) -> None:
    if callback.mode == "auto":
        otherwise = "auto" if _compares_values(callback) else "min"
        callback.mode = usual_direction(callback.monitor) or otherwise
    private_keras.resolve_monitor_direction(callback)


def _compares_values(monitor: Any) -> bool:
    return getattr(monitor, "save_best_only", True)


class _Monitor:
    """Keeps epochs without a real value from a callback that would take them for the best."""

    def __init__(self, callback: Any) -> None:
        self.callback = callback
        self._warned = False

    def on_train_batch_end(self, batch: int, logs: Logs) -> None:
        if _is_real(logs.get(self.callback.monitor)):
            self.callback.on_train_batch_end(batch, logs)

    def on_epoch_end(self, epoch: int, logs: Logs) -> None:
        monitor = self.callback.monitor
        if _is_real(logs.get(monitor)):
            self._warned = True
            self.callback.on_epoch_end(epoch, logs)
        elif monitor not in logs and not self._warned and self._should_be_there(logs):
            self._warned = True
            warnings.warn(
                f"{type(self.callback).__name__} does nothing while `{monitor}` is not in the "
                f"logs. They hold: {', '.join(logs)}.",
                stacklevel=2,
            )

    def _should_be_there(self, logs: Logs) -> bool:
        if self.callback.monitor.startswith("val_") and self.callback.params.get("validates"):
            return any(name.startswith("val_") for name in logs)
        return "loss" in logs and _is_real(logs.get("episode_return_mean", 0.0))


def _lined_up(history: keras.callbacks.History) -> Callable[[int, Logs], None]:
    """Gives every list in a `History` one entry per epoch, NaN where there was no value."""

    def on_epoch_end(epoch: int, logs: Logs) -> None:
        earlier = max(map(len, history.history.values()), default=0)
        for name in logs:
            history.history.setdefault(name, [math.nan] * earlier)
        history.on_epoch_end(epoch, dict.fromkeys(history.history, math.nan) | logs)

    return on_epoch_end


def _without_gaps(callback: Any) -> Callable[[int, Logs], None]:
    return lambda epoch, logs: callback.on_epoch_end(
        epoch, {name: value for name, value in logs.items() if _is_real(value)}
    )


def _adapted_hooks(callback: Any) -> dict[str, Callable[..., None]]:
    hooks = {
        name: getattr(callback, name)
        for name in KERAS_HOOKS
        if name not in _OLD_NAMES.values() and defines(callback, name)
    }
    for name, old_name in _OLD_NAMES.items():
        if name not in hooks and defines(callback, old_name):
            hooks[name] = getattr(callback, old_name)
    if getattr(callback, "save_freq", None) == "epoch" and type(callback) in (
        keras.callbacks.ModelCheckpoint,
        keras.callbacks.BackupAndRestore,
    ):
        del hooks["on_train_batch_end"]

    if private_keras.is_monitor(callback):
        _set_direction(callback)
    if private_keras.is_monitor(callback) and _compares_values(callback):
        monitor = _Monitor(callback)
        for name in hooks.keys() & {"on_train_batch_end", "on_epoch_end"}:
            hooks[name] = getattr(monitor, name)
    elif isinstance(callback, StopAt):
        if callback.value is not None:
            hooks["on_epoch_end"] = _Monitor(callback).on_epoch_end
        if callback.seconds is None:
            del hooks["on_train_batch_end"]
    elif isinstance(callback, keras.callbacks.History):
        hooks["on_epoch_end"] = _lined_up(callback)
    elif isinstance(callback, keras.callbacks.CSVLogger):
        columns = CsvColumns(callback)
        hooks.update(on_train_begin=columns.on_train_begin, on_epoch_end=columns.on_epoch_end)
    elif isinstance(callback, keras.callbacks.RemoteMonitor | keras.callbacks.TensorBoard):
        hooks["on_epoch_end"] = _without_gaps(callback)
    return hooks


class KerasHooks:
    """Like Keras's `CallbackList`, but a hook that no callback defines costs nothing."""

    def __init__(self, callbacks: Sequence[Any], model: object, params: dict[str, object]) -> None:
        self.callbacks = list(callbacks)
        self._listeners: dict[str, list[tuple[str, Callable[..., None]]]] = {}
        for callback in callbacks:
            if hasattr(callback, "set_model"):
                callback.set_model(model)
            for name, function in _adapted_hooks(callback).items():
                self._listeners.setdefault(name, []).append((label_of(callback), function))
        self.set_params(params)

    def set_params(self, params: dict[str, object]) -> None:
        for callback in self.callbacks:
            if hasattr(callback, "set_params"):
                callback.set_params(params)

    def __contains__(self, name: str) -> bool:
        return name in self._listeners

    def fire(self, name: str, *arguments: Any) -> None:
        for label, function in self._listeners.get(name, ()):
            try:
                function(*arguments)
            except Exception as error:
                error.add_note(f"Raised in `{name}` of {label}.")
                raise

    def check_rate_is_free(
        self,
    ) -> None:
        """For a run in which some policy has an `lr_schedule`."""
        for callback in self.callbacks:
            if isinstance(callback, _SETS_RATE):
                raise rate_conflict(type(callback).__name__)

    def swap_averages_out(self) -> None:
        """At a run's end, `SwapEMAWeights` may hold the averages in the model's place."""
        for callback in self.callbacks:
            if isinstance(callback, keras.callbacks.SwapEMAWeights):
                callback.on_epoch_begin(0)

    def abort(self) -> None:
        """Closes files after an error. `on_train_end` for all would also delete backups."""
        for callback in self.callbacks:
            if isinstance(callback, _HOLDS_FILES):
                with contextlib.suppress(Exception):
                    callback.on_train_end()


def rate_conflict(setter: str) -> ValueError:
    return ValueError(
        f"Both `lr_schedule` and {setter} set the learning rate, and one would "
        "undo the other. Use only one of them."
    )


def release_resources(callbacks: Sequence[Any]) -> None:
    """Lets built-in callbacks free what they hold, however the run or the worker ends."""
    with contextlib.ExitStack() as stack:
        for callback in callbacks:
            if hasattr(callback, "release_resources"):
                stack.callback(callback.release_resources)

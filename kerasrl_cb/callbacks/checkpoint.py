"""`Checkpoint`, and the state of the callbacks that a checkpoint holds."""

from collections import Counter
from collections.abc import Sequence
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from typing import Any, Protocol

import keras

from kerasrl_cb.callbacks.hooks import DefaultCallbacks
from kerasrl_cb.compute import private_keras
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import Json, check_saveable, read_archive, write_archive
from kerasrl_cb.utils.files import PathLike

_MONITOR_STATE = ("best", "wait", "best_epoch", "best_weights", "stopped_epoch", "cooldown_counter")
_BEST_VALUES = "checkpoint-best-values.npz"


def _saved_attributes(callback: object) -> list[str]:
    if isinstance(callback, keras.callbacks.History):
        return ["history", "epoch"]
    if isinstance(callback, keras.callbacks.SwapEMAWeights):
        return private_keras.EMA_SWAP_STATE
    if private_keras.is_monitor(callback):
        return [name for name in _MONITOR_STATE if hasattr(callback, name)]
    return []


def _by_name(callbacks: Sequence[object]) -> dict[str, Any]:
    """Names by class and turn, so that adding a callback of another class shifts nothing."""
    turns: Counter[str] = Counter()
    named = {}
    for callback in callbacks:
        name = type(callback).__name__
        turns[name] += 1
        named[f"{name} {turns[name]}"] = callback
    return named


def get_callback_states(callbacks: Sequence[object]) -> dict[str, Any]:
    states = {}
    for name, callback in _by_name(callbacks).items():
        if hasattr(callback, "get_state") and hasattr(callback, "set_state"):
            states[name] = callback.get_state()
            try:
                check_saveable(states[name])
            except TypeError as error:
                raise TypeError(f"In `{type(callback).__name__}.get_state()`: {error}") from None
        elif attributes := _saved_attributes(callback):
            states[name] = {a: getattr(callback, a) for a in attributes if hasattr(callback, a)}
    return states


def set_callback_states(callbacks: Sequence[object], states: Json) -> None:
    for name, callback in _by_name(callbacks).items():
        if name in states and hasattr(callback, "set_state"):
            callback.set_state(states[name])
        elif name in states:
            for attribute in states[name].keys() & _saved_attributes(callback):
                setattr(callback, attribute, states[name][attribute])


class _Checkpoints(Protocol):
    def claim(self, directory: Path) -> AbstractContextManager[None]: ...
    def resume(self, directory: Path) -> str | None: ...


class _Run(Protocol):
    trains: bool
    callbacks: list[object]
    resources: ExitStack
    checkpoints: _Checkpoints

    def save(self, directory: PathLike, keep: int | None) -> str: ...


class Checkpoint(DefaultCallbacks):
    """Saves the whole run after each epoch, and resumes it when the same script runs again.

    A run that has finished, or that a callback stopped, goes on only if `epochs` or `max_steps` is
    raised. A script with other settings is refused, and so is a second run in the same folder.
    Wherever it is listed, it acts after the other callbacks.

    Args:
        directory: where the checkpoints go. Other files in it are left alone.
        keep: how many of the latest to keep; None for all.
    """

    def __init__(self, directory: PathLike, keep: int | None = 2) -> None:
        super().__init__()
        self.directory = Path(directory)
        self.keep = arguments.optional(arguments.positive_count)("keep", keep)

    def on_algorithm_init(self, *, algorithm: _Run, **_: object) -> None:  # type: ignore[override]
        self._algorithm = algorithm
        if algorithm.trains:
            algorithm.resources.enter_context(algorithm.checkpoints.claim(self.directory))
        self._savers = {
            name: callback
            for name, callback in _by_name(algorithm.callbacks).items()
            if isinstance(callback, keras.callbacks.ModelCheckpoint) and callback.save_best_only
        }

    def on_train_begin(self, logs: object = None) -> None:
        if outcome := self._algorithm.checkpoints.resume(self.directory):
            print(outcome, flush=True)
            if (path := self.directory / _BEST_VALUES).exists():
                for name, best in read_archive(path).items():
                    if name in self._savers:
                        self._savers[name].best = best

    def note_best_values(self, *_: object) -> None:
        """A best model may be saved in an epoch whose checkpoint never follows."""
        bests = {name: callback.best for name, callback in self._savers.items()}
        if bests != getattr(self, "_noted", None):
            write_archive(self.directory / _BEST_VALUES, bests)
            self._noted = bests

    def on_epoch_end(self, epoch: int, logs: object = None) -> None:
        self._algorithm.save(self.directory, keep=self.keep)


def in_firing_order(callbacks: Sequence[object], history: keras.callbacks.History) -> list[Any]:
    """The list as given, then the history if it is not in it, then any `Checkpoint`."""
    checkpoints = [callback for callback in callbacks if isinstance(callback, Checkpoint)]
    ordered = []
    for callback in callbacks:
        if not isinstance(callback, Checkpoint):
            ordered.append(callback)
        if isinstance(callback, keras.callbacks.ModelCheckpoint) and callback.save_best_only:
            hook = "on_epoch_end" if callback.save_freq == "epoch" else "on_train_batch_end"
            ordered += [
                keras.callbacks.LambdaCallback(**{hook: c.note_best_values}) for c in checkpoints
            ]
    return ordered + ([] if any(c is history for c in callbacks) else [history]) + checkpoints

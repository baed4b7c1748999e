"""From every way of giving callbacks to one flat list, and from that to calls."""

import difflib
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras

from kerasrl_cb.callbacks.hooks import (
    HOOK_ARGUMENTS,
    KERAS_HOOKS,
    RENAMED_HOOKS,
    DefaultCallbacks,
    Listener,
    as_list,
    defines,
    function_name,
    make_listener,
    unknown_hook,
)
from kerasrl_cb.utils.arguments import required_parameters

_ALL_HOOKS = (*HOOK_ARGUMENTS, *KERAS_HOOKS)


class FunctionCallback:
    """One function from a dict of callbacks."""

    def __init__(self, name: str, function: Callable[..., object]) -> None:
        self.label = f"the function `{function_name(function)}`"
        setattr(self, name, function)


class MultiCallbacks(DefaultCallbacks):
    """Several callbacks as one. Calling it gives a fresh container, with classes made anew."""

    IS_CALLBACK_CONTAINER = True

    def __init__(self, callback_class_list: object) -> None:
        self._given = as_list(callback_class_list)
        self.callbacks = flatten_callbacks(self._given)

    def __call__(self) -> "MultiCallbacks":
        return MultiCallbacks([c() if isinstance(c, MultiCallbacks) else c for c in self._given])

    def forward_hook(self, name: str, arguments: dict[str, Any]) -> None:
        Hooks(self.callbacks).fire(name, arguments)


def make_multi_callbacks(callback_class_list: object) -> type[MultiCallbacks]:
    """A class whose instances hold these callbacks."""

    class Combined(MultiCallbacks):
        def __init__(self) -> None:
            super().__init__(callback_class_list)

    return Combined


def make_callback(
    callback_name: str,
    callbacks_objects: object = None,
    callbacks_functions: object = None,
    *,
    args: Sequence[object] | None = None,
    kwargs: Mapping[str, object] | None = None,
) -> None:
    """Calls one hook on the objects, then on the functions."""
    methods = [getattr(callback, callback_name) for callback in as_list(callbacks_objects)]
    for function in methods + as_list(callbacks_functions):
        function(*(args or ()), **(kwargs or {}))


def label_of(callback: object) -> str:
    if isinstance(callback, FunctionCallback):
        return callback.label
    return f"the callback {type(callback).__name__}"


def _from_dict(functions: Mapping[str, object]) -> list[FunctionCallback]:
    callbacks = []
    for key, values in functions.items():
        name = RENAMED_HOOKS.get(key, key)
        if name not in _ALL_HOOKS:
            raise unknown_hook(key, "A dict of callbacks")
        for function in as_list(values):
            if not callable(function):
                raise TypeError(f"The callback for `{key}` must be a function, not {function!r}.")
            callbacks.append(FunctionCallback(name, function))
    return callbacks


def _check_method_names(callback: object) -> None:
    for name in dir(callback):
        if name == "on_trainer_init":
            raise unknown_hook(name, type(callback).__name__)
        if name.lower().startswith("on") and name not in _ALL_HOOKS:
            close = difflib.get_close_matches(name.lower(), _ALL_HOOKS, n=1, cutoff=0.82)
            if close and callable(getattr(callback, name)):
                warnings.warn(
                    f"`{type(callback).__name__}.{name}` is not a hook and will never be called. "
                    f"Did you mean `{close[0]}`?",
                    stacklevel=2,
                )


def flatten_callbacks(given: object) -> list[Any]:
    """Instances only, in firing order."""
    if given is None or isinstance(given, list | tuple):
        return [callback for item in as_list(given) for callback in flatten_callbacks(item)]
    if isinstance(given, keras.callbacks.CallbackList):
        return flatten_callbacks(given.callbacks)
    if isinstance(given, MultiCallbacks):
        if any(defines(given, name) for name in _ALL_HOOKS):
            raise TypeError("A `MultiCallbacks` cannot have hooks of its own; list them in it.")
        return given.callbacks
    if isinstance(given, FunctionCallback):
        return [given]
    if not isinstance(given, type):
        _check_method_names(given)
        if isinstance(given, keras.callbacks.Callback) or any(
            defines(given, n) for n in _ALL_HOOKS
        ):
            _from_dict(getattr(given, "legacy_callbacks", {}))
            return [given]
        if isinstance(given, Mapping):
            return _from_dict(given)
    if callable(given) and not required_parameters(given) and (made := given()) is not None:
        return flatten_callbacks(made)
    raise TypeError(
        f"{given!r} is not a callback. Pass an object with hooks, a class or factory that needs "
        'no arguments, or a dict such as {"on_episode_end": function}.'
    )


class Hooks:
    """RLlib's hooks of a flat list of callbacks. Test `name in hooks` before building arguments."""

    def __init__(
        self, callbacks: Sequence[object], names: Sequence[str] = (*HOOK_ARGUMENTS,)
    ) -> None:
        self._listeners: dict[str, list[tuple[str, Listener]]] = {}
        for callback in callbacks:
            legacy = _from_dict(getattr(callback, "legacy_callbacks", {}))
            for name in names:
                # An overriding method reaches the legacy functions through `super()`.
                for owner in [callback] if defines(callback, name) else legacy:
                    if defines(owner, name):
                        self._add(name, owner)

    def _add(self, name: str, callback: object) -> None:
        label, is_function = label_of(callback), isinstance(callback, FunctionCallback)
        listener = make_listener(name, getattr(callback, name), label, may_take_info=is_function)
        self._listeners.setdefault(name, []).append((label, listener))

    def __contains__(self, name: str) -> bool:
        return name in self._listeners

    def __bool__(self) -> bool:
        return bool(self._listeners)

    def __or__(self, other: "Hooks") -> "Hooks":
        joined = Hooks(())
        for name in {**self._listeners, **other._listeners}:
            joined._listeners[name] = self._listeners.get(name, []) + other._listeners.get(name, [])
        return joined

    def fire(
        self, name: str, arguments: dict[str, Any], after_each: Callable[[], None] | None = None
    ) -> None:
        for label, listener in self._listeners.get(name, ()):
            try:
                listener(arguments)
                if after_each:
                    after_each()
            except Exception as error:
                error.add_note(f"Raised in `{name}` of {label}.")
                raise

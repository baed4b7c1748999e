"""Checks of users' arguments. Each returns the clean value, or raises and names the argument."""

import annotationlib
import difflib
import importlib
import inspect
import math
import numbers
from collections.abc import Callable, Iterable
from types import ModuleType
from typing import Any

import numpy as np

Check = Callable[[str, Any], Any]


def _real(name: str, value: object, expected: str) -> Any:
    if isinstance(value, np.ndarray | np.generic) and value.ndim == 0:
        value = value.item()
    if isinstance(value, bool) or not isinstance(value, numbers.Real):
        raise TypeError(f"`{name}` must be {expected}. Received: {name}={value!r}")
    return value


def number(low: float = 0.0, high: float = math.inf, *, above_low: bool = False) -> Check:
    expected = f"a finite number {'>' if above_low else '>='} {low:g}"
    expected += f" and <= {high:g}" if high < math.inf else ""

    def check(name: str, value: object) -> float:
        clean = float(_real(name, value, expected))
        if not (math.isfinite(clean) and low <= clean <= high) or (above_low and clean == low):
            raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
        return clean

    return check


def integer(low: int) -> Check:
    expected = f"a whole number >= {low}"

    def check(name: str, value: object) -> int:
        clean = _real(name, value, expected)
        if not (low <= clean < math.inf and clean == int(clean)):
            raise ValueError(f"`{name}` must be {expected}. Received: {name}={value!r}")
        return int(clean)

    return check


def boolean(name: str, value: object) -> bool:
    if not isinstance(value, int | np.bool_ | np.integer) or value not in (0, 1):
        raise TypeError(f"`{name}` must be True or False. Received: {name}={value!r}")
    return bool(value)


def one_of(*choices: object) -> Check:
    def check(name: str, value: object) -> Any:
        if value not in choices:
            raise ValueError(f"`{name}` must be one of {choices}. Received: {name}={value!r}")
        return value

    return check


def optional(check: Check) -> Check:
    return lambda name, value: None if value is None else check(name, value)


non_negative = number()
positive = number(above_low=True)
fraction = number(0.0, 1.0)
count = integer(0)
positive_count = integer(1)


def suggestion(word: object, known: Iterable[object]) -> str:
    """A sentence that offers the closest known name, or else lists them all."""
    names = sorted(map(str, known))
    close = difflib.get_close_matches(str(word), names, n=1)
    return f"Did you mean `{close[0]}`?" if close else f"Known names: {', '.join(names)}."


def signature_of(function: Callable[..., object]) -> inspect.Signature:
    """A user's annotations may name what was imported only for type checks."""
    return inspect.signature(function, annotation_format=annotationlib.Format.FORWARDREF)


def accepted_keywords(function: Callable[..., object], offered: Iterable[str]) -> list[str]:
    """Those of `offered` that `function` names, or all of them if it takes `**kwargs`."""
    parameters = signature_of(function).parameters
    if any(parameter.kind is parameter.VAR_KEYWORD for parameter in parameters.values()):
        return list(offered)
    return [name for name in offered if name in parameters]


def required_parameters(function: Callable[..., object]) -> list[str]:
    return [
        name
        for name, parameter in signature_of(function).parameters.items()
        if parameter.default is parameter.empty
        and parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD)
    ]


def import_extra(module: str, extra: str) -> ModuleType:
    try:
        return importlib.import_module(module)
    except ImportError as error:
        raise ImportError(
            f"This feature needs `{module}`. Install kerasrl_cb with its `{extra}` extra: "
            f'pip install ".[{extra}]" in a clone.'
        ) from error

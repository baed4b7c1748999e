"""A checksum of an env's plain attributes, which shows the changes that no assignment reports."""

import dataclasses
import io
import pickle
import zlib
from types import SimpleNamespace
from typing import Any

import numpy as np


class _PlainData(pickle.Pickler):
    """Writes containers and records by their contents, and other objects by their identity."""

    def reducer_override(self, value: object) -> Any:
        if value is int or value is list:
            return NotImplemented
        if isinstance(value, np.ndarray | np.generic):
            return int, (zlib.crc32(value.tobytes()),)
        if isinstance(value, dict):
            return list, (), None, iter(value.items())
        if isinstance(value, list | tuple):
            return list, (), None, iter(value)
        if isinstance(value, SimpleNamespace):
            return list, (), None, iter(vars(value).items())
        if dataclasses.is_dataclass(value) and not isinstance(value, type):
            return list, (), None, (getattr(value, f.name, None) for f in dataclasses.fields(value))
        return int, (id(value),)


def attribute_checksum(env: object) -> int:
    """Of its own attributes and its classes'. The pickle is never loaded."""
    attributes = [
        value
        for owner in (env, *type(env).__mro__[:-1])
        for name, value in vars(owner).items()
        if not name.startswith("__")
    ]
    _PlainData(written := io.BytesIO()).dump(attributes)
    return zlib.crc32(written.getbuffer())

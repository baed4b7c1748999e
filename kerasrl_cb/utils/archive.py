"""Nested state in one `.npz` file: arrays as arrays, the rest as JSON, and nothing pickled."""

import json
import zipfile
from pathlib import Path
from typing import Any

import numpy as np

from kerasrl_cb.utils.files import replacing

# The version of everything that this package saves. A change needs a migration and a fixture.
FORMAT_VERSION = 2


def check_format_version(version: Any, what: str) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise ValueError(
            f"{what} has format version {version}, but this kerasrl_cb reads up to version "
            f"{FORMAT_VERSION}. Upgrade kerasrl_cb to open it."
        )


def _encode(value: Any, arrays: dict[str, np.ndarray]) -> Any:
    if isinstance(value, np.ndarray) and value.dtype != object:
        name = f"array_{len(arrays)}"
        arrays[name] = value
        return {"array": name}
    if isinstance(value, dict):
        return {"dict": [[_encode(k, arrays), _encode(v, arrays)] for k, v in value.items()]}
    if isinstance(value, list | tuple):
        items = [_encode(item, arrays) for item in value]
        return {"tuple": items} if isinstance(value, tuple) else items
    if isinstance(value, np.generic):
        return {"scalar": [value.dtype.str, value.item()]}
    if value is None or isinstance(value, str | int | float):
        return value
    raise TypeError(
        f"A {type(value).__name__} cannot be saved. Use numbers, strings, NumPy arrays, and lists, "
        "tuples and dicts of them."
    )


def _decode(value: Any, arrays: Any) -> Any:
    match value:
        case {"array": name}:
            return arrays[name]
        case {"scalar": [dtype, item]}:
            return np.array(item, dtype)[()]
        case {"dict": items}:
            return {_decode(key, arrays): _decode(item, arrays) for key, item in items}
        case {"tuple": items}:
            return tuple(_decode(items, arrays))
        case list():
            return [_decode(item, arrays) for item in value]
    return value


def check_saveable(value: Any) -> None:
    _encode(value, {})


def write_archive(path: Path, state: Any) -> None:
    arrays: dict[str, Any] = {}
    manifest = json.dumps({"format_version": FORMAT_VERSION, "state": _encode(state, arrays)})
    with replacing(path) as draft:
        np.savez(draft, manifest=np.frombuffer(manifest.encode(), np.uint8), **arrays)


def read_archive(path: Path) -> Any:
    try:
        with path.open("rb") as file, np.lib.npyio.NpzFile(file, allow_pickle=False) as arrays:
            manifest = json.loads(arrays["manifest"].tobytes())
            check_format_version(manifest["format_version"], str(path))
            return _decode(manifest["state"], arrays)
    except (zipfile.BadZipFile, KeyError, EOFError, json.JSONDecodeError) as error:
        raise ValueError(
            f"{path} is truncated, damaged, or not written by kerasrl_cb ({error}). Move it away "
            "to use the files beside it."
        ) from error

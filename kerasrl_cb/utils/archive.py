"""Nested state in one `.npz` file: arrays as arrays, the rest as JSON, and nothing pickled."""

import contextlib
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from kerasrl_cb.utils.files import replacing

# The version of everything that this package saves. A change needs a migration and a fixture.
FORMAT_VERSION = 3
# What was read from a file, or is about to be written to one.
Json = Mapping[str, Any]


class UnknownFormatError(ValueError):
    """The file is sound, but of a version that this package cannot read."""


def check_format_version(version: object, what: str) -> None:
    if not isinstance(version, int) or not 1 <= version <= FORMAT_VERSION:
        raise UnknownFormatError(
            f"{what} has format version {version}, but this kerasrl_cb reads up to version "
            f"{FORMAT_VERSION}. Upgrade kerasrl_cb to open it."
        )


def _encode(value: object, arrays: dict[str, np.ndarray]) -> object:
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


def _decode(value: object, read: Callable[[str], np.ndarray]) -> object:
    match value:
        case {"array": name}:
            return read(name)
        case {"scalar": [dtype, item]}:
            return np.array(item, dtype)[()]
        case {"dict": items}:
            return {_decode(key, read): _decode(item, read) for key, item in items}
        case {"tuple": items}:
            return tuple(_decode(item, read) for item in items)
        case list():
            return [_decode(item, read) for item in value]
    return value


def check_saveable(value: object) -> None:
    _encode(value, {})


def is_saveable(value: object) -> bool:
    try:
        check_saveable(value)
    except TypeError:
        return False
    return True


def write_archive(path: Path, state: object) -> None:
    arrays: dict[str, Any] = {}
    manifest = json.dumps({"format_version": FORMAT_VERSION, "state": _encode(state, arrays)})
    with replacing(path) as draft:
        np.savez(draft, manifest=np.frombuffer(manifest.encode(), np.uint8), **arrays)


@contextlib.contextmanager
def reading_arrays(path: Path) -> Iterator[Callable[[str], np.ndarray]]:
    """Yields a function that reads an array of an `.npz` file by name.

    Any failure in the block is reported as damage to the file: depending on where it is damaged,
    the zip, zlib and NumPy readers raise a dozen kinds of error.
    """

    def read(name: str) -> np.ndarray:
        with archive.open(f"{name}.npy") as member:
            array = np.lib.format.read_array(member, allow_pickle=False)
            # The checksum is tested at the member's end, which a damaged shape may not reach.
            if member.read(1):
                raise ValueError(f"`{name}` is longer than its header says")
        return array

    with path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                yield read
        except UnknownFormatError, MemoryError:
            raise
        except Exception as error:
            raise ValueError(
                f"{path} is truncated, damaged, or not written by kerasrl_cb ({error!s:.200}). "
                "Move it away to use the files beside it."
            ) from error


def read_archive(path: Path) -> Any:
    with reading_arrays(path) as read:
        manifest = json.loads(read("manifest").tobytes())
        check_format_version(manifest["format_version"], str(path))
        return _decode(manifest["state"], read)

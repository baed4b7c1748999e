"""Writing files so that a crash leaves the previous version in place."""

import contextlib
import os
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

PathLike = str | os.PathLike[str]


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder on `path`'s file system, from which a rename is atomic."""
    path.parent.mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        yield Path(folder)


def publish(source: Path, target: Path) -> None:
    """Flushes a finished file to disk, then puts it in `target`'s place in one step."""
    with source.open("rb+") as file:
        os.fsync(file.fileno())
    target.parent.mkdir(parents=True, exist_ok=True)
    if target.is_file():
        shutil.copymode(target, source)
    source.replace(target)


@contextlib.contextmanager
def replacing(path: PathLike) -> Iterator[Path]:
    """Yields a path to write, which replaces `path` if the block succeeds."""
    target = Path(path).resolve()
    with scratch_beside(target) as folder:
        draft = folder / Path(path).name
        yield draft
        publish(draft, target)


def as_file_name(text: str) -> str:
    """`text` as one path component that cannot leave its folder."""
    name = quote(text, safe="")
    return "%2E" + name[1:] if name.startswith(".") else name


@contextlib.contextmanager
def quiet_stderr() -> Iterator[None]:
    """Hides what native converters write to file descriptor 2."""
    sys.stderr.flush()
    saved = os.dup(2)
    try:
        with open(os.devnull, "w") as sink:
            os.dup2(sink.fileno(), 2)
        yield
    finally:
        os.dup2(saved, 2)
        os.close(saved)

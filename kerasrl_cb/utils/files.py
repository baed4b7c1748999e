"""Writing files so that a crash leaves the previous version in place."""

import contextlib
import errno
import os
import shutil
import tempfile
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

PathLike = str | os.PathLike[str]


def sync_folder(folder: Path) -> None:
    """Flushes a folder's list of names to disk. Until then, a power cut can undo a rename."""
    try:
        descriptor = os.open(folder, os.O_RDONLY)
    except PermissionError:
        # Windows opens no folders, and elsewhere one may be writable but not readable.
        return
    try:
        os.fsync(descriptor)
    except OSError as error:
        # Some network file systems cannot sync a folder.
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.EBADF):
            raise
    finally:
        os.close(descriptor)


def make_folder(folder: Path) -> None:
    """Makes a folder and any missing parents, so that they outlast a power cut."""
    missing = [path for path in (folder, *folder.parents) if not path.exists()]
    folder.mkdir(parents=True, exist_ok=True)
    for path in missing:
        sync_folder(path.parent)


def _sync_file(path: Path) -> None:
    with path.open("rb+") as file:
        os.fsync(file.fileno())


@contextlib.contextmanager
def scratch_beside(path: Path) -> Iterator[Path]:
    """A temporary folder on `path`'s file system, from which a rename is atomic."""
    make_folder(path.parent)
    with tempfile.TemporaryDirectory(dir=path.parent, prefix=".partial-") as folder:
        yield Path(folder)


def publish(source: Path, target: Path) -> None:
    """Puts a finished file in `target`'s place in one step, and on disk."""
    _sync_file(source)
    make_folder(target.parent)
    if target.is_file():
        shutil.copymode(target, source)
    source.replace(target)
    sync_folder(target.parent)


def publish_folder(source: Path, target: Path, last: str) -> None:
    """Puts a finished folder in `target`'s place, and on disk.

    If `target` exists, its other files stay, and the file named `last` is replaced last.
    """
    contents = sorted(source.rglob("*"), key=lambda path: path.name == last)
    if target.exists():
        for file in filter(Path.is_file, contents):
            publish(file, target / file.relative_to(source))
        return
    for path in (*contents, source):
        (sync_folder if path.is_dir() else _sync_file)(path)
    source.rename(target)
    sync_folder(target.parent)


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

"""A folder of checkpoints: numbered files, each whole or absent."""

import contextlib
import re
from pathlib import Path
from typing import Any

from kerasrl_cb.utils.archive import read_archive, write_archive

_NAME = re.compile(r"checkpoint-(\d{8})\.npz")


def checkpoint_files(directory: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in directory.glob("checkpoint-*") if _NAME.fullmatch(path.name))


def write_checkpoint(directory: Path, state: Any, keep: int | None) -> Path:
    earlier = checkpoint_files(directory)
    number = int(earlier[-1].stem.rpartition("-")[2]) + 1 if earlier else 1
    # A killed save leaves a draft, which may be as large as the replay buffer.
    for draft in directory.glob(".partial-*/checkpoint-*.npz"):
        draft.unlink()
        with contextlib.suppress(OSError):
            draft.parent.rmdir()
    path = directory / f"checkpoint-{number:08}.npz"
    write_archive(path, state)
    for old in [*earlier, path][:-keep] if keep else ():
        old.unlink()
    return path


def read_checkpoint(path: Path) -> Any:
    """The given file, or a folder's latest."""
    files = [path] if path.is_file() else checkpoint_files(path)
    if not files:
        raise FileNotFoundError(f"There is no checkpoint in {path}.")
    return read_archive(files[-1])

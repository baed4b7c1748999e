"""A run's checkpoints: numbered files in a folder, each whole or absent."""

import contextlib
import re
import uuid
from collections.abc import Iterator
from pathlib import Path
from typing import TYPE_CHECKING

import filelock
import keras

from kerasrl_cb.callbacks.checkpoint import get_callback_states, set_callback_states
from kerasrl_cb.utils.archive import Json, read_archive, write_archive
from kerasrl_cb.utils.files import make_folder

if TYPE_CHECKING:
    from kerasrl_cb.training.algorithm import Algorithm

_NAME = re.compile(r"checkpoint-(\d{8})\.npz")


def checkpoint_files(directory: Path) -> list[Path]:
    """Oldest first."""
    return sorted(path for path in directory.glob("checkpoint-*") if _NAME.fullmatch(path.name))


def _write(directory: Path, state: Json, keep: int | None) -> Path:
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


def _progress_in(state: Json) -> int:
    counters = state["model"].get("policy", state["model"])["runtime"]["counters"]
    return counters["timestep"] + counters.get("recorded_rows", 0)


class Checkpoints:
    """Saves one run, and takes it up again."""

    def __init__(self, algorithm: "Algorithm") -> None:
        self._algorithm, self._model = algorithm, algorithm.model
        self._claimed: set[Path] = set()
        self._first = self._model.persistence.outline()

    @contextlib.contextmanager
    def claim(self, directory: Path) -> Iterator[None]:
        """Keeps other runs out. The system frees the lock of a process that is killed."""
        if (directory := directory.resolve()) in self._claimed:
            yield
            return
        make_folder(directory)
        lock = filelock.FileLock(directory / ".lock", timeout=0, thread_local=False)
        try:
            lock.acquire()
        except filelock.Timeout:
            raise RuntimeError(
                f"Another run is using the checkpoint folder {directory}. Stop that one, or give "
                "this one a folder of its own."
            ) from None
        self._claimed.add(directory)
        try:
            yield
        finally:
            self._claimed.remove(directory)
            # Windows deletes no open file, but there the release does.
            with contextlib.suppress(OSError):
                Path(lock.lock_file).unlink()
            lock.release()

    def save(self, directory: Path, keep: int | None) -> Path:
        algorithm, run_state = self._algorithm, self._model.run_state
        run_state.lineage = run_state.lineage or uuid.uuid4().hex
        state = {
            "epoch": algorithm.epoch,
            "epochs": algorithm.settings.epochs,
            "max_steps": algorithm.settings.max_steps,
            "stopped": bool(self._model.stop_training),
            "lineage": run_state.lineage,
            "first": self._first,
            "model": self._model.persistence.get_run_state(),
            "metrics": algorithm.metrics.store.get_state(),
            "callbacks": get_callback_states(algorithm.callbacks),
        }
        with self.claim(directory):
            return _write(directory, state, keep)

    def restore(self, path: Path) -> None:
        """The given file, or a folder's latest."""
        files = [path] if path.is_file() else checkpoint_files(path)
        if not files:
            raise FileNotFoundError(f"There is no checkpoint in {path}.")
        self._take_up(files[-1], read_archive(files[-1]), with_model=True)

    def resume(self, directory: Path) -> str | None:
        """Restores the latest, but never over newer training. Says what it did, if anything."""
        if not (files := checkpoint_files(directory)):
            return None
        path, run_state = files[-1], self._model.run_state
        state = read_archive(path)
        own, saved = run_state.clocks.progress, _progress_in(state)
        is_own = run_state.lineage == state.get("lineage", str(path))
        if own > saved and not is_own:
            raise ValueError(
                f"This policy is at step {own:,}, and resuming {path} would take it back to step "
                f"{saved:,}. Give it a new folder, or call `Algorithm.restore` to go back."
            )
        self._take_up(path, state, with_model=own < saved or not is_own)
        epoch, settings = self._algorithm.epoch, self._algorithm.settings
        where = f"epoch {epoch} of {path}"
        limit = "epochs" if settings.max_steps is None or epoch == settings.epochs else "max_steps"
        if self._model.stop_training and settings.is_bounded:
            return f"Nothing to train: a callback stopped the run after {where}. Raise `{limit}`."
        if self._algorithm.is_finished:
            return (
                f"Nothing to train: {where} is done, and `{limit}` is {getattr(settings, limit)}."
            )
        return f"Resuming after {where}, at step {self._model.run_state.clocks.progress:,}."

    def _take_up(self, path: Path, state: Json, *, with_model: bool) -> None:
        algorithm, model = self._algorithm, self._model
        first = state.get("first") or {}
        history = state["callbacks"].get("History 1", {}).get("history", {})
        rate_has_adapted = any(name.startswith("learning_rate") for name in history)
        commit = None
        if with_model:
            commit = model.persistence.stage_run_state(state["model"], first, rate_has_adapted)
        # Keras's callbacks reset themselves in `on_train_begin`, so that must come first.
        algorithm.begin()
        known = set(model.roster.policies)
        if commit:
            commit()
        self._first = first or self._first
        model.run_state.lineage = state.get("lineage", str(path))
        algorithm.metrics.store.set_state(state["metrics"])
        set_callback_states(algorithm.callbacks, state["callbacks"])
        model.stop_training = state["stopped"] and self._stays_stopped(state)
        algorithm.go_on_from(state["epoch"])
        for policy_id, policy in list(model.roster.policies.items()):
            if policy_id not in known:
                algorithm.fire("on_create_policy", policy_id=policy_id, policy=policy)
        algorithm.fire("on_checkpoint_loaded")

    def _stays_stopped(self, state: Json) -> bool:
        """Unless the script now asks for more epochs or steps than the stopped run did."""
        algorithm = self._algorithm
        if "epochs" in state:
            limits = ("epochs", "max_steps")
            return all((getattr(algorithm.settings, n) or 0) <= (state.get(n) or 0) for n in limits)
        # Format 1 does not say how many it asked for.
        stoppers = (c for c in algorithm.callbacks if isinstance(c, keras.callbacks.EarlyStopping))
        return any(stopper.stopped_epoch for stopper in stoppers)

"""The progress bar: redrawn in place on a terminal, and whole lines anywhere else."""

import shutil
import sys
import time
from collections.abc import Callable, Mapping

_BAR_WIDTH = 16
_SECONDS_BETWEEN_REDRAWS = 0.1
_SECONDS_BETWEEN_LOG_LINES = 30.0
_LOSSES = {"loss": "loss", "val_loss": "val loss"}
_RETURNS = {"episode_return_mean": "return", "val_episode_return_mean": "val return"}


def _clock(seconds: float) -> str:
    minutes, seconds = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    return f"{hours}:{minutes:02}:{seconds:02}" if hours else f"{minutes}:{seconds:02}"


class Progress:
    def __init__(self, verbose: int, any_ended: Callable[[], bool]) -> None:
        """`any_ended` says whether an episode has ended in this epoch."""
        self._any_ended = any_ended
        self._verbose = verbose
        self._redraws = verbose == 1 and sys.stdout.isatty()
        self._interval = _SECONDS_BETWEEN_REDRAWS if self._redraws else _SECONDS_BETWEEN_LOG_LINES
        if verbose != 1:
            self._interval = float("inf")
        self._line_is_open = False

    def begin_epoch(self, epoch: int, epochs: int | None, steps_per_epoch: int | None) -> None:
        self._epoch, self._epochs, self._steps_per_epoch = epoch, epochs, steps_per_epoch
        self._started = self._drawn = time.perf_counter()

    def update(self, steps: int, get_logs: Callable[[], Mapping[str, float]]) -> None:
        if time.perf_counter() - self._drawn >= self._interval:
            self._draw(steps, get_logs(), final=False)

    def end_epoch(self, steps: int, logs: Mapping[str, float]) -> None:
        if self._verbose:
            self._draw(steps, logs, final=True)

    def close(self) -> None:
        if self._line_is_open:
            print()
            self._line_is_open = False

    def _draw(self, steps: int, logs: Mapping[str, float], *, final: bool) -> None:
        self._drawn = time.perf_counter()
        elapsed = max(self._drawn - self._started, 1e-9)
        # A dataset's size is unknown until its first pass is over.
        share = min(steps / self._steps_per_epoch, 1.0) if self._steps_per_epoch else float(final)
        bar = ("=" * int(share * _BAR_WIDTH)).ljust(_BAR_WIDTH, ".")
        out_of = f"/{self._epochs}" if self._epochs else ""
        shown = _RETURNS if "episode_return_mean" in logs else _LOSSES | _RETURNS
        parts = [
            f"{label} {logs[key]:,.{1 if abs(logs[key]) >= 10 else 3}f}".replace("nan", "-")
            for key, label in shown.items()
            if key in logs
        ]
        if "episode_return_mean" in logs and not self._any_ended():
            # The logs' return is that of earlier epochs.
            parts[0] = "no episode ended"
        epochs_left = max((self._epochs or 0) - self._epoch - 1, 0) + 1 - share
        parts.append(f"{steps / elapsed:,.0f} steps/s")
        parts.append(f"{_clock(elapsed / share * epochs_left) if share else '?'} left")
        line = f"Epoch {self._epoch + 1}{out_of} [{bar}] " + " | ".join(parts)
        if self._redraws:
            # A wrapped line could not be redrawn.
            line = "\r\x1b[K" + (line if final else line[: shutil.get_terminal_size().columns - 1])
        self._line_is_open = self._redraws and not final
        print(line, end="" if self._line_is_open else "\n", flush=True)

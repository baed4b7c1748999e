"""`StopAt`: ends a run at a score or after a time."""

import math
import time
from collections.abc import Mapping

import keras

from kerasrl_cb.utils import arguments


def usual_direction(monitor: str) -> str | None:
    """Whether "max" or "min" is better, for the keys that say so by their name."""
    name = monitor.removeprefix("val_").rpartition("/")[2]
    if name.endswith("loss") or name == "episode_return_std":
        return "min"
    return "max" if name.startswith(("episode_return", "episode_reward", "success_rate")) else None


class StopAt(keras.callbacks.Callback):
    """Stops after the first epoch that reaches `value`, or the first round that ends too late.

    ```python
    rl.callbacks.StopAt("val_episode_return_mean", 475, seconds=600)
    ```

    Args:
        monitor: a key of the logs. The default is the mean return: validation's, if there is one.
        value: the score to reach.
        seconds: how long this call of `fit` may train.
        mode: "max" stops at or above `value`, and "min" at or below. "auto" is "min" for a loss or
            a deviation, and otherwise "max".
    """

    def __init__(
        self,
        monitor: str | None = None,
        value: float | None = None,
        seconds: float | None = None,
        *,
        mode: str = "auto",
    ) -> None:
        super().__init__()
        if not isinstance(monitor, str | None):
            raise TypeError(
                f"`monitor` is a key of the logs; a score goes in `value`. Received: {monitor!r}"
            )
        if value is None and (monitor is not None or seconds is None):
            raise ValueError("`StopAt` needs a `value` to reach, or `seconds` alone.")
        self._monitor = monitor
        self.value = arguments.optional(arguments.number(-math.inf))("value", value)
        self.seconds = arguments.optional(arguments.non_negative)("seconds", seconds)
        self.mode = arguments.one_of("auto", "min", "max")("mode", mode)

    @property
    def monitor(self) -> str:
        validates = bool(self.params and self.params.get("validates"))
        return self._monitor or "val_" * validates + "episode_return_mean"

    def on_train_begin(self, logs: object = None) -> None:
        self._deadline = time.monotonic() + (math.inf if self.seconds is None else self.seconds)

    def on_train_batch_end(self, batch: int, logs: object = None) -> None:
        if time.monotonic() >= self._deadline:
            self.model.stop_training = True

    def on_epoch_end(self, epoch: int, logs: Mapping[str, float]) -> None:
        if self.value is not None:
            mode = usual_direction(self.monitor) if self.mode == "auto" else self.mode
            gap = logs[self.monitor] - self.value
            if (gap <= 0) if mode == "min" else (gap >= 0):
                self.model.stop_training = True

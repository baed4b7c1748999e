"""`WeightAverage`: between epochs, a policy holds the average of its recent weights."""

import zlib

import numpy as np

from kerasrl_cb.compute.private_tensorflow import VariableReader, write_variable
from kerasrl_cb.learning.coefficients import rate_variables
from kerasrl_cb.learning.protocols import Objective
from kerasrl_cb.utils.archive import Json

# Early on, weights improve so fast that only a small part of their past is worth averaging.
_SHARE_OF_PAST = 0.1
_READINGS_PER_SPAN = 20


class WeightAverage:
    """Training goes on from the latest weights, so the average never affects it.

    If the weights or the rate were changed between epochs, it goes on from the policy as it is.
    """

    def __init__(self, policy: Objective) -> None:
        self._policy = policy
        # During an epoch, flat. None until it has been read.
        self._average: np.ndarray | None = None
        # Between epochs, with a checksum of what was left in their place.
        self._latest: np.ndarray | None = None
        self._checksum = 0
        self._first_step = self._read_step = 0

    def _read(self) -> np.ndarray:
        values = VariableReader([v.value for v in self._policy.trainable_variables])()
        return np.concatenate([np.zeros(0, np.float32), *(value.ravel() for value in values)])

    def _write(self, flat: np.ndarray) -> None:
        start = 0
        for variable in self._policy.trainable_variables:
            stop = start + int(np.prod(variable.shape))
            write_variable(variable, flat[start:stop].reshape(variable.shape))
            start = stop

    def _rates(self) -> np.ndarray:
        return np.array([rate.numpy() for rate in rate_variables(self._policy.optimizer)])

    def _checksum_of(self, weights: np.ndarray) -> int:
        return zlib.crc32(weights.tobytes() + self._rates().tobytes())

    def forget(self) -> None:
        """For when other weights are loaded."""
        self._average = None

    def _restart(self) -> None:
        self._average = None
        self._first_step = self._read_step = self._policy.run_state.clocks.progress

    def begin_epoch(self) -> None:
        latest, self._latest = self._latest, None
        if not self._policy.config["weight_averaging_steps"] or latest is None:
            return self._restart()
        average = self._read()
        if self._checksum_of(average) != self._checksum or not self._rates().all():
            return self._restart()
        self._average = average
        self._write(latest)

    def _span(self) -> float:
        """The steps that the average now reaches back over."""
        most = self._policy.config["weight_averaging_steps"]
        age = self._policy.run_state.clocks.progress - self._first_step
        return min(most, _SHARE_OF_PAST * (age - most))

    def after_round(self) -> None:
        span, now = self._span(), self._policy.run_state.clocks.progress
        if span <= 0:
            self._average = None
        elif (steps := now - self._read_step) * _READINGS_PER_SPAN >= span:
            latest, self._read_step = self._read(), now
            if self._average is None or self._average.shape != latest.shape:
                self._average = latest
            else:
                self._average += min(steps / span, 1.0) * (latest - self._average)

    def end_epoch(self) -> None:
        if not self._policy.config["weight_averaging_steps"] or not self._policy.built:
            return
        self._latest = latest = self._read()
        average, self._average = self._average, None
        if average is None or average.shape != latest.shape:
            average = latest
        self._write(average)
        self._checksum = self._checksum_of(average)

    def get_state(self) -> dict[str, np.ndarray]:
        if self._latest is None:
            return {}
        marks = np.array([self._checksum, self._first_step, self._read_step], np.int64)
        return {"latest_weights": self._latest, "averaging": marks}

    def set_state(self, state: Json) -> None:
        if "averaging" in state:
            self._latest = np.array(state["latest_weights"])
            self._checksum, self._first_step, self._read_step = map(int, state["averaging"])

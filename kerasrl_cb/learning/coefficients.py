"""Scalars that compiled code reads from variables: rates, loss weights and epsilon."""

import contextlib
import dataclasses
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_tensorflow import read_scalar, write_variable
from kerasrl_cb.learning.schedules import PiecewiseSchedule
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.run_state import RunState

Values = dict[str, list[float]]
RATE = "cur_lr"


def rate_holders(optimizer: keras.optimizers.Optimizer) -> list[keras.optimizers.Optimizer]:
    """A `MultiOptimizer` is only a container of others."""
    return getattr(optimizer, "optimizers", [optimizer])


def rate_variables(optimizer: keras.optimizers.Optimizer) -> list[keras.Variable]:
    """An optimizer with a schedule of its own has none."""
    rates = (holder.learning_rate for holder in rate_holders(optimizer))
    return [rate for rate in rates if isinstance(rate, keras.Variable)]


def shortest_decimal(value: float) -> float:
    """That is this float32: 0.2, and not 0.20000000298."""
    return float(str(np.float32(value)))


@dataclasses.dataclass
class Coefficient:
    """A scalar that starts from its settings, and may then follow a schedule or adapt.

    Attributes:
        settings: the names that determine it.
        course: gives its first value, or its schedule, from those settings.
        variables: gives the variables that hold it.
        report: traced, it gives the value for the stats; reading from Python is far slower.
        state_key: its name in `get_state`, if the algorithm adapts it as it learns.
    """

    settings: tuple[str, ...]
    course: Callable[[], float | PiecewiseSchedule]
    variables: Callable[[], Sequence[keras.Variable]]
    report: Callable[[], tf.Tensor] | None = None
    state_key: str | None = None


class Coefficients:
    """A policy's coefficients, under their names in the stats. It keeps them true to `config`."""

    def __init__(self, config: Config, run_state: RunState) -> None:
        self._config, self._run_state = config, run_state
        self._all: dict[str, Coefficient] = {}
        self._schedules: dict[str, PiecewiseSchedule] = {}
        self._written: dict[str, float] = {}

    def add(self, name: str, coefficient: Coefficient) -> None:
        self._all[name] = coefficient
        self._restart(name)

    @property
    def setting_names(self) -> set[str]:
        return {name for coefficient in self._all.values() for name in coefficient.settings}

    def settings(self) -> dict[str, object]:
        """To be saved beside the variables, in the form that JSON gives back."""
        values = self._config.snapshot()
        return {name: _as_json(values[name]) for name in self.setting_names & values.keys()}

    def reported(self) -> dict[str, tf.Tensor]:
        return {name: c.report() for name, c in self._all.items() if c.report}

    def adapted(self) -> dict[str, keras.Variable]:
        return {c.state_key: c.variables()[0] for c in self._all.values() if c.state_key}

    def restart_adapted(self, state_keys: Collection[str]) -> None:
        for name, coefficient in self._all.items():
            if coefficient.state_key in state_keys:
                self._restart(name)

    def holds(self, value: object) -> bool:
        if not isinstance(value, keras.Variable):
            return False
        return any(value is variable for c in self._all.values() for variable in c.variables())

    def is_scheduled(self, name: str) -> bool:
        return name in self._schedules

    def _write(self, name: str, value: float) -> None:
        for variable in self._all[name].variables():
            write_variable(variable, value)
        self._written[name] = value

    def _restart(self, name: str) -> None:
        """Sets it from its settings, and drops whatever it had adapted to."""
        self._schedules.pop(name, None)
        if isinstance(course := self._all[name].course(), PiecewiseSchedule):
            self._schedules[name] = course
            course = course(self._run_state.clocks.progress)
        self._write(name, course)

    def follow_settings(self, changed: Collection[str]) -> None:
        for name, coefficient in self._all.items():
            if set(coefficient.settings) & set(changed):
                self._restart(name)

    def follow_schedules(self, *, always: bool = False) -> None:
        """Much of a run is past the last point, so it writes only new values unless `always`."""
        for name, schedule in self._schedules.items():
            value = schedule(self._run_state.clocks.progress)
            if always or value != self._written[name]:
                self._write(name, value)

    @contextlib.contextmanager
    def scaling(self, name: str, factor: float) -> Iterator[list[float]]:
        """For a while, and unseen by whatever sets the coefficient. It gives the usual values."""
        variables = self._all[name].variables()
        values = list(map(read_scalar, variables))
        try:
            for variable, value in zip(variables, values, strict=True):
                write_variable(variable, factor * value)
            yield values
        finally:
            for variable, value in zip(variables, values, strict=True):
                write_variable(variable, value)

    def has_left_schedule(self, name: str) -> bool:
        """Whether something else has written to a scheduled coefficient."""
        if name not in self._schedules:
            return False
        due = self._schedules[name](self._run_state.clocks.progress)
        return read_scalar(self._all[name].variables()[0]) != np.float32(due)

    def values(self) -> Values:
        return {name: list(map(read_scalar, c.variables())) for name, c in self._all.items()}

    def reconcile(self, own: Values, loaded_under: Mapping[str, object] | None) -> None:
        """After weights were loaded: puts back `own` values where the settings were others.

        Args:
            own: `values()` from before the loading.
            loaded_under: the source's `settings()`, or None if they are not known.
        """
        ours = self.settings()
        for name, coefficient in self._all.items():
            variables = coefficient.variables()
            if loaded_under is None:
                # Zero turns an adaptive coefficient off, so only a setting can have given it.
                fits = bool(coefficient.state_key) and all(
                    [*own[name], *map(read_scalar, variables)]
                )
            else:
                names = ours.keys() & set(coefficient.settings)
                fits = all(key in loaded_under and loaded_under[key] == ours[key] for key in names)
            for variable, value in () if fits else zip(variables, own[name], strict=True):
                write_variable(variable, value)
        self.follow_schedules(always=True)


def _as_json(value: object) -> object:
    return list(map(_as_json, value)) if isinstance(value, tuple | list) else value

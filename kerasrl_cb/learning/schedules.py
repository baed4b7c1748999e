"""Values that follow the number of environment steps."""

import bisect
import functools
import itertools
import numbers
from collections.abc import Iterable
from typing import Any

from kerasrl_cb.utils import arguments

Points = tuple[tuple[int, float], ...]


def check_points(
    name: str, points: Any, check_value: arguments.Check = arguments.non_negative
) -> Points:
    points = points.endpoints if isinstance(points, PiecewiseSchedule) else points
    try:
        pairs = [(step, value) for step, value in points]
    except TypeError, ValueError:
        pairs = []
    if not pairs:
        raise ValueError(
            f"`{name}` must be a list of (timestep, value) pairs, such as "
            f"[(0, 1e-3), (100_000, 1e-4)]. Received: {points!r}"
        )
    clean = tuple(
        (arguments.count(f"{name} timestep", s), check_value(f"{name} value", v)) for s, v in pairs
    )
    if any(later[0] < earlier[0] for earlier, later in itertools.pairwise(clean)):
        raise ValueError(f"The timesteps of `{name}` must not fall. Received: {points!r}")
    return clean


def share_or_points(name: str, value: object) -> float | Points:
    if isinstance(value, numbers.Real):
        return arguments.fraction(name, value)
    return check_points(name, value, arguments.fraction)


class PiecewiseSchedule:
    """Linear between points, the first value before them, and the last after them.

    >>> PiecewiseSchedule([(0, 1.0), (100, 0.0)])(25)
    0.75
    """

    def __init__(self, endpoints: Iterable[object]) -> None:
        self.endpoints = check_points("endpoints", endpoints, arguments.number(-float("inf")))
        self._steps = [step for step, _ in self.endpoints]

    def value(self, timestep: float) -> float:
        passed = bisect.bisect_right(self._steps, timestep)
        if passed in (0, len(self._steps)):
            return self.endpoints[max(passed - 1, 0)][1]
        (start, first), (end, last) = self.endpoints[passed - 1 : passed + 1]
        return first + (last - first) * (timestep - start) / (end - start)

    __call__ = value


@functools.lru_cache
def schedule_of(course: float | Points) -> PiecewiseSchedule:
    """For a setting that is read at every round."""
    return PiecewiseSchedule(course if isinstance(course, tuple) else [(0, course)])

"""`ViewRequirement`: a column that shows another column at other time steps."""

import re
from collections.abc import Mapping
from typing import Any

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.utils import arguments

MAX_SHIFT = 10_000
_VISIBLE_WHEN_ACTING = {"obs": 0, "actions": -1, "rewards": -1}
_RESERVED = {value for name, value in vars(SampleBatch).items() if name.isupper()} - {
    SampleBatch.PREV_ACTIONS,
    SampleBatch.PREV_REWARDS,
}


def _parse_shifts(shift: object) -> list[int]:
    shifts: Any = None
    if not isinstance(shift, str):
        array = np.asarray(shift)
        if array.dtype.kind in "iu" and array.ndim <= 1:
            shifts = array.ravel().tolist()
    elif match := re.fullmatch(r"\s*([-+]?\d+)\s*:\s*([-+]?\d+)\s*", shift):
        shifts = range(int(match[1]), int(match[2]) + 1)
    if not shifts or len(shifts) > 2 * MAX_SHIFT or max(map(abs, shifts)) > MAX_SHIFT:
        raise ValueError(
            '`shift` must be an integer, a list of integers or a rising range such as "-3:0", '
            f"within ±{MAX_SHIFT}. Received: shift={shift!r}"
        )
    return list(shifts)


class ViewRequirement:
    """Row t shows `data_col` at t + `shift`, within the same episode.

    A list or a range of shifts, such as "-3:0" with both ends included, adds an axis after the
    row axis. Before an episode's start, observations repeat the first one and other columns are
    zero; past its end or a fragment's cut, all are zero.

    >>> ViewRequirement("obs", "-3:0").shifts
    [-3, -2, -1, 0]
    """

    def __init__(
        self,
        data_col: str,
        shift: Any = 0,
        used_for_training: bool = True,
        used_for_compute_actions: bool = True,
    ) -> None:
        if not isinstance(data_col, str):
            raise TypeError(f"`data_col` must be a column's name. Received: {data_col!r}")
        self.data_col = data_col
        self.shifts = _parse_shifts(shift)
        self.is_stacked = isinstance(shift, str) or np.ndim(shift) == 1
        self.shift = self.shifts if self.is_stacked else self.shifts[0]
        self.used_for_training = arguments.boolean("used_for_training", used_for_training)
        self.used_for_compute_actions = arguments.boolean(
            "used_for_compute_actions", used_for_compute_actions
        )

    @property
    def look_back(self) -> int:
        return max(0, -min(self.shifts))

    @property
    def feeds_network(self) -> bool:
        return self.used_for_training and self.used_for_compute_actions

    def one_step_later(self) -> "ViewRequirement":
        return ViewRequirement(self.data_col, np.add(self.shift, 1), True, False)

    def get_config(self) -> dict[str, Any]:
        names = ("data_col", "shift", "used_for_training", "used_for_compute_actions")
        return {name: getattr(self, name) for name in names}

    def __eq__(self, other: object) -> bool:
        return isinstance(other, ViewRequirement) and self.get_config() == other.get_config()

    def __repr__(self) -> str:
        return f"ViewRequirement({self.data_col!r}, {self.shift})"


def check_views(setting: str, views: object) -> dict[str, ViewRequirement]:
    views = {} if views is None else views
    if not isinstance(views, Mapping) or not all(
        isinstance(name, str) and isinstance(view, ViewRequirement) for name, view in views.items()
    ):
        raise TypeError(f"`{setting}` must map names to `rl.ViewRequirement`s. Received: {views!r}")
    for name, view in views.items():
        if name in _RESERVED:
            raise ValueError(f"The view `{name}` would hide a standard column. Rename it.")
        latest = _VISIBLE_WHEN_ACTING.get(view.data_col)
        if view.used_for_compute_actions and (latest is None or max(view.shifts) > latest):
            raise ValueError(
                f"The view `{name}` is {view}, but an acting policy sees only `obs` up to shift 0, "
                "and `actions` and `rewards` up to -1. Pass used_for_compute_actions=False."
            )
    return dict(views)


def check_names_are_free(views: Mapping[str, ViewRequirement], added: tuple[str, ...]) -> None:
    """Training adds columns of its own, which would quietly take such a view's place."""
    for name in views.keys() & {"mask", "noise", *added}:
        raise ValueError(
            f"The view `{name}` has the name of a column that training adds. Rename it."
        )

"""The inputs of one step, taken from a trajectory's rows."""

from collections.abc import Mapping
from typing import TYPE_CHECKING

import numpy as np

from kerasrl_cb.utils.trees import Tree, tree_length, tree_map, tree_rows

if TYPE_CHECKING:
    from kerasrl_cb.data.views import ViewRequirement

Columns = Mapping[str, Tree]
_CARRIED = ("obs", "action_mask", "global_state")


def inputs_at(rows: Columns, views: Mapping[str, "ViewRequirement"], index: int) -> Columns:
    names = [n for n in rows if n in (*_CARRIED, *views) or n.startswith("state_in_")]
    return {name: tree_rows(rows[name], [index]) for name in names}


def inputs_after(rows: Columns, views: Mapping[str, "ViewRequirement"]) -> Columns:
    """Those of the step that follows the last row."""
    later = {name: f"new_{name}" for name in _CARRIED}
    later |= {name.replace("_out_", "_in_"): name for name in rows if name.startswith("state_out_")}
    inputs = {
        name: tree_rows(rows[source], [-1]) for name, source in later.items() if source in rows
    }
    for name, view in views.items():
        if view.used_for_compute_actions:
            steps = [_seen(rows, name, view, shift) for shift in view.shifts]
            window = tree_map(lambda *leaves: np.stack(leaves)[None], *steps)
            inputs[name] = window if view.is_stacked else tree_map(lambda x: x[:, 0], window)
    return inputs


def _seen(rows: Columns, name: str, view: "ViewRequirement", shift: int) -> Tree:
    count, source = tree_length(rows["obs"]), rows[view.data_col]
    if (step := count + shift) >= 0:
        return tree_rows(rows["new_obs"], -1) if step == count else tree_rows(source, step)
    if rows["t"][0] == 0:
        first = tree_rows(source, 0)
        return first if view.data_col == "obs" else tree_map(np.zeros_like, first)
    # Before the batch's start, it may still be in some row's own view.
    for place, own in enumerate(view.shifts):
        if 0 <= step - own < count:
            return tree_rows(rows[name], (step - own, place) if view.is_stacked else step - own)
    raise ValueError(
        f"The view `{name}` reaches back past these rows. The value of the step after them is "
        "their last `values_bootstrapped`."
    )

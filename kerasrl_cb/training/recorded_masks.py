"""Recorded action masks: checked against the actions, and completed for the next step."""

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch, follow_on
from kerasrl_cb.spaces.layout import MASK_KEY, Layout
from kerasrl_cb.spaces.masks import first_forbidden, flat_mask


def check_actions_are_allowed(rows: SampleBatch, observations: Layout, actions: Layout) -> None:
    """A forbidden action has no likelihood, and would swamp every other row's loss."""
    masks = [rows[MASK_KEY]] if MASK_KEY in rows else []
    if observations.has_mask:
        masks.append(flat_mask(rows["obs"][MASK_KEY], actions))
    for mask in masks if rows.count else ():
        if (row := first_forbidden(mask, actions, rows["actions"])) is not None:
            ids = (f"{name}={rows[name][row]}" for name in ("eps_id", "t") if name in rows)
            raise ValueError(
                f"In the data, the `action_mask` of row {', '.join([str(row), *ids])} forbids the "
                "action that was taken. A row's mask is the one from before its action."
            )


def next_masks(rows: SampleBatch) -> np.ndarray:
    """Each row's successor's mask. Where a trajectory is cut, the row's own stands in."""
    masks = rows[MASK_KEY]
    has_next = ~rows.trajectory_ends()
    has_next[:-1] &= follow_on(rows["obs"], rows["new_obs"])
    unknown = ~(has_next | rows["terminateds"])
    if unknown.sum() > max(int(has_next.sum()), 1) and (masks != masks[0]).any():
        raise ValueError(
            "The data has `action_mask`, but most rows are not followed by their next step, so "
            "what is allowed there is unknown. Add the column `new_action_mask`."
        )
    return masks[np.arange(rows.count) + has_next]

"""Action masks: one flag per categorical option, in the order of the action space's leaves."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.trees import Tree, tree_leaves


def flat_mask(mask: Tree, actions: Layout) -> np.ndarray:
    """A batch of masks, flat or nested like the action space, as one boolean matrix."""
    parts = [np.atleast_1d(part) for part in tree_leaves(mask)]
    parts = [part.reshape(len(part), np.prod(part.shape[1:], dtype=int)) for part in parts]
    flat = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    if flat.shape[1] != sum(actions.choices):
        raise ValueError(
            f"`action_mask` has {flat.shape[1]} flags, but the action space {actions.space} has "
            f"{sum(actions.choices)} discrete options"
        )
    return flat != 0


def stack_masks(masks: Sequence[Any], actions: Layout) -> np.ndarray:
    """Single masks as a boolean matrix. A missing mask allows everything."""
    everything = np.ones(sum(actions.choices), bool)
    rows = [
        everything if mask is None else np.concatenate([np.ravel(x) for x in tree_leaves(mask)])
        for mask in masks
    ]
    return np.concatenate([flat_mask(row[None], actions) for row in rows])


def first_empty_mask(mask: np.ndarray, actions: Layout) -> int | None:
    """The first row in which some choice has no option left."""
    starts = np.cumsum([0, *actions.choices[:-1]])
    allowed = np.logical_or.reduceat(mask, starts, axis=1)
    return None if allowed.all() else int(np.argmin(allowed.all(axis=1)))

"""Action masks: one flag per categorical option, in the order of the action space's leaves."""

import itertools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.trees import Tree, tree_leaves


def flat_mask(mask: Tree, actions: Layout) -> np.ndarray:
    """A batch of masks, flat or nested like the action space, as one boolean matrix."""
    parts = [np.atleast_1d(part) for part in tree_leaves(mask)]
    parts = [part.reshape(len(part), math.prod(part.shape[1:])) for part in parts]
    flat = parts[0] if len(parts) == 1 else np.concatenate(parts, axis=1)
    _check_width(flat.shape[1], actions)
    return flat != 0


def _check_width(flags: int, actions: Layout) -> None:
    if flags != sum(actions.choices):
        raise ValueError(
            f"`action_mask` has {flags} flags, but the action space {actions.space} has "
            f"{sum(actions.choices)} discrete options"
        )


def stack_masks(masks: Sequence[Any], actions: Layout) -> np.ndarray:
    """Single masks as a boolean matrix. A missing mask allows everything."""
    rows = [_as_row(mask, actions) for mask in masks]
    for width in set(map(len, rows)):
        _check_width(width, actions)
    return np.array(rows).reshape(len(rows), sum(actions.choices)) != 0


def _as_row(mask: Any, actions: Layout) -> np.ndarray:
    if mask is None:
        return np.ones(sum(actions.choices), bool)
    if type(mask) is np.ndarray:
        return mask.ravel()
    return np.concatenate([np.ravel(part) for part in tree_leaves(mask)])


def first_empty_mask(mask: np.ndarray, actions: Layout) -> int | None:
    """The first row in which some choice has no option left."""
    starts = list(itertools.accumulate(actions.choices[:-1], initial=0))
    allowed = np.logical_or.reduceat(mask, starts, axis=1)
    return None if allowed.all() else int(np.argmin(allowed.all(axis=1)))

"""Whether observations survive the networks' float32."""

import numpy as np

from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length

_ROWS_TO_JUDGE = 32
# Smaller differences are taken for rounding in the env's own arithmetic.
_MIN_DIFFERENCE, _MIN_RELATIVE_DIFFERENCE = 1e-4, 1e-13


def check_float32_holds(layout: Layout, observations: Tree) -> bool:
    """Raises if a feature varies only in digits that float32 drops. False if rows are too few."""
    if tree_length(observations) < _ROWS_TO_JUDGE:
        return False
    for leaf, values in zip(layout.leaves, tree_leaves(observations), strict=False):
        if not leaf.is_box or np.can_cast(values.dtype, np.float32):
            continue
        low, high = (extreme(values, axis=0).astype(float) for extreme in (np.min, np.max))
        size, spread = np.maximum(-low, high), high - low
        is_real = spread > np.maximum(_MIN_DIFFERENCE, _MIN_RELATIVE_DIFFERENCE * size)
        is_lost = is_real & (spread < 4 * np.spacing(size.astype(np.float32)))
        is_lost &= (values.astype(np.float32) != values).any(axis=0)
        if is_lost.any():
            place = int(np.argmax(is_lost))
            raise ValueError(
                f"Feature {place} of {leaf.name} varies by {spread.flat[place]:g} around "
                f"{low.flat[place]:g}. Networks compute in float32, which cannot hold that "
                "difference. Subtract a typical value in the env, or with "
                "`gymnasium.wrappers.TransformObservation`."
            )
    return True

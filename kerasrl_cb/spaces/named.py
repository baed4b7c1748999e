"""Spaces that remember a table's column names and labels."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces
from numpy.typing import ArrayLike


class Labels(spaces.Discrete):
    """Option i stands for `labels[i]`: all text, all numbers or all booleans."""

    def __init__(self, labels: Sequence[object]) -> None:
        super().__init__(len(labels))
        self.labels = np.array(labels)

    @property
    def are_text(self) -> bool:
        return self.labels.dtype.kind == "U"

    def __repr__(self) -> str:
        return f"Labels({self.labels.tolist()!r:.200})"


class Columns(spaces.Box):
    """A vector whose entry i is the column `names[i]`."""

    def __init__(
        self, names: Sequence[str], low: ArrayLike = -np.inf, high: ArrayLike = np.inf
    ) -> None:
        low, high = (np.full(len(names), bound, np.float32) for bound in (low, high))
        super().__init__(low, high, dtype=np.float32)
        self.names = list(names)

    def __repr__(self) -> str:
        return f"Columns({self.names!r:.200} in {super().__repr__()})"


def mean_the_same(ours: spaces.Space, theirs: spaces.Space) -> bool:
    """Of two leaves. An env's options stand for text labels, which are sorted, in their order."""
    if isinstance(ours, Labels):
        if isinstance(theirs, Labels):
            return ours.labels.tolist() == theirs.labels.tolist()
        return ours.labels.dtype.kind in "Ub" and ours.n == getattr(theirs, "n", None)
    if isinstance(ours, Columns) and isinstance(theirs, Columns):
        return ours.names == theirs.names
    return True


def without_names(space: spaces.Space) -> spaces.Space:
    if isinstance(space, spaces.Dict):
        return spaces.Dict([(key, without_names(own)) for key, own in space.items()])
    if isinstance(space, Columns):
        return spaces.Box(space.low, space.high)
    return spaces.Discrete(space.n) if isinstance(space, Labels) else space

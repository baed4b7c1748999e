"""Draws rows in proportion to their priority, a batch at a time."""

import numpy as np

# Each level costs a few NumPy calls, so a wide, shallow tree is faster than a binary one.
_BRANCHES = 32


class SumTree:
    def __init__(self, capacity: int) -> None:
        self._levels: list[np.ndarray] = []
        while not self._levels or len(self._levels[-1]) > 1:
            capacity = -(-capacity // _BRANCHES)
            self._levels.append(np.zeros((capacity, _BRANCHES)))
        self.priorities = self._levels[0].reshape(-1)

    def set(self, rows: np.ndarray, priorities: np.ndarray | float) -> None:
        self.priorities[rows] = priorities
        for below, above in zip(self._levels, self._levels[1:], strict=False):
            rows = rows // _BRANCHES
            if len(rows) > len(below):
                rows = np.arange(len(below))
            elif len(rows) > _BRANCHES:
                # Rows that were added together have few parents.
                rows = rows[np.append(True, rows[1:] != rows[:-1])]
            # Summing afresh, and not adding differences, lets no rounding error build up.
            above.reshape(-1)[rows] = below[rows].sum(axis=1)

    def draw(self, count: int, generator: np.random.Generator) -> np.ndarray:
        nodes = np.zeros(count, np.intp)
        for level, uniform in zip(
            self._levels[::-1], generator.random((len(self._levels), count)), strict=True
        ):
            bounds = level[nodes].cumsum(axis=1)
            children = (bounds > (uniform * bounds[:, -1])[:, None]).argmax(axis=1)
            nodes = nodes * _BRANCHES + children
        return nodes

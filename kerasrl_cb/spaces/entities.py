"""A `Sequence` observation as a fixed number of rows, and a mask of those that are real."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

import numpy as np
from gymnasium import spaces

from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length

if TYPE_CHECKING:
    from kerasrl_cb.spaces.layout import Layout

DEFAULT_MAX_ENTITIES = 32
ROWS, PRESENT = "rows", "mask"


def is_padded(value: object) -> bool:
    return isinstance(value, Mapping) and value.keys() == {ROWS, PRESENT}


class EntitySet:
    """An entity is one row of float32: its Boxes flattened, and its discrete parts one-hot."""

    def __init__(self, space: spaces.Sequence, entity: "Layout", limit: int, name: str) -> None:
        self._entity, self._is_stacked, self._limit, self._name = entity, space.stack, limit, name
        self._width = sum(sum(f.choices) if f.is_categorical else f.size for f in entity.leaves)
        rows = spaces.Box(-np.inf, np.inf, (limit, self._width))
        self.padded_space = spaces.Dict({PRESENT: spaces.MultiBinary(limit), ROWS: rows})

    def _features(self, entities: Tree) -> np.ndarray:
        parts = []
        for leaf, values in zip(self._entity.leaves, tree_leaves(entities), strict=True):
            flat = values.reshape(len(values), -1)
            if not leaf.is_categorical:
                parts.append(flat)
            for column, size in enumerate(leaf.choices) if leaf.is_categorical else ():
                parts.append(flat[:, [column]] - leaf.low.flat[column] == np.arange(size))
        return np.concatenate(parts, axis=1, dtype=np.float32)

    def _rows_of(self, value: Tree) -> np.ndarray:
        if is_padded(value):
            return np.asarray(value[ROWS])[np.asarray(value[PRESENT], bool)]
        is_batch = isinstance(value, dict) or (self._is_stacked and isinstance(value, tuple))
        if not (tree_length(value) if is_batch and value else len(value)):
            return np.zeros((0, self._width), np.float32)
        return self._features((self._entity.batch if is_batch else self._entity.stack)(value))

    def pad(self, values: Sequence[Tree]) -> dict[str, np.ndarray]:
        """One sequence per row of a batch."""
        rows = np.zeros((len(values), self._limit, self._width), np.float32)
        counts = np.zeros((len(values), 1), int)
        for place, value in enumerate(values):
            try:
                own = self._rows_of(value)
            except TypeError:
                raise ValueError(f"{self._name} is not a sequence: {value!r:.80}") from None
            if len(own) > self._limit:
                raise ValueError(
                    f"{self._name} has {len(own)} entities, and `max_entities` is {self._limit}. "
                    "Make the policy with a higher one"
                )
            rows[place, : len(own)], counts[place] = own, len(own)
        return {PRESENT: (np.arange(self._limit) < counts).astype(np.int8), ROWS: rows}

"""Action masks, from every form in which envs give them to one boolean matrix.

The matrix has a flag per categorical option, in the order of `gymnasium.spaces.flatten`. After
those come two flags per MultiBinary bit: whether it may be 0, and whether it may be 1.
"""

import functools
import itertools
import math
import numbers
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from kerasrl_cb.spaces.layout import Layout, Leaf
from kerasrl_cb.utils.trees import Tree, tree_get, tree_map

# Some of the action space's leaves, and the matrices that a mask has for them.
_Span = tuple[tuple[Leaf, ...], list[Tree]]


class Reading(NamedTuple):
    """Flag i is `given[:, columns[i]] != forbidding[i]`, once the given matrices are joined."""

    columns: np.ndarray
    forbidding: np.ndarray


def _in_order(tree: Tree) -> tuple[Leaf, ...]:
    if isinstance(tree, Leaf):
        return (tree,)
    items = tree.values() if isinstance(tree, dict) else tree
    return tuple(leaf for item in items for leaf in _in_order(item))


def _options(leaf: Leaf) -> int:
    return sum(leaf.choices) if leaf.is_categorical else 0


def _bits(leaf: Leaf) -> int:
    return 0 if leaf.is_box or leaf.is_categorical else leaf.size


class MaskFormat:
    """Where each leaf of an action space has its flags.

    Attributes:
        places: by a leaf's path, its columns of the matrix.
        flat_width: of a mask that is laid out as `gymnasium.spaces.flatten` lays out an action.
    """

    def __init__(self, actions: Layout) -> None:
        self._space = actions.space
        leaves = _in_order(actions.tree)
        widths = [(leaf, _options(leaf)) for leaf in leaves if _options(leaf)]
        widths += [(leaf, 2 * _bits(leaf)) for leaf in leaves if _bits(leaf)]
        starts = list(itertools.accumulate((width for _, width in widths), initial=0))
        self.places = {leaf.path: slice(*starts[i : i + 2]) for i, (leaf, _) in enumerate(widths)}
        self.width = starts[-1]
        self.flat_width = sum(_options(leaf) + _bits(leaf) for leaf in leaves)
        sizes = [n for f, _ in widths for n in (f.choices if f.is_categorical else [2] * f.size)]
        self.choice_starts = list(itertools.accumulate(sizes[:-1], initial=0))
        self._readings: dict[tuple[object, ...], Reading] = {}

    def reading(self, spans: Sequence[_Span]) -> Reading:
        widths = [(leaves, sum(x.shape[1] for x in matrices)) for leaves, matrices in spans]
        key = tuple(widths)
        if key not in self._readings:
            self._readings[key] = self._work_out(widths)
        return self._readings[key]

    def _work_out(self, widths: list[tuple[tuple[Leaf, ...], int]]) -> Reading:
        # No value equals -1, so a flag that the mask says nothing about stays on.
        columns, forbidding = np.zeros(self.width, np.int32), np.full(self.width, -1, np.float32)
        start = 0
        for leaves, width in widths:
            options, bits = sum(map(_options, leaves)), sum(map(_bits, leaves))
            if len(widths) == 1 and width == options + 2 * bits == self.width:
                return Reading(np.arange(width, dtype=np.int32), np.zeros(width, np.float32))
            if width not in (options, options + bits):
                where = (
                    leaves[0].name if len(leaves) == 1 and leaves[0].path else "the action space"
                )
                raise ValueError(
                    f"`action_mask` has {width} flags, but {where} has {options + bits} discrete "
                    f"options. The action space is {self._space}"
                )
            for leaf in leaves:
                count = _options(leaf) or (_bits(leaf) if width > options else 0)
                if count:
                    place, own = self.places[leaf.path], np.arange(start, start + count)
                    # In Gymnasium, a bit's 0 or 1 forces that value, and 2 leaves it free.
                    columns[place] = own if _options(leaf) else np.repeat(own, 2)
                    forbidding[place] = 0 if _options(leaf) else np.tile([1, 0], count)
                start += count
        return Reading(columns, forbidding)


@functools.lru_cache(maxsize=64)
def mask_format(actions: Layout) -> MaskFormat:
    return MaskFormat(actions)


def _is_nested(mask: Tree) -> bool:
    if isinstance(mask, dict | tuple | list):
        return isinstance(mask, dict) or not all(
            isinstance(x, numbers.Number | np.bool_) for x in mask
        )
    return False


def _pieces(mask: Tree) -> Iterator[Tree]:
    if _is_nested(mask):
        for item in mask.values() if isinstance(mask, dict) else mask:
            yield from _pieces(item)
    elif mask is not None:
        yield mask


def spans_of(mask: Tree, tree: Tree, as_matrix: Callable[[Tree], Tree]) -> list[_Span]:
    """Matches a mask's nesting with the action space's. None stands for no restriction."""
    if mask is None:
        return []
    if isinstance(tree, dict) and isinstance(mask, dict):
        if unknown := mask.keys() - tree.keys():
            raise ValueError(f"`action_mask` has the keys {unknown}, which the action space lacks")
        return [span for key in tree for span in spans_of(mask.get(key), tree[key], as_matrix)]
    is_sequence = isinstance(mask, tuple | list) and _is_nested(mask)
    if isinstance(tree, tuple) and is_sequence and len(mask) == len(tree):
        pairs = zip(mask, tree, strict=True)
        return [span for own, branch in pairs for span in spans_of(own, branch, as_matrix)]
    return [(_in_order(tree), list(map(as_matrix, _pieces(mask))))]


def _read(
    mask: Tree, actions: Layout, as_matrix: Callable[[Tree], np.ndarray]
) -> np.ndarray | None:
    form = mask_format(actions)
    if type(mask) is np.ndarray and (matrix := as_matrix(mask)).shape[1] == form.width:
        return matrix != 0
    spans = spans_of(mask, actions.tree, as_matrix)
    if not (matrices := [matrix for _, own in spans for matrix in own]):
        return None
    columns, forbidding = form.reading(spans)
    return np.concatenate(matrices, axis=1)[:, columns] != forbidding


def _as_rows(piece: Tree) -> np.ndarray:
    rows = np.atleast_1d(piece)
    return rows.reshape(len(rows), math.prod(rows.shape[1:]))


def _as_row(piece: Tree) -> np.ndarray:
    return np.reshape(piece, (1, -1))


def flat_mask(mask: Tree, actions: Layout) -> np.ndarray:
    """A batch of masks, flat or nested like the action space, as the boolean matrix."""
    if (flags := _read(_with_arrays(mask), actions, _as_rows)) is None:
        raise ValueError("`action_mask` holds no flags")
    return flags


def _with_arrays(mask: Tree) -> Tree:
    """In a batch, a list is rows and not parts."""
    return tree_map(lambda part: None if part is None else np.asarray(part), mask)


def stack_masks(masks: Sequence[Tree], actions: Layout) -> np.ndarray:
    """Single masks as the boolean matrix. A missing mask allows everything."""
    stacked = np.ones((len(masks), mask_format(actions).width), bool)
    row_shape = stacked.shape[1:]
    for row, mask in enumerate(masks):
        if type(mask) is np.ndarray and mask.shape == row_shape:
            stacked[row] = mask
        elif (flags := _read(mask, actions, _as_row)) is not None:
            stacked[row] = flags
    return stacked


def first_empty_mask(mask: np.ndarray, actions: Layout) -> int | None:
    """The first row in which some choice has no option left."""
    allowed = np.logical_or.reduceat(mask, mask_format(actions).choice_starts, axis=1)
    return None if allowed.all() else int(np.argmin(allowed.all(axis=1)))


def first_forbidden(mask: np.ndarray, actions: Layout, sampled: Tree) -> int | None:
    """The first row whose action, in the distribution's terms, its own mask does not allow."""
    form = mask_format(actions)
    options = [tree_get(sampled, path).reshape(len(mask), -1) for path in form.places]
    if not options:
        return None
    flags = np.concatenate(options, axis=1).astype(int) + form.choice_starts
    allowed = np.take_along_axis(mask, flags, axis=1).all(axis=1)
    return None if allowed.all() else int(allowed.argmin())


def from_sorted_order(mask: np.ndarray, actions: Layout) -> np.ndarray:
    """Format 1 kept only categorical flags, with a Dict's keys in sorted order."""
    form, start = mask_format(actions), 0
    flags = np.ones((len(mask), form.width), bool)
    for leaf in filter(_options, actions.leaves):
        flags[:, form.places[leaf.path]] = mask[:, start : start + _options(leaf)]
        start += _options(leaf)
    return flags

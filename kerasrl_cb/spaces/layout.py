"""A space as a tree of array leaves, and the checks that values fit it."""

import contextlib
import itertools
import math
from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any, cast

import numpy as np
from gymnasium import spaces

from kerasrl_cb.spaces.entities import DEFAULT_MAX_ENTITIES, EntitySet, is_padded
from kerasrl_cb.spaces.named import Labels, mean_the_same
from kerasrl_cb.spaces.scaled_box import ScaledBox
from kerasrl_cb.utils.trees import Path, Tree, tree_leaves, tree_like, tree_map

MASK_KEY = "action_mask"
FLOAT32_MAX = float(np.finfo(np.float32).max)
# The usual Atari network needs this many pixels a side.
MIN_CONVOLVED_SIDE = 36
# Envs write the dtype's largest value to mean "no bound".
UNBOUNDED = 1e18
# For more, BLAS wakes threads, which then spin on the cores that the learner needs.
_MAX_BLAS_SIZE = 8192


def sum_of_squares(array: np.ndarray) -> float:
    """The cheapest way to see that no value is NaN or huge."""
    if array.size <= _MAX_BLAS_SIZE:
        return float(np.vdot(array, array))
    return float(np.einsum("i,i", array.ravel(), array.ravel()))


class Leaf:
    """One Box, Discrete, MultiDiscrete or MultiBinary inside a space."""

    def __init__(self, space: Any, role: str, path: Path, channels_first: bool | None) -> None:
        self.space, self._channels_first = space, channels_first
        self.path = path
        # Whether it is the rows or the mask of a `Sequence`.
        self.entity_part: str | None = None
        self.name = role + "".join(f"[{key!r}]" for key in path)
        self.shape: tuple[int, ...] = tuple(int(side) for side in space.shape)
        self.dtype = np.dtype(space.dtype)
        self.size = math.prod(self.shape)
        self.is_box = isinstance(space, spaces.Box)
        self.is_categorical = isinstance(space, spaces.Discrete | spaces.MultiDiscrete)
        if self.is_categorical:
            choices = space.n if isinstance(space, spaces.Discrete) else space.nvec
            self.choices: list[int] = np.ravel(choices).tolist()
            self.low = np.asarray(space.start)
            self.high = self.low + choices - 1
        elif self.is_box:
            self.low, self.high = space.low, space.high
        else:
            self.low, self.high = np.zeros(self.shape), np.ones(self.shape)

    @cached_property
    def is_image(self) -> bool:
        if not (self.is_box and self.dtype == np.uint8):
            return False
        rank = len(self.shape)
        return rank in (3, 4) or (rank == 2 and min(self.shape) >= MIN_CONVOLVED_SIDE)

    @cached_property
    def channels_first(self) -> bool:
        if self._channels_first is None and self.may_be_channels_first:
            channels, height, width = self.shape
            is_usual = channels in (3, 4) and (height == width or min(height, width) >= 16)
            return channels == 1 or is_usual or min(height, width) >= MIN_CONVOLVED_SIDE
        return self.may_be_channels_first and bool(self._channels_first)

    @cached_property
    def picture_size(self) -> tuple[int, ...] | None:
        """The height and width of an image that is large enough to convolve."""
        size = self.shape[-2:] if self.channels_first or len(self.shape) == 2 else self.shape[-3:-1]
        return size if self.is_image and min(size) >= MIN_CONVOLVED_SIDE else None

    @property
    def may_be_channels_first(self) -> bool:
        return self.is_image and len(self.shape) == 3 and self.shape[0] < min(self.shape[1:])

    @cached_property
    def model_dtype(self) -> np.dtype:
        """The dtype in which values enter a network; every runtime supports these three."""
        if self.is_categorical:
            return np.dtype(np.int32)
        return np.dtype(np.uint8 if self.is_image else np.float32)

    @cached_property
    def bounded(self) -> np.ndarray:
        low, high = self.low.astype(float), self.high.astype(float)
        bounded = (low > -UNBOUNDED) & (high < UNBOUNDED)
        if self.is_box and self.dtype.kind in "iu":
            # Gymnasium stores an infinite bound as the dtype's limit.
            bounded &= self.space.bounded_below & self.space.bounded_above
            if self.dtype.itemsize >= 4:
                bounded &= (low > np.iinfo(np.int32).min) & (high != np.iinfo(self.dtype).max)
        return bounded

    @cached_property
    def center_and_radius(self) -> tuple[np.ndarray, np.ndarray]:
        """The map from [-1, 1] to the bounds; the identity where a bound is missing."""
        if isinstance(self.space, ScaledBox):
            return self.space.center, self.space.radius
        low = np.where(self.bounded, self.low, -1.0).astype(float)
        high = np.where(self.bounded, self.high, 1.0).astype(float)
        return (high + low) / 2, (high - low) / 2

    def batch(self, values: Tree) -> np.ndarray:
        """A checked copy of a batch of values, in the space's dtype."""
        try:
            array = np.array(values)
        except ValueError:
            shapes = sorted({np.shape(value) for value in values})
            raise ValueError(
                f"{self.name} has shapes {shapes}, but its space {self.space} has {self.shape}"
            ) from None
        if array.ndim == 0:
            raise ValueError(f"{self.name} is a single value, and not one per row")
        if array.shape[1:] != self.shape:
            if self.size != 1 or array.size != len(array):
                raise ValueError(
                    f"{self.name} has shape {array.shape[1:]}, "
                    f"but its space {self.space} has shape {self.shape}"
                )
            array = array.reshape(-1, *self.shape)
        is_float = array.dtype is self.dtype and self.dtype.kind == "f"
        if is_float and sum_of_squares(array) < FLOAT32_MAX:
            return array
        self._check_values(array)
        return array.astype(self.dtype, copy=False)

    def _check_values(self, array: np.ndarray) -> None:
        kind = array.dtype.kind
        if kind not in "biuf":
            raise ValueError(f"{self.name} is not numeric: {array.ravel()[:3].tolist()}")
        if kind == "f" and array.size:
            if np.isnan(array).any():
                raise ValueError(f"{self.name} holds NaN")
            if float(np.abs(array).max()) > FLOAT32_MAX:
                raise ValueError(f"{self.name} holds a value that is infinite in float32")
        if self.dtype.kind != "f" and kind == "f" and (array != np.round(array)).any():
            raise ValueError(f"{self.name} holds fractions, but its space is {self.space}")
        may_wrap = self.dtype.kind != "f" and array.dtype != self.dtype
        if self.is_categorical or may_wrap:
            # Envs often stray past a Box's bounds, which is harmless while the dtype holds it.
            limits = np.iinfo(self.dtype) if self.is_box and self.dtype.kind != "b" else None
            low, high = (limits.min, limits.max) if limits else (self.low, self.high)
            outside = (array < low) | (array > high)
            if outside.any():
                raise ValueError(
                    f"{self.name} holds {array[outside][0]}, outside its space {self.space}"
                )

    def rows(self, array: np.ndarray) -> list[Tree]:
        if self.is_box and array.ndim == 1:
            # A scalar Box does not contain NumPy's scalars.
            return list(map(np.array, array))
        own = array.copy()
        # An array's iterator ends on an exception that costs more than its rows.
        return [own[row] for row in range(len(own))]

    def to_sample(self, values: np.ndarray) -> np.ndarray:
        """Actions as the env received them, in the terms of the action distribution."""
        if self.is_categorical:
            return (values - self.low).astype(np.int32)
        if not self.is_box:
            return values.astype(np.float32)
        center, radius = self.center_and_radius
        return ((values - center) / np.where(radius > 0, radius, 1.0)).astype(np.float32)


def _leaf_tree(
    space: object,
    role: str,
    path: Path,
    channels_first: bool | None,
    add_set: Callable[[spaces.Sequence, Path], spaces.Dict] | None = None,
) -> Tree:
    def branch(key: object, item: object) -> Tree:
        return _leaf_tree(item, role, (*path, key), channels_first, add_set)

    if isinstance(space, spaces.Sequence) and add_set:
        parts = _leaf_tree(add_set(space, path), role, path, None)
        for key, leaf in parts.items():
            leaf.entity_part = key
        return parts
    if isinstance(space, spaces.Dict) and len(space):
        return {key: branch(key, item) for key, item in space.spaces.items()}
    if isinstance(space, spaces.Tuple) and len(space):
        return tuple(itertools.starmap(branch, enumerate(space.spaces)))
    if isinstance(space, spaces.Box | spaces.Discrete | spaces.MultiDiscrete | spaces.MultiBinary):
        return Leaf(space, role, path, channels_first)
    where = "".join(f"[{key!r}]" for key in path)
    raise ValueError(
        f"The {role} space{where} is {space!r:.120}, which is not supported. Use Gymnasium's Box, "
        "Discrete, MultiDiscrete or MultiBinary, or a non-empty Dict or Tuple of them. An "
        "observation may also hold a Sequence of those."
    )


def _remedy(space: object, role: str) -> str:
    usable = []
    for key, item in space.items() if isinstance(space, spaces.Dict) else ():
        with contextlib.suppress(ValueError):
            _leaf_tree(
                item.feature_space if isinstance(item, spaces.Sequence) else item, role, (), None
            )
            usable.append(key)
    if usable and role == "observation":
        return f"To leave it out: `env = gymnasium.wrappers.FilterObservation(env, {usable})`."
    return f"A wrapper such as `gymnasium.wrappers.Transform{role.title()}` can convert it."


class Layout:
    """The leaves of an observation or action space."""

    def __init__(
        self,
        space: spaces.Space,
        role: str,
        channels_first: bool | None = None,
        max_entities: int = DEFAULT_MAX_ENTITIES,
    ) -> None:
        self.space, self.role = space, role
        self._channels_first, self._max_entities = channels_first, max_entities
        self.sets: dict[Path, EntitySet] = {}
        try:
            add_set = self._add_set if role == "observation" else None
            self.tree = _leaf_tree(space, role, (), channels_first, add_set)
        except ValueError as error:
            raise ValueError(f"{error} {_remedy(space, role)}") from None
        self.leaves: list[Leaf] = tree_leaves(self.tree)
        self.row_bytes = sum(leaf.size * leaf.dtype.itemsize for leaf in self.leaves)
        self.has_labels = any(isinstance(leaf.space, Labels) for leaf in self.leaves)
        self.is_flat = isinstance(self.tree, Leaf)
        self.has_mask = isinstance(self.tree, dict) and MASK_KEY in self.tree

    def _add_set(self, space: spaces.Sequence, path: Path) -> spaces.Dict:
        name = self.role + "".join(f"[{key!r}]" for key in path)
        entity = Layout(space.feature_space, f"{name}'s entity")
        self.sets[path] = EntitySet(space, entity, self._max_entities, name)
        return self.sets[path].padded_space

    def checked_keys(self, setting: str, keys: tuple[object, ...]) -> tuple[object, ...]:
        known = list(self.space) if isinstance(self.space, spaces.Dict) else []
        for key in keys:
            if key not in known or key == MASK_KEY:
                raise ValueError(
                    f"`{setting}` names {key!r}, which is not a feature of a Dict observation. The "
                    f"space is {self.space}."
                )
        return keys

    def without(self, keys: tuple[object, ...]) -> "Layout":
        """Of a Dict."""
        if not keys:
            return self
        kept = [(key, own) for key, own in cast(spaces.Dict, self.space).items() if key not in keys]
        if not {key for key, _ in kept} - {MASK_KEY}:
            raise ValueError(f"Without {list(keys)}, nothing of {self.space} is left to act on.")
        return Layout(spaces.Dict(kept), self.role, self._channels_first, self._max_entities)

    def _parts(self, values: Sequence[Tree], path: Path) -> Sequence[Tree]:
        try:
            for key in path:
                values = [value[key] for value in values]
        except KeyError, IndexError, TypeError:
            name = self.role + "".join(f"[{key!r}]" for key in path)
            raise ValueError(f"{name} is missing; the space is {self.space}") from None
        return values

    def _gathered(self, part_at: Callable[[Path], Tree]) -> Tree:
        """`part_at` gives the rows of a leaf or a set."""
        padded = {path: part_at(path) for path in self.sets}
        padded = {p: x if is_padded(x) else self.sets[p].pad(x) for p, x in padded.items()}
        parts = (
            padded[f.path[:-1]][f.entity_part] if f.entity_part else part_at(f.path)
            for f in self.leaves
        )
        return tree_like(self.tree, map(Leaf.batch, self.leaves, parts, strict=True))

    def stack(self, values: Sequence[Tree]) -> Tree:
        """Single values as one checked batch."""
        if self.is_flat:
            return self.tree.batch(values)
        return self._gathered(lambda path: self._parts(values, path))

    def batch(self, values: Tree) -> Tree:
        """A checked copy of a batch, given as a tree of arrays or a list of single values."""
        if self.is_flat or self._is_list_of_values(values):
            return self.stack(values)
        return self._gathered(lambda path: self._parts([values], path)[0])

    def _is_list_of_values(self, values: Tree) -> bool:
        if isinstance(self.tree, dict):
            return isinstance(values, list | tuple | np.ndarray)
        if isinstance(values, list):
            return len(values) != len(self.tree) or isinstance(values[0], tuple)
        return isinstance(values, np.ndarray)

    def unstack(self, batch: Tree) -> list[Tree]:
        """A batch as single values that an env may keep or change."""
        if self.is_flat:
            return self.tree.rows(batch)
        columns = map(Leaf.rows, self.leaves, tree_leaves(batch), strict=True)
        return [tree_like(self.tree, row) for row in zip(*columns, strict=True)]

    @property
    def log_scale(self) -> float:
        """Added to a log-density over the Boxes' own units, it gives the one over ±1."""
        radii = (leaf.center_and_radius[1] for leaf in self.leaves if leaf.is_box)
        return float(sum(np.log(np.where(radius > 0, radius, 1.0)).sum() for radius in radii))

    def zeros(self, count: int) -> Tree:
        return tree_map(lambda leaf: np.zeros((count, *leaf.shape), leaf.dtype), self.tree)

    def sample_zeros(self, count: int) -> Tree:
        return tree_map(np.zeros_like, self.to_sample(self.zeros(count)))

    def to_sample(self, env_actions: Tree) -> Tree:
        return tree_map(Leaf.to_sample, self.tree, env_actions)

    def cast(self, batch: Tree) -> Tree:
        if self.is_flat:
            return batch.astype(self.tree.dtype, copy=False)
        return tree_map(lambda leaf, array: array.astype(leaf.dtype, copy=False), self.tree, batch)

    def fits(self, other: "Layout", *, loosely: bool = False) -> bool:
        """Whether a policy built for this layout means the same by the values of `other`.

        `loosely` also accepts an action space with bounds or options that this one lacks.
        """
        if [leaf.path for leaf in self.leaves] != [leaf.path for leaf in other.leaves]:
            return False
        return all(
            self._leaf_fits(*pair, loosely) for pair in zip(self.leaves, other.leaves, strict=True)
        )

    def _leaf_fits(self, ours: Leaf, theirs: Leaf, loosely: bool) -> bool:
        if not mean_the_same(ours.space, theirs.space):
            return False
        if loosely and self.role == "action" and ours.shape == theirs.shape:
            is_within = (ours.low >= theirs.low).all() and (ours.high <= theirs.high).all()
            return theirs.is_box if ours.is_box else bool(is_within)
        if any(getattr(ours, n) != getattr(theirs, n) for n in ("shape", "is_box", "model_dtype")):
            return False
        # Networks do not depend on the bounds of observed Boxes, which a curriculum may change.
        if ours.is_box and self.role == "observation":
            return True
        return np.allclose(ours.low, theirs.low) and np.allclose(ours.high, theirs.high)

    def clip(self, batch: Tree) -> Tree:
        return tree_map(lambda f, x: np.clip(x, f.low, f.high).astype(f.dtype), self.tree, batch)

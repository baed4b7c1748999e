"""Nested dicts and tuples of arrays. Dicts are walked in key order, and lists are leaves."""

from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np

Tree = Any
Path = tuple[Any, ...]
_BRANCHES = (dict, tuple)


def tree_map(function: Callable[..., object], tree: Tree, *others: Tree) -> Tree:
    if type(tree) is np.ndarray:
        return function(tree, *others)
    if isinstance(tree, dict):
        if not others:
            return {key: tree_map(function, item) for key, item in tree.items()}
        return {key: tree_map(function, tree[key], *[o[key] for o in others]) for key in tree}
    if isinstance(tree, tuple):
        return tuple(tree_map(function, *items) for items in zip(tree, *others, strict=True))
    return function(tree, *others)


def tree_items(tree: Tree, path: Path = ()) -> Iterator[tuple[Path, Any]]:
    if isinstance(tree, dict):
        for key in sorted(tree, key=str):
            yield from tree_items(tree[key], (*path, key))
    elif isinstance(tree, tuple):
        for index, item in enumerate(tree):
            yield from tree_items(item, (*path, index))
    else:
        yield path, tree


def tree_leaves(tree: Tree) -> list[Any]:
    """The leaves of `tree_items`. Each env step comes here, and has no use for the paths."""
    if not isinstance(tree, _BRANCHES):
        return [tree]
    leaves = []
    for item in map(tree.__getitem__, sorted(tree, key=str)) if isinstance(tree, dict) else tree:
        if isinstance(item, _BRANCHES):
            leaves += tree_leaves(item)
        else:
            leaves.append(item)
    return leaves


def tree_like(template: Tree, leaves: Iterable[object]) -> Tree:
    """The inverse of `tree_leaves`."""
    remaining = iter(leaves)
    if isinstance(template, dict):
        return {key: tree_like(template[key], remaining) for key in sorted(template, key=str)}
    if isinstance(template, tuple):
        return tuple(tree_like(item, remaining) for item in template)
    return next(remaining)


def tree_get(tree: Tree, path: Path) -> Any:
    for key in path:
        tree = tree[key]
    return tree


def tree_rows(tree: Tree, index: object) -> Tree:
    if isinstance(tree, _BRANCHES):
        return tree_map(lambda leaf: tree_rows(leaf, index), tree)
    if type(index) is type(tree) is np.ndarray and index.dtype.kind == "i":
        # Several times as fast as indexing, where rows are short.
        return tree.take(index, axis=0)
    return tree[index]


def tree_length(tree: Tree) -> int:
    while isinstance(tree, _BRANCHES):
        tree = next(iter(tree.values())) if isinstance(tree, dict) else tree[0]
    return len(tree)

"""Between a pandas frame's columns and the values of a space."""

import decimal
from collections.abc import Hashable, Mapping
from typing import Any, NoReturn, cast

import numpy as np
from gymnasium import spaces

from kerasrl_cb.spaces.layout import FLOAT32_MAX, Layout
from kerasrl_cb.spaces.named import Columns, Labels
from kerasrl_cb.utils.arguments import import_extra, suggestion
from kerasrl_cb.utils.trees import Tree, tree_map

# pandas is an extra, so its classes cannot be named here.
type Frame = Any
type Series = Any


def has_columns(value: object) -> bool:
    """Any library's table."""
    return hasattr(value, "columns") and not is_series(value)


def is_frame(value: object) -> bool:
    return hasattr(value, "iloc") and getattr(value, "ndim", 0) == 2


def is_series(value: object) -> bool:
    return hasattr(value, "iloc") and not is_frame(value)


def refuse_row(series: Series, position: int | np.integer, fault: str) -> NoReturn:
    raise ValueError(
        f"Column {series.name!r} {fault} in row {series.index[[position]].tolist()[0]!r}."
    )


def column_of(frame: Frame, name: object) -> Series:
    """One without gaps. It may be a level of the index."""
    if not isinstance(name, Hashable):
        raise TypeError(
            f"{name!r} is not the name of one column. To number the combinations of several, use "
            "`frame.groupby(names).ngroup()`."
        )
    if name not in frame.columns:
        if name is None or name not in frame.index.names:
            raise ValueError(f"The table has no column {name!r}. {suggestion(name, frame.columns)}")
        frame = frame.index.to_frame()
    if is_frame(series := frame[name]):
        raise ValueError(f"The table has several columns named {name!r}.")
    if (is_missing := series.isna().to_numpy()).any():
        refuse_row(series, is_missing.argmax(), "has no value")
    return _in_plain_types(series)


def _in_plain_types(series: Series) -> Series:
    """A database's decimals become floats, and categories such as `pandas.cut`'s become text."""
    if series.dtype == "category":
        labels = series.cat.categories
        is_plain = labels.inferred_type not in ("interval", "period", "decimal")
        return series if is_plain else series.cat.rename_categories(labels.astype(str))
    is_decimal = len(series) and isinstance(series.iloc[0], decimal.Decimal)
    return series.astype(float) if is_decimal else series


def holds_numbers(series: Series) -> bool:
    """Booleans count. Categories do not, even those that are numbers."""
    if series.dtype == object:
        series = series.infer_objects()
    return series.dtype.kind in "biuf"


def numbers_of(series: Series) -> np.ndarray:
    """As float64."""
    try:
        if series.dtype.kind in "mM":
            raise TypeError
        values = series.to_numpy(float)
    except TypeError, ValueError:
        numbers = import_extra("pandas", "pandas").to_numeric(series, errors="coerce")
        position = numbers.isna().to_numpy().argmax()
        refuse_row(series, position, f"has {series.iloc[position]!r}, which is not a number,")
    if (is_huge := np.abs(values) > FLOAT32_MAX).any():
        refuse_row(series, is_huge.argmax(), "is infinite")
    return values


def codes_of(series: Series, space: Labels) -> np.ndarray:
    codes, seen = series.factorize()
    known = {label: code for code, label in enumerate(space.labels.tolist())}
    codes = np.array([known.get(label, -1) for label in seen.tolist()], np.int32)[codes]
    if (codes < 0).any():
        label = series.iloc[[position := codes.argmin()]].tolist()[0]
        refuse_row(series, position, f"has {label!r}, which is not one of {space},")
    return codes


def has_names(space: spaces.Space | None) -> bool:
    parts = space.values() if isinstance(space, spaces.Dict) else [space]
    return any(isinstance(part, Columns | Labels) for part in parts)


def _values_of(series: Series, space: spaces.Space) -> np.ndarray:
    if isinstance(space, Labels):
        return codes_of(series, space)
    return (
        np.array(series.tolist()) if series.dtype == object and space.shape else numbers_of(series)
    )


def as_frame(given: object, space: spaces.Space) -> Frame | None:
    """If `given` goes by names: a frame, or for a table's space also its columns or its rows."""
    if has_columns(given) and isinstance(space, Columns | spaces.Dict):
        if not is_frame(given):
            raise TypeError(f"Convert this {type(given).__name__} to a pandas DataFrame.")
        return given
    first = given[0] if isinstance(given, list | tuple) and given else given
    if not (has_names(space) and (isinstance(first, Mapping) or is_series(first))):
        return None
    return None if is_series(given) else import_extra("pandas", "pandas").DataFrame(given)


def observations_in(frame: Frame, space: spaces.Space) -> Tree:
    """By column names, for a space that `as_frame` serves."""
    if isinstance(space, Columns):
        return np.stack([numbers_of(column_of(frame, name)) for name in space.names], axis=1)
    parts = cast(spaces.Dict, space).items()
    return {name: _values_of(column_of(frame, name), own) for name, own in parts}


def as_labels(layout: Layout, values: Tree) -> Tree:
    if not layout.has_labels:
        return values
    return tree_map(
        lambda f, x: f.space.labels[x] if isinstance(f.space, Labels) else x, layout.tree, values
    )


def from_labels(layout: Layout, values: Tree) -> Tree:
    if not layout.has_labels or values is None:
        return values
    series = import_extra("pandas", "pandas").Series
    return tree_map(
        lambda f, x: (
            codes_of(series(x, name=f.name), f.space) if isinstance(f.space, Labels) else x
        ),
        layout.tree,
        values,
    )

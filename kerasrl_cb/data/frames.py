"""Between a pandas frame's columns and the values of a space."""

from collections.abc import Mapping
from typing import Any, NoReturn

import numpy as np
from gymnasium import spaces

from kerasrl_cb.spaces.layout import FLOAT32_MAX, Layout
from kerasrl_cb.spaces.named import Columns, Labels
from kerasrl_cb.utils.arguments import import_extra, suggestion
from kerasrl_cb.utils.trees import Tree, tree_map

# pandas is an extra, so its classes cannot be named here.
type Frame = Any
type Series = Any


def is_frame(value: object) -> bool:
    return hasattr(value, "iloc") and hasattr(value, "columns")


def refuse_row(series: Series, position: int | np.integer, fault: str) -> NoReturn:
    raise ValueError(
        f"Column {series.name!r} {fault} in row {series.index[[position]].tolist()[0]!r}."
    )


def column_of(frame: Frame, name: object) -> Series:
    """One without gaps."""
    if name not in frame.columns:
        raise ValueError(f"The table has no column {name!r}. {suggestion(name, frame.columns)}")
    if is_frame(series := frame[name]):
        raise ValueError(f"The table has several columns named {name!r}.")
    if (is_missing := series.isna().to_numpy()).any():
        refuse_row(series, is_missing.argmax(), "has no value")
    return series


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


def observations_in(given: Frame | Mapping[str, object], space: spaces.Space) -> Tree:
    """By column names. A frame is left as it is if the space has no names."""
    if not isinstance(space, Columns | spaces.Dict):
        return given
    frame = given if is_frame(given) else import_extra("pandas", "pandas").DataFrame(given)
    if isinstance(space, Columns):
        return np.stack([numbers_of(column_of(frame, name)) for name in space.names], axis=1)
    return {name: _values_of(column_of(frame, name), own) for name, own in space.items()}


def as_labels(layout: Layout, values: Tree) -> Tree:
    return tree_map(
        lambda f, x: f.space.labels[x] if isinstance(f.space, Labels) else x, layout.tree, values
    )


def from_labels(layout: Layout, values: Tree) -> Tree:
    series = import_extra("pandas", "pandas").Series
    return tree_map(
        lambda f, x: (
            codes_of(series(x, name=f.name), f.space) if isinstance(f.space, Labels) else x
        ),
        layout.tree,
        values,
    )

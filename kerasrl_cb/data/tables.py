"""`load_table`: a pandas frame of past decisions, as transitions."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl_cb.data.frames import (
    Frame,
    Series,
    codes_of,
    column_of,
    holds_numbers,
    is_frame,
    numbers_of,
    refuse_row,
)
from kerasrl_cb.data.sample_batch import SampleBatch, positions_within
from kerasrl_cb.data.table import Table
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.named import Columns, Labels
from kerasrl_cb.spaces.precision import check_float32_holds
from kerasrl_cb.utils.arguments import import_extra
from kerasrl_cb.utils.trees import Tree, tree_rows

MAX_LABELS = 1000
_ROWS_TO_CHECK = 65_536


def _names(setting: str, given: object) -> list[str]:
    names: list[Any] = [given] if isinstance(given, str) or not np.iterable(given) else list(given)
    if not names or len(set(names)) < len(names):
        raise ValueError(
            f"`{setting}` must name at least one column, each once. Received: {given!r}"
        )
    return [name.item() if isinstance(name, np.generic) else name for name in names]


def _labels_in(series: Series) -> Labels:
    if series.dtype.kind in "mM":
        raise ValueError(
            f"Column {series.name!r} holds times. Turn them into numbers or categories."
        )
    seen = series.unique().tolist()
    if len(seen) > MAX_LABELS:
        raise ValueError(
            f"Column {series.name!r} has {len(seen):,} different values, and a discrete one may "
            f"have {MAX_LABELS:,}. Group them, or if they are amounts, make the column float."
        )
    if not isinstance(seen[0], str | int | float):
        refuse_row(series, 0, f"has {seen[0]!r}, which is neither text nor a number,")
    is_text = isinstance(seen[0], str)
    for label in seen:
        if not isinstance(label, str if is_text else int | float):
            refuse_row(series, (series == label).argmax(), f"has {label!r} beside {seen[0]!r}")
    return Labels(sorted(seen))


def _amounts(series: Series, order: np.ndarray) -> np.ndarray:
    values = numbers_of(series)
    layout = Layout(spaces.Box(-np.inf, np.inf, ()), f"column {series.name!r}")
    check_float32_holds(layout, values[:: len(values) // _ROWS_TO_CHECK + 1])
    return values.astype(np.float32)[order]


def _encode(
    columns: Sequence[Series], order: np.ndarray, *, as_actions: bool
) -> tuple[spaces.Space, Tree]:
    """Whole numbers are amounts in an observation, and choices in an action."""
    is_amount = [
        holds_numbers(c) and (not as_actions or c.infer_objects().dtype.kind == "f")
        for c in columns
    ]
    if all(is_amount):
        matrix = np.empty((len(order), len(columns)), np.float32)
        for place, series in enumerate(columns):
            matrix[:, place] = _amounts(series, order)
        bounds = (matrix.min(axis=0), matrix.max(axis=0)) if as_actions else ()
        return Columns([series.name for series in columns], *bounds), matrix
    parts: list[tuple[str, spaces.Space]] = []
    values = {}
    for series, is_number in zip(columns, is_amount, strict=True):
        if is_number:
            own = values[series.name] = _amounts(series, order)
            low, high = (own.min(), own.max()) if as_actions else (-np.inf, np.inf)
            parts.append((series.name, spaces.Box(low, high, ())))
        else:
            labels = _labels_in(series)
            values[series.name] = codes_of(series, labels)[order]
            is_plain = (
                labels.labels.dtype.kind in "iu" and (labels.labels == np.arange(labels.n)).all()
            )
            parts.append((series.name, spaces.Discrete(labels.n) if is_plain else labels))
    if as_actions and len(parts) == 1:
        return parts[0][1], values[parts[0][0]]
    return spaces.Dict(parts), values


def _episode_numbers(series: Series) -> np.ndarray:
    """By the ids' own order, in which "day 9" comes before "day 10"."""
    codes, ids = series.factorize()
    ids = np.asarray(ids)
    if ids.dtype == object:
        ids = ids.astype(np.dtypes.StringDType())
    keys = [ids, np.strings.str_len(ids)] if ids.dtype.kind == "T" else [ids]
    order = np.argsort(keys[0], kind="stable")
    order = order[np.argsort(keys[-1][order], kind="stable")]
    ranks = np.empty(len(ids), np.int64)
    ranks[order] = np.arange(len(ids))
    return ranks[codes]


def _as_times(series: Series) -> Series:
    """Text as dates, and ordered text as its ranks."""
    if series.dtype.kind != "O":
        return series
    if series.dtype == "category" and series.cat.ordered and isinstance(series.iloc[0], str):
        return series.cat.codes.astype("timedelta64[s]").rename(series.name)
    series = series.astype(object).infer_objects()
    if not isinstance(series.iloc[0], str):
        return series
    # In any other form, days and months could be mistaken for each other.
    to_datetime = import_extra("pandas", "pandas").to_datetime
    dates = to_datetime(series, format="ISO8601", utc=True, errors="coerce")
    if (is_odd := dates.isna().to_numpy()).any():
        text = series.iloc[position := is_odd.argmax()]
        refuse_row(series, position, f"has {text!r}, which needs `pandas.to_datetime`,")
    return dates


def _ordered_by_time(series: Series, numbers: np.ndarray) -> np.ndarray:
    series = _as_times(series)
    # Python's own dates are ranked, and other kinds compare as they are.
    times = series.factorize(sort=True)[0] if series.dtype == object else np.asarray(series.values)
    order = np.lexsort((times, numbers))
    is_within, steps = np.diff(numbers[order]) == 0, np.diff(times[order])
    if (is_repeat := is_within & ~steps.astype(bool)).any():
        refuse_row(series, order[is_repeat.argmax() + 1], "repeats a time of its episode")
    if series.dtype.kind in "iu" or (series.dtype.kind == "f" and not (times % 1).any()):
        # Mostly steps of 1 count decisions. Other times may well be uneven.
        is_gap = is_within & (steps != 1)
        if 0 < 2 * is_gap.sum() <= is_within.sum():
            refuse_row(series, order[is_gap.argmax() + 1], "skips a step of its episode")
    return order


def _terminations(series: Series, order: np.ndarray, is_last: np.ndarray) -> np.ndarray:
    values = numbers_of(series)[order]
    if (is_odd := (values != 0) & (values != 1)).any():
        refuse_row(series, order[is_odd.argmax()], "is neither true nor false")
    if (is_early := (values == 1) & ~is_last).any():
        refuse_row(series, order[is_early.argmax()], "ends an episode that has later rows")
    return values == 1


def _log_probs(series: Series, order: np.ndarray, actions: Layout) -> np.ndarray:
    values = numbers_of(series)
    is_density = any(leaf.is_box for leaf in actions.leaves)
    if (is_odd := (values <= 0) | ((values > 1) & (not is_density))).any():
        refuse_row(series, is_odd.argmax(), "is not the probability of an action that was taken")
    return (np.log(values) + actions.log_scale).astype(np.float32)[order]


def load_table(
    frame: Frame,
    observations: Sequence[str],
    actions: str | Sequence[str],
    rewards: str,
    episodes: str,
    time: str | None = None,
    terminateds: str | None = None,
    action_probs: str | None = None,
) -> Table:
    """Data for `fit`, from a pandas frame with a row per decision, by its columns' names.

    Args:
        observations: what was known before the decision. Text and categories are discrete.
        actions: what was decided. Floats are continuous, within their range in the table. Anything
            else is a choice among the values that occur.
        rewards: what followed from it, up to the next decision.
        episodes: an id of any type, such as a customer's.
        time: orders an episode's rows. Without it, they are taken to be in order.
        terminateds: whether an episode's last row is its real end, as it is by default. If not,
            that row serves only as the next observation of the one before.
        action_probs: the chance, or density, with which the action was chosen.
    """
    if not is_frame(frame):
        raise TypeError(f"`load_table` takes a pandas DataFrame, not {type(frame).__name__}.")
    observed, acted = _names("observations", observations), _names("actions", actions)
    if leaked := [name for name in (*acted, rewards) if name in observed]:
        raise ValueError(
            f"Column {leaked[0]!r} is not known before the decision, so it is no observation."
        )
    if not len(frame):
        raise ValueError("The table has no rows.")
    numbers = _episode_numbers(column_of(frame, episodes))
    if time is None:
        order = np.argsort(numbers, kind="stable")
    else:
        order = _ordered_by_time(column_of(frame, time), numbers)
    numbers = numbers[order]
    ends = is_last = np.append(numbers[1:] != numbers[:-1], True)
    if terminateds is not None:
        ends = _terminations(column_of(frame, terminateds), order, is_last)
    observation_space, seen = _encode(
        [column_of(frame, n) for n in observed], order, as_actions=False
    )
    action_space, taken = _encode([column_of(frame, n) for n in acted], order, as_actions=True)
    is_kept = ends | ~is_last
    columns = {
        "obs": seen,
        "new_obs": tree_rows(seen, np.arange(len(order)) + ~is_last),
        "actions": taken,
        "rewards": numbers_of(column_of(frame, rewards)).astype(np.float32)[order],
        "terminateds": ends,
        "truncateds": np.append(~is_kept[1:], False) & ~is_last,
        "eps_id": numbers,
        "t": positions_within(np.diff(np.flatnonzero(is_last), prepend=-1)).astype(np.int32),
    }
    if action_probs is not None:
        layout = Layout(action_space, "action")
        columns["action_logp"] = _log_probs(column_of(frame, action_probs), order, layout)
    if not is_kept.all():
        if not is_kept.any():
            raise ValueError(
                f"No row has a next one, and {terminateds!r} says that none is an end."
            )
        for name in columns:
            columns[name] = tree_rows(columns[name], is_kept)
    return Table(SampleBatch.from_arrays(columns), (observation_space, action_space))

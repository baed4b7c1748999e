"""The one store of episode figures, custom metrics and logged values."""

import contextlib
import math
import time
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from kerasrl_cb.utils import arguments

Key = tuple[Any, ...]
# Episode figures rest on at least this many episodes, once there have been so many.
EPISODE_WINDOW = 100
_REDUCERS: dict[str, Any] = {
    "mean": lambda values: math.fsum(values) / len(values),
    "min": min,
    "max": max,
}
_KINDS = (*_REDUCERS, "ema", "sum", "lifetime_sum", "item", "item_series", "percentiles")


def as_number(key: object, value: object) -> float:
    if isinstance(value, int | float):
        return float(value)
    with contextlib.suppress(ValueError):
        array = np.asarray(value)
        if array.size == 1 and array.dtype.kind in "biuf":
            return float(array.item())
    raise TypeError(
        f"The metric `{key}` must be one number, but is {value!r:.80}. Lists of numbers belong in "
        '`episode.hist_data`, and anything else in `episode.media` or under reduce="item".'
    )


def reduce_numbers(kind: str, values: Iterable[float]) -> float:
    real = [value for value in values if value == value]
    if kind == "mean" and not all(map(math.isfinite, real)):
        return sum(real)
    return _REDUCERS[kind](real) if real else math.nan


class EpisodeSummary(NamedTuple):
    """What remains of a finished episode."""

    total_reward: float
    length: int
    policy_rewards: Mapping[str, list[float]] = {}
    custom_metrics: Mapping[str, float] = {}
    hist_data: Mapping[str, list[Any]] = {}
    success: float | None = None
    media: Mapping[str, Any] = {}


class Options(NamedTuple):
    """As `log_value` was given them; None is "not given"."""

    reduce: str | None = None
    window: float | None = None
    ema_coeff: float | None = None
    clear_on_reduce: bool | None = None
    percentiles: tuple[float, ...] | None = None
    with_throughput: bool | None = None


class _Series:
    def __init__(self, options: Options) -> None:
        reduce, window, ema_coeff, clears, self.percentiles, has_rate = self.options = options
        # RLlib's older spellings.
        if reduce == "mean" and ema_coeff is not None and not window:
            reduce = "ema"
        if reduce == "sum" and clears is False and not window:
            reduce = "lifetime_sum"
        self.kind = arguments.one_of(*_KINDS)("reduce", reduce or ("mean" if window else "ema"))
        self.window = arguments.optional(arguments.positive_count)("window", window)
        self.ema_coeff = arguments.fraction("ema_coeff", 0.01 if ema_coeff is None else ema_coeff)
        self.is_running = self.kind in ("ema", "lifetime_sum", "item")
        if window and self.is_running:
            raise ValueError(f'reduce="{self.kind}" takes no `window`.')
        if ema_coeff is not None and self.kind != "ema":
            raise ValueError('`ema_coeff` goes with reduce="ema" or "mean", and no `window`.')
        if bool(self.percentiles) != (self.kind == "percentiles"):
            raise ValueError('`percentiles` goes with reduce=None or "percentiles".')
        if has_rate and not self.kind.endswith("sum"):
            raise ValueError('`with_throughput` goes with reduce="sum" or "lifetime_sum".')
        self.has_rate, self.added = bool(has_rate), 0.0
        self.clears = not (self.is_running or window) if clears is None else bool(clears)
        self.values: deque[Any] = deque(maxlen=1 if self.is_running else self.window)

    def check_agrees(self, key: Key, options: Options) -> None:
        in_force = (
            self.kind,
            self.window,
            self.ema_coeff,
            self.clears,
            self.percentiles,
            self.has_rate,
        )
        for name, given, first, own in zip(
            options._fields, options, self.options, in_force, strict=True
        ):
            if given not in (None, first, own):
                raise ValueError(
                    f"The metric {key} was first logged with {name}={own!r}, and now with "
                    f"{given!r}. Use one, or another key."
                )

    def end_epoch(self) -> None:
        self.added = 0.0
        if self.clears:
            self.values.clear()
        elif self.values and self.kind in ("min", "max") and not self.window:
            self.values = deque([self.peek()])

    def push(self, value: Any) -> None:
        if self.kind in ("ema", "lifetime_sum", "sum") and value != value:
            return
        if self.has_rate:
            self.added += value
        if self.values and self.kind == "ema":
            value = self.values[0] + self.ema_coeff * (value - self.values[0])
        elif self.values and self.kind == "lifetime_sum":
            value += self.values[0]
        self.values.append(value)

    def peek(self) -> Any:
        if self.kind == "item_series":
            return list(self.values)
        if self.percentiles:
            real = [value for value in self.values if value == value] or [math.nan]
            return dict(
                zip(self.percentiles, np.percentile(real, self.percentiles).tolist(), strict=True)
            )
        if self.kind in ("sum", "lifetime_sum"):
            return float(sum(self.values))
        if self.is_running:
            return self.values[0] if self.values else math.nan
        return reduce_numbers(self.kind, self.values)


def _place(tree: dict[Any, Any], key: Key, value: object) -> None:
    for part in key[:-1]:
        tree = tree.setdefault(part, {})
    tree[key[-1]] = value


class MetricsStore:
    """All that one run has measured. A remote worker's is replayed into the driver's."""

    def __init__(self, *, keeps_journal: bool = False) -> None:
        self.series: dict[Key, _Series] = {}
        self.new_episodes: list[EpisodeSummary] = []
        self.recent_episodes: deque[EpisodeSummary] = deque(maxlen=EPISODE_WINDOW)
        self.num_faulty_episodes = 0
        self._epoch_started = time.perf_counter()
        self._copy: dict[Any, Any] | None = None
        self._journal: list[tuple[Any, ...]] | None = [] if keeps_journal else None

    def push(self, key: Key, value: object, options: Options) -> None:
        if key not in self.series:
            if clash := [k for k in self.series if k[: len(key)] == key[: len(k)]]:
                raise ValueError(f"The metric {key} cannot be logged beside {clash[0]}.")
            series = _Series(options)
        else:
            series = self.series[key]
            if options != series.options:
                series.check_agrees(key, options)
        if not series.kind.startswith("item"):
            value = as_number(key[-1], value)
        self.series[key] = series
        series.push(value)
        if self._copy is not None:
            _place(self._copy, key, series.peek())
        if self._journal is not None:
            self._journal.append((key, value, options))

    def episodes(self) -> list[EpisodeSummary]:
        """This epoch's episodes, topped up with earlier ones."""
        missing = EPISODE_WINDOW - len(self.new_episodes)
        return (list(self.recent_episodes)[-missing:] if missing > 0 else []) + self.new_episodes

    def latest_episodes(self) -> list[EpisodeSummary]:
        return [*self.recent_episodes, *self.new_episodes[-EPISODE_WINDOW:]][-EPISODE_WINDOW:]

    def custom_metrics(self) -> dict[str, float]:
        values: dict[str, list[float]] = {}
        for episode in self.episodes():
            for name, value in episode.custom_metrics.items():
                values.setdefault(name, []).append(value)
        return {f"{n}_{k}": reduce_numbers(k, v) for n, v in values.items() for k in _REDUCERS}

    def nested(self, prefix: Key = ()) -> dict[Any, Any]:
        tree: dict[Any, Any] = {}
        for key, series in self.series.items():
            if key[: len(prefix)] == prefix:
                _place(tree, key[len(prefix) :], series.peek())
                if series.has_rate:
                    _place(
                        tree,
                        (*key[len(prefix) : -1], f"{key[-1]}_throughput"),
                        self.throughput(key),
                    )
        return tree

    def throughput(self, key: Key) -> float:
        """What was added per second of this epoch."""
        return self.series[key].added / (time.perf_counter() - self._epoch_started)

    @contextlib.contextmanager
    def copying_into(self, result: dict[Any, Any]) -> Iterator[None]:
        """Values logged after a result was made still reach it."""
        self._copy = result
        try:
            yield
        finally:
            self._copy = None

    def end_epoch(self) -> None:
        kept = self.new_episodes[-EPISODE_WINDOW:]
        self.recent_episodes.extend(episode._replace(media={}) for episode in kept)
        self.new_episodes = []
        self.num_faulty_episodes, self._epoch_started = 0, time.perf_counter()
        for series in self.series.values():
            series.end_epoch()

    def drain(self) -> tuple[Any, ...]:
        """What has happened since the last call, for another store's `absorb`."""
        report = (self._journal, self.new_episodes, self.num_faulty_episodes)
        self._journal = []
        self.end_epoch()
        return report

    def absorb(self, report: tuple[Any, ...]) -> None:
        journal, episodes, num_faulty = report
        for entry in journal:
            self.push(*entry)
        self.new_episodes += episodes
        self.num_faulty_episodes += num_faulty

    def get_state(self) -> dict[str, Any]:
        series = [
            [list(key), *s.options[:3], list(s.values), *s.options[3:]]
            for key, s in self.series.items()
            if not s.kind.startswith("item")
        ]
        return {"series": series, "episodes": [list(e)[:-1] for e in self.latest_episodes()]}

    def set_state(self, state: Mapping[str, Any]) -> None:
        self.series = {}
        for key, reduce, window, ema_coeff, values, *clears in state["series"]:
            # Format 1 has no `clears`, and has an `ema_coeff` for every kind.
            used = ema_coeff if clears or reduce == "ema" else None
            later: list[Any] = [
                tuple(option) if isinstance(option, list) else option for option in clears
            ]
            self.series[tuple(key)] = _Series(Options(reduce, window, used, *later))
            self.series[tuple(key)].values.extend(values)
        self.new_episodes = []
        self.recent_episodes.clear()
        self.recent_episodes.extend(EpisodeSummary(*fields) for fields in state["episodes"])

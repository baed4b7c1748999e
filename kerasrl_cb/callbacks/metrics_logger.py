"""`MetricsLogger`: how hooks log values."""

import contextlib
import copy
import math
import time
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerasrl_cb.callbacks.metrics import Key, MetricsStore, Options, as_number
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.aliases import Advising

_USUAL_PERCENTILES = (0, 50, 75, 90, 95, 99, 100)


def _as_key(key: object) -> Key:
    return (
        tuple(p for item in key for p in _as_key(item)) if isinstance(key, tuple | list) else (key,)
    )


def _is_number(value: object) -> bool:
    try:
        as_number("", value)
    except TypeError:
        return False
    return True


_NOT_GIVEN: Any = object()


class MetricsLogger(Advising):
    """Logs values from hooks. A tuple key nests.

    >>> logger = MetricsLogger()
    >>> for speed in (1, 2, 6):
    ...     logger.log_value(("car", "speed"), speed, reduce="mean", window=2)
    >>> logger.peek("car")
    {'speed': 4.0}
    """

    _advice = {
        "set_value": 'Call `log_value` with reduce="item".',
        "reduce compile reset": "The run reduces after each epoch. `peek()` gives the values now.",
        "delete": "Log under another key.",
        "aggregate merge_and_log_n_dicts": "The run merges workers' values. Or call `log_dict`.",
    }

    def __init__(self, store: MetricsStore | None = None, prefix: Key = ()) -> None:
        self.store = store or MetricsStore()
        self._prefix = prefix

    def log_value(
        self,
        key: object,
        value: object,
        *,
        reduce: str | None = _NOT_GIVEN,
        window: float | None = None,
        ema_coeff: float | None = None,
        clear_on_reduce: bool | None = None,
        percentiles: Sequence[float] | bool | None = None,
        with_throughput: bool | None = None,
    ) -> None:
        """The first call for a key fixes its options. A later one may leave them out.

        Args:
            reduce: "mean", "min", "max", "sum" or "item_series", over this epoch's values or the
                last `window`; or "ema", "lifetime_sum" or "item", over the whole run. The default
                is "mean" with a window, and "ema" without. None is the default for numbers, and
                "item_series" for arrays and other objects.
            ema_coeff: the weight of a new value in "ema"; 0.01 by default. It turns "mean" into
                "ema", as in RLlib.
            clear_on_reduce: whether the values are dropped at an epoch's end. By default they are,
                unless there is a window or `reduce` spans the whole run.
            percentiles: from 0 to 100, or True for the usual ones. The value is a dict of them.
            with_throughput: beside a sum, reports `<key>_throughput`: its growth per second.
        """
        if percentiles is True or (reduce == "percentiles" and percentiles is None):
            percentiles = _USUAL_PERCENTILES
        levels = (
            ()
            if percentiles is None or percentiles is False
            else tuple(np.ravel(percentiles).tolist())
        )
        for level in levels:
            arguments.number(0, 100)("percentiles", level)
        if levels and reduce in (None, _NOT_GIVEN):
            reduce = "percentiles"
        elif reduce is None and not _is_number(value):
            reduce = "item_series"
        options = Options(
            None if reduce is _NOT_GIVEN else reduce,
            None if window == math.inf else window,
            ema_coeff,
            clear_on_reduce,
            levels or None,
            with_throughput,
        )
        self.store.push(self._prefix + _as_key(key), value, options)

    def log_dict(self, values: Mapping[Any, Any], *, key: Any = (), **options: Any) -> None:
        for name, value in values.items():
            if isinstance(value, Mapping):
                self.log_dict(value, key=(key or (), name), **options)
            else:
                self.log_value((key or (), name), value, **options)

    @contextlib.contextmanager
    def log_time(self, key: Any, **options: Any) -> Iterator[None]:
        """Logs the seconds that a `with` block takes."""
        start = time.perf_counter()
        yield
        self.log_value(key, time.perf_counter() - start, **options)

    def peek(
        self, key: object = (), *, default: object = _NOT_GIVEN, throughput: bool = False
    ) -> Any:
        """The current value of a key, a branch of keys, or a custom metric such as "x_mean"."""
        path = self._prefix + _as_key(key)
        if path in self.store.series and throughput:
            if not self.store.series[path].has_rate:
                raise ValueError(f"{key!r} was logged without `with_throughput=True`.")
            return self.store.throughput(path)
        if path in self.store.series:
            return copy.copy(self.store.series[path].peek())
        if (branch := self.store.nested(path)) or key == ():
            return branch
        found = self.store.custom_metrics().get(path[-1], default)
        if found is _NOT_GIVEN:
            raise KeyError(f"Nothing has been logged under {key!r}. Pass `default=` to allow that.")
        return found

    def __contains__(self, key: object) -> bool:
        return self.peek(key, default=None) is not None

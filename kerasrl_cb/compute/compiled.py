"""One function of columns, run wherever that is fastest."""

import logging
import math
import threading
from collections import deque
from collections.abc import Callable, Sequence

import keras
import numpy as np

from kerasrl_cb.compute import runners
from kerasrl_cb.compute.graphs import convolved_products
from kerasrl_cb.compute.tracing import variables_read_by
from kerasrl_cb.data.minibatches import pad_rows, power_of_two_above
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map, tree_rows

_logger = logging.getLogger(__name__)
Columns = dict[str, Tree]

# LiteRT runs on one core and repacks the weights at each call; past these, TensorFlow wins.
_LITERT_MAX_WEIGHTS = 1_000_000
_LITERT_MAX_PRODUCTS = 50_000_000
_LITERT_MAX_CONVOLVED_PRODUCTS = 5_000_000
# A check costs as much as some hundreds of calls. The number is prime, so that checks do not keep
# falling on the same step of an episode.
_CALLS_PER_CHECK = 4093
_KEPT_CALLS = _KEPT_ROWS = 8


def _next_check(call: int) -> int:
    """Calls 1, 2, 4 and so on, and then at a fixed interval."""
    return call + min(call, _CALLS_PER_CHECK)


class Compiled:
    """One function of columns, with its runners. Several threads may call it.

    LiteRT is checked against TensorFlow now and then, and dropped if they differ. Runners are
    chosen and checked by rules and never by timing, so that a seed reproduces.
    """

    def __init__(
        self,
        function: Callable[[Columns], Tree],
        example: Columns,
        variables: Sequence[keras.Variable],
        *,
        eager: bool,
    ) -> None:
        """`example` has the dtypes to run in. `variables` holds all that `function` may read."""
        self._function = function
        self._example = tree_map(lambda leaf: leaf[:1].copy(), example)
        self._dtypes = [leaf.dtype for leaf in tree_leaves(self._example)]
        is_flat = all(type(column) is np.ndarray for column in example.values())
        self._flat_dtypes = sorted((k, v.dtype) for k, v in example.items()) if is_flat else []
        self._lock = threading.Lock()
        self._num_live_calls, self._next_kept_call = 0, 1
        self._kept: deque[Columns] = deque(maxlen=_KEPT_CALLS)
        self.lite_runners: dict[int, runners.LiteRunner | None] = {}
        self._may_use_litert = runners.HAS_LITERT and not eager
        self._live: runners.EagerRunner | runners.GraphRunner
        if eager:
            self._live = runners.EagerRunner(function, self._example)
            return
        self._live = runners.GraphRunner(function, self._example)
        self._traced = self._live.concrete
        self._variables = variables_read_by(self._traced, variables)

    def seen_inputs(self) -> list[Columns]:
        """A few rows from each of a few calls, on which an export can be checked."""
        return list(self._kept.copy())

    def mark_stale(self) -> None:
        """The weights may have changed, so any copy of them is renewed before its next use."""
        for runner in tuple(self.lite_runners.values()):
            if runner is not None:
                runner.is_stale = True

    def run_live(self, columns: Columns) -> Tree:
        return self._run_live(self._leaves(columns))

    def run_in_round(self, columns: Columns, steady: bool) -> Tree:
        """Unless the number of rows is `steady`, it is padded to one of a few sizes."""
        leaves = self._leaves(columns)
        count = len(leaves[0])
        rows = count if steady else power_of_two_above(count)
        with self._lock:
            if rows not in self.lite_runners:
                self.lite_runners[rows] = self._lite_runner(rows)
            if (runner := self.lite_runners[rows]) is not None:
                padded = leaves if rows == count else [pad_rows(leaf, rows) for leaf in leaves]
                outputs = runner(padded)
                if runner.num_calls < runner.next_check or self._check(runner, padded, outputs):
                    return outputs if rows == count else tree_rows(outputs, slice(count))
        return self._run_live(leaves)

    def _leaves(self, columns: Columns) -> list[np.ndarray]:
        if self._flat_dtypes:
            return [np.asarray(columns[name], dtype) for name, dtype in self._flat_dtypes]
        return list(map(np.asarray, tree_leaves(columns), self._dtypes, strict=True))

    def _run_live(self, leaves: list[np.ndarray]) -> Tree:
        self._num_live_calls += 1
        if self._num_live_calls >= self._next_kept_call:
            self._next_kept_call = _next_check(self._num_live_calls)
            self._keep(leaves)
        return self._live(leaves)

    def _check(self, runner: runners.LiteRunner, leaves: list[np.ndarray], outputs: Tree) -> bool:
        runner.next_check = _next_check(runner.num_calls)
        self._keep(leaves)
        if (difference := runner.difference(leaves, outputs)) is not None:
            self._drop_litert(difference)
        return difference is None

    def _keep(self, leaves: list[np.ndarray]) -> None:
        if len(leaves[0]):
            self._kept.append(tree_like(self._example, [x[:_KEPT_ROWS].copy() for x in leaves]))

    def _lite_runner(self, rows: int) -> runners.LiteRunner | None:
        if not self._may_use_litert:
            return None
        if convolved_products(self._traced) * rows > _LITERT_MAX_CONVOLVED_PRODUCTS:
            return None
        weights = sum(math.prod(variable.shape) for variable in self._variables)
        if weights > _LITERT_MAX_WEIGHTS or weights * rows > _LITERT_MAX_PRODUCTS:
            return None
        example = tree_map(lambda leaf: pad_rows(leaf, rows), self._example)
        try:
            return runners.LiteRunner(self._function, example, self._variables)
        except Exception as error:
            self._drop_litert(str(error))
            return None

    def _drop_litert(self, reason: str) -> None:
        _logger.info("Acting in TensorFlow, since LiteRT cannot run this model: %s", reason)
        self._may_use_litert = False
        self.lite_runners = dict.fromkeys(self.lite_runners)

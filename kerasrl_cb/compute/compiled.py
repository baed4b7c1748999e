"""One function of columns, run wherever that is fastest."""

import logging
from collections.abc import Callable, Sequence
from typing import Any

import keras
import numpy as np

from kerasrl_cb.compute import runners
from kerasrl_cb.data.minibatches import pad_rows, power_of_two_above
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_map, tree_rows

_logger = logging.getLogger(__name__)
Columns = dict[str, Tree]

# LiteRT runs on one core and repacks the weights at each call; past these, TensorFlow wins.
_LITERT_MAX_WEIGHTS = 1_000_000
_LITERT_MAX_PRODUCTS = 50_000_000
_LITERT_MAX_CONVOLVED_PRODUCTS = 5_000_000


class Compiled:
    """One function of columns, with its runners."""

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
        self._flat_names = (
            None if any(type(c) is not np.ndarray for c in example.values()) else sorted(example)
        )
        self.lite_runners: dict[int, runners.LiteRunner | None] = {}
        self.live: Any
        if eager:
            self.live, self._variables = runners.EagerRunner(function, self._example), None
            return
        self.live = runners.GraphRunner(function, self._example)
        read = {id(variable) for variable in self.live.concrete.variables}
        self._variables = [variable for variable in variables if id(variable.value) in read]

    def _leaves(self, columns: Columns) -> list[np.ndarray]:
        names = self._flat_names
        leaves = [columns[name] for name in names] if names else tree_leaves(columns)
        return list(map(np.ascontiguousarray, leaves, self._dtypes))

    def _lite_runner(self, rows: int) -> runners.LiteRunner | None:
        """Chosen by a rule and never by timing, so that a seed reproduces."""
        if self._variables is None or not runners.HAS_LITERT:
            return None
        if runners.convolved_products(self.live.concrete) * rows > _LITERT_MAX_CONVOLVED_PRODUCTS:
            return None
        weights = sum(int(np.prod(variable.shape)) for variable in self._variables)
        if weights > _LITERT_MAX_WEIGHTS or weights * rows > _LITERT_MAX_PRODUCTS:
            return None
        example = tree_map(lambda leaf: pad_rows(leaf, rows), self._example)
        try:
            return runners.LiteRunner(self._function, example, self._variables)
        except Exception as error:
            _logger.info("Acting in TensorFlow, since LiteRT cannot run this model: %s", error)
            self._variables = None
            return None

    def mark_stale(self) -> None:
        """The weights may have changed, so any copy of them is renewed before its next use."""
        for runner in self.lite_runners.values():
            if runner is not None:
                runner.is_stale = True

    def run_live(self, columns: Columns) -> Tree:
        return self.live(self._leaves(columns))

    def run_in_round(self, columns: Columns, steady: bool) -> Tree:
        """Unless the number of rows is `steady`, it is padded to one of a few sizes."""
        leaves = self._leaves(columns)
        count = len(leaves[0])
        rows = count if steady else power_of_two_above(count)
        if rows not in self.lite_runners:
            self.lite_runners[rows] = self._lite_runner(rows)
        runner = self.lite_runners[rows]
        if runner is None:
            return self.live(leaves)
        if rows == count:
            return runner(leaves)
        return tree_rows(runner([pad_rows(leaf, rows) for leaf in leaves]), slice(count))

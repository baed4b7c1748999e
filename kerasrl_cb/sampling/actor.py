"""The actor: a policy's act function, run wherever that is fastest."""

import functools
import logging
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasrl_cb.data.minibatches import pad_rows, power_of_two_above
from kerasrl_cb.sampling import runners
from kerasrl_cb.spaces.masks import first_empty_mask, flat_mask
from kerasrl_cb.utils.arguments import accepted_keywords
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length, tree_like, tree_map, tree_rows

_logger = logging.getLogger(__name__)
Columns = dict[str, Tree]

# LiteRT runs on one core and repacks the weights at each call; past these, TensorFlow wins.
_LITERT_MAX_WEIGHTS = 1_000_000
_LITERT_MAX_PRODUCTS = 50_000_000
_LITERT_MAX_CONVOLVED_PRODUCTS = 5_000_000


class Compiled:
    """One function of columns, with its runners."""

    def __init__(self, policy: Any, function: Callable[[Columns], Tree], example: Columns) -> None:
        self._policy, self._function = policy, function
        self._example = tree_map(lambda leaf: leaf[:1].copy(), policy.in_model_dtypes(example))
        self._dtypes = [leaf.dtype for leaf in tree_leaves(self._example)]
        self._flat_names = (
            None if any(type(c) is not np.ndarray for c in example.values()) else sorted(example)
        )
        self.lite_runners: dict[int, runners.LiteRunner | None] = {}
        self.live: Any
        if policy.run_eagerly:
            self.live, self._variables = runners.EagerRunner(function, self._example), None
            return
        self.live = runners.GraphRunner(function, self._example)
        read = {id(variable) for variable in self.live.concrete.variables}
        self._variables = [variable for variable in policy.variables if id(variable.value) in read]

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


class Actor:
    """Gives the columns of acting: `actions`, `env_actions`, `action_logp`, state and so on."""

    def __init__(self, policy: Any) -> None:
        self._policy = policy
        self._compiled: dict[tuple[Any, ...], Compiled] = {}
        self.is_scripted = policy.is_customized("compute_actions")
        self._actions = policy.action_layout
        self._observes_mask = policy.observation_layout.has_mask
        self._noise_size = policy.noise_size
        self._mode = "sample"

    def compiled(self, key: Any, function: Callable[[Columns], Tree], columns: Columns) -> Compiled:
        """`function`, traced once per `key` and set of columns."""
        key = (key, *columns)
        if key not in self._compiled:
            self._compiled[key] = Compiled(self._policy, function, columns)
        return self._compiled[key]

    def _acting(self, mode: str, columns: Columns) -> Compiled:
        known = self._compiled.get((mode, *columns))
        return known or self.compiled(mode, functools.partial(self._policy.act, mode=mode), columns)

    def begin_round(self, *, is_trained: bool = False) -> None:
        """Copies of the weights are good for one round only."""
        self._mode = "uniform" if is_trained and self._policy.is_warming_up else "sample"
        for compiled in self._compiled.values():
            for runner in compiled.lite_runners.values():
                if runner is not None:
                    runner.is_stale = True

    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.random((count, self._noise_size), np.float32)

    def act(
        self, inputs: Columns, generator: np.random.Generator, *, explore: bool, steady: bool
    ) -> Columns:
        """For use between `begin_round` and the next change of weights.

        It draws the noise for exploring, unless `inputs` has some.
        """
        if self.is_scripted:
            return self._ask_policy(inputs, generator, explore)
        if explore and "noise" not in inputs:
            inputs = {**inputs, "noise": self.noise(generator, tree_length(inputs["obs"]))}
        outputs = self._acting(self._mode if explore else "greedy", inputs).run_in_round(
            inputs, steady
        )
        outputs["env_actions"] = self._actions.cast(outputs["env_actions"])
        return outputs

    def values(self, inputs: Columns, *, steady: bool) -> np.ndarray:
        """`vf_preds` by the same route as `act`, without drawing from any stream."""
        noise = np.zeros((tree_length(inputs["obs"]), self._noise_size), np.float32)
        inputs = {**inputs, "noise": noise}
        return self._acting("sample", inputs).run_in_round(inputs, steady)["vf_preds"]

    def act_now(self, inputs: Columns, generator: np.random.Generator | None = None) -> Columns:
        """On the live weights; greedy without a generator."""
        if generator is not None:
            inputs = {**inputs, "noise": self.noise(generator, tree_length(inputs["obs"]))}
        return self._acting("sample" if generator else "greedy", inputs).run_live(inputs)

    def first_blocked_row(self, inputs: Columns, rows: np.ndarray | None = None) -> int | None:
        """The position, among `rows`, of an agent whose masks allow it nothing."""
        mask = inputs.get("action_mask")
        if self._observes_mask:
            observed = flat_mask(inputs["obs"]["action_mask"], self._actions)
            mask = observed if mask is None else mask & observed
        if mask is None:
            return None
        return first_empty_mask(mask if rows is None else mask[rows], self._actions)

    @functools.cached_property
    def _scripted_keywords(self) -> list[str]:
        offered = [
            "state_batches",
            "explore",
            "action_mask",
            *self._policy.config["view_requirements"],
        ]
        return accepted_keywords(self._policy.compute_actions, offered)

    def _ask_policy(
        self, inputs: Columns, generator: np.random.Generator, explore: bool
    ) -> Columns:
        given = tree_map(np.copy, inputs)
        memory = [given[name] for name in given if name.startswith("state_in_")]
        given |= {"state_batches": memory or None, "explore": explore}
        with self._policy.drawing_from(generator):
            result = self._policy.compute_actions(
                given["obs"],
                **{name: given[name] for name in self._scripted_keywords if name in given},
            )
        if not (isinstance(result, tuple) and len(result) == 3):
            raise TypeError("`compute_actions` must return (actions, state_out, extra).")
        env_actions = self._actions.batch(result[0])
        if tree_length(env_actions) != tree_length(given["obs"]):
            raise ValueError("`compute_actions` must return one action per observation.")
        extra = tree_map(np.asarray, dict(result[2] or {}))
        sampled = extra.pop("sampled_actions", None)
        if sampled is None:
            sampled = self._actions.to_sample(env_actions)
        state = {
            f"state_out_{i}": np.asarray(s) for i, s in enumerate((result[1] or [])[: len(memory)])
        }
        return {
            **extra,
            **state,
            "actions": tree_like(env_actions, tree_leaves(sampled)),
            "env_actions": env_actions,
        }

"""The actor: a policy's act function, run wherever that is fastest."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from kerasrl_cb.compute.compiled import Compiled
from kerasrl_cb.spaces.masks import first_empty_mask, flat_mask
from kerasrl_cb.utils.arguments import accepted_keywords
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length, tree_like, tree_map

Columns = dict[str, Tree]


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
            policy = self._policy
            self._compiled[key] = Compiled(
                function,
                policy.in_model_dtypes(columns),
                policy.variables,
                eager=policy.run_eagerly,
            )
        return self._compiled[key]

    def _acting(self, mode: str, columns: Columns) -> Compiled:
        known = self._compiled.get((mode, *columns))
        return known or self.compiled(mode, functools.partial(self._policy.act, mode=mode), columns)

    def begin_round(self, *, is_trained: bool = False) -> None:
        """Copies of the weights are good for one round only."""
        self._mode = "uniform" if is_trained and self._policy.is_warming_up else "sample"
        for compiled in self._compiled.values():
            compiled.mark_stale()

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

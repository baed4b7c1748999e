"""An env's `compute_reward` and `compute_terminated`, for any number of rows."""

import contextlib
from collections.abc import Callable

import numpy as np
from gymnasium.vector import AsyncVectorEnv

from kerasrl_cb.envs.base import BaseEnv, Env
from kerasrl_cb.envs.copying import layers_of
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_rows

_PROBES_BEFORE_TRUST = 3


class _ForRows:
    """Calls a method once for all rows if that gives what one call per row gives."""

    def __init__(self, method: Callable[..., object]) -> None:
        self._method = method
        self._probes_left, self._takes_batches = _PROBES_BEFORE_TRUST, True

    def _at_once(self, *columns: Tree) -> np.ndarray:
        return np.array(self._method(*columns), float).reshape(len(columns[-1]))

    def _by_row(self, *columns: Tree) -> np.ndarray:
        count = len(columns[-1])
        each = [
            c if isinstance(c, np.ndarray) else [tree_rows(c, i) for i in range(count)]
            for c in columns
        ]
        return np.array(list(map(self._method, *each, strict=True)), float).reshape(count)

    def _probe(self, columns: tuple[Tree, ...]) -> None:
        # With more rows than any side of a goal, a sum over the wrong axis has the wrong shape.
        count = 1 + max(max(leaf.shape) for leaf in tree_leaves(columns))
        rows = tree_rows(columns, np.arange(count) % len(columns[-1]))
        self._takes_batches = False
        with contextlib.suppress(Exception):
            together = self._at_once(*rows)
            # If one row at a time fails, the method takes only batches.
            self._takes_batches = True
            self._takes_batches = np.allclose(together, self._by_row(*rows))
        self._probes_left = self._takes_batches * (self._probes_left - 1)

    def __call__(self, *columns: Tree) -> np.ndarray:
        if self._probes_left:
            self._probe(columns)
        return (self._at_once if self._takes_batches else self._by_row)(*columns)


def _method_of(env: Env, name: str) -> _ForRows | None:
    layers = (*layers_of(env), getattr(env, "unwrapped", env))
    method = next((m for layer in layers if callable(m := getattr(layer, name, None))), None)
    return _ForRows(method) if method else None


class GoalMethods:
    """Gymnasium-Robotics' protocol, from the outermost wrapper that has each method."""

    def __init__(self, envs: BaseEnv, resources: contextlib.ExitStack) -> None:
        env = envs.outermost[0]
        if _method_of(env, "compute_reward") is None:
            env = envs.first
            if isinstance(vector := getattr(env, "unwrapped", None), AsyncVectorEnv):
                # Its copies are in other processes.
                env = resources.enter_context(vector.env_fns[0]())
        if (reward := _method_of(env, "compute_reward")) is None:
            raise ValueError(
                f"`hindsight` needs the env's `compute_reward(achieved_goal, desired_goal, info)`, "
                f"and {envs.name} has none."
            )
        self._reward, self._terminated = reward, _method_of(env, "compute_terminated")

    def rewards(self, achieved: Tree, desired: Tree, infos: np.ndarray) -> np.ndarray:
        rewards = self._reward(achieved, desired, infos)
        if not np.isfinite(rewards).all():
            raise ValueError("The env's `compute_reward` gave NaN or infinity for another goal.")
        return rewards

    def terminated(self, achieved: Tree, desired: Tree, infos: np.ndarray) -> np.ndarray | None:
        return self._terminated(achieved, desired, infos) != 0 if self._terminated else None

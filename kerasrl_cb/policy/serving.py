"""Acting from raw observations, with all memory in an explicit state.

`compute_actions`, `predict` and every export run this one function.
"""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from kerasrl_cb.networks.inputs import GLOBAL_STATE
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map

Columns = dict[str, Tree]
_PASSED = ("obs", "action_mask", "noise", "judged_actions", GLOBAL_STATE)


class Serving:
    """The state is the LSTM's, then a flag for a begun episode, then what views look back on."""

    def __init__(self, policy: ActingModel, with_critic: bool) -> None:
        self._policy, self._with_critic = policy, with_critic
        self._views = dict(policy.builder.input_encoder.views)
        self._memory = dict(enumerate(policy.builder.initial_memory()))
        if not with_critic and self._memory:
            inputs = policy.builder.as_inputs(policy.builder.example_columns())
            policy.action_distribution(inputs)
            self._memory = {
                i: s for i, s in self._memory.items() if f"state_out_{i}" in inputs.state_out
            }

        def depth(source: str) -> int:
            return max(
                (v.look_back for v in self._views.values() if v.data_col == source), default=0
            )

        def blank(example: Tree, rows: int) -> Tree:
            return tree_map(lambda x: np.zeros((rows, *x.shape[1:]), np.float32), example)

        self.needs_prev_reward = depth("rewards") > 0
        # The latest reward arrives with the call, so the state holds one fewer.
        depths = {"obs": depth("obs"), "actions": depth("actions"), "rewards": depth("rewards") - 1}
        examples = {
            "obs": (policy.observation_layout if with_critic else policy.builder.visible).zeros(1),
            "actions": policy.action_layout.zeros(1),
        }
        examples["rewards"] = np.zeros(1)
        self._history = {
            name: blank(examples[name], rows) for name, rows in depths.items() if rows > 0
        }
        if depth("obs") or depth("rewards"):
            self._history["has_begun"] = np.zeros(1, np.float32)
        self.initial_state = [*self._memory.values(), *tree_leaves(self._history)]

    def with_prev_action(self, state: list[np.ndarray], actions: Tree) -> list[np.ndarray]:
        """Replaces the policy's own last action by the one that was really taken."""
        history = tree_like(self._history, [part.copy() for part in state[len(self._memory) :]])
        if "actions" in history:
            tree_map(
                lambda past, last: past.__setitem__((slice(None), -1), last),
                history["actions"],
                actions,
            )
        return [*state[: len(self._memory)], *tree_leaves(history)]

    def step(self, columns: Columns, wanted: Sequence[str] = ()) -> Columns:
        """From `obs`, and `state`, `prev_reward` and the rest of `_PASSED` where they apply."""
        state = columns.get("state", ())
        inputs: Columns = {name: columns[name] for name in _PASSED if name in columns}
        inputs |= {f"state_in_{i}": part for i, part in zip(self._memory, state, strict=False)}
        history = tree_like(self._history, state[len(self._memory) :])
        windows = self._windows(columns, history)
        for name, view in self._views.items():
            # A window of observations ends at shift 0, and the others at -1.
            places = np.array(view.shift, np.int32) - (view.data_col == "obs")
            inputs[name] = tree_map(
                lambda x, places=places: tf.gather(x, x.shape[1] + places, axis=1),
                windows[view.data_col],
            )
        mode = "sample" if "noise" in columns else "greedy"
        outputs = self._policy.action_runner.outputs(inputs, mode, self._with_critic, wanted)

        if "actions" in history:
            windows["actions"] = tree_map(_appended, history["actions"], outputs["actions"])
        history = {name: tree_map(lambda x: x[:, 1:], windows[name]) for name in history}
        memory = [outputs.pop(f"state_out_{index}") for index in self._memory]
        return {**outputs, "state": (*memory, *tree_leaves(history))}

    def answer(self, columns: Columns, wanted: Sequence[str] | None) -> tuple[Tree, Tree]:
        """The env's actions, or a dict of the `wanted` outputs; and the next state."""
        outputs = self.step(columns, wanted or ())
        if wanted is None:
            return outputs["env_actions"], outputs["state"]
        found = {"actions": outputs["env_actions"], **outputs["readings"]}
        return {name: found[name] for name in wanted}, outputs["state"]

    def _windows(self, columns: Columns, history: Columns) -> Columns:
        windows = {"actions": history.get("actions")}
        now = (
            tree_map(lambda x: tf.cast(x, tf.float32)[:, None], columns["obs"])
            if self._views
            else None
        )
        windows["obs"] = now
        if "has_begun" not in history:
            return windows
        has_begun = history["has_begun"]
        windows["has_begun"] = tf.concat([has_begun, tf.maximum(has_begun, 1.0)], axis=1)

        def with_past(past: tf.Tensor, current: tf.Tensor) -> tf.Tensor:
            begun = tf.reshape(has_begun, [-1] + [1] * (len(past.shape) - 1))
            return tf.concat([begun * past + (1.0 - begun) * current, current], axis=1)

        if "obs" in history:
            windows["obs"] = tree_map(with_past, history["obs"], now)
        if self.needs_prev_reward:
            latest = columns["prev_reward"][:, None] * has_begun
            windows["rewards"] = (
                tf.concat([history["rewards"], latest], 1) if "rewards" in history else latest
            )
        return windows


def _appended(past: tf.Tensor, latest: tf.Tensor) -> tf.Tensor:
    return tf.concat([past, tf.cast(latest, tf.float32)[:, None]], axis=1)

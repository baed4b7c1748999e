"""The part of `Policy` that chooses actions."""

import contextlib
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasrl_cb.callbacks.binding import flatten_callbacks
from kerasrl_cb.callbacks.keras_bridge import KerasHooks
from kerasrl_cb.envs.base import reward_array
from kerasrl_cb.networks.distributions import env_actions
from kerasrl_cb.networks.exploration import uniform_actions
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.runtime import PolicyPart
from kerasrl_cb.policy.serving import Serving
from kerasrl_cb.sampling.actor import Actor
from kerasrl_cb.spaces.masks import flat_mask, stack_masks
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.trees import Tree, tree_length, tree_map, tree_rows

Columns = dict[str, Tree]
Actions = tuple[Tree, list[np.ndarray], Columns]
_PREDICT_BYTES = 16_000_000
_PREDICT_ROWS = 8192


class Acting(PolicyPart):
    def extra_action_outputs(self, inputs: Inputs) -> dict[str, tf.Tensor]:
        """More columns to record with each action. It is traced."""
        return {}

    def act(self, columns: Mapping[str, tf.Tensor], mode: str, with_extras: bool = True) -> Columns:
        """What every runner traces. `mode` is "greedy", "sample" or "uniform"."""
        inputs = self.as_inputs(columns)
        distribution = self.action_distribution(inputs)
        if mode == "uniform":
            actions, log_prob = uniform_actions(self.action_layout, inputs["noise"])
        elif mode == "sample":
            actions = distribution.sample(inputs["noise"])
            log_prob = distribution.log_prob(actions) if with_extras else None
        else:
            actions, log_prob = distribution.mode(), tf.zeros_like(distribution.parameters[:, 0])
        outputs = {"actions": actions, "env_actions": env_actions(self.action_layout, actions)}
        if with_extras:
            outputs |= {"action_logp": log_prob, "action_dist_inputs": distribution.parameters}
            outputs |= self.extra_action_outputs(inputs)
        return outputs | inputs.state_out

    @property
    def action_runner(self) -> Actor:
        compiled = self._runtime.compiled
        if "actor" not in compiled:
            self.require_built()
            compiled["actor"] = Actor(self)
        return compiled["actor"]

    def serving(self, with_critic: bool) -> Serving:
        compiled, key = self._runtime.compiled, f"serving {with_critic}"
        if key not in compiled:
            self.require_built()
            compiled[key] = Serving(self, with_critic)
        return compiled[key]

    @property
    def generator(self) -> np.random.Generator:
        """What `compute_actions` should draw from, so that a seeded run reproduces."""
        return self._runtime.generator or self.streams["compute_actions"]

    @contextlib.contextmanager
    def drawing_from(self, generator: np.random.Generator) -> Iterator[None]:
        self._runtime.generator = generator
        try:
            yield
        finally:
            self._runtime.generator = None

    def note_info_mask(self) -> None:
        self._runtime.needs_info_mask = True

    @property
    def needs_info_mask(self) -> bool:
        """Whether it was trained with masks from `info`, and so must be given them to act."""
        return self._runtime.needs_info_mask and not self.observation_layout.has_mask

    def get_initial_state(self) -> list[np.ndarray]:
        """The `state` for an episode's first step: an LSTM's, and the past that views show."""
        return [part.copy() for part in self.serving(True).initial_state] if self.can_learn else []

    def checked_inputs(self, observations: Any, action_mask: Any = None) -> Columns:
        self.require_built()
        try:
            columns = {"obs": self.observation_layout.batch(observations)}
        except ValueError as error:
            raise ValueError(
                f"{error}. A batch of observations is expected; "
                "for one, use `compute_single_action`."
            ) from None
        if action_mask is not None:
            is_rows = isinstance(action_mask, list)
            columns["action_mask"] = (stack_masks if is_rows else flat_mask)(
                action_mask, self.action_layout
            )
            _check_rows("action_mask", columns["action_mask"], columns)
        return columns

    def _acting_inputs(self, observations: Any, action_mask: Any) -> Columns:
        columns = self.checked_inputs(observations, action_mask)
        if action_mask is None and self.needs_info_mask and self._runtime.generator is None:
            raise ValueError(
                "This policy was trained with `info['action_mask']`, and could choose forbidden "
                "actions without it. Pass `action_mask=`."
            )
        if (row := self.action_runner.first_blocked_row(columns)) is not None:
            raise ValueError(f"The `action_mask` of row {row} allows no action.")
        return columns

    def _state_inputs(
        self, serving: Serving, columns: Columns, state: Any, action: Any, reward: Any
    ) -> Columns:
        count, initial = tree_length(columns["obs"]), serving.initial_state
        if is_first := state is None or not len(state):
            state = [np.zeros((count, *part.shape), np.float32) for part in initial]
        state = [np.asarray(part, np.float32) for part in state]
        if (shapes := [part.shape for part in state]) != (
            wanted := [(count, *p.shape) for p in initial]
        ):
            raise ValueError(f"The state has shapes {shapes}, but this batch needs {wanted}.")
        if action is not None and initial:
            layout = self.action_layout
            state = serving.with_prev_action(state, layout.to_sample(layout.batch(action)))
        inputs: Columns = {"state": tuple(state)} if state else {}
        if serving.needs_prev_reward:
            if reward is None and not is_first and any(part.any() for part in state):
                raise ValueError("This policy sees the last reward. Pass `prev_reward`.")
            inputs["prev_reward"] = np.zeros(count) if reward is None else reward_array(reward)
            _check_rows("prev_reward", inputs["prev_reward"], columns)
        return inputs

    def compute_actions(
        self,
        obs_batch: Any,
        state_batches: Sequence[Any] | None = None,
        explore: bool = True,
        *,
        action_mask: Any = None,
        prev_action_batch: Any = None,
        prev_reward_batch: Any = None,
        **views: Any,
    ) -> Actions:
        """Actions for a batch, ready for `env.step`, from the live weights.

        Returns:
            `(actions, state_out, extra)`. Pass `state_out` back in at the next step. `extra` has
            `action_logp`, `action_dist_inputs`, a critic's `vf_preds`, and `sampled_actions`:
            the actions before they were shifted, scaled or clipped for the env.
        """
        columns = self._acting_inputs(obs_batch, action_mask)
        generator = self.generator if explore or explore is None else None
        if views:
            for name in views.keys() - self.config["view_requirements"].keys():
                raise TypeError(f"`compute_actions` has no argument or view `{name}`.")
            memory = {f"state_in_{i}": np.asarray(s) for i, s in enumerate(state_batches or ())}
            return self._with_given_views(columns | views | memory, generator)
        serving, runner = self.serving(True), self.action_runner
        columns |= self._state_inputs(
            serving, columns, state_batches, prev_action_batch, prev_reward_batch
        )
        if generator is not None:
            columns["noise"] = runner.noise(generator, tree_length(columns["obs"]))
        outputs = runner.compiled("serve", serving.step, columns).run_live(columns)
        return self._as_result(outputs, list(outputs.pop("state")))

    def _with_given_views(self, columns: Columns, generator: np.random.Generator | None) -> Actions:
        outputs = self.action_runner.act_now(columns, generator)
        return self._as_result(
            outputs, [outputs.pop(f"state_out_{i}") for i in range(self._num_states)]
        )

    def _as_result(self, outputs: Columns, state: list[np.ndarray]) -> Actions:
        outputs["sampled_actions"] = outputs.pop("actions")
        return self.action_layout.cast(outputs.pop("env_actions")), state, outputs

    def compute_actions_from_input_dict(
        self, input_dict: Mapping[str, Any], explore: bool = True
    ) -> Actions:
        """Like `compute_actions`, for what `SampleCollector.get_inference_input_dict` gives."""
        memory = [input_dict[f"state_in_{i}"] for i in range(len(self.initial_memory()))]
        names = ["action_mask", *self.config["view_requirements"]]
        given = {name: input_dict[name] for name in names if name in input_dict}
        return self._call_compute_actions(
            input_dict["obs"], state_batches=memory or None, explore=explore, **given
        )

    def _call_compute_actions(self, observations: Any, **offered: Any) -> Actions:
        """A scripted policy's `compute_actions` need name only the arguments that it uses."""
        if self.is_customized("compute_actions"):
            wanted = arguments.accepted_keywords(self.compute_actions, offered)
            offered = {name: offered[name] for name in wanted if offered[name] is not None}
        return self.compute_actions(observations, **offered)

    def compute_single_action(
        self,
        obs: Any,
        state: Sequence[Any] | None = None,
        explore: bool = True,
        *,
        action_mask: Any = None,
        prev_action: Any = None,
        prev_reward: Any = None,
    ) -> Actions:
        """`compute_actions` for one observation.

        ```python
        state = policy.get_initial_state()
        action, state, _ = policy.compute_single_action(observation, state, explore=False)
        ```
        """
        self.require_built()
        actions, state_out, extra = self._call_compute_actions(
            self.observation_layout.stack([obs]),
            state_batches=None if state is None else [np.asarray(part)[None] for part in state],
            explore=explore,
            action_mask=None
            if action_mask is None
            else stack_masks([action_mask], self.action_layout),
            prev_action_batch=None
            if prev_action is None
            else self.action_layout.stack([prev_action]),
            prev_reward_batch=None if prev_reward is None else [prev_reward],
        )
        if self.is_customized("compute_actions"):
            actions, extra = (
                self.action_layout.batch(actions),
                tree_map(np.asarray, dict(extra or {})),
            )
        return (
            self.action_layout.unstack(actions)[0],
            [part[0] for part in state_out or ()],
            tree_rows(extra, 0),
        )

    def predict(
        self,
        observations: Any,
        batch_size: int | None = None,
        verbose: Any = 0,
        *,
        callbacks: Any = None,
        action_mask: Any = None,
    ) -> Tree:
        """Greedy actions for a batch of observations, ready for `env.step`.

        A policy with memory takes each row as an episode's first step; to follow an episode, use
        `compute_single_action`.
        """
        columns = self._acting_inputs(observations, action_mask)
        count = tree_length(columns["obs"])
        size = max(1, min(_PREDICT_ROWS, _PREDICT_BYTES // self.observation_layout.row_bytes))
        size = size if batch_size is None else arguments.positive_count("batch_size", batch_size)
        if callbacks is None and 0 < count <= size:
            return self._greedy(columns)
        params = {"verbose": verbose, "epochs": 1, "steps": -(-count // size)}
        hooks = KerasHooks(flatten_callbacks(callbacks), self, params)
        hooks.fire("on_predict_begin", {})
        parts = [self.action_layout.zeros(0)]
        for number, start in enumerate(range(0, count, size)):
            hooks.fire("on_predict_batch_begin", number, {})
            parts.append(self._greedy(tree_rows(columns, slice(start, start + size))))
            hooks.fire("on_predict_batch_end", number, {"outputs": parts[-1]})
        hooks.fire("on_predict_end", {})
        return tree_map(lambda *leaves: np.concatenate(leaves), *parts)

    predict_on_batch = predict

    def _greedy(self, columns: Columns) -> Tree:
        if self.action_runner.is_scripted:
            mask = columns.get("action_mask")
            actions = self._call_compute_actions(columns["obs"], explore=False, action_mask=mask)[0]
            return self.action_layout.batch(actions)
        serving = self.serving(False)
        if serving.initial_state or serving.needs_prev_reward:
            warnings.warn(
                "This policy has memory, and `predict` takes every row as an episode's first step. "
                "To follow an episode, pass the state through `compute_single_action`.",
                stacklevel=3,
            )
            columns |= self._state_inputs(serving, columns, None, None, None)
        compiled = self.action_runner.compiled(
            "predict", lambda c: serving.step(c)["env_actions"], columns
        )
        return self.action_layout.cast(compiled.run_live(columns))

    def __call__(self, observations: Any, training: Any = None) -> Tree:
        """Greedy actions as tensors, for a policy without memory."""
        self.require_built()
        return self.act({"obs": observations}, "greedy", with_extras=False)["env_actions"]


def _check_rows(name: str, values: np.ndarray, columns: Columns) -> None:
    if len(values) != tree_length(columns["obs"]):
        raise ValueError(
            f"`{name}` has {len(values)} rows for {tree_length(columns['obs'])} observations."
        )

"""`Predictor`: acting on what a user hands in, with all memory in an explicit state."""

import functools
from collections.abc import Mapping, Sequence

import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from kerasrl_cb.callbacks.binding import flatten_callbacks
from kerasrl_cb.callbacks.keras_bridge import KerasHooks
from kerasrl_cb.data.frames import (
    as_frame,
    as_labels,
    from_labels,
    has_columns,
    has_names,
    observations_in,
)
from kerasrl_cb.data.sample_batch import blank_rows
from kerasrl_cb.envs.base import reward_array
from kerasrl_cb.networks.distributions import MASKED_LOGIT
from kerasrl_cb.networks.inputs import GLOBAL_STATE
from kerasrl_cb.policy.serving import Serving
from kerasrl_cb.sampling.protocols import ActingModel, Actions
from kerasrl_cb.sampling.readings import reads_critics
from kerasrl_cb.spaces.masks import flat_mask, stack_masks
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.derived import Derived
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length, tree_map, tree_rows

Columns = dict[str, Tree]
State = Sequence[ArrayLike]
Wanted = tuple[str, ...] | None
_PREDICT_WITH_STATE = "Call `actions, state = policy.predict(observations, state=state)`"
_PREDICT_BYTES = 16_000_000
_PREDICT_ROWS = 8192


class Predictor:
    def __init__(self, policy: ActingModel, derived: Derived) -> None:
        self._policy, self._builder, self._actor = policy, policy.builder, policy.action_runner
        self._servings: dict[bool, Serving] = derived.new_table()

    def serving(self, with_critic: bool) -> Serving:
        if (known := self._servings.get(with_critic)) is None:
            self._builder.require_built()
            known = self._servings[with_critic] = Serving(self._policy, with_critic)
        return known

    @property
    def generator(self) -> np.random.Generator:
        return self._actor.sampler_generator or self._policy.run_state.streams["compute_actions"]

    def checked_inputs(
        self, observations: Tree, action_mask: Tree = None, *, for_critics: bool = True
    ) -> Columns:
        """Unless they are `for_critics`, privileged keys are not read, and are zeros."""
        self._builder.require_built()
        observations = self._by_names(observations) if has_columns(observations) else observations
        layout = self._builder.observations
        seen = layout if for_critics else self._builder.visible
        try:
            columns = {"obs": seen.batch(observations)}
        except ValueError as error:
            raise ValueError(
                f"{error}. A batch of observations is expected; "
                "for one, use `compute_single_action`."
            ) from None
        if seen is not layout:
            columns["obs"] = layout.zeros(tree_length(columns["obs"])) | columns["obs"]
        if action_mask is not None:
            flatten = stack_masks if isinstance(action_mask, list) else flat_mask
            columns["action_mask"] = flatten(action_mask, self._builder.actions)
            _check_rows("action_mask", columns["action_mask"], columns)
        return columns

    def _require_mask(self, action_mask: Tree) -> None:
        is_sampling = self._actor.sampler_generator is not None
        if action_mask is None and self._actor.needs_info_mask and not is_sampling:
            raise ValueError(
                "This policy was trained with `info['action_mask']`, and could choose forbidden "
                "actions without it. Pass `action_mask=`."
            )

    def _acting_inputs(
        self, observations: Tree, action_mask: Tree, for_critics: bool = False
    ) -> Columns:
        columns = self.checked_inputs(observations, action_mask, for_critics=for_critics)
        if (space := self._builder.state_space) is not None:
            columns[GLOBAL_STATE] = np.zeros(
                (tree_length(columns["obs"]), *space.shape), np.float32
            )
        self._require_mask(action_mask)
        if (row := self._actor.first_blocked_row(columns)) is not None:
            raise ValueError(f"The `action_mask` of row {row} allows no action.")
        return columns

    def _state_inputs(
        self,
        serving: Serving,
        columns: Columns,
        state: State | None,
        action: Tree,
        reward: ArrayLike | None,
    ) -> Columns:
        count, initial = tree_length(columns["obs"]), serving.initial_state
        if is_first := state is None or not len(state):
            state = [np.zeros((count, *part.shape), np.float32) for part in initial]
        parts = [np.asarray(part, np.float32) for part in (() if state is None else state)]
        if (shapes := [part.shape for part in parts]) != (
            wanted := [(count, *p.shape) for p in initial]
        ):
            raise ValueError(f"The state has shapes {shapes}, but this batch needs {wanted}.")
        if action is not None and initial:
            layout = self._builder.actions
            parts = serving.with_prev_action(parts, layout.to_sample(layout.batch(action)))
        inputs: Columns = {"state": tuple(parts)} if parts else {}
        if serving.needs_prev_reward:
            if reward is None and not is_first and any(part.any() for part in parts):
                raise ValueError("This policy sees the last reward. Pass `prev_reward`.")
            inputs["prev_reward"] = np.zeros(count) if reward is None else reward_array(reward)
            _check_rows("prev_reward", inputs["prev_reward"], columns)
        return inputs

    def compute_actions(
        self,
        observations: Tree,
        state: State | None,
        explore: bool,
        action_mask: Tree,
        prev_actions: Tree,
        prev_rewards: ArrayLike | None,
        views: Columns,
    ) -> Actions:
        self._builder.require_built()
        layout = self._builder.actions
        # A sampler's arrays hold each label's place, and so must the actions that it gets back.
        if is_named := has_columns(observations):
            observations = self._by_names(observations)
            prev_actions = from_labels(layout, prev_actions)
        informs_critics = self._has_privileged_keys(observations)
        columns, actor = (
            self._acting_inputs(observations, action_mask, informs_critics),
            self._actor,
        )
        generator = self.generator if explore or explore is None else None
        if views:
            for name in views.keys() - self._policy.config["view_requirements"].keys():
                raise TypeError(f"`compute_actions` has no argument or view `{name}`.")
            memory = {f"state_in_{i}": np.asarray(part) for i, part in enumerate(state or ())}
            outputs = actor.act_now(columns | views | memory, generator)
            state_out = [outputs.pop(f"state_out_{i}") for i in range(self._builder.num_states)]
        else:
            serving = self.serving(True)
            columns |= self._state_inputs(serving, columns, state, prev_actions, prev_rewards)
            if generator is not None:
                columns["noise"] = actor.noise(generator, tree_length(columns["obs"]))
            outputs = actor.compiled("serve", serving.step, columns).run_live(columns)
            state_out = list(outputs.pop("state"))
        if not informs_critics or self._builder.state_space is not None:
            outputs.pop("vf_preds", None)
        outputs["sampled_actions"] = outputs.pop("actions")
        actions = layout.cast(outputs.pop("env_actions"))
        return as_labels(layout, actions) if is_named else actions, state_out, outputs

    def _has_privileged_keys(self, observations: Tree) -> bool:
        if not (keys := self._policy.config.get("privileged_keys")):
            return True
        first = observations if isinstance(observations, Mapping) else next(iter(observations), {})
        return isinstance(first, Mapping) and all(key in first for key in keys)

    def _ask_policy(self, observations: Tree, **offered: object) -> Actions:
        """A scripted policy's `compute_actions` need name only the arguments that it uses."""
        compute_actions = self._policy.compute_actions
        if self._actor.is_scripted:
            wanted = arguments.accepted_keywords(compute_actions, offered)
            offered = {name: offered[name] for name in wanted if offered[name] is not None}
        return compute_actions(observations, **offered)

    def from_input_dict(self, input_dict: Mapping[str, Tree], explore: bool) -> Actions:
        memory = [input_dict[f"state_in_{i}"] for i in range(len(self._actor.initial_memory()))]
        names = ["action_mask", *self._policy.config["view_requirements"]]
        given = {name: input_dict[name] for name in names if name in input_dict}
        return self._ask_policy(
            input_dict["obs"], state_batches=memory or None, explore=explore, **given
        )

    def single_action(
        self,
        observation: Tree,
        state: State | None,
        explore: bool,
        action_mask: Tree,
        prev_action: Tree,
        prev_reward: float | None,
    ) -> Actions:
        self._builder.require_built()
        layout, rows = self._builder.actions, self._by_names([observation])
        seen = (
            self._builder.observations if self._has_privileged_keys(rows) else self._builder.visible
        )
        if prev_action is not None and layout.has_labels:
            prev_action = tree_rows(from_labels(layout, tree_map(np.atleast_1d, prev_action)), 0)
        actions, state_out, extra = self._ask_policy(
            seen.stack(rows) if isinstance(rows, list) else seen.batch(rows),
            state_batches=None if state is None else [np.asarray(part)[None] for part in state],
            explore=explore,
            action_mask=None if action_mask is None else stack_masks([action_mask], layout),
            prev_action_batch=None if prev_action is None else layout.stack([prev_action]),
            prev_reward_batch=None if prev_reward is None else [prev_reward],
        )
        if self._actor.is_scripted:
            actions, extra = layout.batch(actions), tree_map(np.asarray, dict(extra or {}))
        action = as_labels(layout, layout.unstack(actions)[0])
        return action, [x[0] for x in state_out or ()], tree_rows(extra, 0)

    def _require_no_memory(self, remedy: str = _PREDICT_WITH_STATE) -> None:
        if self._builder.has_networks:
            serving = self.serving(False)
            has_memory = bool(serving.initial_state) or serving.needs_prev_reward
        else:
            has_memory = bool(self._actor.initial_memory())
        if has_memory:
            raise ValueError(
                f"This policy has memory, and needs its state from the previous step. {remedy}, "
                'with state="initial" at the first step of an episode.'
            )

    def predict(
        self,
        observations: Tree,
        action_mask: Tree,
        state: State | str | None,
        prev_reward: ArrayLike | None,
        batch_size: int | None,
        callbacks: object,
        verbose: object,
        outputs: object,
    ) -> Tree:
        wanted = None if outputs is None else self._actor.checked_outputs(outputs)
        if type(observations) is not np.ndarray:
            observations = self._by_names(observations)
        # A critic's memory should see the privileged keys at every step that has them.
        informs_critics = reads_critics(wanted) or (
            state is not None and self._has_privileged_keys(observations)
        )
        columns = self._acting_inputs(observations, action_mask, informs_critics)
        if state is None:
            self._require_no_memory()
        else:
            columns |= self._given_state(columns, state, prev_reward)
        size = (
            batch_size if batch_size is None else arguments.positive_count("batch_size", batch_size)
        )
        result, state_out = self._answer(columns, wanted, size, callbacks, verbose)
        if self._builder.actions.has_labels and "actions" in (wanted or ("actions",)):
            named = result if wanted else {"actions": result}
            named["actions"] = as_labels(self._builder.actions, named["actions"])
            result = named if wanted else named["actions"]
        return result if state is None else (result, list(state_out))

    def _by_names(self, observations: Tree) -> Tree:
        """Whatever does not go by names is left as it is."""
        self._builder.require_built()
        whole = self._builder.observations.space
        if (frame := as_frame(observations, whole)) is None:
            return observations
        is_whole = all(key in frame for key in self._policy.config.get("privileged_keys", ()))
        return observations_in(frame, whole if is_whole else self._builder.visible.space)

    def log_likelihoods(
        self,
        actions: Tree,
        observations: Tree,
        state: State | str | None,
        action_mask: Tree,
        prev_actions: Tree,
        prev_rewards: ArrayLike | None,
    ) -> np.ndarray:
        wanted, layout = self._actor.checked_outputs("action_logp"), self._builder.actions
        columns = self._acting_inputs(self._by_names(observations), action_mask)
        actions, prev_actions = from_labels(layout, actions), from_labels(layout, prev_actions)
        if state is None or not len(state):
            self._require_no_memory("Pass it as `state_batches`")
        else:
            columns |= self._given_state(columns, state, prev_rewards, prev_actions)
        columns["judged_actions"] = layout.to_sample(layout.batch(actions))
        _check_rows("actions", tree_leaves(columns["judged_actions"])[0], columns)
        log_probs = self._answer(columns, wanted)[0]["action_logp"]
        return np.where(log_probs < MASKED_LOGIT / 2, -np.inf, log_probs)

    def _answer(
        self,
        columns: Columns,
        wanted: Wanted,
        size: int | None = None,
        callbacks: object = None,
        verbose: object = 0,
    ) -> tuple[Tree, Tree]:
        count, row_bytes = tree_length(columns["obs"]), self._builder.observations.row_bytes
        size = size or max(1, min(_PREDICT_ROWS, _PREDICT_BYTES // row_bytes))
        if callbacks is None and 0 < count <= size:
            return self._greedy(columns, wanted)
        params = {"verbose": verbose, "epochs": 1, "steps": -(-count // size)}
        hooks = KerasHooks(flatten_callbacks(callbacks), self._policy, params)
        return self._in_parts(columns, wanted, size, hooks)

    def _given_state(
        self,
        columns: Columns,
        state: State | str,
        prev_reward: ArrayLike | None,
        prev_action: Tree = None,
    ) -> Columns:
        if isinstance(state, str):
            arguments.one_of("initial")("state", state)
            rows = np.zeros(tree_length(columns["obs"]), int)
            state = [np.asarray(part)[None][rows] for part in self._policy.get_initial_state()]
        if not self._actor.is_scripted:
            return self._state_inputs(self.serving(True), columns, state, prev_action, prev_reward)
        rewards = {} if prev_reward is None else {"prev_reward": reward_array(prev_reward)}
        return {"state": tuple(map(np.asarray, state)), **rewards}

    def _in_parts(self, columns: Columns, wanted: Wanted, size: int, hooks: KerasHooks) -> Tree:
        hooks.fire("on_predict_begin", {})
        parts = []
        for number, start in enumerate(range(0, tree_length(columns["obs"]), size)):
            hooks.fire("on_predict_batch_begin", number, {})
            parts.append(self._greedy(tree_rows(columns, slice(start, start + size)), wanted))
            hooks.fire("on_predict_batch_end", number, {"outputs": parts[-1][0]})
        hooks.fire("on_predict_end", {})
        if not parts:
            return self._without_rows(columns, wanted)
        return tree_map(lambda *leaves: np.concatenate(leaves), *parts)

    def _without_rows(self, columns: Columns, wanted: Wanted) -> Tree:
        if wanted in (None, ("actions",)):
            actions = self._builder.actions.zeros(0)
            return {"actions": actions} if wanted else actions, columns.get("state", ())
        return tree_rows(self._greedy(blank_rows(columns, 1), wanted), slice(0))

    def _greedy(self, columns: Columns, wanted: Wanted) -> tuple[Tree, tuple[np.ndarray, ...]]:
        layout = self._builder.actions
        if self._actor.is_scripted:
            actions, state, _ = self._ask_policy(
                columns["obs"],
                state_batches=list(columns.get("state", ())) or None,
                explore=False,
                action_mask=columns.get("action_mask"),
                prev_reward_batch=columns.get("prev_reward"),
            )
            kept = tuple(map(np.asarray, state or ()))[: len(columns.get("state", ()))]
            actions = layout.batch(actions)
            _check_rows("compute_actions", tree_leaves(actions)[0], columns)
            return {"actions": actions} if wanted else actions, kept
        # The state is that of `compute_actions`, which includes a critic's own memory.
        serving = self.serving(with_critic="state" in columns)
        answer = functools.partial(serving.answer, wanted=wanted)
        result, kept = self._actor.compiled(("predict", wanted), answer, columns).run_live(columns)
        if wanted is None:
            return layout.cast(result), kept
        if "actions" in result:
            result["actions"] = layout.cast(result["actions"])
        return {name: result[name] for name in wanted}, kept

    def greedy_tensors(self, observations: Tree, action_mask: tf.Tensor | None) -> Tree:
        self._builder.require_built()
        if has_columns(observations) and has_names(self._builder.observations.space):
            raise TypeError("Calling a policy takes tensors. Pass a table to `predict`.")
        self._require_mask(action_mask)
        self._require_no_memory()
        columns = {"obs": observations} | (
            {} if action_mask is None else {"action_mask": action_mask}
        )
        return self._actor.outputs(columns, "greedy", with_extras=False)["env_actions"]


def _check_rows(name: str, values: np.ndarray, columns: Columns) -> None:
    if len(values) != tree_length(columns["obs"]):
        raise ValueError(
            f"`{name}` has {len(values)} rows for {tree_length(columns['obs'])} observations."
        )

"""The actor: a policy's act function, run wherever that is fastest."""

import contextlib
import functools
import threading
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence

import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.compiled import Compiled
from kerasrl_cb.compute.tracing import TRACING_LOCK
from kerasrl_cb.envs.tensor_dynamics import Dynamics, Position
from kerasrl_cb.networks.distributions import as_sampled, env_actions
from kerasrl_cb.networks.exploration import uniform_actions
from kerasrl_cb.sampling.fragments import Fragment
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.sampling.readings import OUTPUTS, ValueReader, checked_outputs, read
from kerasrl_cb.spaces.masks import first_empty_mask, flat_mask
from kerasrl_cb.utils.arguments import accepted_keywords
from kerasrl_cb.utils.derived import Derived
from kerasrl_cb.utils.overrides import is_stock
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length, tree_like, tree_map

Columns = dict[str, Tree]


class _Round(threading.local):
    mode = "sample"
    # The sampler's, while it asks a scripted policy.
    generator: np.random.Generator | None = None


class Actor:
    """Gives the columns of acting: `actions`, `env_actions`, `action_logp`, state and so on."""

    def __init__(
        self, policy: ActingModel, derived: Derived, has_critic: bool, read_values: ValueReader
    ) -> None:
        self._policy, self._builder = policy, policy.builder
        self.has_critic, self._read_values = has_critic, read_values
        self._offered: dict[None, tuple[str, ...]] = derived.new_table()
        self.functions: dict[Hashable, Compiled] = derived.new_table()
        self._fragments: dict[Hashable, Fragment] = derived.new_table()
        self._round = _Round()
        self._asks_policy = self.is_scripted

    @property
    def is_scripted(self) -> bool:
        return not is_stock(self._policy.compute_actions)

    @property
    def sampler_generator(self) -> np.random.Generator | None:
        return self._round.generator

    @property
    def needs_info_mask(self) -> bool:
        """Whether the policy was trained with masks from `info`, and so must be given them."""
        return self._policy.run_state.has_seen_info_mask and not self._builder.observations.has_mask

    def initial_memory(self) -> list[np.ndarray]:
        """The recurrent state at an episode's start: the LSTMs', or a script's own."""
        if self._builder.has_networks:
            return self._builder.initial_memory()
        return [np.asarray(state) for state in self._policy.get_initial_state()]

    def checked_outputs(self, outputs: object) -> tuple[str, ...]:
        """The names in a user's `outputs`, if this policy has them all."""
        if not self._offered:
            self._builder.require_built()
            names: list[str] = []
            if not self.is_scripted:
                with TRACING_LOCK:
                    example = self._builder.example_columns()
                    names = list(self.outputs(example, "greedy", False, OUTPUTS)["readings"])
            self._offered[None] = ("actions", *names)
        return checked_outputs(outputs, self._offered[None], type(self._policy).__name__)

    def outputs(
        self,
        columns: Mapping[str, tf.Tensor],
        mode: str,
        with_extras: bool = True,
        wanted: Sequence[str] = (),
    ) -> Columns:
        """What every runner traces. `mode` is "greedy", "sample" or "uniform".

        The `wanted` outputs come as `readings`, of the column `judged_actions` if there is one.
        """
        inputs, layout = self._builder.as_inputs(columns), self._builder.actions
        distribution = self._policy.action_distribution(inputs)
        if mode == "uniform":
            actions, log_prob = uniform_actions(layout, inputs["noise"])
        elif mode == "sample":
            actions = distribution.sample(inputs["noise"])
            log_prob = distribution.log_prob(actions) if with_extras else None
        else:
            actions, log_prob = distribution.mode(), tf.zeros_like(distribution.parameters[:, 0])
        outputs = {"actions": actions, "env_actions": env_actions(layout, actions)}
        if with_extras:
            outputs |= {"action_logp": log_prob, "action_dist_inputs": distribution.parameters}
            outputs |= self._policy.extra_action_outputs(inputs)
            self._builder.advance_memories(inputs)
        if wanted:
            taken = actions if mode == "sample" else as_sampled(layout, outputs["env_actions"])
            judged = inputs.get("judged_actions", taken)
            outputs["readings"] = read(wanted, inputs, distribution, judged, self._read_values)
        return outputs | inputs.state_out

    def compiled(
        self, name: Hashable, function: Callable[[Columns], Tree], columns: Columns
    ) -> Compiled:
        """`function`, traced once per `name` and set of columns."""
        key, policy = (name, *columns), self._policy
        if (known := self.functions.get(key)) is None:
            example = self._builder.in_model_dtypes(columns)
            known = Compiled(function, example, policy.variables, eager=policy.run_eagerly)
            self.functions[key] = known
        return known

    def _acting(self, mode: str, columns: Columns) -> Compiled:
        known = self.functions.get((mode, *columns))
        return known or self.compiled(mode, functools.partial(self.outputs, mode=mode), columns)

    def fragment(
        self,
        inputs: Columns,
        dynamics: Dynamics,
        position: Position,
        length: int,
        *,
        explore: bool,
        in_evaluation: bool,
    ) -> Fragment | None:
        """This round's way of acting, compiled with the env, if that can and may be done."""
        policy, mode = self._policy, self._round.mode if explore else "greedy"
        if self._asks_policy or policy.run_eagerly or not policy.learner.jit:
            return None
        known = self._fragments.get(key := (mode, in_evaluation))
        if known is None or known.dynamics.content != dynamics.content or known.capacity < length:
            noise = np.zeros((len(position.steps), self._builder.noise_size), np.float32)
            example = self._builder.in_model_dtypes(inputs | {"noise": noise})
            memory = {f"state_in_{i}": state for i, state in enumerate(self.initial_memory())}
            act = functools.partial(self.outputs, mode=mode)
            known = Fragment(act, example, memory, dynamics, position, length)
            self._fragments[key] = known
        return known if known.is_usable else None

    def begin_round(self, *, is_trained: bool = False) -> None:
        """Copies of the weights are good for one round only."""
        self._asks_policy = self.is_scripted
        is_uniform = is_trained and self._policy.learner.experience.is_warming_up
        self._round.mode = "uniform" if is_uniform else "sample"
        for compiled in tuple(self.functions.values()):
            compiled.mark_stale()

    def noise(self, generator: np.random.Generator, count: int) -> np.ndarray:
        return generator.random((count, self._builder.noise_size), np.float32)

    def noise_for(self, inputs: Columns, generator: np.random.Generator) -> np.ndarray:
        """The noise in `inputs`, or else a new draw."""
        if "noise" in inputs:
            return inputs["noise"]
        return self.noise(generator, tree_length(inputs["obs"]))

    def act(
        self, inputs: Columns, generator: np.random.Generator, *, explore: bool, steady: bool
    ) -> Columns:
        """For use between `begin_round` and the next change of weights.

        It draws the noise for exploring, unless `inputs` has some.
        """
        if self._asks_policy:
            return self._ask_policy(inputs, generator, explore)
        if explore and "noise" not in inputs:
            inputs = {**inputs, "noise": self.noise(generator, tree_length(inputs["obs"]))}
        outputs = self._acting(self._round.mode if explore else "greedy", inputs).run_in_round(
            inputs, steady
        )
        outputs["env_actions"] = self._builder.actions.cast(outputs["env_actions"])
        return outputs

    def values(self, inputs: Columns, *, steady: bool) -> np.ndarray:
        """`vf_preds` by the same route as `act`, without drawing from any stream."""
        noise = np.zeros((tree_length(inputs["obs"]), self._builder.noise_size), np.float32)
        inputs = {**inputs, "noise": noise}
        return self._acting("sample", inputs).run_in_round(inputs, steady)["vf_preds"]

    def act_now(self, inputs: Columns, generator: np.random.Generator | None = None) -> Columns:
        """On the live weights; greedy without a generator."""
        if generator is not None:
            inputs = {**inputs, "noise": self.noise(generator, tree_length(inputs["obs"]))}
        return self._acting("sample" if generator else "greedy", inputs).run_live(inputs)

    def first_blocked_row(self, inputs: Columns, rows: np.ndarray | None = None) -> int | None:
        """The position, among `rows`, of an agent whose masks allow it nothing."""
        if (mask := inputs.get("action_mask")) is not None:
            self._builder.require_same_mask_order()
        if self._builder.observations.has_mask:
            observed = flat_mask(inputs["obs"]["action_mask"], self._builder.actions)
            mask = observed if mask is None else mask & observed
        if mask is None:
            return None
        return first_empty_mask(mask if rows is None else mask[rows], self._builder.actions)

    @functools.cached_property
    def _scripted_keywords(self) -> list[str]:
        offered = [
            "state_batches",
            "explore",
            "action_mask",
            *self._policy.config["view_requirements"],
        ]
        return accepted_keywords(self._policy.compute_actions, offered)

    @contextlib.contextmanager
    def _drawing_from(self, generator: np.random.Generator) -> Iterator[None]:
        self._round.generator = generator
        try:
            yield
        finally:
            self._round.generator = None

    def _ask_policy(
        self, inputs: Columns, generator: np.random.Generator, explore: bool
    ) -> Columns:
        given = tree_map(np.copy, inputs)
        memory = [given[name] for name in given if name.startswith("state_in_")]
        given |= {"state_batches": memory or None, "explore": explore}
        with self._drawing_from(generator):
            result = self._policy.compute_actions(
                given["obs"],
                **{name: given[name] for name in self._scripted_keywords if name in given},
            )
        if not (isinstance(result, tuple) and len(result) == 3):
            raise TypeError("`compute_actions` must return (actions, state_out, extra).")
        env_actions = self._builder.actions.batch(result[0])
        if tree_length(env_actions) != tree_length(given["obs"]):
            raise ValueError("`compute_actions` must return one action per observation.")
        extra = tree_map(np.asarray, dict(result[2] or {}))
        sampled = extra.pop("sampled_actions", None)
        if sampled is None:
            sampled = self._builder.actions.to_sample(env_actions)
        state = {
            f"state_out_{i}": np.asarray(s) for i, s in enumerate((result[1] or [])[: len(memory)])
        }
        return {
            **extra,
            **state,
            "actions": tree_like(env_actions, tree_leaves(sampled)),
            "env_actions": env_actions,
        }

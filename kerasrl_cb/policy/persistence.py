"""`PolicyPersistence`: one policy as Keras's config, as a state, and as part of a checkpoint."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING, cast

import keras
import numpy as np
from gymnasium.spaces import Box

from kerasrl_cb.compute.private_keras import building_at_once, set_own_trainable
from kerasrl_cb.compute.private_tensorflow import read_scalar
from kerasrl_cb.learning import slots
from kerasrl_cb.learning.coefficients import shortest_decimal
from kerasrl_cb.learning.experience import Commit
from kerasrl_cb.learning.optimizers import FusedAdam
from kerasrl_cb.networks.freezing import Flags, Trainability
from kerasrl_cb.networks.network import refresh_normalization
from kerasrl_cb.policy import construction, format_1, resuming
from kerasrl_cb.policy.blueprint import blueprint_of
from kerasrl_cb.policy.configurer import Configurer
from kerasrl_cb.policy.descriptions import (
    check_defaults_fit,
    check_names_fit,
    named_spaces,
    shaping_settings,
)
from kerasrl_cb.policy.settings import declared_settings, settings_from_json, settings_to_json
from kerasrl_cb.spaces.serialization import space_from_json, space_to_json
from kerasrl_cb.utils.archive import FORMAT_VERSION, Json, check_format_version
from kerasrl_cb.utils.arguments import non_negative
from kerasrl_cb.utils.derived import Derived

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy


class PolicyPersistence:
    """A `stage_` method checks, and returns the function that then applies."""

    def __init__(self, policy: "Policy", configurer: Configurer, derived: Derived) -> None:
        self._policy, self._configurer, self._derived = policy, configurer, derived
        self._saved_flags: Flags | None = None
        self._is_from_format_1 = self._has_files_settings = False
        self._loaded_under: Json | None = None

    def get_config(self) -> dict[str, object]:
        policy = self._policy
        policy.learner.refresh()
        recipe = construction.recipe_of(policy)
        return {
            "format_version": FORMAT_VERSION,
            "name": policy.name,
            "trainable": policy.trainable,
            "trainable_flags": list(Trainability(policy).read()) if policy.built else None,
            "given_settings": list(recipe.given),
            **{k: keras.saving.serialize_keras_object(v) for k, v in recipe.own_arguments.items()},
            **settings_to_json(recipe.settings),
        }

    @staticmethod
    def from_config[Member: "Policy"](
        kind: type[Member], saved: Json, custom_objects: Json | None
    ) -> Member:
        config = dict(saved)
        version = config.pop("format_version", FORMAT_VERSION)
        check_format_version(version, "The saved policy")
        trainable, flags = config.pop("trainable", True), config.pop("trainable_flags", None)
        given, declared = config.pop("given_settings", None), declared_settings(kind)
        names = config.keys() & {*declared, *construction.KERAS_ARGUMENTS}
        with keras.saving.custom_object_scope(dict(custom_objects or {})), building_at_once():
            settings = settings_from_json({name: config.pop(name) for name in names})
            own = {
                k: v if isinstance(v, str) else keras.saving.deserialize_keras_object(v)
                for k, v in config.items()
            }
            if version == 1:
                settings["channels_first"] = True
            settings = format_1.later_settings(kind, version) | settings
            policy = construction.make(kind, construction.Recipe(settings, given or (), own))
        persistence = policy.persistence
        if given is None:
            defaults = format_1.defaults(policy).items()
            known = {name: value for name, value in defaults if name in declared}
            policy.config.given = set(persistence._configurer.differing(known))
        set_own_trainable(policy, trainable)
        persistence._saved_flags, persistence._is_from_format_1 = (
            flags and Flags(*flags),
            version == 1,
        )
        persistence._has_files_settings = True
        if policy.built:
            persistence.apply_saved_freezing()
        return policy

    def apply_saved_freezing(self) -> None:
        flags, self._saved_flags = self._saved_flags, None
        if flags and len(flags.weights) == len(self._policy.weights):
            Trainability(self._policy).write(flags)
            self._policy.builder.keep_freezing()

    def get_spaces(self) -> dict[str, object] | None:
        if not self._policy.built:
            return None
        builder = self._policy.builder
        state = {"state_space": space_to_json(builder.state_space)} if builder.state_space else {}
        return {"spaces": list(map(space_to_json, builder.spaces)), **state}

    def set_spaces(self, saved: Json | None) -> None:
        if saved:
            if "state_space" in saved:
                space = cast(Box, space_from_json(saved["state_space"]))
                self._policy.builder.meet_state(space, "the saved policy")
            observed, acted = map(space_from_json, saved["spaces"])
            self._policy.builder.adapt_to(observed, acted, "The saved policy")

    def get_compile_config(self) -> dict[str, object]:
        policy = self._policy
        return {
            "optimizer": keras.saving.serialize_keras_object(policy.optimizer),
            "decay_exclusions": slots.get_decay_exclusions(policy.optimizer, policy.weights),
            "run_eagerly": policy.run_eagerly,
            "jit_compile": policy.learner.jit,
        }

    def compile_from_config(self, saved: Json) -> None:
        policy = self._policy
        optimizer = keras.saving.deserialize_keras_object(saved["optimizer"])
        slots.set_decay_exclusions(optimizer, policy.weights, saved.get("decay_exclusions", ()))
        self.take_optimizer(optimizer)
        policy.compile(run_eagerly=saved["run_eagerly"], jit_compile=saved["jit_compile"])
        if self._is_from_format_1 and not isinstance(slots.with_inner(optimizer)[-1], FusedAdam):
            self._configurer.take_rate_from_optimizer()

    def take_optimizer(self, optimizer: keras.optimizers.Optimizer) -> None:
        """One that goes with the settings as they are, though its rate may have adapted."""
        with self._configurer.replacing_optimizer():
            self._policy.optimizer = optimizer

    def get_facts(self) -> dict[str, object]:
        """What goes beside the weights, wherever they are saved."""
        learner = self._policy.learner
        learner.refresh()
        return {
            "optimized": learner.optimized,
            "coefficient_settings": learner.coefficients.settings(),
            "shaping_settings": shaping_settings(self._policy),
            "named_spaces": named_spaces(self._policy),
            **learner.average.get_state(),
        }

    def check_facts(self, facts: Json) -> None:
        is_own_file, self._has_files_settings = self._has_files_settings, False
        if not is_own_file:
            check_defaults_fit(self._policy, facts.get("shaping_settings"))
            check_names_fit(self._policy, facts.get("named_spaces", {}))

    def take_facts(self, facts: Json) -> None:
        """While Keras loads a file, before it comes to the optimizer."""
        policy = self._policy
        policy.learner.average.set_state(facts)
        if "optimized" in facts:
            self._loaded_under = facts["coefficient_settings"]
            policy.learner.optimize(facts["optimized"])
        else:
            format_1.check_inputs_are_alike(policy)
            format_1.expect_layer_names(policy, is_format_1=True)
            self._loaded_under = format_1.coefficient_settings(policy)
            if policy.built and policy.learner.can_learn:
                vars(policy.optimizer)["load_own_variables"] = self._load_optimizer_of_format_1

    def _load_optimizer_of_format_1(self, store: Mapping[str, np.ndarray]) -> None:
        policy, optimizer = self._policy, self._policy.optimizer
        del vars(optimizer)["load_own_variables"]
        values = [np.asarray(store[str(place)]) for place in range(len(store.keys()))]
        is_own_file, self._is_from_format_1 = self._is_from_format_1, False
        if guess := format_1.guess_optimized(policy, [value.shape for value in values]):
            policy.learner.optimize(guess[0])
            for layer in guess[1] if is_own_file else ():
                layer.trainable = False
        if guess or not is_own_file:
            optimizer.load_own_variables(store)
            return
        # The moments cannot be told apart, but the step count and the rate come first.
        for variable, value in zip(optimizer.variables[:2], values, strict=False):
            if not (variable.shape or value.shape):
                variable.assign(value)

    def optimizer_shapes(self, optimized: Sequence[int]) -> format_1.Shapes:
        """Of the optimizer's variables, if it were for these weights."""
        learner, optimizer = self._policy.learner, self._policy.optimizer
        if list(optimized) == (current := learner.optimized):
            return [tuple(variable.shape) for variable in optimizer.variables]
        values = [variable.numpy() for variable in optimizer.variables]
        try:
            learner.optimize(optimized)
            return [tuple(variable.shape) for variable in optimizer.variables]
        finally:
            learner.optimize(current)
            for variable, value in zip(optimizer.variables, values, strict=True):
                variable.assign(value)

    @contextlib.contextmanager
    def loading(self, coefficient_settings: Json | None = None) -> Iterator[None]:
        """Around any setting of weights from outside, so that `config` stays true."""
        policy, self._loaded_under = self._policy, coefficient_settings
        own = policy.learner.coefficients.values()
        policy.learner.average.forget()
        try:
            yield
        finally:
            vars(policy.optimizer).pop("load_own_variables", None)
            format_1.expect_layer_names(policy, is_format_1=False)
        policy.learner.coefficients.reconcile(own, self._loaded_under)
        self.refresh_constants()

    def refresh_constants(self) -> None:
        """After weights were set. Traces hold those of a `Normalization` layer as constants."""
        if refresh_normalization(self._policy):
            self._derived.clear()

    def _layer_seeds(self) -> list[keras.Variable]:
        weights = set(map(id, self._policy.weights))
        return [variable for variable in self._policy.variables if id(variable) not in weights]

    def get_state(self) -> dict[str, object]:
        policy = self._policy
        policy.builder.require_built()
        adapted = policy.learner.coefficients.adapted()
        return {
            "format_version": FORMAT_VERSION,
            "algorithm": type(policy).__name__,
            "build_config": self.get_spaces(),
            **self.get_facts(),
            "weights": list(policy.get_weights()),
            "layer_seeds": [variable.numpy() for variable in self._layer_seeds()],
            "optimizer_variables": [variable.numpy() for variable in policy.optimizer.variables],
            "runtime": policy.run_state.get_state(),
            "global_timestep": policy.timestep,
            **{key: shortest_decimal(read_scalar(variable)) for key, variable in adapted.items()},
        }

    def _optimized_in(self, state: Json) -> Sequence[int] | None:
        """The weights that the state's optimizer was for; None if this one cannot take it."""
        shapes = list(map(np.shape, state["optimizer_variables"]))
        if "optimized" in state:
            return (
                state["optimized"] if self.optimizer_shapes(state["optimized"]) == shapes else None
            )
        guess = format_1.guess_optimized(self._policy, shapes)
        return guess[0] if guess else None

    def stage_state(self, state: Json) -> Commit:
        policy = self._policy
        version = state.get("format_version", FORMAT_VERSION)
        check_format_version(version, "The state")
        self.set_spaces(state.get("build_config"))
        policy.builder.require_built()
        policy.learner.refresh()
        if version == 1:
            format_1.check_inputs_are_alike(policy)
        if "format_version" in state:
            check_defaults_fit(policy, state.get("shaping_settings"))

        def mismatch(what: str) -> ValueError:
            return ValueError(
                f"The saved {what} of a {state.get('algorithm', 'policy')} do not match this "
                f"{type(policy).__name__}'s. Make it with the same settings, encoder and optimizer."
            )

        pairs: list[tuple[keras.Variable, object]] = []
        for name, variables in (("weights", policy.weights), ("layer_seeds", self._layer_seeds())):
            if name == "weights" or name in state:
                if list(map(np.shape, state[name])) != [tuple(v.shape) for v in variables]:
                    raise mismatch(name.replace("_", " "))
                pairs += zip(variables, state[name], strict=True)
        optimized = None
        if "optimizer_variables" in state and (optimized := self._optimized_in(state)) is None:
            raise mismatch("optimizer variables")
        adapted = policy.learner.coefficients.adapted()
        pairs += [(v, non_negative(key, state[key])) for key, v in adapted.items() if key in state]
        assumed = format_1.coefficient_settings(policy) if version == 1 else None

        def commit() -> None:
            with self.loading(state.get("coefficient_settings", assumed)):
                if optimized is not None:
                    policy.learner.optimize(optimized)
                    values = state["optimizer_variables"]
                    pairs.extend(zip(policy.optimizer.variables, values, strict=True))
                for variable, value in pairs:
                    variable.assign(value)
                policy.learner.coefficients.restart_adapted(adapted.keys() - state.keys())
                if "runtime" in state:
                    policy.run_state.set_state(state["runtime"])
                policy.learner.average.set_state(state)
                clocks = policy.run_state.clocks
                clocks.timestep = int(state.get("global_timestep", clocks.timestep))

        return commit

    def take_settings(self, settings: Json) -> None:
        """A checkpoint's or the driver's. If the networks depend on them, they are made anew."""
        policy, changed = self._policy, self._configurer.differing(settings)
        if not changed.keys() & self._configurer.fixed():
            self._configurer.apply(changed)
            return
        recipe, spaces, earlier = construction.recipe_of(policy), self.get_spaces(), policy.config
        optimizer, run_state = slots.copy_optimizer(policy.optimizer), policy.run_state
        how = {"run_eagerly": policy.run_eagerly, "jit_compile": policy.learner.jit}
        settings = {**recipe.settings, **changed, "name": policy.name}
        construction.make_again(policy, recipe._replace(settings=settings))
        policy.config.change(earlier.changes | changed)
        policy.run_state.is_replica = run_state.is_replica
        policy.persistence.take_optimizer(optimizer)
        policy.compile(**how)  # type: ignore[arg-type]
        policy.learner.coefficients.follow_settings(changed)
        policy.persistence.set_spaces(spaces)

    def outline(self) -> Json:
        return resuming.outline(self._policy)

    def get_run_state(self) -> Json:
        return resuming.get_run_state(self._policy)

    def stage_run_state(self, state: Json, first: Json, rate_has_adapted: bool) -> Commit:
        return resuming.stage_run_state(self._policy, state, first, rate_has_adapted)

    def blueprint(self) -> Callable[[], "Policy"]:
        return blueprint_of(self._policy)

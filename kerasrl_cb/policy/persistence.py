"""The part of `Policy` that says what is saved, and takes it back."""

import contextvars
import inspect
from collections.abc import Callable, Mapping
from typing import Any, Self

import keras
import numpy as np

from kerasrl_cb.policy.runtime import PolicyPart
from kerasrl_cb.policy.settings import (
    Config,
    declared_settings,
    settings_from_json,
    settings_to_json,
)
from kerasrl_cb.spaces.serialization import space_from_json, space_to_json
from kerasrl_cb.utils.archive import FORMAT_VERSION, check_format_version

KERAS_ARGUMENTS = ("name", "dtype", "trainable")
# A subclass's constructor may fix some settings and hide others, so saved ones go around it.
_saved_settings: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar(
    "saved_settings", default=None
)


def take_saved_settings() -> dict[str, Any]:
    """Those of the policy being loaded, once: a policy that it makes in turn is a new one."""
    settings = _saved_settings.get() or {}
    _saved_settings.set(None)
    return settings


class Persistence(PolicyPart):
    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy = super().__new__(cls, *args, **kwargs)
        signature = inspect.signature(cls.__init__)
        try:
            given = signature.bind(policy, *args, **kwargs).arguments
        except TypeError:
            given = {}
        named = [
            n
            for n, p in signature.parameters.items()
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        ]
        own = {name: given[name] for name in named[1:] if name in given}
        vars(policy)["_constructor_arguments"] = Config(own)
        return policy

    @property
    def own_arguments(self) -> Mapping[str, Any]:
        """What a subclass's constructor was given, besides settings."""
        given = self._constructor_arguments
        return Config({k: v for k, v in given.items() if k not in (*self.config, *KERAS_ARGUMENTS)})

    def get_config(self) -> dict[str, Any]:
        own = self.own_arguments
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "dtype": self.dtype_policy.name,
            **{name: keras.saving.serialize_keras_object(value) for name, value in own.items()},
            **settings_to_json(self.config),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        check_format_version(config.pop("format_version", FORMAT_VERSION), "The saved policy")
        names = config.keys() & {*declared_settings(cls), *KERAS_ARGUMENTS}
        with keras.saving.custom_object_scope(custom_objects or {}):
            settings = settings_from_json({name: config.pop(name) for name in names})
            own = {
                k: v if isinstance(v, str) else keras.saving.deserialize_keras_object(v)
                for k, v in config.items()
            }
        return cls.with_settings(settings, own)

    @classmethod
    def with_settings(cls, settings: dict[str, Any], own_arguments: Mapping[str, Any]) -> Self:
        """A policy with exactly these settings, whatever its constructor would pass on."""
        named = inspect.signature(cls.__init__).parameters
        token = _saved_settings.set(settings)
        try:
            return cls(
                **own_arguments,
                **{name: value for name, value in settings.items() if name in named},
            )
        finally:
            _saved_settings.reset(token)

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        return {"spaces": [space_to_json(self.observation_space), space_to_json(self.action_space)]}

    def build_from_config(self, config: Mapping[str, Any] | None) -> None:
        if config:
            observed, acted = map(space_from_json, config["spaces"])
            self.adapt_to(observed, acted, "The saved policy")

    def get_state(self) -> dict[str, Any]:
        """Weights, optimizer state, counters and random streams, as arrays and plain values."""
        self.require_built()
        return {
            "format_version": FORMAT_VERSION,
            "algorithm": type(self).__name__,
            "build_config": self.get_build_config(),
            "weights": self.get_weights(),
            "layer_seeds": [variable.numpy() for variable in self._layer_seeds()],
            "optimizer_variables": [variable.numpy() for variable in self.optimizer.variables],
            "runtime": self._runtime.get_state(),
            "global_timestep": self.timestep,
        }

    def _layer_seeds(self) -> list[keras.Variable]:
        weights = {id(weight) for weight in self.weights}
        return [variable for variable in self.variables if id(variable) not in weights]

    def stage_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Checks a state, and returns the function that applies it."""
        check_format_version(state.get("format_version", FORMAT_VERSION), "The state")
        self.build_from_config(state.get("build_config"))
        self.require_built()
        groups = {"weights": self.weights, "layer_seeds": self._layer_seeds()}
        groups["optimizer_variables"] = self.optimizer.variables
        pairs: list[tuple[Any, Any]] = []
        for name, variables in groups.items():
            if name != "weights" and name not in state:
                continue
            if [np.shape(value) for value in state[name]] != [tuple(v.shape) for v in variables]:
                raise ValueError(
                    f"The saved {name.replace('_', ' ')} of a {state.get('algorithm', 'policy')} "
                    f"do not match this {type(self).__name__}'s. Make it with the same settings, "
                    "encoder and optimizer."
                )
            pairs += zip(variables, state[name], strict=True)

        def apply() -> None:
            for variable, value in pairs:
                variable.assign(value)
            self.drop_stale_copies()
            if "runtime" in state:
                self._runtime.set_state(state["runtime"])
            self.counters["timestep"] = int(state.get("global_timestep", self.timestep))

        return apply

    def get_run_state(self) -> dict[str, Any]:
        replay = self.replay_buffer.get_state() if self.off_policy else None
        return {"policy": self.get_state(), "replay": replay}

    def stage_run_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        saved = state["policy"]["algorithm"] if "policy" in state else "MultiAgentPolicy"
        if saved != type(self).__name__:
            raise ValueError(
                f"The checkpoint is of a {saved}, but this is a {type(self).__name__}."
            )
        apply_policy = self.stage_state(state["policy"])
        replay = self.new_replay_buffer() if self.off_policy else None
        if replay is not None:
            replay.set_state(state["replay"])

        def apply() -> None:
            apply_policy()
            self._runtime.replay = replay

        return apply

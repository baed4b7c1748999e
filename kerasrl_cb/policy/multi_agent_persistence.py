"""The part of `MultiAgentPolicy` that saves and restores its policies."""

from collections.abc import Callable, Mapping
from typing import Any, Self

import keras

from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.policy.mapping import AgentMapping
from kerasrl_cb.policy.runtime import PolicyPart
from kerasrl_cb.utils.archive import FORMAT_VERSION, check_format_version


class MultiAgentPersistence(PolicyPart):
    def get_config(self) -> dict[str, Any]:
        policies = [
            [key, keras.saving.serialize_keras_object(p)] for key, p in self.policy_map.items()
        ]
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "seed": self.config["seed"],
            "policies": policies,
            "mapping": self._members.mapping.to_json(),
            "policies_to_train": self._members.to_train,
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        check_format_version(config["format_version"], "The saved policy")
        policies = {
            k: keras.saving.deserialize_keras_object(p, custom_objects)
            for k, p in config["policies"]
        }
        model = cls(policies, **{key: config[key] for key in ("name", "seed", "policies_to_train")})
        model._members.mapping = AgentMapping.from_json(config["mapping"])
        return model

    def get_state(self) -> dict[str, Any]:
        states = {
            key: policy.get_state() for key, policy in self.policy_map.items() if policy.built
        }
        return {"policies": states, "runtime": self._runtime.get_state()}

    def stage_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        steps = [self.get_policy(key).stage_state(own) for key, own in state["policies"].items()]
        return lambda: self._apply(steps, state["runtime"])

    def _apply(self, steps: list[Callable[[], None]], runtime: dict[str, Any]) -> None:
        for step in steps:
            step()
        self._runtime.set_state(runtime)
        self.built = any(member.built for member in self.members)

    def get_run_state(self) -> dict[str, Any]:
        states = {
            key: policy.get_run_state() for key, policy in self.policy_map.items() if policy.built
        }
        return {
            "config": self.get_config(),
            "policies": states,
            "runtime": self._runtime.get_state(),
        }

    def stage_run_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Policies that were added in mid-run come back from their saved settings."""
        if "policies" not in state:
            raise ValueError("The checkpoint is of a lone policy, but this is a MultiAgentPolicy.")
        config = state["config"]
        classes = {type(layer).__name__: type(layer) for layer in all_layers(self)}
        added = {
            key: keras.saving.deserialize_keras_object(saved, classes)
            for key, saved in config["policies"]
            if key not in self.policy_map
        }
        steps = [
            (self.policy_map | added)[key].stage_run_state(own)
            for key, own in state["policies"].items()
        ]

        def apply() -> None:
            for key, policy in added.items():
                policy.prepare_run(samples=False)
                self.enrol(key, policy)
            self._apply(steps, state["runtime"])
            self._members.to_train = config["policies_to_train"]
            if not (mapping := AgentMapping.from_json(config["mapping"])).is_missing:
                self._members.mapping = mapping

        return apply

"""Copies of a model on remote workers: how they are made, and kept up to date."""

import functools
import pickle
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.compute.private_tensorflow import VariableReader, write_variable
from kerasrl_cb.policy.runtime import PolicyPart

Pack = Callable[[Any, str], bytes]


def _rebuild_policy(
    cls: Any, settings: dict[str, Any], own: Mapping[str, Any], classes: Any, run_eagerly: bool
) -> Any:
    if settings["encoder"] is not None:
        # This comes from the driver's own memory, not from a file, so it may hold code.
        settings["encoder"] = keras.saving.deserialize_keras_object(
            settings["encoder"], classes, safe_mode=False
        )
    policy = cls.with_settings(settings, own)
    policy.run_eagerly = run_eagerly
    return policy


def policy_blueprint(policy: Any) -> Callable[[], Any]:
    """A function that makes a policy like this one, in a process that may not know its classes."""
    settings = {**policy.config, "dtype": policy.dtype_policy.name}
    classes: dict[str, type] = {}
    if (encoder := settings["encoder"]) is not None:
        settings["encoder"] = keras.saving.serialize_keras_object(encoder)
        for layer in all_layers(encoder):
            classes |= dict.fromkeys(
                (type(layer).__name__, keras.saving.get_registered_name(type(layer))), type(layer)
            )
        classes = {
            name: cls for name, cls in classes.items() if not cls.__module__.startswith("keras.")
        }
    arguments = (type(policy), settings, policy.own_arguments, classes, policy.run_eagerly)
    return functools.partial(_rebuild_policy, *arguments)


class Replicated(PolicyPart):
    """The part of `Policy` and `MultiAgentPolicy` that Ray workers use."""

    built: bool

    def replica_update(self, pack: Pack) -> dict[str, Any]:
        """Everything that acting depends on, and that may have changed."""
        update = {"timestep": self.timestep, "policies": {}}
        for key, policy in self.policy_map.items():
            compiled = policy._runtime.compiled
            if "blueprint" not in compiled:
                compiled["blueprint"] = pack(policy_blueprint(policy), f"The policy {key!r}")
            # Ray copies these as it stores them.
            weights = (
                VariableReader([weight.value for weight in policy.weights])()
                if policy.built
                else None
            )
            update["policies"][key] = (
                compiled["blueprint"],
                policy.replica_facts(),
                dict(policy.counters),
                weights,
            )
        if self.maps_agents:
            update["mapping"] = pack(
                (self.policy_mapping_fn, self.policies_to_train), "`policy_mapping_fn`"
            )
        return update

    def follow_update(self, update: Mapping[str, Any]) -> None:
        self.counters["timestep"] = update["timestep"]
        for key, (blueprint, facts, counters, weights) in update["policies"].items():
            if key not in self.policy_map:
                self.enrol(key, pickle.loads(blueprint)())
            policy = self.policy_map[key]
            policy.learn_facts(facts)
            policy.counters.update(counters)
            for variable, value in zip(policy.weights, weights, strict=True) if weights else ():
                write_variable(variable, value)
            if weights and not policy._runtime.has_followed:
                policy._runtime.has_followed = True
                policy.drop_stale_copies()
        # A mapping that a hook has set on this worker stands until the driver's changes.
        if update.get("mapping") != self._runtime.followed_mapping:
            self._runtime.followed_mapping = update["mapping"]
            self.policy_mapping_fn, self.policies_to_train = pickle.loads(update["mapping"])

    def replica_facts(self) -> tuple[Any, bool, bool]:
        """What a policy finds out from an env: its spaces, and whether it has masks."""
        runtime = self._runtime
        if self.built and "spaces" not in runtime.compiled:
            runtime.compiled["spaces"] = self.get_build_config()
        return runtime.compiled.get("spaces"), runtime.needs_info_mask, runtime.spaces_are_guessed

    def learn_facts(self, facts: tuple[Any, bool, bool]) -> None:
        if not self.built:
            self.build_from_config(facts[0])
        self._runtime.needs_info_mask |= facts[1]
        self._runtime.spaces_are_guessed |= facts[2]

    def replica_report(self) -> dict[str, Any]:
        return {key: policy.replica_facts() for key, policy in self.policy_map.items()}

    def absorb_replica_report(self, report: Mapping[str, Any]) -> None:
        for key, facts in report.items():
            self.policy_map[key].learn_facts(facts)
        if not self.built:
            self.built = any(policy.built for policy in self.policy_map.values())

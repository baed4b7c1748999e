"""`TeamPersistence`: several policies as Keras's config, as a state, and as a checkpoint's part."""

from collections.abc import Callable
from typing import TYPE_CHECKING

import keras

from kerasrl_cb.compute.private_keras import all_layers, building_at_once
from kerasrl_cb.learning.experience import Commit
from kerasrl_cb.policy import format_1
from kerasrl_cb.policy.descriptions import refuse_differences
from kerasrl_cb.policy.mapping import AgentMapping
from kerasrl_cb.policy.settings import encoders_in
from kerasrl_cb.utils.archive import FORMAT_VERSION, Json, check_format_version

if TYPE_CHECKING:
    from kerasrl_cb.policy.multi_agent import MultiAgentPolicy


class TeamPersistence:
    def __init__(self, team: "MultiAgentPolicy") -> None:
        self._team, self._roster = team, team.roster

    def get_config(self) -> dict[str, object]:
        policies = self._roster.policies
        # Keras marks a shared layer only from its second serialisation on, so all go twice.
        for policy in policies.values() if self._shares_an_encoder() else ():
            keras.saving.serialize_keras_object(policy)
        return {
            "format_version": FORMAT_VERSION,
            "name": self._team.name,
            "seed": self._team.config["seed"],
            "policies": [[k, keras.saving.serialize_keras_object(p)] for k, p in policies.items()],
            "mapping": self._roster.mapping.to_json(),
            "policies_to_train": self._roster.to_train,
        }

    def _shares_an_encoder(self) -> bool:
        encoders = [
            own for p in self._roster.policies.values() for own in encoders_in(p.config).values()
        ]
        layers = [id(x) for encoder in encoders for x in all_layers(encoder)]
        return len(set(layers)) < len(layers)

    @staticmethod
    def from_config[Team: "MultiAgentPolicy"](
        kind: type[Team], config: Json, custom_objects: Json | None
    ) -> Team:
        check_format_version(config["format_version"], "The saved policy")
        if config["format_version"] == 1:
            config = format_1.with_shared_layers_marked(config)
        with building_at_once():
            policies = {
                key: keras.saving.deserialize_keras_object(saved, custom_objects)
                for key, saved in config["policies"]
            }
        team = kind(policies, **{key: config[key] for key in ("name", "seed", "policies_to_train")})
        team.roster.mapping = AgentMapping.from_json(config["mapping"])
        return team

    def get_facts(self) -> dict[str, object]:
        return {}

    def check_facts(self, facts: Json) -> None:
        """Each policy checks its own."""

    def take_facts(self, facts: Json) -> None:
        """Each policy has its own."""

    def get_state(self) -> dict[str, object]:
        built = {key: p.get_state() for key, p in self._roster.policies.items() if p.built}
        return {"policies": built, "runtime": self._team.run_state.get_state()}

    def stage_state(self, state: Json) -> Commit:
        steps = [
            self._team.get_policy(key).persistence.stage_state(own)
            for key, own in state["policies"].items()
        ]
        return lambda: self._commit(steps, state["runtime"])

    def _commit(self, steps: list[Commit], run_state: Json) -> None:
        for step in steps:
            step()
        self._team.run_state.set_state(run_state)

    def outline(self) -> Json:
        outlines = {key: p.persistence.outline() for key, p in self._roster.policies.items()}
        return {"policies": outlines, "to_train": self._roster.to_train}

    def get_run_state(self) -> Json:
        policies = self._roster.policies
        return {
            "config": self.get_config(),
            "policies": {k: p.persistence.get_run_state() for k, p in policies.items() if p.built},
            "runtime": self._team.run_state.get_state(),
        }

    def stage_run_state(self, state: Json, first: Json, rate_has_adapted: bool) -> Commit:
        """Policies that were added in mid-run come back from their saved settings."""
        if "policies" not in state:
            raise ValueError("The checkpoint is of a lone policy, but this is a MultiAgentPolicy.")
        config, roster = state["config"], self._roster
        self._check_choices(config, first)
        classes = {type(layer).__name__: type(layer) for layer in all_layers(self._team)}
        added = {
            key: keras.saving.deserialize_keras_object(saved, classes)
            for key, saved in config["policies"]
            if key not in roster.policies
        }
        steps = []
        for key, own in state["policies"].items():
            persistence = (roster.policies | added)[key].persistence
            try:
                own_first = first.get("policies", {}).get(key, {})
                steps.append(persistence.stage_run_state(own, own_first, rate_has_adapted))
            except ValueError as error:
                raise ValueError(f"For the policy {key!r}: {error}") from error

        def commit() -> None:
            for key, policy in added.items():
                roster.enrol(key, policy)
            self._commit(steps, state["runtime"])
            roster.to_train = config["policies_to_train"]
            if not (mapping := AgentMapping.from_json(config["mapping"])).is_missing:
                roster.mapping = mapping

        return commit

    def _check_choices(self, saved: Json, first: Json) -> None:
        seed, to_train = self._team.config["seed"], self._roster.to_train
        differences = []
        if "seed" in self._team.config.given and seed != saved["seed"]:
            differences.append(f"`seed` is {seed} here, and {saved['seed']} there")
        known = (None, saved["policies_to_train"], first.get("to_train", to_train))
        if to_train not in known:
            differences.append(f"`policies_to_train` is {to_train} here, and {known[1]} there")
        refuse_differences(differences)

    def blueprint(self) -> Callable[[], "MultiAgentPolicy"]:
        from kerasrl_cb.policy.multi_agent import MultiAgentPolicy

        makers = {key: p.persistence.blueprint() for key, p in self._roster.policies.items()}
        seed = self._team.config["seed"]
        return lambda: MultiAgentPolicy({key: make() for key, make in makers.items()}, seed=seed)

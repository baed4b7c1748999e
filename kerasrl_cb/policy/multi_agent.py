"""`MultiAgentPolicy`: several policies, and the mapping from agents to them."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import keras

from kerasrl_cb.networks.network import clone_encoder
from kerasrl_cb.policy.export import FORMATS
from kerasrl_cb.policy.mapping import AgentMapping
from kerasrl_cb.policy.multi_agent_persistence import MultiAgentPersistence
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.policy.settings import Config
from kerasrl_cb.policy.trainable import Trainable
from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.sampling.worker import find_policy
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike, as_file_name
from kerasrl_cb.utils.random import python_random_seeded


class _Optimizers:
    """Shows Keras's callbacks the trained policies' optimizers, as its `MultiOptimizer` would."""

    built = True

    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self.optimizers = [policy.optimizer for policy in policies.values()]
        for policy_id, optimizer in zip(policies, self.optimizers, strict=True):
            # Keras logs each rate under its optimizer's name.
            optimizer.name = as_file_name(policy_id).replace("%", "_")
        self.iterations = self.optimizers[0].iterations if self.optimizers else 0


class _Members:
    """Plain containers, which Keras would otherwise copy into tracked ones."""

    def __init__(self, mapping: AgentMapping) -> None:
        self.policies: dict[str, Policy] = {}
        self.mapping = mapping
        self.to_train: list[str] | None = None


@keras.saving.register_keras_serializable("kerasrl_cb")
class MultiAgentPolicy(MultiAgentPersistence, Trainable):
    """Trains several policies in one env, with the same `fit`, `evaluate`, `save` and `export`.

    ```python
    league = rl.MultiAgentPolicy(
        {"learner": rl.PPO(), "random": rl.RandomPolicy()},
        policy_mapping_fn={"player_1": "learner", "player_2": "random"},
    )
    ```

    Args:
        policies: policies by id.
        policy_mapping_fn: a dict from agent id to policy id, or a function that names any of
            `agent_id`, `episode` and `worker`. It is asked once per agent per episode. By default
            an agent's id is its policy's id. A function is not saved.
        policies_to_train: ids; by default, all that can learn. The others only act.
        seed: seeds the envs, the draws, and policies without a seed. By default it follows from
            the policies' seeds.
    """

    maps_agents = True

    def __init__(
        self,
        policies: Mapping[str, Policy],
        *,
        policy_mapping_fn: Any = None,
        policies_to_train: Any = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(policies, Mapping) or not policies:
            raise TypeError(
                f'`policies` must be a dict such as {{"red": rl.PPO()}}. Received: {policies!r}'
            )
        if seed is None:
            seeds = [getattr(policy, "config", {}).get("seed") for policy in policies.values()]
            seed = next((own for own in seeds if own is not None), None)
        super().__init__(arguments.optional(arguments.count)("seed", seed), name=name)
        self.config = Config({"seed": None if seed is None else int(seed)})
        self._members = _Members(AgentMapping(None))
        self.members: list[Policy] = []
        for policy_id, policy in policies.items():
            self._check_new(policy_id, policy)
            self.enrol(policy_id, policy)
        self.set_policy_mapping_fn(policy_mapping_fn)
        self.set_policies_to_train(policies_to_train)

    def _check_new(self, policy_id: str, policy: Any) -> None:
        if not isinstance(policy_id, str) or not policy_id:
            raise TypeError(f"A policy's id must be a non-empty string. Received: {policy_id!r}")
        if policy_id in self.policy_map:
            raise ValueError(f"There is already a policy {policy_id!r}.")
        if not isinstance(policy, Policy):
            raise TypeError(
                f"Policy {policy_id!r} must be an `rl.Policy` instance. Received: {policy!r}"
            )
        if any(policy is member for member in self.members):
            raise ValueError(
                f"Policy {policy_id!r} is listed twice. To share it, map several agents to one id."
            )

    def enrol(self, policy_id: str, policy: Policy) -> None:
        if (
            policy.config["seed"] is None
            and self.config["seed"] is not None
            and not policy.timestep
        ):
            policy.streams.reseed(self.streams.draw_seed("policies"))
        policy.policy_id = policy_id
        self.policy_map[policy_id] = policy
        self.members.append(policy)
        self.built = any(member.built for member in self.members)

    @property
    def policy_map(self) -> dict[str, Any]:
        return self._members.policies

    policies = policy_map

    def get_policy(self, policy_id: str) -> Any:
        return find_policy(self.policy_map, policy_id)

    @property
    def policy_mapping_fn(self) -> Any:
        return self._members.mapping.given

    @policy_mapping_fn.setter
    def policy_mapping_fn(self, policy_mapping_fn: Any) -> None:
        self.set_policy_mapping_fn(policy_mapping_fn)

    def set_policy_mapping_fn(self, policy_mapping_fn: Any) -> None:
        """Agents that already have a policy keep it to the end of their episode."""
        self._members.mapping = AgentMapping(policy_mapping_fn).checked(self.policy_map)

    def policy_id_for(self, agent_id: Any, episode: Any, worker: Any) -> str:
        return self._members.mapping(agent_id, episode, worker, self.policy_map)

    @property
    def policies_to_train(self) -> list[str]:
        return list(self.trained_policies())

    @policies_to_train.setter
    def policies_to_train(self, policies_to_train: Any) -> None:
        self.set_policies_to_train(policies_to_train)

    def set_policies_to_train(self, policies_to_train: Any) -> None:
        """Ids, a function that says yes or no to an id, or None for all."""
        self._members.to_train = _ids_to_train(policies_to_train, list(self.policy_map))

    def trained_policies(self) -> dict[str, Any]:
        chosen = self._members.to_train
        ids = self.policy_map if chosen is None else chosen
        return {key: self.policy_map[key] for key in ids if self.policy_map[key].trained_policies()}

    def add_policy(
        self,
        policy_id: str,
        policy_cls: Any = None,
        policy: Policy | None = None,
        *,
        config: Mapping[str, Any] | None = None,
        policy_mapping_fn: Any = None,
        policies_to_train: Any = None,
    ) -> Policy:
        """Adds a policy, and returns it built.

        A class takes the spaces and settings of an existing policy of its kind, then `config`. It
        starts with fresh weights: for a snapshot, go on with `set_weights`. It is trained only if
        `policies_to_train` is, or becomes, None or a list with its id.
        """
        if isinstance(policy_cls, Policy):
            policy_cls, policy = None, policy_cls
        if (policy_cls is None) == (policy is None):
            raise ValueError("Pass either `policy_cls` or `policy`.")
        if policy is None:
            policy = self._like_existing(policy_cls, config or {})
        self._check_new(policy_id, policy)
        ids = [*self.policy_map, policy_id]
        mapping = (
            None if policy_mapping_fn is None else AgentMapping(policy_mapping_fn).checked(ids)
        )
        to_train = _ids_to_train(policies_to_train, ids)
        if not policy.built and (model := self._built_like(type(policy))) is not None:
            if policy.config["seed"] is None:
                policy.streams.reseed(self.streams.draw_seed("policies"))
            pairs = (
                (policy.observation_space, model.observation_space),
                (policy.action_space, model.action_space),
            )
            observed, acted = (theirs if own is None else own for own, theirs in pairs)
            policy.adapt_to(observed, acted, "The other policies")
        policy.prepare_run(samples=False)
        self.enrol(policy_id, policy)
        self._members.mapping = mapping or self._members.mapping
        self._members.to_train = self._members.to_train if to_train is None else to_train
        return policy

    def _built_like(self, cls: type) -> Policy | None:
        built = [member for member in self.members if member.built]
        return next((member for member in built if type(member) is cls), next(iter(built), None))

    def _like_existing(self, cls: Any, config: Mapping[str, Any]) -> Policy:
        if not (inspect.isclass(cls) and issubclass(cls, Policy)):
            raise TypeError(f"`policy_cls` must be a subclass of `rl.Policy`. Received: {cls!r}")
        model = self._built_like(cls)
        settings = {**model.config} if type(model) is cls and model is not None else {}
        settings["seed"] = self.streams.draw_seed("policies")
        if settings.get("encoder") is not None:
            with python_random_seeded(settings["seed"]):
                settings["encoder"] = clone_encoder(settings["encoder"])
        if type(model) is cls and model is not None:
            return cls.with_settings(settings | dict(config), model.own_arguments)
        return cls(**(settings | dict(config)))

    def adapt_to_agents(self, spaces: Mapping[Any, Any], source: str, worker: Any) -> None:
        """Builds what can be built now. Any other policy builds when it first gets an agent."""
        unbuilt = [member for member in self.members if not member.built]
        layouts = (
            [(Layout(o, "observation"), Layout(a, "action")) for o, a in spaces.values()]
            if unbuilt
            else []
        )
        if layouts and all(
            a.fits(b) for pair in layouts for a, b in zip(pair, layouts[0], strict=True)
        ):
            observed, acted = next(iter(spaces.values()))
            for policy in unbuilt:
                policy.adapt_to(observed, acted, f"The env {source}")
        elif layouts:
            trial = Episode(0, 0, self.policy_map)
            for agent_id, pair in spaces.items():
                policy = self.policy_map[self.policy_id_for(agent_id, trial, worker)]
                policy.adapt_to(*pair, f"Agent {agent_id!r} of {source}")
        self.built = any(member.built for member in self.members)
        self.require_built()

    def blueprint(self) -> Callable[[], Any]:
        makers, seed = (
            {key: p.blueprint() for key, p in self.policy_map.items()},
            self.config["seed"],
        )
        return lambda: MultiAgentPolicy({key: make() for key, make in makers.items()}, seed=seed)

    def prepare_run(self, samples: bool) -> None:
        self._members.mapping.require_present()
        for member in self.members:
            member.prepare_run(samples=False)
        for policy in self.trained_policies().values():
            policy.prepare_run(samples)

    @property
    def default_num_envs(self) -> int:
        return max(
            p.default_num_envs for p in (self.trained_policies() or self.policy_map).values()
        )

    def update_schedules(self) -> None:
        for policy in self.trained_policies().values():
            policy.update_schedules()

    def advance(self, env_steps: int, agent_steps: int) -> None:
        self.counters["timestep"] += env_steps
        self.counters["agent_steps"] += agent_steps
        for policy in self.trained_policies().values():
            policy.advance(env_steps, 0)

    @property
    def optimizer(self) -> _Optimizers:
        return _Optimizers(self.trained_policies())

    def compile(self, optimizer: Any = None, **options: Any) -> None:
        """Compiles each policy that can learn, with a copy of `optimizer`."""
        for policy in (member for member in self.members if member.can_learn):
            is_instance = isinstance(optimizer, keras.optimizers.Optimizer)
            policy.compile(
                type(optimizer).from_config(optimizer.get_config()) if is_instance else optimizer,
                **options,
            )

    def predict(self, observations: Any, *, policy_id: str | None = None, **options: Any) -> Any:
        """One policy's greedy actions."""
        if policy_id is None:
            raise ValueError(f"Pass `policy_id=`, one of {list(self.policy_map)}.")
        return self.get_policy(policy_id).predict(observations, **options)

    def export(
        self, filepath: PathLike, format: str = "tf_saved_model", verbose: Any = None
    ) -> None:
        """Exports each policy that has networks into the folder, under its id."""
        self.require_built()
        suffix = FORMATS[arguments.one_of(*FORMATS)("format", format)]
        for policy_id, policy in self.policy_map.items():
            if policy.built and not policy.is_customized("compute_actions"):
                policy.export(Path(filepath, as_file_name(policy_id) + suffix), format)


def _ids_to_train(choice: Any, ids: list[str]) -> list[str] | None:
    if choice is None:
        return None
    if callable(choice):
        # RLlib's form also takes a batch.
        padding = [None] * (len(arguments.required_parameters(choice)) - 1)
        return [key for key in ids if choice(key, *padding)]
    chosen = [choice] if isinstance(choice, str) else list(choice)
    for key in chosen:
        if key not in ids:
            raise ValueError(
                f"`policies_to_train` names {key!r}, which is not a policy. "
                f"{arguments.suggestion(key, ids)}"
            )
    return [key for key in ids if key in chosen]

"""`MultiAgentPolicy`: several policies, and the mapping from agents to them."""

import inspect
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, NoReturn, Self

import gymnasium as gym
import keras
import numpy as np

from kerasrl_cb.learning.slots import copy_optimizer
from kerasrl_cb.networks.network import clone_encoder
from kerasrl_cb.policy import construction
from kerasrl_cb.policy.export import FORMATS, check_exportable
from kerasrl_cb.policy.mapping import AgentMapping
from kerasrl_cb.policy.multi_agent_persistence import TeamPersistence
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.policy.rosters import TeamRoster, ids_to_train
from kerasrl_cb.policy.settings import encoders_in
from kerasrl_cb.policy.trainable import Trainable
from kerasrl_cb.sampling.worker_aliases import find_policy
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.files import PathLike, as_file_name
from kerasrl_cb.utils.random import python_random_seeded
from kerasrl_cb.utils.trees import Tree


class _Renamed:
    """An optimizer under its policy's id, since Keras logs each rate under its optimizer's name."""

    def __init__(self, optimizer: keras.optimizers.Optimizer, policy_id: str) -> None:
        vars(self).update(_optimizer=optimizer, name=as_file_name(policy_id).replace("%", "_"))

    def __getattr__(self, name: str) -> object:
        return getattr(vars(self)["_optimizer"], name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self._optimizer, name, value)


class _Optimizers:
    """Shows Keras's callbacks the trained policies' optimizers, as its `MultiOptimizer` would."""

    built = True

    def __init__(self, policies: Mapping[str, Policy]) -> None:
        self.optimizers = [_Renamed(policy.optimizer, key) for key, policy in policies.items()]
        self.iterations = self.optimizers[0].iterations if self.optimizers else 0


@keras.saving.register_keras_serializable("kerasrl_cb")
class MultiAgentPolicy(Trainable):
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

    roster: TeamRoster
    global_timestep = Trainable.timestep

    def __init__(
        self,
        policies: Mapping[str, Policy],
        *,
        policy_mapping_fn: object = None,
        policies_to_train: object = None,
        seed: int | None = None,
        name: str | None = None,
    ) -> None:
        if not isinstance(policies, Mapping) or not policies:
            raise TypeError(
                f'`policies` must be a dict such as {{"red": rl.PPO()}}. Received: {policies!r}'
            )
        given = [] if seed is None else ["seed"]
        if seed is None:
            seeds = [getattr(policy, "config", {}).get("seed") for policy in policies.values()]
            seed = next((own for own in seeds if own is not None), None)
        seed = arguments.optional(arguments.count)("seed", seed)
        super().__init__(seed, name=name)
        self.config = Config({"seed": seed}, given)
        self.roster = TeamRoster(self._track)
        self.persistence = TeamPersistence(self)
        self.members: list[Policy] = []
        for policy_id, policy in policies.items():
            self._check_new(policy_id, policy)
            self.roster.enrol(policy_id, policy)
        self.set_policy_mapping_fn(policy_mapping_fn)
        self.set_policies_to_train(policies_to_train)

    def _check_new(self, policy_id: str, policy: object) -> None:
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

    def _track(self, policy: Policy) -> None:
        is_unseeded = policy.config["seed"] is None and self.config["seed"] is not None
        if is_unseeded and not policy.timestep:
            policy.run_state.streams.reseed(self._next_seed())
        self.members.append(policy)

    def _next_seed(self) -> int:
        return self.run_state.streams.draw_seed("policies")

    @property
    def built(self) -> bool:
        """Whether any of its policies is."""
        return any(member.built for member in vars(self).get("members", ()))

    @built.setter
    def built(self, value: bool) -> None:
        """Keras sets it, but it follows from the policies."""

    @property
    def policy_map(self) -> dict[str, Policy]:
        return self.roster.policies

    policies = policy_map

    def get_policy(self, policy_id: str) -> Policy:
        return find_policy(self.policy_map, policy_id)

    @property
    def policy_mapping_fn(self) -> object:
        return self.roster.mapping.given

    @policy_mapping_fn.setter
    def policy_mapping_fn(self, policy_mapping_fn: object) -> None:
        self.set_policy_mapping_fn(policy_mapping_fn)

    def set_policy_mapping_fn(self, policy_mapping_fn: object) -> None:
        """Agents that already have a policy keep it to the end of their episode."""
        self.roster.set_mapping(policy_mapping_fn)

    @property
    def policies_to_train(self) -> list[str]:
        return list(self.roster.trained())

    @policies_to_train.setter
    def policies_to_train(self, policies_to_train: object) -> None:
        self.set_policies_to_train(policies_to_train)

    def set_policies_to_train(self, policies_to_train: object) -> None:
        """Ids, a function that says yes or no to an id, or None for all."""
        self.roster.set_trained(policies_to_train)

    def add_policy(
        self,
        policy_id: str,
        policy_cls: type[Policy] | Policy | None = None,
        policy: Policy | None = None,
        *,
        config: Mapping[str, object] | None = None,
        policy_mapping_fn: object = None,
        policies_to_train: object = None,
        **spaces: gym.Space,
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
            policy = self._like_existing(policy_cls, config or {}, spaces)
        self._check_new(policy_id, policy)
        ids = [*self.policy_map, policy_id]
        mapping = (
            None if policy_mapping_fn is None else AgentMapping(policy_mapping_fn).checked(ids)
        )
        to_train = ids_to_train(policies_to_train, ids)
        if not policy.built and (model := self._built_like(type(policy))) is not None:
            if policy.config["seed"] is None:
                policy.run_state.streams.reseed(self._next_seed())
            pairs = zip(policy.builder.spaces, model.builder.spaces, strict=True)
            observed, acted = (theirs if own is None else own for own, theirs in pairs)
            assert observed is not None and acted is not None
            if policy.builder.awaits_state:
                policy.builder.meet_state(model.builder.state_space, "the other policies")
            policy.builder.adapt_to(observed, acted, "The other policies")
        self.roster.enrol(policy_id, policy)
        self.roster.mapping = mapping or self.roster.mapping
        self.roster.to_train = self.roster.to_train if to_train is None else to_train
        return policy

    def _built_like(self, cls: type) -> Policy | None:
        built = [member for member in self.members if member.built]
        return next((member for member in built if type(member) is cls), next(iter(built), None))

    def _like_existing(
        self, cls: object, config: Mapping[str, object], spaces: Mapping[str, object]
    ) -> Policy:
        if not (inspect.isclass(cls) and issubclass(cls, Policy)):
            raise TypeError(f"`policy_cls` must be a subclass of `rl.Policy`. Received: {cls!r}")
        model, seed = self._built_like(cls), self._next_seed()
        if named := [member for member in self.members if member.config is config]:
            model, config = named[0], {}
        config = {**config, **spaces}
        if model is None or type(model) is not cls:
            return cls(**{"seed": seed, **config})
        recipe = construction.recipe_of(model)
        settings = {**recipe.settings, "seed": seed}
        with python_random_seeded(seed):
            settings |= {name: clone_encoder(own) for name, own in encoders_in(settings).items()}
        given = {*recipe.given, *config}
        return construction.make(cls, recipe._replace(settings={**settings, **config}, given=given))

    @property
    def optimizer(self) -> _Optimizers:  # type: ignore[override]
        return _Optimizers(self.roster.trained())

    def compile(
        self, optimizer: keras.optimizers.Optimizer | str | None = None, **options: Any
    ) -> None:
        """Compiles each policy that can learn, with a copy of `optimizer`."""
        is_instance = isinstance(optimizer, keras.optimizers.Optimizer)
        for policy in (member for member in self.members if member.learner.can_learn):
            policy.compile(copy_optimizer(optimizer) if is_instance else optimizer, **options)

    def configure(self, **settings: object) -> NoReturn:
        raise TypeError(
            "Each policy has its own settings. Call `get_policy(id).configure(...)`, with one of "
            f"{list(self.policy_map)}."
        )

    def _named(self, policy_id: str | None) -> Policy:
        if policy_id is None:
            raise ValueError(f"Pass `policy_id=`, one of {list(self.policy_map)}.")
        return self.get_policy(policy_id)

    def predict(self, observations: Tree, *, policy_id: str | None = None, **options: Any) -> Tree:
        """One policy's greedy actions, or its `outputs`."""
        return self._named(policy_id).predict(observations, **options)

    def compute_log_likelihoods(
        self, actions: Tree, obs_batch: Tree, *, policy_id: str | None = None, **options: Any
    ) -> np.ndarray:
        """One policy's."""
        return self._named(policy_id).compute_log_likelihoods(actions, obs_batch, **options)

    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        verbose: object = None,
        *,
        outputs: Sequence[str] | None = None,
    ) -> None:
        """Exports each policy that has networks into the folder, under its id."""
        self._require_built()
        suffix = FORMATS[arguments.one_of(*FORMATS)("format", format)]
        chosen = {k: p for k, p in self.policy_map.items() if p.built and p.learner.can_learn}
        for policy_id, policy in chosen.items():
            try:
                check_exportable(policy, outputs)
            except ValueError as error:
                raise ValueError(f"For the policy {policy_id!r}: {error}") from None
        for policy_id, policy in chosen.items():
            policy.export(Path(filepath, as_file_name(policy_id) + suffix), format, outputs=outputs)

    @classmethod
    def from_config(cls, config: Json, custom_objects: Json | None = None) -> Self:
        return TeamPersistence.from_config(cls, config, custom_objects)

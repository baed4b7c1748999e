"""`RunConfig`: what hooks see as `algorithm.config` and `worker.config`."""

from collections.abc import Callable, Iterator, Mapping, MutableMapping
from typing import TYPE_CHECKING, Any, Self

from kerasrl_cb.sampling.options import WorkerOptions
from kerasrl_cb.sampling.protocols import PolicyHolder, Roster
from kerasrl_cb.utils.aliases import RENAMED_SETTINGS
from kerasrl_cb.utils.arguments import suggestion

# RLlib's names that follow from ours, or that have one value here.
_DERIVED: dict[str, Callable[["RunConfig"], object]] = {
    "evaluation_interval": lambda c: c["validation_freq"] if c["validation_episodes"] else None,
    "evaluation_duration_unit": lambda _: "episodes",
    "evaluation_parallel_to_training": lambda _: False,
    "count_steps_by": lambda _: "env_steps",
    "framework": lambda _: "tf2",
    "framework_str": lambda _: "tf2",
    # Callbacks ask these to choose between two sets of names. Both sets work, but for the
    # `module_spec` of a policy.
    "enable_env_runner_and_connector_v2": lambda _: True,
    "enable_rl_module_and_learner": lambda _: True,
    "_enable_new_api_stack": lambda _: False,
    "in_evaluation": lambda _: False,
    "worker_index": lambda _: 0,
    "train_batch_size": lambda c: (
        c["rollout_fragment_length"] * c["num_envs"] * max(c["num_workers"], 1)
    ),
    "train_batch_size_per_learner": lambda c: c["train_batch_size"],
    "is_multi_agent": lambda c: c.roster.maps_agents,
    "policies": lambda c: dict(c.roster.policies),
    "policies_to_train": lambda c: list(c.roster.trained()),
    "policy_mapping_fn": lambda c: (
        lambda agent_id, episode, worker=None, **_: c.roster.policy_id_for(
            agent_id, episode, worker
        )
    ),
}


class RunConfig(MutableMapping[str, Any]):
    """The model's settings as they are now, and the run's arguments, as keys or attributes."""

    _model: PolicyHolder
    _own: dict[str, Any]

    def __init__(self, model: PolicyHolder, arguments: dict[str, object]) -> None:
        vars(self).update(_model=model, _own=arguments)

    @property
    def roster(self) -> Roster:
        return self._model.roster

    def for_worker(self, options: WorkerOptions, index: int) -> "RunConfig":
        """Validation's env and `env_config` are its own."""
        if not (options.in_evaluation or index):
            return self
        own = {"env": options.env, "env_config": dict(options.env_config), "worker_index": index}
        return RunConfig(self._model, self._own | own | {"in_evaluation": options.in_evaluation})

    def __getitem__(self, name: str) -> Any:
        for key in (name, RENAMED_SETTINGS.get(name)):
            if key in self._own:
                return self._own[key]
        if name in self._model.config:
            return self._model.config[name]
        policies = (self.roster.trained() or self.roster.policies).values()
        values = [own for policy in policies if (own := policy.config.get(name, self)) is not self]
        if len(set(map(repr, values))) > 1:
            raise KeyError(f"The policies differ in `{name}`. Read `get_policy(id).config`.")
        if values:
            return values[0]
        if name in _DERIVED:
            return _DERIVED[name](self)
        raise KeyError(f"There is no setting `{name}`. {suggestion(name, self)}")

    def __setitem__(self, name: str, value: object) -> None:
        for config in (self._model.config, *(p.config for p in self.roster.policies.values())):
            if config.knows(name):
                config[name] = value
        if name in ("policies_to_train", "policy_mapping_fn"):
            self.multi_agent(**{name: value})
        else:
            self._own[name] = value

    def __delitem__(self, name: str) -> None:
        del self._own[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._model.config, *self._own]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name.startswith("_") and name not in _DERIVED:
                raise AttributeError(
                    f"`{name}` is private to RLlib. `dict(config)` shows what is here."
                )
            try:
                return self[name]
            except KeyError as error:
                raise AttributeError(*error.args) from None

        __setattr__ = __setitem__

    def copy(self, copy_frozen: object = None) -> dict[str, object]:
        return dict(self)

    to_dict = copy

    def environment(
        self, env: object = None, *, env_config: Mapping[str, object] | None = None
    ) -> Self:
        """Changes what a worker's next `make_env` makes. `env_config` adds to the earlier one."""
        self["env_config"] = {**self["env_config"], **(env_config or {})}
        if env is not None:
            self["env"] = env
        return self

    def multi_agent(
        self, *, policy_mapping_fn: object = None, policies_to_train: object = None
    ) -> Self:
        if policy_mapping_fn is not None:
            self.roster.set_mapping(policy_mapping_fn)
        if policies_to_train is not None:
            self.roster.set_trained(policies_to_train)
        return self

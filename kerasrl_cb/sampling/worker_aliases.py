"""RLlib's further names on a worker, and on a group of workers."""

from collections.abc import Callable, Collection, Iterable, Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import numpy as np

from kerasrl_cb.callbacks.metrics_logger import MetricsLogger
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.envs.base import BaseEnv, Env, EnvContext
from kerasrl_cb.sampling.protocols import ActingModel, PolicyHolder
from kerasrl_cb.utils.aliases import Advising
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.arguments import suggestion

if TYPE_CHECKING:
    from kerasrl_cb.sampling.worker import RolloutWorker

Weights = Mapping[str, list[np.ndarray]]
_FILTERS = "Normalisers are weights of the policy, and travel with the others."
_MODULES = "Call `algorithm.add_policy`. To retire a policy, leave it out of the mapping."


def find_policy[Member](policy_map: Mapping[str, Member], policy_id: str) -> Member:
    if policy_id not in policy_map:
        raise KeyError(f"There is no policy {policy_id!r}. {suggestion(policy_id, policy_map)}")
    return policy_map[policy_id]


class Modules(dict[str, ActingModel]):
    """Policies by id, where RLlib has a `MultiRLModule`."""

    def get_state(self) -> dict[str, Json]:
        return {key: policy.get_state() for key, policy in self.items() if policy.built}

    def set_state(self, state: Mapping[str, Json]) -> None:
        for key, own in state.items():
            find_policy(self, key).set_state(own)


class WorkerAliases(Advising):
    _advice = {
        "filters get_filters sync_filters preprocessors": _FILTERS,
        "add_policy remove_policy make_module": _MODULES,
        "learn_on_batch compute_gradients apply_gradients": "Call the policy's `learn_on_batch`.",
        "get_metrics": "Read `result` in `on_train_result`, or call `metrics_logger.peek`.",
        "sampler input_reader": "Call `sample()` for rows; the envs are in `base_env`.",
        "get_state set_state": "Call `get_weights`, or the policy's `get_state`.",
        "set_global_vars": "Call the policy's `on_global_var_update`.",
    }

    model: PolicyHolder
    policy_map: Mapping[str, ActingModel]
    base_env: BaseEnv | None
    env_context: EnvContext
    metrics_logger: MetricsLogger

    @property
    def metrics(self) -> MetricsLogger:
        return self.metrics_logger

    @property
    def module(self) -> ActingModel | Modules:
        """The policy, or with several, a dict of them by id."""
        is_team = self.model.roster.maps_agents
        return Modules(self.policy_map) if is_team else self.policy_map[DEFAULT_POLICY_ID]

    @property
    def async_env(self) -> BaseEnv | None:
        return self.base_env

    @property
    def num_envs(self) -> int:
        return self.base_env.num_envs if self.base_env else 0

    @property
    def num_workers(self) -> int:
        return self.env_context.num_workers

    @property
    def recreated_worker(self) -> bool:
        return self.env_context.recreated_worker

    @property
    def global_vars(self) -> dict[str, int]:
        return self.get_global_vars()

    def get_global_vars(self) -> dict[str, int]:
        return {"timestep": self.model.run_state.clocks.timestep}

    def get_spaces(self) -> dict[str, tuple[gym.Space | None, gym.Space | None]]:
        return {key: policy.builder.spaces for key, policy in self.policy_map.items()}

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> ActingModel:
        return find_policy(self.policy_map, policy_id)

    def get_weights(self, policies: Iterable[str] | str | None = None) -> Weights:
        """By policy id."""
        chosen = [policies] if isinstance(policies, str) else policies
        return {key: self.get_policy(key).get_weights() for key in chosen or self.policy_map}

    def set_weights(self, weights: Weights, global_vars: object = None) -> None:
        if not isinstance(weights, Mapping):
            raise TypeError(
                "`set_weights` takes lists of weights by policy id, as `get_weights` gives."
            )
        for policy, own in [(self.get_policy(key), own) for key, own in weights.items()]:
            policy.set_weights(own)

    def get_policies_to_train(self, batch: object = None) -> set[str]:
        return set(self.model.roster.trained())

    def is_policy_to_train(self, policy_id: str, batch: object = None) -> bool:
        return policy_id in self.model.roster.trained()

    def set_policy_mapping_fn(self, policy_mapping_fn: object) -> None:
        """Agents that already have a policy keep it to the end of their episode."""
        self.model.roster.set_mapping(policy_mapping_fn)

    def set_is_policy_to_train(self, is_policy_to_train: object) -> None:
        self.model.roster.set_trained(is_policy_to_train)

    def for_policy[Result](
        self, func: Callable[[ActingModel], Result], policy_id: str = DEFAULT_POLICY_ID
    ) -> Result:
        return func(self.get_policy(policy_id))

    def foreach_policy[Result](self, func: Callable[[ActingModel, str], Result]) -> list[Result]:
        return [func(policy, policy_id) for policy_id, policy in self.policy_map.items()]

    def foreach_policy_to_train[Result](
        self, func: Callable[[ActingModel, str], Result]
    ) -> list[Result]:
        return [func(policy, key) for key, policy in self.model.roster.trained().items()]

    def foreach_env[Result](self, func: Callable[[Env], Result]) -> list[Result]:
        return self.foreach_env_with_context(lambda env, _: func(env))

    def foreach_env_with_context[Result](
        self, func: Callable[[Env, EnvContext], Result]
    ) -> list[Result]:
        envs = self.base_env.envs if self.base_env else ()
        return [func(env, self.env_context.for_copy(index)) for index, env in enumerate(envs)]


# Calls a function on the remote workers with these ids, or on all.
RemoteCall = Callable[[Callable[[Any], Any], Collection[int] | None], list[Any]]


class WorkerGroup(Advising):
    """The workers that sample, or those that validate."""

    _advice = {
        "foreach_worker_async foreach_env_runner_async fetch_ready_async_reqs remote_workers": (
            "Call `foreach_env_runner`, which waits for the results."
        ),
        "add_workers reset probe_unhealthy_workers probe_unhealthy_env_runners": (
            "A run keeps its `num_workers`, and replaces any that fail."
        ),
        "sync_env_runner_states": _FILTERS,
        "add_policy": _MODULES,
    }

    def __init__(
        self,
        local: "RolloutWorker | None",
        call_remote: RemoteCall = lambda *_: [],
        remote_ids: Callable[[], list[int]] = list,
    ) -> None:
        self._local_worker, self._call_remote, self._remote_ids = local, call_remote, remote_ids

    def local_worker(self) -> "RolloutWorker | None":
        return self._local_worker

    local_env_runner = property(local_worker)

    def healthy_worker_ids(self) -> list[int]:
        return self._remote_ids()

    def num_healthy_workers(self) -> int:
        """Remote workers that are alive."""
        return len(self._remote_ids())

    healthy_env_runner_ids = healthy_worker_ids
    num_remote_workers = num_remote_env_runners = num_healthy_env_runners = num_healthy_workers
    num_healthy_remote_workers = num_healthy_remote_env_runners = num_healthy_workers

    def foreach_worker[Result](
        self,
        func: "Callable[[RolloutWorker], Result]",
        *,
        local_worker: bool = True,
        local_env_runner: bool = True,
        remote_worker_ids: Collection[int] | None = None,
        healthy_only: object = True,
        timeout_seconds: object = None,
    ) -> list[Result]:
        """The local worker's result first, then each remote worker's. It always waits for all."""
        local = self._local_worker if local_worker and local_env_runner else None
        return [*([func(local)] if local else []), *self._call_remote(func, remote_worker_ids)]

    foreach_env_runner = foreach_worker

    def foreach_worker_with_id[Result](
        self, func: "Callable[[int, RolloutWorker], Result]", **options: Any
    ) -> list[Result]:
        return self.foreach_worker(lambda worker: func(worker.worker_index, worker), **options)

    def foreach_env[Result](self, func: Callable[[Env], Result]) -> list[list[Result]]:
        """A list of results per worker."""
        return self.foreach_worker(lambda worker: worker.foreach_env(func))

    def foreach_env_with_context[Result](
        self, func: Callable[[Env, EnvContext], Result]
    ) -> list[list[Result]]:
        return self.foreach_worker(lambda worker: worker.foreach_env_with_context(func))

    def foreach_policy[Result](self, func: Callable[[ActingModel, str], Result]) -> list[Result]:
        results = self.foreach_worker(lambda worker: worker.foreach_policy(func))
        return [result for own in results for result in own]

    def foreach_policy_to_train[Result](
        self, func: Callable[[ActingModel, str], Result]
    ) -> list[Result]:
        results = self.foreach_worker(lambda worker: worker.foreach_policy_to_train(func))
        return [result for own in results for result in own]

    def sync_weights(self, policies: object = None, **_: object) -> None:
        """Sends the weights to remote workers now. Each round begins with that anyway."""
        self._call_remote(lambda worker: None, None)

"""The part of `Policy` that makes it, to the training loop, a map of one policy."""

from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.policy.replicas import policy_blueprint
from kerasrl_cb.policy.runtime import PolicyPart


class MapOfOne(PolicyPart):
    @property
    def policy_map(self) -> Mapping[str, Any]:
        # Keras's loader would follow a dict back to this model for ever.
        return MappingProxyType({DEFAULT_POLICY_ID: self})

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Self:
        return self.policy_map[policy_id]

    def trained_policies(self) -> dict[str, Any]:
        return {DEFAULT_POLICY_ID: self} if self._runtime.is_trained else {}

    def policy_id_for(self, agent_id: Any, episode: Any, worker: Any) -> str:
        return DEFAULT_POLICY_ID

    def set_policy_mapping_fn(self, policy_mapping_fn: Any) -> None:
        raise TypeError("A lone policy plays every agent. Use a `MultiAgentPolicy` to map them.")

    def set_policies_to_train(self, policies_to_train: Any) -> None:
        raise TypeError("A lone policy is always trained. Use a `MultiAgentPolicy` to choose.")

    def adapt_to_agents(self, spaces: Mapping[Any, Any], source: str, worker: Any) -> None:
        for agent_id, (observed, acted) in spaces.items():
            self.adapt_to(
                observed,
                acted,
                f"Agent {agent_id!r} of {source}" if len(spaces) > 1 else f"The env {source}",
            )
        if not self.built:
            raise ValueError(f"{source} declares no spaces. Give them to it, or to the policy.")

    def blueprint(self) -> Callable[[], Any]:
        return policy_blueprint(self)

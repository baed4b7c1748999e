"""What sampling needs from a policy, and from the model that holds the policies."""

from collections.abc import Mapping
from typing import Any, Protocol

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.random import RandomStreams


class SamplingPolicy(Protocol):
    config: Mapping[str, Any]
    observation_layout: Layout
    action_layout: Layout
    action_runner: Any
    built: bool
    off_policy: bool
    has_critic: bool

    def initial_memory(self) -> list[np.ndarray]: ...
    def adapt_to(self, observation_space: Any, action_space: Any, source: str) -> None: ...
    def require_built(self) -> None: ...
    def note_info_mask(self) -> None: ...
    def is_customized(self, method: str) -> bool: ...
    def compute_advantages(self, batch: SampleBatch) -> SampleBatch: ...
    def postprocess_trajectory(
        self, batch: SampleBatch, other_agent_batches: Any = None, episode: Any = None
    ) -> SampleBatch: ...


class PolicyHolder(Protocol):
    """A `MultiAgentPolicy`, or a lone policy as the only one of its map."""

    maps_agents: bool
    streams: RandomStreams

    @property
    def policy_map(self) -> Mapping[str, Any]: ...
    @property
    def timestep(self) -> int: ...
    def trained_policies(self) -> dict[str, Any]: ...
    def policy_id_for(self, agent_id: Any, episode: Any, worker: Any) -> str: ...
    def adapt_to_agents(self, spaces: Mapping[Any, Any], source: str, worker: Any) -> None: ...
    def set_policy_mapping_fn(self, policy_mapping_fn: Any) -> None: ...
    def set_policies_to_train(self, policies_to_train: Any) -> None: ...

"""What sampling needs from a policy, and from the model that holds the policies."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING, Protocol

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.networks.builder import NetworkBuilder
from kerasrl_cb.networks.distributions import Distribution
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.run_state import RunState
from kerasrl_cb.utils.trees import Tree

if TYPE_CHECKING:
    from kerasrl_cb.sampling.actor import Actor
    from kerasrl_cb.sampling.episode import Episode

AgentSpaces = Mapping[Hashable, tuple[gym.Space, gym.Space]]
Actions = tuple[Tree, list[np.ndarray], dict[str, Tree]]


class RowNeeds(Protocol):
    """What a policy's way of learning asks of the rows that are sampled for it."""

    @property
    def added_columns(self) -> tuple[str, ...]: ...
    @property
    def learns_from_transitions(self) -> bool: ...
    @property
    def needs_goal_methods(self) -> bool: ...
    @property
    def max_lag(self) -> int: ...
    @property
    def is_warming_up(self) -> bool: ...
    @property
    def held_noise_share(self) -> float: ...
    def fragment_length(self, num_workers: int) -> int: ...


class RowUser(Protocol):
    @property
    def experience(self) -> RowNeeds: ...
    @property
    def jit(self) -> object: ...


class ActingModel(Protocol):
    config: Config
    run_state: RunState
    builder: NetworkBuilder
    action_runner: "Actor"
    run_eagerly: bool
    built: bool

    @property
    def observation_layout(self) -> Layout: ...
    @property
    def action_layout(self) -> Layout: ...
    @property
    def learner(self) -> RowUser: ...
    @property
    def variables(self) -> list[keras.Variable]: ...
    def action_distribution(self, inputs: Inputs) -> Distribution: ...
    def extra_action_outputs(self, inputs: Inputs) -> dict[str, tf.Tensor]: ...
    def get_weights(self) -> list[np.ndarray]: ...
    def set_weights(self, weights: list[np.ndarray]) -> None: ...
    def get_state(self) -> Json: ...
    def set_state(self, state: Json) -> None: ...
    def get_initial_state(self) -> list[np.ndarray]: ...
    def compute_actions(self, obs_batch: Tree) -> Actions: ...
    def compute_advantages(self, batch: SampleBatch) -> SampleBatch: ...
    def postprocess_trajectory(
        self,
        batch: SampleBatch,
        other_agent_batches: Mapping[Hashable, tuple["ActingModel", SampleBatch]] | None = None,
        episode: "Episode | None" = None,
    ) -> SampleBatch: ...


class Roster(Protocol):
    """Which policies there are, which plays which agent, and which are trained."""

    @property
    def maps_agents(self) -> bool: ...
    @property
    def policies(self) -> Mapping[str, ActingModel]: ...
    def trained(self) -> Mapping[str, ActingModel]: ...
    def policy_id_for(self, agent_id: Hashable, episode: "Episode", worker: object) -> str: ...
    def adapt_to_agents(self, spaces: AgentSpaces, source: str, worker: object) -> None: ...
    def set_mapping(self, policy_mapping_fn: object) -> None: ...
    def set_trained(self, policies_to_train: object) -> None: ...


class PolicyHolder(Protocol):
    """A `MultiAgentPolicy`, or a lone policy as the only one of its roster."""

    config: Config
    run_state: RunState
    stop_training: bool

    @property
    def roster(self) -> Roster: ...

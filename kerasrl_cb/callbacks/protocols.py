"""What the built-in callbacks use of the objects that hooks receive."""

from typing import Protocol

from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.config import Config


class PolicyView(Protocol):
    config: Config
    observation_layout: Layout
    action_layout: Layout


class WorkerView(Protocol):
    worker_index: int
    in_evaluation: bool
    timestep: int

    def get_policy(self, policy_id: str) -> PolicyView: ...


class EpisodeView(Protocol):
    episode_id: int
    env_id: int
    custom_metrics: dict[str, float]
    media: dict[str, object]

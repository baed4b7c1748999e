"""What a run needs from its model, and from whatever gives it rows."""

from collections.abc import Callable, Mapping
from typing import Protocol

import keras

from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.experience import Commit
from kerasrl_cb.learning.learner import Learner
from kerasrl_cb.learning.protocols import Objective, Stats
from kerasrl_cb.remote.replicas import (
    Blueprinted,
    ReplicatedModel,
    ReplicatedPolicy,
    ReplicatedRoster,
)
from kerasrl_cb.sampling.options import RoundShape
from kerasrl_cb.sampling.protocols import Actions
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.files import PathLike
from kerasrl_cb.utils.trees import Tree


class SampleSource(Protocol):
    """Where an env's rows come from, such as this process or Ray."""

    lag: float
    num_dropped_steps: int

    @property
    def num_envs(self) -> int: ...
    def round_shape(self) -> RoundShape: ...
    def collect(self, shape: RoundShape) -> MultiAgentBatch: ...
    def sample_beside(self, updates: Callable[[], None], shape: RoundShape) -> None: ...


class TrainedPolicy(ReplicatedPolicy, Objective, Protocol):
    @property
    def learner(self) -> Learner: ...
    @property
    def default_num_envs(self) -> int: ...
    def learn_on_batch(self, batch: SampleBatch) -> Stats: ...
    def on_global_var_update(self, global_vars: Json) -> None: ...
    def configure(self, **settings: object) -> object: ...
    def export(self, filepath: PathLike) -> None: ...
    def compute_single_action(self, obs: Tree, state: Tree = None) -> Actions: ...


class TrainedRoster(ReplicatedRoster, Protocol):
    @property
    def policies(self) -> Mapping[str, TrainedPolicy]: ...
    def trained(self) -> Mapping[str, TrainedPolicy]: ...
    def check_complete(self) -> None: ...


class RunPersistence(Blueprinted, Protocol):
    def outline(self) -> Json:
        """What a script decides about the model. A checkpoint keeps it from when the run began."""

    def get_run_state(self) -> Json: ...
    def stage_run_state(self, state: Json, first: Json, rate_has_adapted: bool) -> Commit: ...


class TrainedModel(ReplicatedModel, Protocol):
    history: keras.callbacks.History

    @property
    def roster(self) -> TrainedRoster: ...
    @property
    def persistence(self) -> RunPersistence: ...

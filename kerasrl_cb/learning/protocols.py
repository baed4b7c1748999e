"""What learning needs from a policy."""

from collections.abc import Mapping
from typing import Any, Protocol

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.networks.builder import NetworkBuilder
from kerasrl_cb.networks.distributions import Distribution
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.run_state import RunState
from kerasrl_cb.utils.trees import Tree

Columns = dict[str, Tree]
# Numbers by name: tensors while they are traced, and floats afterwards.
Stats = dict[str, Any]


class Objective(Protocol):
    """A policy's weights and maths."""

    config: Config
    run_state: RunState
    builder: NetworkBuilder
    optimizer: keras.optimizers.Optimizer
    run_eagerly: bool
    trainable: bool
    built: bool
    off_policy: bool
    loss_ignores_padding: bool
    steps_per_update: int

    @property
    def layers(self) -> list[keras.Layer]: ...
    @property
    def weights(self) -> list[keras.Variable]: ...
    @property
    def trainable_variables(self) -> list[keras.Variable]: ...
    def as_inputs(self, columns: Mapping[str, Tree], training: bool = False) -> Inputs: ...
    def action_distribution(self, inputs: Inputs) -> Distribution: ...
    def compute_advantages(self, batch: SampleBatch) -> SampleBatch: ...
    def prepare_batch(self, batch: SampleBatch) -> Columns: ...
    def loss_noise(self, count: int, generator: np.random.Generator) -> Columns: ...
    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]: ...
    def train_step(self, minibatch: Inputs) -> Stats: ...
    def after_update(self, minibatch: Inputs) -> None: ...

"""`Learner`: a policy's compiled updates, its optimizer's slots, and the guard."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_keras import optimized_variables
from kerasrl_cb.compute.runners import EagerRunner, GraphRunner
from kerasrl_cb.data.sample_batch import SampleBatch, is_numeric
from kerasrl_cb.learning import losses
from kerasrl_cb.learning.averaging import WeightAverage
from kerasrl_cb.learning.coefficients import RATE, Coefficients
from kerasrl_cb.learning.devices import Devices
from kerasrl_cb.learning.experience import Experience, Minibatching
from kerasrl_cb.learning.gradients import Learning, UpdateGuard
from kerasrl_cb.learning.protocols import Columns, Stats
from kerasrl_cb.learning.slots import build_for
from kerasrl_cb.learning.updates import Jit, Updates
from kerasrl_cb.networks.freezing import Trainability
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.spaces.precision import check_float32_holds
from kerasrl_cb.utils.derived import Derived
from kerasrl_cb.utils.overrides import is_stock
from kerasrl_cb.utils.trees import tree_leaves, tree_map

_CLONING_MINIBATCH = 64
_READY_DTYPES = frozenset(map(np.dtype, ("float32", "int32", "int64", "bool", "uint8")))


class LearnerStats(Stats):
    """Flat stats that also answer to RLlib's `["learner_stats"]` and Keras's `["loss"]`."""

    def __missing__(self, name: str) -> Any:
        return self if name == "learner_stats" else {"loss": self.get("total_loss")}[name]


def _narrowed(column: np.ndarray) -> np.ndarray:
    return column.astype(np.float32) if column.dtype == np.float64 else column


class Learner:
    """Learns from batches, and keeps what it compiled true to the policy.

    Attributes:
        experience: turns rows into batches, through replay or at once.
        average: of the recent weights, which the policy holds between epochs.
        devices: those that hold the weights, and share each minibatch.
        can_learn: False for a scripted policy, which has no networks.
        needs_recorded_data: whether the loss cannot improve a policy from its own rows.
        jit: whether to compile with XLA: True, False or "auto".
    """

    def __init__(
        self, policy: Learning, experience: Experience, derived: Derived, can_learn: bool
    ) -> None:
        splits = is_stock(policy.train_step) and policy.loss_ignores_padding
        self.devices = Devices(
            type(policy).__name__, not can_learn or (splits and not policy.off_policy)
        )
        self._policy, self.experience, self._derived = policy, experience, derived
        self.can_learn = can_learn
        self.needs_recorded_data = False
        self.jit: Jit = "auto"
        self.guard = UpdateGuard()
        self.average = WeightAverage(policy)
        self.coefficients = Coefficients(policy.config, policy.run_state)
        self.updates: dict[str, Updates] = derived.new_table()
        self._scorers: dict[Hashable, EagerRunner | GraphRunner] = derived.new_table()
        self._trainability: Trainability | None = None
        self._compiled_for: tuple[object, ...] = ()
        self._has_checked_precision = False

    @property
    def is_trained(self) -> bool:
        return self.can_learn and self._policy.trainable

    @property
    def clones_recorded_data(self) -> bool:
        return losses.is_replaced_by_cloning(self._policy)

    def refresh(self, *, finds_new_layers: bool = True) -> None:
        """Takes up frozen and thawed weights, another optimizer, and a change of compiler."""
        policy = self._policy
        if not (self.can_learn and policy.built):
            return
        if finds_new_layers or self._trainability is None:
            self._trainability = Trainability(policy)
        how = policy.optimizer, policy.run_eagerly, self.jit
        if self._compiled_for == (*how, self._trainability.read()):
            return
        policy.builder.spread_freezing()
        self._derived.clear()
        # While everything is frozen, the optimizer keeps its moments for a later thaw.
        if policy.trainable_variables or not policy.optimizer.built:
            self._optimize(policy.trainable_variables)
        self._compiled_for = *how, self._trainability.read()

    def _optimize(self, weights: Sequence[keras.Variable]) -> None:
        optimizer = self._policy.optimizer
        current = list(map(id, optimized_variables(optimizer))) if optimizer.built else None
        if current != list(map(id, weights)):
            with self.devices.scope():
                build_for(optimizer, weights)
            self._derived.clear()
            self._compiled_for = ()

    @property
    def optimized(self) -> list[int]:
        """The weights that the optimizer has slots for, as places in `policy.weights`."""
        places = {id(weight): place for place, weight in enumerate(self._policy.weights)}
        return [places[id(weight)] for weight in optimized_variables(self._policy.optimizer)]

    def optimize(self, places: Sequence[int]) -> None:
        """Gives the optimizer the slots that a saved one had. `refresh` then adapts them."""
        weights = self._policy.weights
        if max(places, default=-1) >= len(weights):
            raise ValueError("The saved optimizer was for more weights than this policy has.")
        if self.can_learn:
            self._optimize([weights[place] for place in places])

    def numeric_columns(self, batch: SampleBatch) -> Columns:
        columns = {}
        for name, column in batch.items():
            if type(column) is np.ndarray and column.dtype in _READY_DTYPES:
                columns[name] = column
            elif is_numeric(column):
                columns[name] = tree_map(_narrowed, column)
        columns.pop("seq_lens", None)
        if self._policy.builder.num_states and "trajectory_starts" not in columns:
            columns["trajectory_starts"] = np.append(True, batch.trajectory_ends()[:-1])
        columns.update(self.experience.derived_columns(batch))
        return columns

    def _observe(self, columns: Columns, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        """Traced, before a batch's updates, so the networks learn the inputs they will act on."""
        builder, experience = self._policy.builder, self.experience
        mask *= columns.get("sequence_mask", 1.0)
        builder.input_encoder.update(columns, mask)
        if builder.reward_moments is not None and experience.reward_column in columns:
            values = columns[experience.reward_column]
            builder.reward_moments.update(values, mask, follows_drift=experience.critic_refits)
        return self.coefficients.reported()

    def _run(
        self, purpose: str, step: Callable[[Inputs], Stats], batch: SampleBatch, plan: Minibatching
    ) -> Stats:
        policy = self._policy
        if not (count := batch.count):
            raise ValueError("The batch has no rows.")
        policy.builder.require_built()
        self.refresh(finds_new_layers=False)
        if not self._has_checked_precision and "obs" in batch:
            self._has_checked_precision = bool(int(policy.optimizer.iterations.numpy())) or (
                check_float32_holds(policy.builder.observations, batch["obs"])
            )
        columns = policy.prepare_batch(batch)
        noise = policy.loss_noise(count, policy.run_state.streams["loss noise"])
        for name in columns.keys() & {"mask", *noise}:
            raise ValueError(f"Training adds a column `{name}` of its own. Rename the batch's.")
        columns = columns | noise
        if "sampled_actions" in columns:
            columns["actions"] = columns.pop("sampled_actions")
        if purpose not in self.updates:
            # XLA compiles for one device.
            jit = False if self.devices.strategy else self.jit
            self.updates[purpose] = Updates(policy, step, self._observe, self.guard, jit)
        with self.devices.scope():
            return LearnerStats(self.updates[purpose].run(columns, count, plan))

    def learn(self, batch: SampleBatch) -> Stats:
        step, plan = self._policy.train_step, self.experience.minibatching()
        share = self._policy.run_state.rate_share
        if share == 1.0 or not self._policy.config.get("adaptive_lr"):
            return self._run("learn", step, batch, plan)
        with self.coefficients.scaling(RATE, share) as rates:
            stats = self._run("learn", step, batch, plan)
        if rates and RATE in stats:
            stats[RATE] = rates[0]
        return stats

    def clone(self, batch: SampleBatch) -> Stats:
        """One pass of behaviour cloning, which leaves the critic alone."""
        policy = self._policy
        loss = functools.partial(losses.cloning_loss, policy)
        step = functools.partial(losses.minimize, policy, loss, regularizes_unused=False)
        size = policy.config.get("minibatch_size", _CLONING_MINIBATCH)
        plan = self.experience.minibatching()._replace(size=size, passes=1)
        return self._run("clone", step, batch, plan)

    def score(self, batch: SampleBatch) -> Columns:
        """On recorded rows: the `loss` that `fit` would see, each action's `logp`, a `sample`."""
        policy = self._policy

        def score(columns: Columns) -> Columns:
            inputs = policy.as_inputs(columns)
            clones = self.clones_recorded_data
            loss, _ = losses.cloning_loss(policy, inputs) if clones else policy.compute_loss(inputs)
            distribution = policy.action_distribution(inputs)
            log_probs = distribution.log_prob(inputs.get("unclipped_actions", inputs["actions"]))
            sample = distribution.sample(inputs["sampling_noise"])
            return {"loss": loss, "logp": log_probs, "sample": sample}

        generator = np.random.default_rng(0)
        noise = policy.loss_noise(batch.count, generator)
        shape = batch.count, policy.builder.noise_size
        noise = noise | {"sampling_noise": generator.random(shape, np.float32)}
        columns = self.numeric_columns(batch) | noise
        # Each row has its own state, from the live weights.
        columns.pop("trajectory_starts", None)
        leaves = tree_leaves(columns)
        key = *sorted(columns), *(leaf.dtype for leaf in leaves)
        if key not in self._scorers:
            runner = EagerRunner if policy.run_eagerly else GraphRunner
            self._scorers[key] = runner(score, tree_map(lambda leaf: leaf[:1].copy(), columns))
        return self._scorers[key](leaves)

"""The part of `Policy` that learns."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.runners import EagerRunner, GraphRunner
from kerasrl_cb.data.replay import ReplayBuffer
from kerasrl_cb.data.sample_batch import SampleBatch, is_numeric
from kerasrl_cb.learning.gradients import compute_gradients
from kerasrl_cb.learning.learner import Learner
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.policy.runtime import PolicyPart
from kerasrl_cb.policy.settings import declared_settings
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_map

Columns = dict[str, Tree]
Stats = dict[str, Any]
# Off-policy rounds grow to this many steps per env when each costs a trip to remote workers.
_REMOTE_FRAGMENT_LENGTH = 64
_CLONING_MINIBATCH = 64


class LearnerStats(Stats):
    """Flat stats that also answer to RLlib's `["learner_stats"]` and Keras's `["loss"]`."""

    def __missing__(self, name: str) -> Any:
        return self if name == "learner_stats" else {"loss": self.get("total_loss")}[name]


def _for_learner(column: Tree) -> Tree:
    if type(column) is not np.ndarray:
        return tree_map(_for_learner, column)
    return column.astype(np.float32) if column.dtype == np.float64 else column


class Learning(PolicyPart):
    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """The loss of a minibatch, and a dict of stats. It is traced."""
        raise NotImplementedError(f"{type(self).__name__} must define `compute_loss(batch)`.")

    def train_step(self, minibatch: Inputs) -> Stats:
        """One update; returns its stats. It is traced into the round's compiled loop."""
        return self.minimize(self.compute_loss, minibatch)

    def minimize(
        self,
        loss_of: Callable[[Inputs], Any],
        minibatch: Any,
        variables: Sequence[Any] | None = None,
    ) -> Stats:
        """One optimizer step on `loss_of(minibatch)` plus the encoder's own losses."""
        minibatch = self.as_inputs(minibatch, training=True)
        with tf.GradientTape() as tape:
            result = loss_of(minibatch)
            if not (
                isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)
            ):
                raise TypeError("`compute_loss` must return (loss, a dict of stats).")
            loss, stats = tf.cast(result[0], tf.float32), result[1]
            if loss.shape.rank:
                loss = minibatch.mean(tf.reshape(loss, [-1]))
            for extra in [x for losses in minibatch.layer_losses.values() for x in losses]:
                loss += tf.reduce_sum(tf.cast(extra, tf.float32))
        gradients = compute_gradients(self, tape, loss, variables)
        gradients.apply()
        return {**stats, "total_loss": loss, "grad_gnorm": gradients.norm}

    def cloning_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """The negative log-likelihood of recorded actions."""
        batch = self.as_inputs(batch)
        return -batch.mean(self.action_distribution(batch).log_prob(batch["actions"])), {}

    def after_learn(self, stats: Stats) -> None:
        """Called in Python after each `learn_on_batch`."""

    def postprocess_trajectory(
        self, batch: SampleBatch, other_agent_batches: Any = None, episode: Any = None
    ) -> SampleBatch:
        """Completes one agent's rows of one episode. Columns added here reach the loss.

        `other_agent_batches` is `{agent_id: (policy, batch)}` for the same episode and fragment.
        """
        return self.compute_advantages(
            batch if isinstance(batch, SampleBatch) else SampleBatch(batch)
        )

    def compute_advantages(self, batch: SampleBatch) -> SampleBatch:
        """Adds `advantages` and `value_targets`, if the algorithm has them.

        The batch may hold many trajectories. This runs again when a hook changes the rewards.
        """
        return batch

    # Mixins extend the next five, each calling `super()`.

    def prepare_batch(self, batch: SampleBatch) -> Columns:
        """The columns for the compiled updates, in NumPy."""
        columns = {
            name: _for_learner(column)
            for name, column in batch.items()
            if name != "seq_lens"
            and (column.dtype.kind in "biuf" if type(column) is np.ndarray else is_numeric(column))
        }
        if self._num_states:
            columns["trajectory_starts"] = np.append(True, batch.trajectory_ends()[:-1])
        if self.off_policy and "terminateds" not in columns and "dones" in columns:
            columns["terminateds"] = batch["terminateds"]
        return columns

    def update_statistics(self, columns: Columns, mask: tf.Tensor) -> None:
        """Traced, before a batch's updates: the networks then learn the inputs they will act on."""
        self.input_encoder.update(columns["obs"], mask)
        source = "rewards" if self.off_policy else "value_targets"
        if self.config["normalize_rewards"] and source in columns:
            self.reward_moments.update(columns[source], mask)

    def reported_coefficients(self) -> dict[str, tf.Tensor]:
        """Traced: scalars to report once per batch. Reading them from Python is far slower."""
        return {}

    def after_update(self, minibatch: Inputs) -> None:
        """Traced, after each `train_step`."""

    def finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        """In Python, after a batch's updates. It may add to `stats`."""

    def check_columns(self, columns: Columns) -> None:
        layouts = {"obs": self.observation_layout, "new_obs": self.observation_layout}
        for name, layout in (layouts | {"actions": self.action_layout}).items():
            if name != "obs" and name not in columns:
                continue
            wanted = [leaf.shape for leaf in layout.leaves]
            found = (
                [leaf.shape[1:] for leaf in tree_leaves(columns[name])] if name in columns else None
            )
            if found != wanted:
                raise ValueError(
                    f"Column `{name}` must have rows of shape {wanted}, but has {found}."
                )
        for name in columns.keys() & {
            "rewards",
            "advantages",
            "value_targets",
            "action_logp",
            "terminateds",
        }:
            if columns[name].ndim != 1:
                raise ValueError(
                    f"Column `{name}` must have one number per row, "
                    f"not shape {columns[name].shape}."
                )

    def _learn(
        self, purpose: str, step: Any, shape: tuple[int | None, int], batch: Any
    ) -> tuple[SampleBatch, Stats]:
        if not isinstance(batch, SampleBatch):
            batch = SampleBatch(batch)
        if not (count := batch.count):
            raise ValueError("The batch has no rows.")
        compiled = self._runtime.compiled
        if purpose not in compiled:
            self.require_built()
            compiled[purpose] = Learner(self, step, shape)
        columns = self.prepare_batch(batch)
        noise = self.loss_noise(count, self.streams["loss noise"])
        for name in columns.keys() & {"mask", *noise}:
            raise ValueError(f"Training adds a column `{name}` of its own. Rename the batch's.")
        columns = columns | noise
        if "sampled_actions" in columns:
            columns["actions"] = columns.pop("sampled_actions")
        return batch, LearnerStats(compiled[purpose].learn(columns, count))

    def learn_on_batch(self, batch: SampleBatch) -> Stats:
        """Learns from postprocessed rows, and returns the mean stats of the updates.

        An on-policy algorithm makes its passes over shuffled minibatches. An off-policy one makes
        one update per `train_batch_size` rows, and also returns each row's `td_error`.
        """
        config = self.config
        size = config.get("train_batch_size" if self.off_policy else "minibatch_size")
        batch, stats = self._learn(
            "learner", self.train_step, (size, config.get("num_sgd_iter", 1)), batch
        )
        self.finish_batch(batch, stats)
        self.after_learn(stats)
        return stats

    def clone_on_batch(self, batch: SampleBatch) -> Stats:
        """One pass of behaviour cloning, which leaves the critic alone."""
        size = self.config.get("minibatch_size", _CLONING_MINIBATCH)
        return self._learn(
            "cloner", lambda rows: self.minimize(self.cloning_loss, rows), (size, 1), batch
        )[1]

    def score_batch(self, batch: SampleBatch) -> tuple[float, np.ndarray]:
        """The loss that `fit` would see on recorded rows, and their actions' log-probabilities."""

        def score(columns: Columns) -> Columns:
            inputs = self.as_inputs(columns)
            clones = self.learns_from_rewards and not self.off_policy
            loss, _ = (self.cloning_loss if clones else self.compute_loss)(inputs)
            return {
                "loss": loss,
                "logp": self.action_distribution(inputs).log_prob(inputs["actions"]),
            }

        columns = Learning.prepare_batch(self, batch) | self.loss_noise(
            batch.count, np.random.default_rng(0)
        )
        leaves = tree_leaves(columns)
        key = f"score {sorted(columns)} {[leaf.dtype for leaf in leaves]}"
        if key not in self._runtime.compiled:
            example = tree_map(lambda leaf: leaf[:1].copy(), columns)
            self._runtime.compiled[key] = (
                EagerRunner(score, example) if self.run_eagerly else GraphRunner(score, example)
            )
        result = self._runtime.compiled[key](leaves)
        return float(np.mean(result["loss"])), result["logp"]

    def loss_noise(self, count: int, generator: np.random.Generator) -> Columns:
        """Random columns that the loss needs. As inputs, they are the same with and without XLA."""
        return {}

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """An off-policy algorithm's replay. It lasts from one `fit` to the next."""
        if self._runtime.replay is None:
            self._runtime.replay = self.new_replay_buffer()
        return self._runtime.replay

    def new_replay_buffer(self) -> ReplayBuffer:
        if not self.off_policy:
            raise AttributeError(f"{type(self).__name__} is on-policy, and has no replay.")
        names = ("replay_capacity", "n_step", "gamma", "prioritized_replay")
        capacity, n_step, gamma, prioritized = (self.config[name] for name in names)
        return ReplayBuffer(capacity, n_step, gamma, prioritized, seed=self.streams["replay"])

    def fragment_length(self, num_workers: int) -> int:
        length = self.config["rollout_fragment_length"]
        if num_workers and self.off_policy and self.config["gradient_steps"] is None:
            is_default = length == declared_settings(type(self))["rollout_fragment_length"].default
            return max(length, _REMOTE_FRAGMENT_LENGTH) if is_default else length
        return length

    def updates_for(self, env_steps: int, round_length: int) -> int:
        """Beside a policy with longer fragments, a round holds several of this one's."""
        config = self.config
        if config["gradient_steps"] is None:
            return max(1, round(env_steps / self.steps_per_update))
        return max(
            1, round(config["gradient_steps"] * round_length / config["rollout_fragment_length"])
        )

    @property
    def is_warming_up(self) -> bool:
        """Continuous off-policy learners first fill their replay with uniform actions."""
        if not self.off_policy or self.counters["offline_steps"]:
            return False
        return self.timestep < self.config["learning_starts"] and all(
            f.is_box for f in self.action_layout.leaves
        )

    def td_targets(self, batch: Inputs, next_values: tf.Tensor) -> tf.Tensor:
        """r + γⁿ V', where only a real end, and not a time limit, drops V'."""
        rewards = tf.cast(batch["rewards"], tf.float32)
        if self.config["normalize_rewards"]:
            rewards /= self.reward_moments.root_mean_square
        future = batch.get("discounts", self.config["gamma"]) * next_values
        return tf.stop_gradient(
            rewards + tf.where(tf.cast(batch["terminateds"], tf.bool), 0.0, future)
        )

"""`PolicyDefinition`: what an algorithm defines, and the tools that it does so with."""

from collections.abc import Hashable, Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning import losses
from kerasrl_cb.learning.coefficients import RATE, Coefficient, rate_variables
from kerasrl_cb.learning.learner import Learner
from kerasrl_cb.learning.protocols import Columns, Stats
from kerasrl_cb.networks.builder import NetworkBuilder
from kerasrl_cb.networks.distributions import ActionDistribution, Distribution
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.networks.network import Network, Torso
from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.overrides import stock
from kerasrl_cb.utils.run_state import RunState
from kerasrl_cb.utils.trees import Tree


class PolicyDefinition(keras.Model):
    """The maths of a policy. `Policy` makes the parts that run it."""

    settings: Mapping[str, object] = {}
    off_policy = False
    loss_ignores_padding = False
    steps_per_update = 4
    _has_critic = False
    _needs_recorded_data = False

    config: Config
    run_state: RunState
    builder: NetworkBuilder
    learner: Learner

    def build_networks(self) -> None:
        """Makes the networks, as attributes. The spaces are known by now."""

    @stock
    def action_distribution(self, inputs: Inputs) -> Distribution:
        """The distribution of actions for a batch of inputs. It is traced."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `action_distribution(inputs)` to learn, or "
            "`compute_actions` to follow a script."
        )

    def compute_loss(self, batch: Inputs) -> tuple[tf.Tensor, Stats]:
        """The loss of a minibatch, and a dict of stats. It is traced."""
        raise NotImplementedError(f"{type(self).__name__} must define `compute_loss(batch)`.")

    @stock
    def train_step(self, minibatch: Inputs) -> Stats:
        """One update; returns its stats. It is traced into the round's compiled loop."""
        return self.minimize(self.compute_loss, minibatch)

    def extra_action_outputs(self, inputs: Inputs) -> dict[str, tf.Tensor]:
        """More columns to record with each action. It is traced; add to `super()`'s."""
        return {}

    @stock
    def postprocess_trajectory(
        self,
        batch: SampleBatch,
        other_agent_batches: Mapping[Hashable, tuple[ActingModel, SampleBatch]] | None = None,
        episode: Episode | None = None,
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

    def prepare_batch(self, batch: SampleBatch) -> Columns:
        """The NumPy columns for a batch's updates. Add to `super()`'s."""
        return self.learner.numeric_columns(batch)

    def loss_noise(self, count: int, generator: np.random.Generator) -> Columns:
        """Random columns that the loss needs. As inputs, they are the same with and without XLA."""
        return {}

    def after_update(self, minibatch: Inputs) -> None:
        """Traced, after each `train_step`. Call `super()`."""

    def after_learn(self, stats: Stats) -> None:
        """Called in Python after each `learn_on_batch`."""

    def _check_spaces(self, observations: Layout, actions: Layout) -> None:
        """Raises if the algorithm cannot serve these spaces."""

    def _read_values(
        self, inputs: Inputs, distribution: Distribution, actions: Tree
    ) -> dict[str, tf.Tensor]:
        """`value` and `q_values` for `predict`, as far as there are any, in the env's units."""
        if self.builder.state_space is not None:
            return {}
        extras = self.extra_action_outputs(inputs)
        names = {"value": "vf_preds", "q_values": "q_values"}
        return {name: extras[column] for name, column in names.items() if column in extras}

    # Mixins extend the next three, each calling `super()` first.

    def _add_coefficients(self) -> None:
        self.learner.coefficients.add(RATE, self._rate())

    def _complete_networks(self) -> None:
        """After `build_networks`."""

    def _finish_batch(self, batch: SampleBatch, stats: Stats) -> None:
        """In Python, after a batch's updates. It may add to `stats`."""

    def _rate(self) -> Coefficient:
        return Coefficient(
            ("lr",), lambda: self.config["lr"], lambda: rate_variables(self.optimizer)
        )

    @property
    def observation_layout(self) -> Layout:
        """The leaves of the observation space, once the policy is built."""
        return self.builder.observations

    @property
    def action_layout(self) -> Layout:
        """The leaves of the action space, once the policy is built."""
        return self.builder.actions

    @property
    def action_size(self) -> int:
        """The width of an action as features: one-hot where it is discrete."""
        return self.builder.action_size

    @property
    def distribution_size(self) -> int:
        """How many `parameters` `make_distribution` takes."""
        return ActionDistribution.parameter_size(self.action_layout)

    @property
    def default_num_envs(self) -> int:
        """Copies of the env, when `fit` is not told. A subclass may set it."""
        return self.learner.experience.default_num_envs

    def add_scalar(self, name: str, value: float, trainable: bool = False) -> keras.Variable:
        """A float32 weight. Compiled code reads it anew at each call, and it is saved."""
        initializer = keras.initializers.Constant(value)
        return self.add_weight(
            (), initializer, "float32", trainable=trainable, autocast=False, name=name
        )

    def make_network(
        self,
        outputs: int,
        *,
        gain: float | None = 1.0,
        torso: Torso | None = None,
        takes_actions: bool = False,
        is_critic: bool = False,
        name: str | None = None,
    ) -> Network:
        """The `encoder`, a clone of it, or the default network, with a linear head.

        Args:
            outputs: the head's width.
            gain: the scale of its orthogonal weights, or None for small uniform ones. A policy's
                head starts near uniform with 0.01.
            torso: another network's `torso`, to share it.
            takes_actions: makes a critic that is called as `network(inputs, actions)`.
            is_critic: gives it the critics' own network and inputs, if the settings have any.
        """
        return self.builder.make_network(outputs, gain, torso, takes_actions, is_critic, name)

    def make_distribution(
        self, parameters: tf.Tensor, inputs: Inputs | None = None
    ) -> ActionDistribution:
        """From logits, and for Boxes means then log deviations. It obeys the mask in `inputs`."""
        mask = None if inputs is None else inputs.action_mask
        return ActionDistribution(self.action_layout, parameters, mask)

    def as_inputs(self, columns: Mapping[str, Tree], training: bool = False) -> Inputs:
        """A batch as the networks take it: tensors, with floats in float32."""
        return self.builder.as_inputs(columns, training)

    def minimize(
        self,
        loss_of: losses.Loss,
        minibatch: Mapping[str, Tree],
        variables: Sequence[keras.Variable] | None = None,
    ) -> Stats:
        """One optimizer step on `loss_of(minibatch)`, plus the layers' own losses."""
        return losses.minimize(self, loss_of, self.as_inputs(minibatch, training=True), variables)

    def td_targets(self, batch: Inputs, next_values: tf.Tensor) -> tf.Tensor:
        """r + γⁿ V', where only a real end, and not a time limit, drops V'.

        With `normalize_rewards`, both are in units of `reward_moments.root_mean_square`.
        """
        rewards = tf.cast(batch["rewards"], tf.float32)
        if (moments := self.builder.reward_moments) is not None:
            rewards /= moments.root_mean_square
        discounts = batch["discounts"] if "discounts" in batch else self.config["gamma"]
        future = tf.where(tf.cast(batch["terminateds"], tf.bool), 0.0, discounts * next_values)
        return tf.stop_gradient(rewards + future)

    def _in_env_units(self, values: tf.Tensor) -> tf.Tensor:
        """From the units of `td_targets`."""
        moments = self.builder.reward_moments
        return values if moments is None else values * moments.root_mean_square

"""The part of `Policy` that turns spaces into networks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.data.sample_batch import is_numeric
from kerasrl_cb.networks.distributions import ActionDistribution, Distribution
from kerasrl_cb.networks.inputs import InputEncoder, Inputs
from kerasrl_cb.networks.memory import Memory
from kerasrl_cb.networks.network import (
    HIDDEN_GAIN,
    Network,
    Torso,
    clone_encoder,
    dense,
    picture_size,
    refresh_normalization,
)
from kerasrl_cb.networks.normalizers import RunningMoments, ValueMoments
from kerasrl_cb.policy.runtime import PolicyPart
from kerasrl_cb.spaces.layout import MASK_KEY, Layout
from kerasrl_cb.spaces.masks import flat_mask
from kerasrl_cb.utils.random import python_random_seeded
from kerasrl_cb.utils.trees import Tree, tree_map


@contextlib.contextmanager
def _default_dtype_policy(policy: keras.DTypePolicy) -> Iterator[None]:
    """Layers made now get the precision that the policy was made, or saved, with."""
    before = keras.config.dtype_policy()
    keras.config.set_dtype_policy(policy)
    try:
        yield
    finally:
        keras.config.set_dtype_policy(before)


class Building(PolicyPart):
    def build_networks(self) -> None:
        """Makes the networks, as attributes. The spaces are known by now."""

    def check_spaces(self, observations: Layout, actions: Layout) -> None:
        """Raises if the algorithm cannot serve these spaces."""

    def build_for_mixins(self) -> None:
        """Mixins complete the networks here, each calling `super()` first."""

    @property
    def _knows_spaces(self) -> bool:
        return hasattr(self, "action_layout")

    @property
    def observation_space(self) -> Any:
        return (
            self.observation_layout.space
            if self._knows_spaces
            else self.config["observation_space"]
        )

    @property
    def action_space(self) -> Any:
        return self.action_layout.space if self._knows_spaces else self.config["action_space"]

    def adapt_to(
        self, observation_space: Any, action_space: Any, source: str, guessed: bool = False
    ) -> None:
        """Builds for these spaces, or checks that the policy fits them."""
        theirs = Layout(observation_space, "observation"), Layout(action_space, "action")
        own = self.observation_space, self.action_space
        layouts = [
            t if space is None else Layout(space, t.role)
            for space, t in zip(own, theirs, strict=True)
        ]
        for ours, other in zip(layouts, theirs, strict=True):
            if not ours.fits(other, loosely=self._runtime.spaces_are_guessed):
                raise ValueError(
                    f"{source} has the {ours.role} space {other.space}, but the policy is built "
                    f"for {ours.space}. Use an env with the policy's spaces, or a new policy."
                )
        if not self.built:
            self._runtime.spaces_are_guessed = guessed
            self._build(*layouts)

    def _build(self, observations: Layout, actions: Layout) -> None:
        if self._torsos_made:
            raise RuntimeError("This policy failed while it was being built. Make a new one.")
        self.check_spaces(observations, actions)
        if observations.has_mask:
            flat_mask(observations.zeros(1)[MASK_KEY], actions)
        self.observation_layout, self.action_layout = observations, actions
        if self.off_policy:
            self.replay_buffer.check_fits(
                {"obs": observations.zeros(1), "new_obs": observations.zeros(1)}
            )
        config = self.config
        if self.can_learn:
            views = config["view_requirements"]
            self.input_encoder = InputEncoder(
                observations, actions, views, config["normalize_observations"]
            )
            if config["normalize_rewards"]:
                # Only a critic that refits within a round can follow a mean that moves with it.
                refits = not self.off_policy and config.get("num_sgd_iter", 1) > 1
                kind = ValueMoments if refits else RunningMoments
                self.reward_moments = kind(name="reward_moments")
            seed = self.streams.draw_seed("weights")
            with python_random_seeded(seed), _default_dtype_policy(self.dtype_policy):
                self.build_networks()
                self.build_for_mixins()
                # This call also builds any layer of a user's that is still lazy.
                self.noise_size = self.action_distribution(self._example_inputs()).noise_size
            self._fit_optimizer_to_weights()
        self.built = True

    @property
    def normalizers(self) -> list[keras.Layer]:
        return [
            getattr(self, name)
            for name in ("input_encoder", "reward_moments")
            if hasattr(self, name)
        ]

    @property
    def sees_pictures(self) -> bool:
        return any(map(picture_size, self.input_encoder.image_leaves()))

    def example_columns(self) -> dict[str, Tree]:
        """One row of zeros of everything that the networks read."""
        sources = {
            "obs": self.observation_layout.zeros(1),
            "actions": self.action_layout.sample_zeros(1),
        }
        sources["rewards"] = np.zeros(1, np.float32)
        columns = {"obs": sources["obs"]}
        for name, view in self.input_encoder.views.items():
            rows = np.zeros((1, *np.shape(view.shift)), int)
            columns[name] = tree_map(lambda leaf, rows=rows: leaf[rows], sources[view.data_col])
        return columns | {
            f"state_in_{i}": state[None] for i, state in enumerate(self.initial_memory())
        }

    def _example_inputs(self) -> Inputs:
        return self.as_inputs(self.example_columns())

    def as_inputs(self, columns: Mapping[str, Any], training: bool = False) -> Inputs:
        """A batch as the networks take it: tensors, with floats in float32."""
        if isinstance(columns, Inputs):
            return columns

        def convert(leaf: Any) -> tf.Tensor:
            tensor = tf.convert_to_tensor(leaf)
            return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor

        numeric = {
            n: c for n, c in columns.items() if not isinstance(c, np.ndarray) or is_numeric(c)
        }
        return Inputs(tree_map(convert, numeric), self.input_encoder, training)

    def in_model_dtypes(self, columns: Mapping[str, Tree]) -> dict[str, Tree]:
        views = self.config["view_requirements"]

        def convert(name: str, column: Tree) -> Tree:
            if name == "obs" or (name in views and views[name].data_col == "obs"):
                return tree_map(
                    lambda f, x: x.astype(f.model_dtype), self.observation_layout.tree, column
                )
            return tree_map(lambda x: x if x.dtype == bool else x.astype(np.float32), column)

        return {name: convert(name, column) for name, column in columns.items()}

    def initial_memory(self) -> list[np.ndarray]:
        """The recurrent state at an episode's start."""
        if not self.can_learn:
            return [np.asarray(state) for state in self.get_initial_state()]
        return [
            np.zeros(self.config["lstm_cell_size"], np.float32) for _ in range(self._num_states)
        ]

    def _make_torso(self, takes_actions: bool) -> Torso:
        config, encoder = self.config, self.config["encoder"]
        is_clone = encoder is not None and self._torsos_made > 0
        self._torsos_made += 1
        image_leaves = self.input_encoder.image_leaves()
        is_complete = encoder is not None or all(map(picture_size, image_leaves))
        gain = None if self.off_policy else HIDDEN_GAIN
        widths = () if is_complete and not takes_actions else config["hidden_units"]
        hidden = [dense(width, config["activation"], gain) for width in widths]
        torso = Torso(clone_encoder(encoder) if is_clone else encoder, image_leaves, hidden)
        features = self._features_of(torso, takes_actions)
        if is_clone and torso.encoder is not None:
            # A pre-trained encoder should start each network that uses it.
            torso.encoder.set_weights(encoder.get_weights())
            refresh_normalization(torso.encoder)
        if config.get("use_lstm"):
            sizes = (features.shape[1], config["lstm_cell_size"], config["max_seq_len"])
            torso.memory = Memory(*sizes, first_state=self._num_states)
            self._num_states += 2
        return torso

    def _features_of(self, torso: Torso, takes_actions: bool) -> tf.Tensor:
        inputs = self._example_inputs()
        actions = tf.zeros((1, self.action_size)) if takes_actions else None
        try:
            return torso.run(inputs, actions)
        except Exception as error:
            shapes = tree_map(lambda tensor: (None, *tensor.shape[1:]), inputs.encoded)
            error.add_note(f"The `encoder` must take float32 inputs of these shapes: {shapes}")
            raise

    @property
    def action_size(self) -> int:
        """The width of an action as features: one-hot where it is discrete."""
        leaves = self.action_layout.leaves
        return sum(sum(leaf.choices) if leaf.is_categorical else leaf.size for leaf in leaves)

    def make_network(
        self,
        outputs: int,
        *,
        gain: float | None = 1.0,
        torso: Torso | None = None,
        takes_actions: bool = False,
        name: str | None = None,
    ) -> Network:
        """The `encoder`, a clone of it, or the default network, with a linear head.

        Args:
            outputs: the head's width.
            gain: the scale of its orthogonal weights, or None for small uniform ones. A policy's
                head starts near uniform with 0.01.
            torso: another network's `torso`, to share it.
            takes_actions: makes a critic that is called as `network(inputs, actions)`.
        """
        torso = torso or self._make_torso(takes_actions)
        head = dense(outputs, None, gain)
        head.build(self._features_of(torso, takes_actions).shape)
        return Network(torso, head, name=name)

    def make_distribution(
        self, parameters: tf.Tensor, inputs: Inputs | None = None
    ) -> ActionDistribution:
        """From logits, and for Boxes means then log deviations. It obeys the mask in `inputs`."""
        mask = None if inputs is None else inputs.action_mask
        return ActionDistribution(self.action_layout, parameters, mask)

    @property
    def distribution_size(self) -> int:
        """How many `parameters` `make_distribution` takes."""
        return ActionDistribution.parameter_size(self.action_layout)

    def action_distribution(self, inputs: Inputs) -> Distribution:
        """The distribution of actions for a batch of inputs. It is traced."""
        raise NotImplementedError(
            f"{type(self).__name__} must define `action_distribution(inputs)` to learn, or "
            "`compute_actions` to follow a script."
        )

    def drop_stale_copies(self) -> None:
        """After weights were set from outside. Traces hold `Normalization`'s as constants."""
        self._runtime.scheduled.clear()
        if refresh_normalization(self):
            self._runtime.compiled.clear()

"""`NetworkBuilder`: from a policy's spaces and settings to its networks and their inputs."""

import contextlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import cast

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.data.sample_batch import is_numeric
from kerasrl_cb.networks.freezing import Flags, Trainability
from kerasrl_cb.networks.inputs import GLOBAL_STATE, InputEncoder, Inputs
from kerasrl_cb.networks.memory import Memory
from kerasrl_cb.networks.network import (
    Network,
    Torso,
    clone_encoder,
    dense,
    picture_size,
    refresh_normalization,
)
from kerasrl_cb.networks.normalizers import RunningMoments
from kerasrl_cb.spaces.layout import MASK_KEY, Layout
from kerasrl_cb.spaces.masks import flat_mask, mask_format
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.random import python_random_seeded
from kerasrl_cb.utils.run_state import RunState
from kerasrl_cb.utils.trees import Tree, tree_map

Columns = dict[str, Tree]


class NetworkBuilder:
    """Knows the spaces, and every network that was made through it.

    Attributes:
        targets: networks that only follow others, and so are never trainable.
        state_space: of the env's global state, for a centralised critic.
        num_states: the arrays in the recurrent state.
        noise_size: the uniform numbers that one sampled action takes.
    """

    observations: Layout
    actions: Layout
    input_encoder: InputEncoder

    def __init__(
        self,
        config: Config,
        run_state: RunState,
        hidden_gain: float | None,
        build: Callable[[Layout, Layout], None],
    ) -> None:
        self._config, self._run_state = config, run_state
        self._hidden_gain, self._build = hidden_gain, build
        self._torsos: list[Torso] = []
        self._encoder_of: list[keras.Layer | None] = []
        self._encoder_flags: dict[int, Flags] = {}
        self._following: set[int] = set()
        self.state_space: gym.spaces.Box | None = None
        self._mask_order_fault: str | None = None
        self.is_built = False
        self.reward_moments: RunningMoments | None = None
        self.normalizers: list[keras.Layer] = []
        self.targets: list[keras.Layer] = []
        self.num_states = 0
        self.noise_size = 0

    @property
    def sequence_length(self) -> int:
        """The rows that must stay together in a minibatch."""
        return self._config["max_seq_len"] if self.num_states else 1

    @property
    def spaces(self) -> tuple[gym.Space | None, gym.Space | None]:
        """Of observations and of actions, as far as they are known."""
        if hasattr(self, "actions"):
            return self.observations.space, self.actions.space
        return self._config["observation_space"], self._config["action_space"]

    @property
    def has_networks(self) -> bool:
        return bool(self.normalizers)

    @property
    def visible(self) -> Layout:
        """The observations without their privileged keys."""
        return self.input_encoder.visible if self.has_networks else self.observations

    @property
    def awaits_state(self) -> bool:
        return bool(self._config.get("centralized_critic")) and self.state_space is None

    def meet_state(self, space: gym.spaces.Box | None, source: str) -> None:
        """For a centralised critic: builds for this global state, or checks that it fits."""
        if self.state_space is None:
            self.state_space = space
        elif space is None or space.shape != self.state_space.shape:
            raise ValueError(
                f"`centralized_critic` needs a `state()` of shape {self.state_space.shape}, "
                f"and {source} has {space.shape if space else 'none'}."
            )

    def require_built(self) -> None:
        if not self.is_built:
            raise ValueError(
                "This policy is not built yet. Call `fit` first, or make it with "
                "`observation_space=` and `action_space=`."
            )

    def adapt_to(self, observation_space: gym.Space, action_space: gym.Space, source: str) -> None:
        """Builds the policy for these spaces, or checks that it fits them."""
        limit, channels_first = self._config["max_entities"], self._config["channels_first"]
        theirs = (
            Layout(observation_space, "observation", None, limit),
            Layout(action_space, "action"),
        )
        layouts = [
            Layout(other.space if space is None else space, other.role, channels_first, limit)
            for space, other in zip(self.spaces, theirs, strict=True)
        ]
        for ours, other in zip(layouts, theirs, strict=True):
            if not ours.fits(other, loosely=self._run_state.spaces_are_guessed):
                raise ValueError(
                    f"{source} has the {ours.role} space {other.space}, but the policy is built "
                    f"for {ours.space}. Use an env with the policy's spaces, or a new policy."
                )
        self._check_mask_order(layouts[1], theirs[1], source)
        if layouts[0].has_mask:
            self.require_same_mask_order()
        if self.is_built:
            return
        if self.awaits_state:
            raise ValueError(
                f"`centralized_critic` needs a multi-agent env with `state()`. {source} has none."
            )
        if self._torsos:
            raise RuntimeError("This policy failed while it was being built. Make a new one.")
        observations, actions = layouts
        if observations.has_mask:
            flat_mask(observations.zeros(1)[MASK_KEY], actions)
        self._build(observations, actions)
        self.is_built = True

    def _check_mask_order(self, ours: Layout, theirs: Layout, source: str) -> None:
        is_same = list(mask_format(ours).places) == list(mask_format(theirs).places)
        self._mask_order_fault = (
            None
            if is_same
            else (
                f"{source} has the action space {theirs.space}, whose keys are in another order "
                f"than in the policy's {ours.space}. A flat `action_mask` follows that order, so "
                "make them the same."
            )
        )

    def require_same_mask_order(self) -> None:
        if self._mask_order_fault:
            raise ValueError(self._mask_order_fault)

    def make_normalizers(self) -> None:
        config = self._config
        self.input_encoder = InputEncoder(self.observations, self.actions, self.state_space, config)
        self.normalizers = [self.input_encoder]
        if config["normalize_rewards"]:
            self.reward_moments = RunningMoments(name="reward_moments", of_rewards=True)
            self.normalizers.append(self.reward_moments)

    @contextlib.contextmanager
    def making_layers(self, precision: keras.DTypePolicy) -> Iterator[None]:
        """Layers made now follow the policy's seed, and the precision that it was made with."""
        with python_random_seeded(self._run_state.streams.draw_seed("weights")):
            before = keras.config.dtype_policy()
            keras.config.set_dtype_policy(precision)
            try:
                yield
            finally:
                keras.config.set_dtype_policy(before)

    @property
    def sees_pictures(self) -> bool:
        return any(map(picture_size, self.input_encoder.observed_leaves(for_critics=False)))

    @property
    def shaping_settings(self) -> dict[str, object]:
        """The settings that give the weights their meaning."""
        names = ["normalize_observations", "normalize_rewards", "num_quantiles"]
        if any(torso.hidden for torso in self._torsos):
            names += ["hidden_units", "activation", "layer_norm"]
        if self.has_networks and self.input_encoder.has_other_inputs:
            names.append("normalize_all_inputs")
        values = self._config.snapshot() if self.has_networks else {}
        return {name: values[name] for name in names if name in values}

    @property
    def action_size(self) -> int:
        leaves = self.actions.leaves
        return sum(sum(leaf.choices) if leaf.is_categorical else leaf.size for leaf in leaves)

    def initial_memory(self) -> list[np.ndarray]:
        """The LSTMs' state at an episode's start."""
        return [
            np.zeros(self._config["lstm_cell_size"], np.float32) for _ in range(self.num_states)
        ]

    def example_columns(self) -> Columns:
        """One row of zeros of everything that the networks read."""
        sources = {
            "obs": self.observations.zeros(1),
            "actions": self.actions.sample_zeros(1),
            "rewards": np.zeros(1, np.float32),
        }
        columns = {"obs": sources["obs"]}
        if self.state_space is not None:
            columns[GLOBAL_STATE] = np.zeros((1, *self.state_space.shape), np.float32)
        for name, view in self.input_encoder.views.items():
            rows = np.zeros((1, *np.shape(view.shift)), int)
            columns[name] = tree_map(lambda leaf, rows=rows: leaf[rows], sources[view.data_col])
        return columns | {
            f"state_in_{i}": state[None] for i, state in enumerate(self.initial_memory())
        }

    def as_inputs(self, columns: Mapping[str, Tree], training: bool = False) -> Inputs:
        if isinstance(columns, Inputs):
            return columns

        def convert(leaf: np.ndarray | tf.Tensor) -> tf.Tensor:
            tensor = tf.convert_to_tensor(leaf)
            return tf.cast(tensor, tf.float32) if tensor.dtype.is_floating else tensor

        numeric = {
            n: c for n, c in columns.items() if not isinstance(c, np.ndarray) or is_numeric(c)
        }
        return Inputs(tree_map(convert, numeric), self.input_encoder, training)

    def in_model_dtypes(self, columns: Mapping[str, Tree]) -> Columns:
        views = self._config["view_requirements"]

        def convert(name: str, column: Tree) -> Tree:
            if name == "obs" or (name in views and views[name].data_col == "obs"):
                return tree_map(
                    lambda f, x: x.astype(f.model_dtype), self.observations.tree, column
                )
            if name == "judged_actions":
                return column
            return tree_map(lambda x: x if x.dtype == bool else x.astype(np.float32), column)

        return {name: convert(name, column) for name, column in columns.items()}

    def make_network(
        self,
        outputs: int,
        gain: float | None,
        torso: Torso | None,
        takes_actions: bool,
        is_critic: bool,
        name: str | None,
    ) -> Network:
        torso = torso or self._make_torso(takes_actions, is_critic)
        head = dense(outputs, None, gain)
        head.build(self._features_of(torso).shape)
        return Network(torso, head, name=name)

    def _own_network(self, is_critic: bool) -> tuple[keras.Layer | None, tuple[int, ...] | None]:
        """The encoder to use, and the critics' own widths if they were given."""
        config = self._config
        encoder, widths = config.get("critic_encoder"), config.get("critic_hidden_units")
        if not is_critic or (encoder is None and widths is None):
            if is_critic and config["encoder"] is not None and self.input_encoder.has_privileges:
                raise ValueError(
                    "The `encoder` does not take what only critics see. Also give a "
                    "`critic_encoder`, or `critic_hidden_units` for the default network."
                )
            return config["encoder"], None
        return encoder, widths

    def _make_torso(self, takes_actions: bool, is_critic: bool) -> Torso:
        config, (encoder, widths) = self._config, self._own_network(is_critic)
        is_clone = encoder is not None and any(own.encoder is encoder for own in self._torsos)
        leaves = self.input_encoder.observed_leaves(for_critics=is_critic)
        is_normalized = config["layer_norm"] and (widths is None or "layer_norm" in config.given)
        if widths is None:
            is_complete = encoder is not None or all(map(picture_size, leaves))
            widths = () if is_complete and not takes_actions else config["hidden_units"]
        hidden = [
            dense(width, config["activation"], self._hidden_gain, normalized=is_normalized)
            for width in widths
        ]
        own = clone_encoder(encoder) if is_clone else encoder
        torso = Torso(own, leaves, hidden, is_critic=is_critic, takes_actions=takes_actions)
        self._torsos.append(torso)
        self._encoder_of.append(encoder)
        if config.get("use_lstm") and takes_actions:
            self._add_memory(torso, torso.encode(self.as_inputs(self.example_columns())))
        features = self._features_of(torso)
        if is_clone and torso.encoder is not None and encoder is not None:
            # A pre-trained encoder should start each network that uses it.
            torso.encoder.set_weights(encoder.get_weights())
            refresh_normalization(torso.encoder)
        if config.get("use_lstm") and not takes_actions:
            self._add_memory(torso, features)
        return torso

    def _add_memory(self, torso: Torso, features: tf.Tensor) -> None:
        config = self._config
        sizes = features.shape[1], config["lstm_cell_size"]
        torso.memory = Memory(*sizes, lambda: config["max_seq_len"], self.num_states)
        self.num_states += 2

    def set_targets(self, pairs: Sequence[tuple[keras.Layer, keras.Layer]]) -> None:
        """Of (online, target) pairs. A target starts from its online network's stored state."""
        self.targets = [target for _, target in pairs]

        def memories(network: keras.Layer) -> list[Memory]:
            return [layer for layer in all_layers(network) if isinstance(layer, Memory)]

        twins = [twin for pair in pairs for twin in zip(*map(memories, pair), strict=True)]
        self._following = {id(copy) for _, copy in twins}
        for number, torso in enumerate(remembering := self._remembering()):
            cast(Memory, torso.memory).first_state = 2 * number
        for source, copy in twins:
            copy.first_state = source.first_state
        self.num_states = 2 * len(remembering)

    def _remembering(self) -> list[Torso]:
        return [
            t for t in self._torsos if t.memory is not None and id(t.memory) not in self._following
        ]

    def advance_memories(self, inputs: Inputs) -> None:
        """Also those of critics that acting does not run."""
        for torso in self._remembering():
            torso.features(inputs)

    def _features_of(self, torso: Torso) -> tf.Tensor:
        inputs = self.as_inputs(self.example_columns())
        actions = tf.zeros((1, self.action_size)) if torso.takes_actions else None
        try:
            return torso.run(inputs, actions)
        except Exception as error:
            seen = inputs.for_critics if torso.is_critic else inputs
            shapes = tree_map(lambda tensor: (None, *tensor.shape[1:]), seen.encoded)
            error.add_note(f"The `encoder` must take float32 inputs of these shapes: {shapes}")
            raise

    @property
    def encoders(self) -> list[keras.Layer]:
        """The user's encoder, then its clones."""
        return [torso.encoder for torso in self._torsos if torso.encoder is not None]

    def spread_freezing(self) -> None:
        """Clones follow what was frozen or thawed in the encoder, and targets stay frozen."""
        for target in self.targets:
            target.trainable = False
        for source, *clones in self._families():
            flags = Trainability(source.encoder).read()
            # Freezing the whole actor also freezes its encoder, but says nothing of the critic's.
            if flags != self._encoder_flags.get(id(source)) and source.trainable:
                for clone in clones:
                    if clone.trainable:
                        Trainability(clone.encoder).write(flags)
        self.keep_freezing()

    def _families(self) -> list[list[Torso]]:
        """For each of the user's encoders, its own torso and then its clones'."""
        families: dict[int, list[Torso]] = {}
        for torso, encoder in zip(self._torsos, self._encoder_of, strict=True):
            if encoder is not None:
                families.setdefault(id(encoder), []).append(torso)
        return list(families.values())

    def keep_freezing(self) -> None:
        """Takes the flags as they are, such as a file has set them."""
        sources = (family[0] for family in self._families())
        self._encoder_flags = {id(own): Trainability(own.encoder).read() for own in sources}

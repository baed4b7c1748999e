"""From raw columns to what a network receives."""

from collections.abc import Callable, Mapping
from functools import cached_property
from typing import NoReturn

import keras
import numpy as np
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.compute.kernels import in_one_pass
from kerasrl_cb.data.sample_batch import positions_within
from kerasrl_cb.data.views import ViewRequirement
from kerasrl_cb.networks.normalizers import RunningMoments
from kerasrl_cb.spaces.entities import PRESENT, ROWS
from kerasrl_cb.spaces.layout import MASK_KEY, Layout, Leaf
from kerasrl_cb.spaces.masks import mask_format, spans_of
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.trees import Tree, tree_get, tree_leaves, tree_map

# Normalised observations are clipped here, so that one outlier cannot saturate a network.
OBSERVATION_CLIP = 10.0
GLOBAL_STATE = "global_state"
MISSING_COLUMN = "The loss needs the column"


def flatten_rows(tensor: tf.Tensor) -> tf.Tensor:
    if len(tensor.shape) == 2:
        return tensor
    return tf.reshape(tensor, [-1, int(np.prod(tensor.shape[1:]))])


def join_features(tensors: list[tf.Tensor]) -> tf.Tensor:
    flat = [flatten_rows(tf.cast(tensor, tf.float32)) for tensor in tensors]
    return flat[0] if len(flat) == 1 else tf.concat(flat, axis=1)


def one_hot(indices: tf.Tensor, depth: int) -> tf.Tensor:
    return tf.cast(tf.equal(indices[..., None], np.arange(depth, dtype=np.int32)), tf.float32)


def _one_hot_leaf(leaf: Leaf, indices: tf.Tensor) -> tf.Tensor:
    if not leaf.shape:
        return one_hot(indices, leaf.choices[0])
    leading = indices.shape[1 : len(indices.shape) - len(leaf.shape)]
    flat = tf.reshape(indices, [-1, *leading, leaf.size])
    owners = np.repeat(np.arange(leaf.size, dtype=np.int32), leaf.choices)
    options = positions_within(np.array(leaf.choices)).astype(np.int32)
    return tf.cast(tf.equal(tf.gather(flat, owners, axis=len(leading) + 1), options), tf.float32)


def _channels_last(leaf: Leaf, pixels: tf.Tensor) -> tf.Tensor:
    if not leaf.channels_first:
        return pixels
    rank = len(pixels.shape)
    return tf.transpose(pixels, [*range(rank - 3), rank - 2, rank - 1, rank - 3])


def _scaled_image(leaf: Leaf, pixels: tf.Tensor) -> tf.Tensor:
    pixels = tf.cast(_channels_last(leaf, pixels), tf.float32)
    return pixels * (1.0 / max(float(leaf.high.max()), 1.0))


def _clipped(normalized: tf.Tensor) -> tf.Tensor:
    clipped = tf.clip_by_value(normalized, -OBSERVATION_CLIP, OBSERVATION_CLIP)
    # XLA may clip a NaN to a bound, and the update would not be skipped.
    return tf.where(tf.equal(normalized, normalized), clipped, normalized)


def encode_actions(layout: Layout, actions: Tree) -> Tree:
    """Sampled actions as float32, with discrete ones one-hot."""

    def encode(leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
        values = tf.cast(values, tf.int32 if leaf.is_categorical else tf.float32)
        return _one_hot_leaf(leaf, values) if leaf.is_categorical else values

    return tree_map(encode, layout.tree, actions)


def _flags_of(mask: Tree, actions: Layout) -> tf.Tensor:
    """`flat_mask`, traced."""
    spans = spans_of(mask, actions.tree, flatten_rows)
    given = join_features([matrix for _, matrices in spans for matrix in matrices])
    columns, forbidding = mask_format(actions).reading(spans)
    if not np.array_equal(columns, np.arange(given.shape[1])):
        given = tf.gather(given, columns, axis=1)
    return tf.not_equal(given, forbidding if forbidding.any() else 0.0)


class InputEncoder(keras.Layer):
    """Makes observations and views float32: normalised, one-hot, or scaled and channels last."""

    def __init__(
        self, observations: Layout, actions: Layout, state: spaces.Box | None, config: Config
    ) -> None:
        super().__init__(name="inputs", dtype="float32")
        self.observations, self.actions = observations, actions
        views: Mapping[str, ViewRequirement] = config["view_requirements"]
        self.views = {name: view for name, view in views.items() if view.feeds_network}
        for name, view in self.views.items() if observations.sets else ():
            if view.data_col == "obs":
                raise ValueError(f"The view `{name}` cannot stack a `Sequence`. Use `use_lstm`.")
        self.privileged = observations.checked_keys(
            "privileged_keys", config.get("privileged_keys", ())
        )
        self.visible = observations.without(self.privileged)
        self.has_state, self.has_privileges = state is not None, bool(state or self.privileged)

        observed = [leaf for leaf in observations.leaves if leaf.path[:1] != (MASK_KEY,)]
        if isinstance(chosen := config["normalize_observations"], tuple):
            keys = observations.checked_keys("normalize_observations", chosen)
            boxes = [leaf for leaf in observed if leaf.is_box and leaf.path[0] in keys]
        else:
            boxes = [leaf for leaf in observed if leaf.is_box and chosen]
        # Such as a grid of codes, which over 255 would all be near zero.
        grids = [
            f for f in boxes if f.is_image and not f.picture_size and config["encoder"] is None
        ]
        self.normalizers = {
            # Entities share their statistics, so that their order does not matter.
            leaf.name: RunningMoments(
                leaf.shape[bool(leaf.entity_part) :], name=f"moments_{observed.index(leaf)}"
            )
            for leaf in boxes
            if not leaf.is_image or (leaf in grids and config["normalize_all_inputs"])
        }
        self.state_moments = RunningMoments(state.shape, name="state") if state and chosen else None
        self.reward_views = [name for name, v in self.views.items() if v.data_col == "rewards"]
        self.reward_scale = None
        self.has_other_inputs = bool(grids or self.reward_views)
        if self.reward_views and config["normalize_all_inputs"]:
            self.reward_scale = RunningMoments(name="reward_scale", of_rewards=True)
        self.built = True

    def _observed_tree(self, for_critics: bool) -> Tree:
        tree, hidden = self.observations.tree, (MASK_KEY, *(() if for_critics else self.privileged))
        return (
            {k: v for k, v in tree.items() if k not in hidden} if isinstance(tree, dict) else tree
        )

    def _map_inputs(self, convert: Callable[[str, str], Tree], for_critics: bool) -> Tree:
        sources = {"obs": "obs", **{name: view.data_col for name, view in self.views.items()}}
        if for_critics and self.has_state:
            sources[GLOBAL_STATE] = GLOBAL_STATE
        converted = {name: convert(name, source) for name, source in sources.items()}
        return converted if len(converted) > 1 else converted["obs"]

    def encode(self, columns: Mapping[str, Tree], for_critics: bool) -> Tree:
        def encode_leaf(leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
            encoded = self._encode_leaf(leaf, values)
            if leaf.entity_part != ROWS:
                return encoded
            return encoded * tf.cast(_presence(leaf, columns["obs"]), tf.float32)[..., None]

        def convert(name: str, source: str) -> Tree:
            if name not in columns:
                raise ValueError(f"The network needs the column `{name}`. Given: {list(columns)}")
            if source == "obs":
                return tree_map(encode_leaf, self._observed_tree(for_critics), columns[name])
            if source == GLOBAL_STATE:
                moments = self.state_moments
                return _clipped(moments.normalize(columns[name])) if moments else columns[name]
            if source == "actions":
                return encode_actions(self.actions, columns[name])
            rewards = tf.cast(columns[name], tf.float32)
            if self.reward_scale is None:
                return rewards
            return _clipped(rewards / self.reward_scale.root_mean_square)

        return self._map_inputs(convert, for_critics)

    def _encode_leaf(self, leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
        if leaf.is_categorical:
            return _one_hot_leaf(leaf, tf.cast(values, tf.int32) - leaf.low.astype(np.int32))
        if leaf.name in self.normalizers:
            normalized = self.normalizers[leaf.name].normalize(tf.cast(values, tf.float32))
            return _channels_last(leaf, _clipped(normalized))
        if leaf.is_image:
            return in_one_pass(lambda pixels: _scaled_image(leaf, pixels), values)
        return tf.cast(values, tf.float32)

    def observed_leaves(self, for_critics: bool) -> list[Leaf | None]:
        """For each array that `encode` gives, its leaf if it is of the observation space."""

        def convert(name: str, source: str) -> Tree:
            tree = {"obs": self._observed_tree(for_critics), "actions": self.actions.tree}.get(
                source
            )
            return tree_map(lambda leaf: leaf if source == "obs" else None, tree)

        return tree_leaves(self._map_inputs(convert, for_critics))

    def update(self, columns: Mapping[str, Tree], mask: tf.Tensor) -> None:
        if self.reward_scale is not None:
            latest = flatten_rows(columns[self.reward_views[0]][..., None])[:, -1]
            self.reward_scale.update(latest, mask)
        if self.state_moments is not None and GLOBAL_STATE in columns:
            self.state_moments.update_with_observations(columns[GLOBAL_STATE], mask)
        for leaf in self.observations.leaves:
            if leaf.name in self.normalizers:
                rows, counted = tree_get(columns["obs"], leaf.path), mask
                if leaf.entity_part:
                    present = tf.cast(_presence(leaf, columns["obs"]), tf.float32) * mask[:, None]
                    rows, counted = tf.reshape(rows, [-1, leaf.shape[1]]), tf.reshape(present, [-1])
                self.normalizers[leaf.name].update_with_observations(rows, counted)


def _presence(rows: Leaf, observations: Tree) -> tf.Tensor:
    return tree_get(observations, (*rows.path[:-1], PRESENT))


class Inputs(dict[str, Tree]):
    """Columns as tensors: what `action_distribution` and `compute_loss` are given.

    Attributes:
        training: whether layers such as dropout should act as in training.
        state_out: the recurrent state after these rows, filled in by the networks.
    """

    def __init__(self, columns: Mapping[str, Tree], encoder: InputEncoder, training: bool) -> None:
        super().__init__(columns)
        self.training = training
        self.state_out: dict[str, tf.Tensor] = {}
        self.preceding: Inputs | None = None
        self.states_after: dict[int, tuple[tf.Tensor, ...]] = {}
        self.features: dict[int, tf.Tensor] = {}
        self.layer_losses: dict[int, list[tf.Tensor]] = {}
        self._encoder, self._is_for_critics = encoder, False

    def __missing__(self, name: str) -> NoReturn:
        raise KeyError(f"{MISSING_COLUMN} `{name}`, but the batch has: {', '.join(self)}.")

    def copy(self) -> "Inputs":
        return Inputs(self, self._encoder, self.training)

    def sliced(self, rows: slice) -> "Inputs":
        columns = tree_map(lambda column: column[rows], dict(self))
        return Inputs(columns, self._encoder, self.training)

    @cached_property
    def encoded(self) -> Tree:
        """The observations and views, as an `encoder` receives them."""
        return self._encoder.encode(self, self._is_for_critics)

    @cached_property
    def for_critics(self) -> "Inputs":
        """The same, but `encoded` and `flat` also have the privileged keys and the global state."""
        if not self._encoder.has_privileges:
            return self
        inputs = self.copy()
        inputs._is_for_critics = True
        return inputs

    @cached_property
    def flat(self) -> tf.Tensor:
        """`encoded` as one matrix."""
        return join_features(tree_leaves(self.encoded))

    @cached_property
    def action_mask(self) -> tf.Tensor | None:
        masks = [self[MASK_KEY]] if MASK_KEY in self else []
        if self._encoder.observations.has_mask:
            masks.append(self["obs"][MASK_KEY])
        flags = [_flags_of(mask, self._encoder.actions) for mask in masks]
        return None if not flags else flags[0] if len(flags) == 1 else flags[0] & flags[1]

    @property
    def usable_action_mask(self) -> tf.Tensor | None:
        """A last observation's mask may be empty. To value it, everything counts as allowed."""
        mask = self.action_mask
        return None if mask is None else mask | ~tf.reduce_any(mask, axis=1, keepdims=True)

    @cached_property
    def following(self) -> "Inputs":
        """The inputs of the next step, from `new_obs` and its kin, never in training mode."""
        columns = {name[4:]: column for name, column in self.items() if name.startswith("new_")}
        following = Inputs({"obs": self["new_obs"], **columns}, self._encoder, training=False)
        following.preceding = self
        return following

    @cached_property
    def _row_weights(self) -> tf.Tensor:
        return self["mask"] / tf.reduce_sum(self["mask"])

    def mean(self, values: tf.Tensor) -> tf.Tensor:
        """The mean of one value per row, without the rows that only pad a minibatch."""
        if "mask" not in self:
            return tf.reduce_mean(values)
        return tf.reduce_sum(values * self._row_weights)

    def means(self, **values: tf.Tensor) -> dict[str, tf.Tensor]:
        return {name: self.mean(value) for name, value in values.items()}

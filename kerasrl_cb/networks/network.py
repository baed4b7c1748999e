"""A network is a torso, which several may share, and a linear head."""

from collections.abc import Sequence

import keras
import tensorflow as tf

from kerasrl_cb.compute.kernels import unit_rows
from kerasrl_cb.compute.private_keras import all_layers, take_added_losses
from kerasrl_cb.networks.inputs import Inputs, join_features
from kerasrl_cb.networks.memory import Memory
from kerasrl_cb.spaces.entities import ROWS
from kerasrl_cb.spaces.layout import Leaf
from kerasrl_cb.utils.trees import tree_leaves

HIDDEN_GAIN = 2**0.5
_ENTITY_UNITS = 64


class NormalizedDense(keras.layers.Dense):
    """Scales each row to a mean square of 1 before the activation (Zhang and Sennrich, 2019)."""

    def build(self, input_shape: tuple[int, ...]) -> None:
        # Without a bias, an input and its double would have the same features.
        self.bias_initializer = keras.initializers.RandomUniform(
            -(input_shape[-1] ** -0.5), input_shape[-1] ** -0.5
        )
        super().build(input_shape)

    def call(self, inputs: tf.Tensor) -> tf.Tensor:
        sums = tf.cast(keras.ops.matmul(inputs, self.kernel) + self.bias, tf.float32)
        return self.activation(tf.cast(unit_rows(sums), self.compute_dtype))


def dense(
    units: int, activation: object, gain: float | None, *, normalized: bool = False
) -> keras.layers.Dense:
    """Orthogonal weights of the given gain, or for None, uniform within ±1/√fan-in."""
    if gain is None:
        initializer = keras.initializers.VarianceScaling(1 / 3, distribution="uniform")
    else:
        initializer = keras.initializers.Orthogonal(gain)
    kind = NormalizedDense if normalized else keras.layers.Dense
    return kind(units, activation, kernel_initializer=initializer)


def atari_network() -> keras.Sequential:
    """The convolutional network of Mnih et al. (2015)."""
    convolutions = [
        keras.layers.Conv2D(
            filters,
            size,
            stride,
            activation="relu",
            kernel_initializer=keras.initializers.Orthogonal(HIDDEN_GAIN),
            data_format="channels_last",
        )
        for filters, size, stride in ((32, 8, 4), (64, 4, 2), (64, 3, 1))
    ]
    flatten = keras.layers.Flatten("channels_last")
    return keras.Sequential([*convolutions, flatten, dense(512, "relu", HIDDEN_GAIN)])


def picture_size(leaf: Leaf | None) -> tuple[int, ...] | None:
    return leaf.picture_size if leaf else None


def _stacks_as_channels(leaf: Leaf, images: tf.Tensor) -> tf.Tensor:
    if len(leaf.shape) == 2:
        images = images[..., None]
    *stacks, height, width, channels = images.shape[1:]
    if not stacks:
        return images
    depth = int(tf.TensorShape(stacks).num_elements())
    images = tf.transpose(tf.reshape(images, [-1, depth, height, width, channels]), [0, 2, 3, 1, 4])
    return tf.reshape(images, [-1, height, width, depth * channels])


def clone_encoder(encoder: keras.Layer) -> keras.Layer:
    def clone_layer(layer: keras.Layer) -> keras.Layer:
        # What has no state is shared: an operation such as `x + y`, or a Lambda, whose code Keras
        # would refuse to deserialise.
        if not getattr(layer, "variables", None):
            return layer
        return type(layer).from_config(layer.get_config())

    try:
        if isinstance(encoder, keras.Sequential | keras.Function):
            return keras.models.clone_model(encoder, clone_function=clone_layer, recursive=True)
        return clone_layer(encoder)
    except (NotImplementedError, TypeError, ValueError) as error:
        raise ValueError(
            f"The `encoder` cannot be cloned for a critic or a target network: {error}\n"
            "Give its custom layers a `get_config` that `from_config` accepts."
        ) from error


def refresh_normalization(model: keras.Layer) -> bool:
    """`Normalization` works from a copy of its weights, which setting them leaves stale."""
    layers = [layer for layer in all_layers(model) if isinstance(layer, keras.layers.Normalization)]
    for layer in layers:
        layer.finalize_state()
    return bool(layers)


class SetNetwork(keras.Layer):
    """One network for every entity, then pooling that ignores order and padding (Deep Sets)."""

    def __init__(self) -> None:
        super().__init__()
        self.hidden = [dense(_ENTITY_UNITS, "relu", HIDDEN_GAIN) for _ in range(2)]
        self.built = True

    def __call__(self, mask: tf.Tensor, rows: tf.Tensor) -> tf.Tensor:
        limit, width = rows.shape[1:]
        features = tf.reshape(rows, [-1, width])
        for layer in self.hidden:
            features = layer(features)
        # No feature is negative, so padding's zeros never win the maximum.
        features = (
            tf.reshape(tf.cast(features, tf.float32), [-1, limit, _ENTITY_UNITS]) * mask[..., None]
        )
        count = tf.reduce_sum(mask, axis=1, keepdims=True)
        mean = tf.reduce_sum(features, axis=1) / tf.maximum(count, 1.0)
        return tf.concat([mean, tf.reduce_max(features, axis=1), tf.math.log(1.0 + count)], axis=1)


class Torso(keras.Layer):
    """Inputs to features: the user's encoder or the default one, hidden layers, then memory.

    In a critic of actions, memory comes before the action and the hidden layers.
    """

    def __init__(
        self,
        encoder: keras.Layer | None,
        leaves: Sequence[Leaf | None],
        hidden: Sequence[keras.Layer],
        *,
        is_critic: bool,
        takes_actions: bool,
    ) -> None:
        """`leaves` has, for each array of the encoded inputs, its observed leaf if it has one."""
        super().__init__()
        self.encoder, self.is_critic, self.takes_actions = encoder, is_critic, takes_actions
        self.leaves = [] if encoder else list(leaves)
        self.sizes = sorted(set(filter(None, map(picture_size, self.leaves))))
        self.convolutions = [atari_network() for _ in self.sizes]
        self.sets = [SetNetwork() for leaf in self.leaves if leaf and leaf.entity_part == ROWS]
        self.hidden = list(hidden)
        self.memory: Memory | None = None
        self.built = True

    def encode(self, inputs: Inputs) -> tf.Tensor:
        seen = inputs.for_critics if self.is_critic else inputs
        if self.encoder is not None:
            features = self.encoder(seen.encoded, training=inputs.training)
            # Taken now, since a call on the following step's inputs would replace them.
            inputs.layer_losses[id(self)] = take_added_losses(all_layers(self.encoder))
            return join_features(tree_leaves(features))
        if not (self.convolutions or self.sets):
            return seen.flat
        leaves = list(zip(self.leaves, tree_leaves(seen.encoded), strict=True))
        entities = iter([x for leaf, x in leaves if leaf and leaf.entity_part])
        features = [x for f, x in leaves if not (f and (f.picture_size or f.entity_part))]
        for size, network in zip(self.sizes, self.convolutions, strict=True):
            stack = [_stacks_as_channels(f, x) for f, x in leaves if f and f.picture_size == size]
            features.append(network(tf.concat(stack, axis=-1)))
        # A set's mask comes just before its rows.
        return join_features(features + [own(next(entities), next(entities)) for own in self.sets])

    def features(self, inputs: Inputs) -> tf.Tensor:
        """All that does not depend on an action. Heads that share it find it with the inputs."""
        if id(self) not in inputs.features:
            features = self.encode(inputs)
            if not self.takes_actions:
                features = self._remembered(self._through_hidden(features), inputs)
            elif self.memory is not None:
                features = join_features([features, self._remembered(features, inputs)])
            inputs.features[id(self)] = features
        return inputs.features[id(self)]

    def run(self, inputs: Inputs, actions: tf.Tensor | None = None) -> tf.Tensor:
        if (actions is not None) != self.takes_actions:
            raise TypeError(
                "Only a torso made with `takes_actions=True` takes actions, and it must."
            )
        features = self.features(inputs)
        if actions is not None and len(actions.shape) == 3:
            # Several actions for each row, whose results follow each other in blocks of rows.
            features = tf.tile(features, [actions.shape[0], 1])
            actions = tf.reshape(actions, [-1, actions.shape[2]])
        return (
            features
            if actions is None
            else self._through_hidden(join_features([features, actions]))
        )

    def _through_hidden(self, features: tf.Tensor) -> tf.Tensor:
        for layer in self.hidden:
            features = layer(features)
        return features

    def _remembered(self, features: tf.Tensor, inputs: Inputs) -> tf.Tensor:
        if self.memory is None:
            return features
        if inputs.preceding is None:
            return self.memory.run(features, inputs)
        self.features(inputs.preceding)
        return self.memory.run_following(features, inputs.preceding)


class Network(keras.Layer):
    """`network(inputs)`, or `network(inputs, actions)` for a critic of actions, in float32."""

    def __init__(self, torso: Torso, head: keras.Layer, name: str | None = None) -> None:
        super().__init__(name=name)
        self.torso, self.head = torso, head
        self.built = True

    def __call__(self, inputs: Inputs, actions: tf.Tensor | None = None) -> tf.Tensor:
        return tf.cast(self.head(self.torso.run(inputs, actions)), tf.float32)

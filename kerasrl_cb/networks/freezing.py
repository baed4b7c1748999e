"""Which of a model's layers and weights are trainable."""

from typing import NamedTuple

import keras

from kerasrl_cb.compute.private_keras import all_layers, set_own_trainable, trainable_flags


class Flags(NamedTuple):
    layers: list[bool]
    weights: list[bool]


class Trainability:
    """Reads and writes a model's `trainable` flags. Reading is cheap enough for every round."""

    def __init__(self, model: keras.Layer) -> None:
        self._layers = [layer for layer in all_layers(model) if layer.weights]
        self._weights = model.weights

    def read(self) -> Flags:
        return Flags(trainable_flags(self._layers), trainable_flags(self._weights))

    def write(self, flags: Flags) -> None:
        # Keras may wrap a model's layers differently in a clone. Its weights still line up.
        if len(flags.layers) == len(self._layers):
            for layer, flag in zip(self._layers, flags.layers, strict=True):
                set_own_trainable(layer, flag)
        for weight, flag in zip(self._weights, flags.weights, strict=True):
            weight.trainable = flag

"""Fails here first when Keras changes a private name that the package uses."""

import keras
import tensorflow as tf

from kerasrl_cb.compute import private_keras


def test_adam_hands_over_all_gradients_after_clipping():
    class Spy(private_keras.AdamInOneStep):
        def update_all(self, gradients, variables, learning_rate):
            variables[0].assign(gradients[0])

    variable = keras.Variable(0.0)
    Spy(clipvalue=1.0).apply([tf.constant(5.0)], [variable])
    assert float(variable) == 1


def test_keras_internals(tmp_path):
    inner = keras.layers.Dense(1)
    model = keras.Sequential([keras.Sequential([inner])])
    assert inner in private_keras.all_layers(model)
    assert private_keras.take_restored_epoch(model) is None
    stopping = keras.callbacks.EarlyStopping(mode="max")
    private_keras.resolve_monitor_direction(stopping)
    assert private_keras.is_monitor(stopping) and stopping.monitor_op(2, 1)
    board = keras.callbacks.TensorBoard(tmp_path)
    board.set_model(model)
    assert isinstance(
        private_keras.tensorboard_writer(board, validation=True), tf.summary.SummaryWriter
    )

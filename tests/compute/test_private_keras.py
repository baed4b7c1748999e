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


def test_the_names_behind_freezing_and_added_losses():
    layer = keras.layers.Dense(1, activity_regularizer="l1")
    layer(tf.ones((1, 1)))
    assert len(private_keras.take_added_losses([layer])) == 1 and not layer.losses
    private_keras.set_own_trainable(layer, False)
    assert not layer.trainable and layer.kernel.trainable
    assert private_keras.trainable_flags([layer, layer.kernel]) == [False, True]
    layer.trainable = False
    assert len(private_keras.learnable_weights(layer)) == 2
    private_keras.return_to_before_init(layer)
    layer.__init__(3)
    assert not layer.weights and layer(tf.ones((1, 2))).shape == (1, 3)


def test_the_names_behind_an_optimizers_slots():
    weights = [keras.Variable([1.0], name="kernel"), keras.Variable([1.0], name="bias")]
    optimizer = keras.optimizers.SGD(momentum=0.9, use_ema=True)
    optimizer.exclude_from_weight_decay([weights[0]], ["bias"])
    optimizer.build(weights)
    assert private_keras.decay_exclusions(optimizer, weights) == ([0], "bias")
    assert len(private_keras.moving_averages(optimizer)) == 2
    private_keras.unbuild(optimizer, optimizer.variables[2:])
    optimizer.build(weights[:1])
    assert len(optimizer.variables) == 4 and len(private_keras.optimized_variables(optimizer)) == 1
    assert hasattr(keras.callbacks.SwapEMAWeights(), *private_keras.EMA_SWAP_STATE)

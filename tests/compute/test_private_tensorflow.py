"""Fails here first when TensorFlow changes a private name that the package uses."""

from concurrent.futures import ThreadPoolExecutor

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute import private_tensorflow


def test_calls_reads_and_writes():
    variable = keras.Variable([1.0, 2.0])
    function = tf.function(lambda x: [x * variable.value, x + 1]).get_concrete_function(
        tf.TensorSpec((2,))
    )
    private_tensorflow.write_variable(variable, [3, 4])
    assert private_tensorflow.VariableReader([variable.value])()[0].tolist() == [3, 4]
    assert np.array(private_tensorflow.FlatCall(function)([np.float32([2, 2])])).tolist() == [
        [6, 8],
        [3, 3],
    ]


def test_a_replaced_gradient_holds_only_within_its_block():
    left, right = tf.ones((1, 1)), tf.Variable([[2.0]])

    def gradient():
        with tf.GradientTape() as tape:
            product = left @ right
        return tape.gradient(product, right).numpy().item()

    with private_tensorflow.replacing_gradient("MatMul", lambda op, upstream: (None, 7 * upstream)):
        assert gradient() == 7
        with ThreadPoolExecutor(1) as pool:
            assert pool.submit(gradient).result() == 1
    assert gradient() == 1


def test_the_barrier_keeps_values():
    assert (
        tf.function(private_tensorflow.optimization_barrier, jit_compile=True)(tf.constant(3.0))
        == 3
    )


def test_an_operation_that_onednn_lacks_is_left_as_it_is():
    assert tf.function(lambda x: private_tensorflow.in_onednn(tf.sign(x)))(tf.constant(-3.0)) == -1


def test_autograph_converts_a_branch():
    def sign(x):
        if x > 0:
            return 1
        return -1

    traced = tf.function(lambda x: private_tensorflow.with_autograph(sign)(x), autograph=False)
    assert traced(tf.constant(-2)) == -1

"""The faster kernels give TensorFlow's own gradients."""

import platform

import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.compute import kernels
from kerasrl_cb.compute.graphs import operation_types
from tests.envs_with_known_answers import AnySpaces
from tests.support import sample

needs_onednn = pytest.mark.skipif(
    (platform.system(), platform.machine()) != ("Linux", "x86_64"),
    reason="TensorFlow may be built without oneDNN here",
)


def compare(operation, shapes, target):
    """Returns the operators of the tuned gradient."""
    generator = np.random.default_rng(0)
    inputs = [tf.constant(generator.standard_normal(shape, np.float32)) for shape in shapes]

    def gradients(*tensors):
        with tf.GradientTape() as tape:
            tape.watch(tensors)
            loss = tf.reduce_sum(tf.sin(0.1 * operation(*tensors)))
        with kernels.faster_gradients():
            return tape.gradient(loss, tensors)

    with kernels.tuned_for(target):
        tuned = tf.function(gradients, autograph=False, jit_compile=target == "xla")
        tuned = tuned.get_concrete_function(*inputs)
    for ours, stock in zip(tuned(*inputs), gradients(*inputs), strict=True):
        np.testing.assert_allclose(ours, stock, atol=2e-4)
    return operation_types(tuned)


@pytest.mark.parametrize(
    ("shapes", "options", "is_replaced"),
    [
        ([(5, 3), (3, 7)], {}, True),
        ([(5, 7), (7, 2)], {}, True),
        ([(5, 7), (2, 7)], {"transpose_b": True}, False),
        ([(600, 64), (64, 64)], {}, True),
        ([(600, 64), (64, 70)], {}, False),
    ],
)
def test_matrix_products(shapes, options, is_replaced):
    operators = compare(lambda left, right: tf.matmul(left, right, **options), shapes, "xla")
    assert ("XlaOptimizationBarrier" in operators) == is_replaced


def draw_convolution(data):
    """The shapes of images and filters, and strides."""

    def draw(low, high, count):
        return data.draw(st.tuples(*[st.integers(low, high)] * count))

    rows, channels, outputs = draw(1, 9, 3)
    shapes = [(rows, *draw(5, 14, 2), channels), (*draw(1, 5, 2), channels, outputs)]
    return shapes, list(draw(1, 4, 2))


@settings(max_examples=15)
@given(st.data(), st.sampled_from(["VALID", "SAME"]))
def test_xla_gets_the_gradients_of_a_convolution_as_forward_convolutions(data, padding):
    shapes, _ = draw_convolution(data)
    operators = compare(lambda *both: tf.nn.conv2d(*both, 1, padding), shapes, "xla")
    assert operators["Conv2D"] == 3 and "Conv2DBackpropFilter" not in operators


@pytest.fixture
def at_any_size(monkeypatch):
    monkeypatch.setattr(kernels, "_MIN_ONEDNN_PRODUCTS", 0)


def uses_onednn(shapes, **options):
    options = {"strides": 1, "padding": "VALID"} | options
    operators = compare(lambda *both: tf.nn.conv2d(*both, **options), shapes, "graph")
    return "_MklNativeConv2DBackpropFilter" in operators


@needs_onednn
@settings(max_examples=15)
@given(st.data(), st.sampled_from(["VALID", "SAME"]))
def test_convolutions_of_any_shape(data, padding):
    shapes, strides = draw_convolution(data)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(kernels, "_MIN_ONEDNN_PRODUCTS", 0)
        assert uses_onednn(shapes, strides=strides, padding=padding)


@pytest.mark.usefixtures("at_any_size")
def test_explicit_padding_keeps_tensorflows_kernel():
    padding = [[0, 0], [1, 2], [0, 1], [0, 0]]
    assert not uses_onednn([(2, 9, 9, 2), (3, 3, 2, 2)], padding=padding)


@pytest.mark.usefixtures("at_any_size")
def test_tensorflows_switch_turns_onednn_off(monkeypatch):
    monkeypatch.setenv("TF_ENABLE_ONEDNN_OPTS", "0")
    assert not uses_onednn([(2, 9, 9, 2), (3, 3, 2, 2)])


def test_a_small_convolution_keeps_tensorflows_kernel():
    assert not uses_onednn([(2, 9, 9, 2), (3, 3, 2, 2)])


def learns_in_xla(make_policy, space):
    """Also checks the update against an eager one."""
    tuned, eager = make_policy(), make_policy()
    tuned.compile(keras.optimizers.SGD(0.1))
    eager.compile(keras.optimizers.SGD(0.1), run_eagerly=True)
    batch = sample(tuned, lambda: AnySpaces(space))
    sample(eager, lambda: AnySpaces(space))
    before = tuned.get_weights()
    eager.set_weights(before)
    for policy in (tuned, eager):
        policy.learn_on_batch(batch)
    changes = [
        abs(after - start).max() for after, start in zip(eager.get_weights(), before, strict=True)
    ]
    assert np.median(changes) > 1e-4
    for ours, stock in zip(tuned.get_weights(), eager.get_weights(), strict=True):
        np.testing.assert_allclose(ours, stock, atol=1e-5)
    (program,) = tuned.learner.updates["learn"].programs.values()
    return program.uses_xla


@pytest.mark.usefixtures("at_any_size")
def test_an_image_policy_makes_the_same_update_as_when_run_eagerly():
    image = spaces.Box(0, 255, (2, 38, 41), np.uint8)
    assert not learns_in_xla(lambda: rl.A2C(seed=0, rollout_fragment_length=8), image)


@pytest.mark.parametrize(
    ("side", "strides", "uses_xla"), [(7, 1, True), (7, 2, False), (64, 1, False)]
)
def test_only_small_convolutions_without_strides_learn_in_xla(side, strides, uses_xla):
    def make_policy():
        keras.utils.set_random_seed(0)
        layers = [
            keras.layers.Conv2D(8, 2, padding="same", activation="tanh"),
            keras.layers.Conv2D(8, 3, strides),
            keras.layers.GlobalAveragePooling2D(),
        ]
        rounds = {"rollout_fragment_length": 30, "minibatch_size": 16, "num_sgd_iter": 1}
        return rl.PPO(encoder=keras.Sequential(layers), seed=0, **rounds)

    assert learns_in_xla(make_policy, spaces.Box(0, 1, (side, side, 3))) == uses_xla

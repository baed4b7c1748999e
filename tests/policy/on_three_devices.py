"""`test_devices.py` runs these apart, since devices are fixed as TensorFlow starts."""

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasrl_cb as rl
from tests.envs_with_known_answers import Lifetimes, Masked, Recall
from tests.support import FORMATS, exported, fit, reloaded, same_weights, small_ppo

tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
STRATEGY = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1", "CPU:2"])


def with_own_parts():
    start = keras.initializers.GlorotUniform(0)
    encoder = keras.Sequential([keras.layers.Dense(8, None, True, start, kernel_regularizer="l2")])
    policy = small_ppo(encoder=encoder)
    policy.compile(keras.optimizers.SGD(0.1, momentum=0.5, clipnorm=0.05), jit_compile=False)
    return policy


def impala():
    return rl.IMPALA(hidden_units=[8], rollout_fragment_length=10, seed=0)


CASES = {
    "uneven shards and padding": (lambda: small_ppo(minibatch_size=7), "Pendulum-v1"),
    "large weights": (lambda: small_ppo(hidden_units=[96, 96], num_sgd_iter=2), "CartPole-v1"),
    "fewer sequences than devices": (
        lambda: small_ppo(use_lstm=True, lstm_cell_size=4, max_seq_len=4, minibatch_size=8),
        Recall,
    ),
    "own encoder and optimizer": (with_own_parts, "CartPole-v1"),
    "APPO with masks": (lambda: small_ppo(rl.APPO), Masked),
    "IMPALA with several agents": (impala, Lifetimes),
}


def assert_close(first, second):
    for ours, theirs in zip(first.get_weights(), second.get_weights(), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=2e-5)


@pytest.mark.parametrize("case", CASES)
def test_updates_equal_those_of_one_device(case):
    make, env = CASES[case]
    alone = make()
    with STRATEGY.scope():
        mirrored = make()
    expected, found = (fit(policy, env, steps_per_epoch=30).history for policy in (alone, mirrored))
    assert_close(alone, mirrored)
    for name in ("total_loss", "grad_gnorm"):
        assert found[name] == pytest.approx(expected[name], rel=1e-3, abs=1e-5)
    for weight in mirrored.weights:
        first, *others = (copy.numpy() for copy in weight.value.values)
        assert len(others) == 2
        assert all(np.array_equal(first, other) for other in others)


def test_a_strategy_may_have_one_device():
    alone = with_own_parts()
    with tf.distribute.MirroredStrategy(["CPU:0"]).scope():
        mirrored = with_own_parts()
        fit(mirrored, "CartPole-v1")
    fit(alone, "CartPole-v1")
    assert_close(alone, mirrored)


def test_each_device_gets_its_share_of_the_rows():
    shares = {}

    class Watched(rl.PPO):
        def compute_loss(self, batch):
            shares[batch["mask"].device[-5:]] = batch["mask"].shape[0]
            return super().compute_loss(batch)

    with STRATEGY.scope():
        fit(small_ppo(Watched, minibatch_size=10), "CartPole-v1")
    assert shares == {"CPU:0": 4, "CPU:1": 3, "CPU:2": 3}


def test_it_is_saved_loaded_and_exported_like_any_other(tmp_path):
    with STRATEGY.scope():
        policy = small_ppo()
    fit(policy, "CartPole-v1")
    plain = reloaded(policy, tmp_path)
    with STRATEGY.scope():
        mirrored = keras.models.load_model(tmp_path / "model.keras")
    assert same_weights(policy, plain)
    observations = np.random.default_rng(0).normal(size=(20, 4)).astype("float32")
    for format in FORMATS:
        served = exported(policy, tmp_path, format)(observations=observations)
        assert served["actions"].tolist() == policy.predict(observations).tolist()
    for loaded in (plain, mirrored):
        fit(loaded, "CartPole-v1")
    assert_close(plain, mirrored)


def test_an_update_that_is_not_finite_is_skipped_on_every_device():
    class Broken(rl.PPO):
        def compute_loss(self, batch):
            loss, stats = super().compute_loss(batch)
            return loss * (np.nan if batch["mask"].device.endswith("2") else 1.0), stats

    with STRATEGY.scope():
        policy = small_ppo(Broken)
    assert fit(policy, "CartPole-v1").history["skipped_updates"][0] > 0
    assert policy.optimizer.iterations.numpy() == 0
    assert all(np.isfinite(copy).all() for w in policy.weights for copy in w.value.values)


@pytest.mark.parametrize("algorithm", [rl.DQN, rl.SAC, rl.TD3, rl.IQL, rl.CQL])
def test_other_algorithms_are_refused_by_name(algorithm):
    with STRATEGY.scope(), pytest.raises(ValueError, match=f"{algorithm.__name__} cannot learn on"):
        algorithm()


def test_parts_from_either_side_of_the_scope_do_not_mix():
    outside = small_ppo()
    encoder = keras.Sequential([keras.Input((4,)), keras.layers.Dense(3)])
    with STRATEGY.scope():
        inside, with_encoder = small_ppo(), small_ppo(encoder=encoder)
        with pytest.raises(ValueError, match="made outside the scope"):
            fit(outside, "CartPole-v1")
    with pytest.raises(ValueError, match="The optimizer must be made in the same"):
        inside.compile(keras.optimizers.SGD())
    with pytest.raises(ValueError, match="An `encoder` must be made in the same"):
        fit(with_encoder, "CartPole-v1")
    with pytest.raises(ValueError, match="XLA compiles for one device"):
        inside.compile(jit_compile=True)
    with tf.distribute.OneDeviceStrategy("CPU:0").scope(), pytest.raises(ValueError, match="OneDe"):
        rl.PPO()

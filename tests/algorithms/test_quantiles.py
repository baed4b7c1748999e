"""`num_quantiles`: QR-DQN and TQC against NumPy, and on returns whose quantiles are known."""

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.learning.critics import QuantileCritic
from tests.algorithms.test_losses import (
    ACTIONS,
    NEXT_X,
    REWARDS,
    ROWS,
    TAKEN,
    TERMINATED,
    UNIT,
    X,
    linear,
    set_head,
    transitions,
)
from tests.envs_with_known_answers import Masked, Match
from tests.support import FORMATS, SPACES, exported, fit, reloaded, small_dqn


def quantile_loss(estimates, targets):
    """Per row, from [quantiles, rows]."""
    levels = (np.arange(len(estimates))[:, None] + 0.5) / len(estimates)
    errors = targets[:, None] - estimates[None]
    huber = np.where(np.abs(errors) < 0.1, 0.5 * errors**2 / 0.1, np.abs(errors) - 0.05)
    return (np.abs(levels - (errors < 0)) * huber).mean(axis=(0, 1))


@given(st.integers(2, 6), st.integers(1, 9), st.integers(0, 99))
def test_the_loss_and_its_slope(width, num_targets, seed):
    random = np.random.default_rng(seed)
    estimates, targets = (random.normal(0, 0.2, (n, 3)) for n in (width, num_targets))
    with tf.GradientTape() as tape:
        tape.watch(given := tf.constant(estimates, tf.float32))
        loss = QuantileCritic(width).loss(given, tf.constant(targets, tf.float32))
    np.testing.assert_allclose(loss, quantile_loss(estimates, targets), atol=1e-6)
    nudge = np.eye(width)[-1][:, None] * 1e-6
    slope = (quantile_loss(estimates + nudge, targets) - quantile_loss(estimates, targets)) / 1e-6
    np.testing.assert_allclose(tape.gradient(loss, given)[-1], slope, atol=1e-4)


def test_qr_dqn_picks_by_the_mean_and_learns_every_quantile():
    policy = linear(rl.DQN, dueling=False, num_quantiles=2)
    online, target = np.array([[1.0, -1.0], [-2.0, 3.0]]), np.array([[-2.0, 0.5], [1.0, 4.0]])
    set_head(policy.q_network, online.ravel())
    set_head(policy.target_q_network, target.ravel())
    best = (NEXT_X[:, None] * online.mean(axis=0)).argmax(axis=1)
    targets = REWARDS + 0.9 * ~TERMINATED * NEXT_X * target[:, best]
    estimates = X * online[:, ACTIONS]
    stats = policy.learn_on_batch(transitions(ACTIONS))
    assert stats["total_loss"] == pytest.approx(quantile_loss(estimates, targets).mean(), rel=1e-5)
    np.testing.assert_allclose(stats["td_error"], (estimates - targets).mean(axis=0)[ROWS], 1e-5)


def test_tqc_drops_the_highest_of_both_critics_quantiles():
    policy = linear(rl.SAC, UNIT, num_quantiles=3, initial_alpha=1e-9)
    kernels = np.random.default_rng(0).normal(size=(4, 2, 3))
    for network, kernel in zip([*policy.critics, *policy.target_critics], kernels, strict=True):
        set_head(network, kernel)
    set_head(policy.policy_network, [0.3, 0.0])

    def quantiles(kernel, x, actions):
        return kernel.T @ np.stack([x, actions])

    following = np.concatenate([quantiles(k, NEXT_X, np.tanh(0.3 * NEXT_X)) for k in kernels[2:]])
    targets = REWARDS + 0.9 * ~TERMINATED * np.sort(following, axis=0)[:5]
    expected = sum(quantile_loss(quantiles(k, X, TAKEN), targets) for k in kernels[:2]).mean()
    climbed = np.mean([quantiles(k, X, np.tanh(0.3 * X)) for k in kernels[:2]])
    stats = policy.train_step(transitions(TAKEN[:, None], noise=np.zeros((3, 2, 1))))
    assert float(stats["critic_loss"]) == pytest.approx(expected, rel=1e-5)
    assert float(stats["actor_loss"]) == pytest.approx(-climbed, rel=1e-5)


def test_the_quantiles_of_a_uniform_reward():
    policy = linear(rl.DQN, dueling=False, num_quantiles=4, train_batch_size=64)
    policy.compile(optimizer="adam")
    policy.configure(lr=0.02)
    rewards, zeros = np.random.default_rng(0).uniform(0, 8, 100_000), np.zeros((100_000, 1))
    rows = {"obs": zeros, "new_obs": zeros, "actions": zeros[:, 0].astype(int), "rewards": rewards}
    policy.learn_on_batch(rows | {"terminateds": rewards > -1})
    np.testing.assert_allclose(policy.q_network.head.bias.numpy()[::2], [1, 3, 5, 7], atol=0.35)


@pytest.mark.parametrize(("cls", "continuous"), [(rl.DQN, False), (rl.SAC, False), (rl.SAC, True)])
def test_it_learns_and_is_saved(cls, continuous, tmp_path):
    policy = cls(num_quantiles=5, learning_starts=100, prioritized_replay=True, seed=0)
    fit(policy, lambda: Match(continuous), steps_per_epoch=900)
    score = reloaded(policy, tmp_path).evaluate(lambda: Match(continuous))["episode_return_mean"]
    assert score > 0.75


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_obeys_masks(format, tmp_path):
    fit(policy := small_dqn(num_quantiles=3, layer_norm=True), Masked)
    given = {"x": np.zeros((4, 1), np.float32), "action_mask": np.eye(4, dtype=np.int8)}
    assert exported(policy, tmp_path, format)(**given)["actions"].tolist() == [0, 1, 2, 3]


@pytest.mark.parametrize("value", [0, 1, 2.5])
def test_a_bad_number_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="num_quantiles"):
        rl.DQN(num_quantiles=value, **SPACES)

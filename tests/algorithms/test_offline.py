"""IQL and CQL: their losses against NumPy, and logs on which the right action is known."""

import numpy as np
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from tests.algorithms.test_losses import (
    ACTIONS,
    CRITICS,
    NEXT_X,
    REWARDS,
    ROWS,
    TAKEN,
    TARGETS,
    TERMINATED,
    UNIT,
    X,
    both_q,
    linear,
    log_softmax,
    set_head,
    transitions,
    with_critics,
)
from tests.envs_with_known_answers import SCALAR, Masked, Match
from tests.support import exported, fit, reloaded, sample, small_dqn, small_ppo


@pytest.mark.parametrize("is_discrete", [True, False])
def test_iql_loss(is_discrete):
    if is_discrete:
        policy = with_critics(linear(rl.IQL), shape=(1, 2))
        set_head(policy.policy_network, [1.0, -0.5])
        q, target_q, actions = X * CRITICS[:, ACTIONS], X * TARGETS[:, ACTIONS], ACTIONS
        log_probs = log_softmax(X[:, None] * [1.0, -0.5])[ROWS, ACTIONS]
    else:
        policy = with_critics(linear(rl.IQL, UNIT))
        set_head(policy.policy_network, [0.3])
        q, target_q, actions = both_q(CRITICS, X, TAKEN), both_q(TARGETS, X, TAKEN), TAKEN[:, None]
        log_probs = -0.5 * ((TAKEN - np.tanh(0.3 * X)) * np.e) ** 2 + 1 - 0.5 * np.log(2 * np.pi)
    set_head(policy.value_network, [-1.2])
    advantages = target_q.min(axis=0) + 1.2 * X
    assert advantages.min() < 0 < advantages.max()
    spread = np.sqrt(np.mean(advantages**2))
    errors = q - REWARDS - 0.9 * ~TERMINATED * -1.2 * NEXT_X
    expected = {
        "vf_loss": np.where(advantages < 0, 0.3, 0.7) * advantages**2,
        "critic_loss": 0.5 * (errors**2).sum(axis=0),
        "actor_loss": -np.minimum(np.exp(3 * advantages / max(1.5 * spread, 1)), 100) * log_probs,
    }
    stats = policy.learn_on_batch(transitions(actions))
    for name, values in expected.items():
        assert stats[name] == pytest.approx(values.mean(), rel=1e-5)


def test_discrete_cql_adds_the_gap_to_the_allowed_actions_soft_maximum():
    mask = np.array([[True, True], [False, True], [True, True]])
    policies = [with_critics(linear(cls, seed=0), shape=(1, 2)) for cls in (rl.CQL, rl.SAC)]
    stats, plain = (own.learn_on_batch(transitions(ACTIONS, action_mask=mask)) for own in policies)
    q = X[:, None] * CRITICS[:, None]
    gap = (np.log((np.exp(q) * mask).sum(axis=2)) - X * CRITICS[:, ACTIONS]).sum(axis=0).mean()
    assert stats["conservative_loss"] == pytest.approx(gap, rel=1e-5)
    assert stats["total_loss"] == pytest.approx(plain["total_loss"] + gap, rel=1e-5)


def test_continuous_cql_weighs_its_tries_by_their_densities():
    policy = with_critics(linear(rl.CQL, UNIT, num_action_samples=1))
    set_head(policy.policy_network, [0.3, 0.0])
    normal, uniform = np.array([0.5, -1.0, 0.2]), np.array([0.9, 0.0, -0.4])
    own = np.tanh(0.3 * X + normal)
    density = np.exp(-0.5 * normal**2) / np.sqrt(2 * np.pi) / (1 - own**2)
    tried = np.exp(both_q(CRITICS, X, own)) / density + np.exp(both_q(CRITICS, X, uniform)) / 0.5
    noise = {"policy_noise": normal[:, None, None], "random_actions": uniform[:, None, None]}
    stats = policy.train_step(transitions(TAKEN[:, None], noise=np.zeros((3, 2, 1)), **noise))
    gap = (np.log(tried / 2) - both_q(CRITICS, X, TAKEN)).sum(axis=0).mean()
    assert float(stats["conservative_loss"]) == pytest.approx(gap, rel=1e-5)


def log_of_signs(is_discrete, scale, count=4096):
    """Matching the sign pays. Most logged actions do not, and option 2 is never tried."""
    random = np.random.default_rng(0)
    signs = random.choice([-1.0, 1.0], count)
    actions = signs * random.choice([-1, 1], count, p=[0.65, 0.35])
    rewards = (actions == signs) - 1.0
    actions = (
        (actions > 0).astype(int)
        if is_discrete
        else (actions + random.normal(0, 0.1, count))[:, None]
    )
    observations = 1000 + 100 * signs[:, None]
    rows = {
        "obs": observations,
        "new_obs": observations,
        "actions": actions,
        "rewards": scale * rewards,
    }
    return rows | {"terminateds": np.ones(count, bool)}


@pytest.mark.parametrize(("is_discrete", "scale"), [(True, 1e-4), (False, 1e4)])
@pytest.mark.parametrize("cls", [rl.IQL, rl.CQL])
def test_it_picks_the_best_tried_action_in_any_units(cls, is_discrete, scale, tmp_path):
    policy = cls(action_space=spaces.Discrete(3) if is_discrete else None, seed=0)
    data = log_of_signs(is_discrete, scale)
    policy.fit(data, epochs=40, validation_data=data, validation_freq=40, verbose=0)
    observations = np.float32([[900], [1100]])
    served = exported(reloaded(policy, tmp_path), tmp_path, "onnx")(observations=observations)
    np.testing.assert_allclose(
        served["actions"].ravel(), [0, 1] if is_discrete else [-1, 1], atol=0.3
    )


@pytest.mark.parametrize("cls", [rl.IQL, rl.CQL])
def test_it_goes_on_in_an_env_without_collapsing(cls):
    data = sample(
        small_ppo(rollout_fragment_length=2048, initial_log_std=-0.5), lambda: Match(True)
    )
    policy = cls(
        observation_space=SCALAR,
        action_space=Match(True).action_space,
        learning_starts=0,
        train_batch_size=64,
        seed=0,
    )
    policy.fit(data, epochs=25, verbose=0)
    logs = fit(
        policy, lambda: Match(True), epochs=3, steps_per_epoch=100, validation_episodes=10
    ).history
    assert min(logs["val_episode_return_mean"]) > 0.7


@pytest.mark.parametrize("cls", [rl.IQL, rl.CQL])
def test_masks_memory_and_checkpoints(cls, tmp_path):
    recorder = rl.callbacks.SampleRecorder(tmp_path / "log")
    fit(small_ppo(), lambda: Masked(in_info=True), recorder, steps_per_epoch=40)
    for epochs in (1, 2):
        policy = small_dqn(cls, use_lstm=True, lstm_cell_size=2, max_seq_len=4)
        history = policy.fit(
            tmp_path / "log",
            epochs=epochs,
            callbacks=rl.callbacks.Checkpoint(tmp_path / "run"),
            verbose=0,
        )
    assert len(history.history["loss"]) == 2 and np.isfinite(history.history["loss"]).all()
    assert policy.evaluate(lambda: Masked(in_info=True))["episode_len_mean"] == 4


def test_other_actions_are_refused():
    with pytest.raises(ValueError, match="IQL cannot serve"):
        rl.IQL(observation_space=SCALAR, action_space=spaces.MultiBinary(2))

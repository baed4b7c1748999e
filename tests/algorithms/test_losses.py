"""Each loss against NumPy, on linear networks whose weights are set by hand."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.utils.trees import tree_map
from tests.envs_with_known_answers import SCALAR, TWO, Counter
from tests.support import sample, small_ppo

X = np.array([0.5, -1.0, 2.0])
NEXT_X = np.array([1.0, 0.5, -1.5])
REWARDS, TERMINATED = np.array([1.0, -2.0, 0.5]), np.array([False, True, False])
ACTIONS = np.array([0, 1, 1])
ROWS = np.arange(3)
UNIT = spaces.Box(-1, 1, (1,))


def linear(cls, action_space=TWO, observation_space=SCALAR, **settings):
    plain = {
        "hidden_units": [],
        "normalize_observations": False,
        "normalize_rewards": False,
        "gamma": 0.9,
    }
    policy = cls(observation_space=observation_space, action_space=action_space, **plain | settings)
    policy.compile(keras.optimizers.SGD(1.0), jit_compile=False)
    return policy


def set_head(network, kernel):
    network.head.set_weights([np.atleast_2d(kernel), np.zeros(np.shape(kernel)[-1])])


def log_softmax(logits):
    return logits - np.log(np.exp(logits).sum(axis=1, keepdims=True))


def transitions(actions, **columns):
    return rl.SampleBatch(
        obs=X[:, None],
        new_obs=NEXT_X[:, None],
        actions=actions,
        rewards=REWARDS,
        terminateds=TERMINATED,
        **columns,
    )


@pytest.mark.parametrize("cls", [rl.PG, rl.A2C, rl.PPO])
def test_policy_gradient_losses(cls):
    policy = linear(cls, entropy_coeff=0.1, **({"num_sgd_iter": 1} if cls is rl.PPO else {}))
    set_head(policy.policy_network, [1.0, -0.5])
    if policy.action_runner.has_critic:
        set_head(policy.value_network, [2.0])
    advantages, targets = np.array([1.0, -2.0, 4.0]), np.array([0.0, 1.0, 2.0])
    old = log_softmax(np.array([[0.0, 0.0], [1.0, 0.0], [0.0, -3.2]]))
    stats = policy.learn_on_batch(
        transitions(
            ACTIONS,
            advantages=advantages,
            value_targets=targets,
            action_logp=old[ROWS, ACTIONS],
            action_dist_inputs=old,
        )
    )

    new = log_softmax(X[:, None] * [1.0, -0.5])
    scaled = (advantages - advantages.mean()) / advantages.std()
    expected = -0.1 * -(np.exp(new) * new).sum(axis=1).mean()
    if cls is rl.PPO:
        ratio = np.exp(new - old)[ROWS, ACTIONS]
        kl = (np.exp(old) * (old - new)).sum(axis=1).mean()
        expected += -np.minimum(ratio * scaled, ratio.clip(0.8, 1.2) * scaled).mean() + 0.2 * kl
        assert stats["kl"] == pytest.approx(kl, rel=1e-5)
    else:
        expected -= (scaled * new[ROWS, ACTIONS]).mean()
    if policy.action_runner.has_critic:
        expected += 0.5 * ((2 * X - targets) ** 2).mean()
    assert stats["total_loss"] == pytest.approx(expected, rel=1e-5)


def test_cloning_loss_of_a_gaussian():
    policy = linear(rl.BC, UNIT, initial_log_std=np.log(0.5))
    set_head(policy.policy_network, [0.2])
    actions = np.array([0.3, 0.0, -0.4])
    expected = np.mean(0.5 * ((actions - 0.2 * X) / 0.5) ** 2 + np.log(0.5 * np.sqrt(2 * np.pi)))
    assert policy.learn_on_batch(transitions(actions[:, None]))["loss"] == pytest.approx(
        expected, rel=1e-5
    )


@pytest.mark.parametrize(
    ("double_q", "dueling", "masks"),
    [(False, False, False), (True, False, False), (True, True, True)],
)
def test_dqn_loss(double_q, dueling, masks):
    policy = linear(rl.DQN, double_q=double_q, dueling=dueling)
    online, target = ([3.0, 1.0, -1.0], [1.0, -2.0, 0.5]) if dueling else ([1.0, -1.0], [-2.0, 0.5])
    set_head(policy.q_network, online)
    set_head(policy.target_q_network, target)

    def q(kernel, x):
        out = x[:, None] * kernel
        return out[:, :1] + out[:, 1:] - out[:, 1:].mean(axis=1, keepdims=True) if dueling else out

    allowed = (
        np.array([[False, True], [False, False], [True, False]]) if masks else np.ones((3, 2), bool)
    )
    best = np.where(allowed, q(online if double_q else target, NEXT_X), -np.inf).argmax(axis=1)
    errors = (
        q(online, X)[ROWS, ACTIONS] - REWARDS - 0.9 * ~TERMINATED * q(target, NEXT_X)[ROWS, best]
    )
    weights = np.array([1.0, 0.5, 0.25])
    stats = policy.learn_on_batch(transitions(ACTIONS, weights=weights, new_action_mask=allowed))
    np.testing.assert_allclose(stats["td_error"], errors, rtol=1e-5)
    assert stats["total_loss"] == pytest.approx((weights * 0.5 * errors**2).mean(), rel=1e-5)


CRITICS, TARGETS = np.array([[1.0, 2.0], [0.5, -1.0]]), np.array([[-1.0, 1.0], [2.0, 0.5]])
TAKEN = np.array([0.1, -0.7, 0.9])


def with_critics(policy, shape=(2, 1)):
    for network, kernel in zip(
        [*policy.critics, *policy.target_critics], [*CRITICS, *TARGETS], strict=True
    ):
        set_head(network, kernel.reshape(shape))
    return policy


def both_q(kernels, x, actions):
    return kernels @ np.stack([x, actions])


def test_continuous_sac_loss():
    policy = with_critics(linear(rl.SAC, UNIT, initial_alpha=0.5))
    set_head(policy.policy_network, [0.3, -0.2])
    noise = np.array([[0.5, -1.0], [1.0, 0.2], [-0.3, 0.7]])

    def squashed(x, normal):
        action = np.tanh(0.3 * x + np.exp(-0.2 * x) * normal)
        return action, -0.5 * normal**2 + 0.2 * x - 0.5 * np.log(2 * np.pi) - np.log(1 - action**2)

    next_action, next_logp = squashed(NEXT_X, noise[:, 0])
    targets = REWARDS + 0.9 * ~TERMINATED * (
        both_q(TARGETS, NEXT_X, next_action).min(axis=0) - 0.5 * next_logp
    )
    action, logp = squashed(X, noise[:, 1])
    errors = both_q(CRITICS, X, TAKEN) - targets
    stats = tree_map(
        np.asarray, policy.train_step(transitions(TAKEN[:, None], noise=noise[..., None]))
    )
    assert stats["critic_loss"] == pytest.approx(0.5 * (errors**2).sum(axis=0).mean(), rel=1e-5)
    assert stats["actor_loss"] == pytest.approx(
        (0.5 * logp - both_q(CRITICS, X, action).min(axis=0)).mean(), rel=1e-5
    )
    # With a rate of 1, each change is minus a gradient; the actor's loss must not move a critic.
    assert float(policy.log_alpha) == pytest.approx(np.log(0.5) - (1 - logp).mean(), rel=1e-5)
    slope = (errors[0] * np.stack([X, TAKEN])).mean(axis=1)
    np.testing.assert_allclose(
        policy.critics[0].head.kernel.numpy()[:, 0], CRITICS[0] - slope, rtol=1e-5
    )


def test_discrete_sac_loss():
    policy = with_critics(linear(rl.SAC, initial_alpha=0.5), shape=(1, 2))
    set_head(policy.policy_network, [1.0, -0.5])

    def soft_value(kernels, x):
        logp = log_softmax(x[:, None] * [1.0, -0.5])
        return (np.exp(logp) * ((x[:, None] * kernels[:, None]).min(axis=0) - 0.5 * logp)).sum(
            axis=1
        )

    errors = X * CRITICS[:, ACTIONS] - REWARDS - 0.9 * ~TERMINATED * soft_value(TARGETS, NEXT_X)
    stats = policy.learn_on_batch(transitions(ACTIONS))
    assert stats["critic_loss"] == pytest.approx(0.5 * (errors**2).sum(axis=0).mean(), rel=1e-5)
    assert stats["actor_loss"] == pytest.approx(-soft_value(CRITICS, X).mean(), rel=1e-5)


def test_td3_loss_and_delay():
    policy = with_critics(linear(rl.TD3, UNIT))
    set_head(policy.policy_network, [0.3])
    set_head(policy.target_policy_network, [1.0])
    noise = np.array([5.0, 1.0, -1.0])
    next_action = (np.tanh(NEXT_X) + (0.2 * noise).clip(-0.5, 0.5)).clip(-1, 1)
    errors = (
        both_q(CRITICS, X, TAKEN)
        - REWARDS
        - 0.9 * ~TERMINATED * both_q(TARGETS, NEXT_X, next_action).min(axis=0)
    )
    batch = transitions(TAKEN[:, None], noise=noise[:, None])
    stats = tree_map(np.asarray, policy.train_step(batch))
    assert stats["critic_loss"] == pytest.approx(0.5 * (errors**2).sum(axis=0).mean(), rel=1e-5)
    assert stats["actor_loss"] == pytest.approx(
        -both_q(CRITICS, X, np.tanh(0.3 * X))[0].mean(), rel=1e-5
    )
    climbed = 0.3 + (2.0 * (1 - np.tanh(0.3 * X) ** 2) * X).mean()
    policy.train_step(batch)
    assert policy.policy_network.head.kernel.numpy().item() == pytest.approx(climbed, rel=1e-5)


def test_logits_200_apart_give_finite_losses():
    policy = linear(rl.PPO, entropy_coeff=0.1)
    set_head(policy.policy_network, [200.0, -200.0])
    old = np.array([[-200.0, 0.0]] * 3)
    columns = {"advantages": REWARDS, "value_targets": REWARDS, "action_logp": old[ROWS, ACTIONS]}
    stats = policy.learn_on_batch(transitions(ACTIONS, action_dist_inputs=old, **columns))
    assert np.isfinite(list(stats.values())).all() and stats["skipped_updates"] == 0


def test_default_dqn_keeps_its_values_near_what_cartpole_can_pay():
    """No return is above 1 / (1 - γ) = 100. With clipped gradients, the values run to thousands."""
    policy = rl.DQN(rollout_fragment_length=32, seed=1)
    logs = policy.fit("CartPole-v1", epochs=4, num_envs=2, verbose=0).history
    assert 50 < max(logs["mean_q"]) < 150


def test_ppo_gains_nothing_past_either_side_of_the_clip():
    policy = linear(rl.PPO, num_sgd_iter=1, standardize_advantages=False)
    set_head(policy.policy_network, [0.0, 0.0])
    ratios, advantages = np.array([0.5, 2.0, 0.5]), np.array([-1.0, 10.0, 100.0])
    columns = {"action_logp": np.log(0.5 / ratios), "action_dist_inputs": np.zeros((3, 2))}
    batch = transitions(ACTIONS, advantages=advantages, value_targets=X, **columns)
    assert policy.learn_on_batch(batch)["policy_loss"] == pytest.approx(-(-0.8 + 12 + 50) / 3)


@pytest.mark.parametrize(("limit", "step"), [(10.0, 0.5**0.5), (0.1, 0.1)])
def test_only_a_gradient_past_the_limit_is_scaled(limit, step):
    policy = linear(rl.BC, grad_clip=limit)
    set_head(policy.policy_network, [0.0, 0.0])
    policy.learn_on_batch({"obs": np.zeros((1, 1)), "actions": [1]})
    assert np.linalg.norm(policy.policy_network.head.bias.numpy()) == pytest.approx(step)


def test_a_sequence_is_learned_as_it_was_acted_across_episodes():
    policy = small_ppo(use_lstm=True, lstm_cell_size=4, max_seq_len=10)
    batch = sample(policy, Counter(3))
    values = policy.extra_action_outputs(policy.as_inputs(policy.prepare_batch(batch)))["vf_preds"]
    np.testing.assert_allclose(values, batch["vf_preds"], atol=1e-5)

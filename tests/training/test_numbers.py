"""Outliers, odd scales and weak evidence never give a number that is quietly wrong."""

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.networks.normalizers import RunningMoments
from tests.envs_with_known_answers import SCALAR, Constant, Counter, Match, Recall
from tests.support import SPACES, TrainBatches, fit, reloaded, small_dqn, small_ppo


class Glitching(Match):
    def __init__(
        self, when=0, observation=None, reward=None, scale=1.0, offset=0, dtype=np.float32
    ):
        super().__init__()
        self.observation_space = spaces.Box(-np.inf, np.inf, (1,), dtype)
        self.when, self.observation, self.reward, self.count = when, observation, reward, 0
        self.shown = lambda value: np.array([offset + scale * value], dtype)

    def reset(self, **options):
        super().reset(**options)
        self.count += 1
        is_now = self.count == self.when and self.observation
        return self.shown(self.observation if is_now else float(self.sign)), {}

    def step(self, action):
        _, reward, *rest = super().step(action)
        return (
            self.shown(1),
            self.reward if self.count == self.when and self.reward else reward,
            *rest,
        )


def score_after_training(kind, **glitch):
    common = {"seed": 0, "lr": 3e-3, "hidden_units": [16]}
    if kind is rl.DQN:
        policy = kind(learning_starts=100, epsilon_schedule=[(0, 0.5)], **common)
    else:
        policy = kind(rollout_fragment_length=200, **common)
    fit(policy, Glitching(**glitch), steps_per_epoch=3000)
    clean = Glitching(**glitch | {"when": 0})
    return policy.evaluate(clean, num_episodes=40)["episode_return_mean"]


@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN])
@pytest.mark.parametrize(
    "glitch",
    [
        {"when": 20, "observation": 99_999},
        {"when": 300, "observation": 99_999},
        {"when": 20, "reward": -1e6},
        {"scale": 1e-8},
    ],
    ids=str,
)
def test_the_task_is_learned_all_the_same(kind, glitch):
    assert score_after_training(kind, **glitch) == 1


def test_one_row_barely_moves_the_statistics_and_a_real_shift_is_followed():
    moments, rows = RunningMoments((1,)), np.random.default_rng(0).normal(size=(2000, 1))

    def update(values):
        moments.update_with_observations(tf.constant(values), tf.ones(len(values)))
        return moments.mean.numpy().item(), moments.deviation.numpy().item()

    update(rows)
    assert update(np.append(rows, [[1e9]], axis=0)) == pytest.approx((0, 1), abs=0.04)
    assert update(np.tile(rows, (2, 1)) + 1e4) == pytest.approx((5000, 5000), rel=0.01)


@pytest.mark.parametrize(
    ("offset", "scale", "dtype"), [(1.7e9, 30, np.float64), (1e9, 1, np.int64)]
)
@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN])
def test_a_difference_that_float32_cannot_hold_is_an_error(kind, offset, scale, dtype):
    with pytest.raises(ValueError, match="float32, which cannot hold"):
        score_after_training(kind, offset=offset, scale=scale, dtype=dtype)


def test_q_values_are_in_the_envs_units():
    policy = small_dqn(normalize_rewards=True, gamma=0.0, lr=0.02, gradient_steps=8)
    history = fit(policy, Constant(reward=1000.0), epochs=2, steps_per_epoch=100).history
    q_values = policy.compute_single_action([1.0])[2]["action_dist_inputs"]
    np.testing.assert_allclose([*q_values, history["mean_q"][-1]], 1000, rtol=0.05)


def test_predict_follows_an_episode_with_its_state():
    policy = small_ppo(
        use_lstm=True, lstm_cell_size=3, observation_space=SCALAR, action_space=SCALAR
    )
    state, theirs = "initial", None
    for observations in np.random.default_rng(0).normal(size=(3, 5, 1)):
        actions, state = policy.predict(observations, batch_size=2, state=state)
        expected, theirs, _ = policy.compute_actions(observations, theirs, explore=False)
        np.testing.assert_allclose(actions, expected, rtol=1e-3, atol=1e-3)
        np.testing.assert_allclose(state, theirs, atol=1e-5)
    for call in (policy.predict, policy):
        with pytest.raises(ValueError, match='state="initial"'):
            call(np.ones((1, 1), np.float32))


def record(policy, env, folder, episodes=40, explore=True):
    recorder = rl.callbacks.SampleRecorder(folder)
    policy.evaluate(env, num_episodes=episodes, explore=explore, callbacks=recorder)
    return folder


def test_a_seeded_script_that_records_twice_into_one_folder(tmp_path):
    for length in (5, 5, 3, 7):
        record(small_ppo(), Counter(length), tmp_path, episodes=3)
    logs = small_ppo(gamma=1.0, **SPACES).evaluate(tmp_path)
    names = ("importance_sampling", "weighted_importance_sampling", "behavior_return")
    assert [logs[name] for name in names] == pytest.approx([5] * 3, rel=1e-4)
    assert logs["effective_sample_size"] == pytest.approx(12)


def without_estimates(policy, data, reason):
    with pytest.warns(UserWarning, match=reason):
        logs = policy.evaluate(data)
    assert np.isnan([logs["importance_sampling"], logs["weighted_importance_sampling"]]).all()
    return logs


def test_clipped_actions_are_weighed_rightly_or_not_at_all(tmp_path):
    env = Counter()
    env.action_space = spaces.Box(-1, 1, (1,))
    policy = small_ppo(gamma=1.0, observation_space=SCALAR, action_space=env.action_space)
    without_estimates(policy, record(rl.RandomPolicy(seed=0), env, tmp_path / "uniform"), "clipped")
    wider = small_ppo(initial_log_std=-0.4)
    logs = policy.evaluate(record(wider, env, tmp_path / "normal", episodes=400))
    assert logs["importance_sampling"] == pytest.approx(5, rel=0.05)


def test_greedy_recordings_give_no_estimate(tmp_path):
    policy = small_ppo()
    without_estimates(policy, record(policy, Recall, tmp_path, explore=False), "certain")


def test_an_estimate_that_rests_on_few_episodes_is_nan():
    generator = np.random.default_rng(0)
    actions = (generator.random(10_000) < 0.9).astype(int)
    data = {"obs": np.zeros((10_000, 1)), "actions": actions, "rewards": 1.0 * actions}
    data |= {"action_logp": np.log(0.1 + 0.8 * actions), "dones": np.arange(10_000) % 100 == 99}
    logs = without_estimates(small_ppo(**SPACES), data, "rests on .* of 100 episodes")
    assert logs["effective_sample_size"] < 10


def test_a_users_columns_are_kept_whatever_their_names():
    batches, own = TrainBatches(), dict.fromkeys(("state_code", "value", "value_eur"), np.ones(4))
    data = {"obs": np.ones((4, 1)), "actions": np.arange(4) % 2, **own}
    small_ppo().fit(data, callbacks=batches.callback, verbose=0)
    assert own.keys() <= batches[0].keys()


def test_guessed_actions_are_scaled_by_the_data(tmp_path):
    observations, actions = np.eye(3)[np.arange(600) % 3], np.tile([10.0, 50, 90], 200)[:, None]
    policy = rl.BC(seed=0)
    policy.fit(observations, actions, epochs=20, verbose=0)
    np.testing.assert_allclose(reloaded(policy, tmp_path).predict(np.eye(3)), actions[:3], atol=2)


def test_no_option_of_a_logged_value_is_ignored():
    logger = rl.MetricsLogger()
    for value in (0, 10):
        logger.log_value("smooth", value, reduce="mean", ema_coeff=0.01)
        logger.log_value("kept", 10 - value, reduce="max", clear_on_reduce=False)
        logger.log_value("dropped", value, window=5, clear_on_reduce=True)
        logger.store.end_epoch()
    np.testing.assert_equal(logger.peek(), {"smooth": 0.1, "kept": 10, "dropped": np.nan})
    with pytest.raises(ValueError, match="ema_coeff"):
        logger.log_value("other", 1, reduce="max", ema_coeff=0.5)
    with pytest.raises(ValueError, match="first logged with reduce='max'"):
        logger.log_value("kept", 1, reduce="min")


def test_the_bar_says_when_no_episode_ended(capsys):
    fit(small_ppo(), Counter(15), epochs=4, steps_per_epoch=10, verbose=2)
    lines = capsys.readouterr().out.splitlines()
    assert ["no episode ended" in line for line in lines] == [True, False, False, True]


def test_recorded_rows_that_float32_cannot_tell_apart_are_an_error():
    actions = np.arange(40) % 2
    with pytest.raises(ValueError, match="float32, which cannot hold"):
        rl.BC().fit(1.7e9 + 60.0 * actions[:, None], actions, verbose=0)

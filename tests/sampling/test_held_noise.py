"""Held noise lengthens exploration's strides, and leaves each action's own chances alone."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.sampling.held_noise import LONGEST_HOLD, HeldNoise
from tests.envs_with_known_answers import SCALAR, AnySpaces, Counter, Lifetimes
from tests.support import SPACES, sample, small_dqn, small_ppo


def held_draws(share, steps, slots, seed=0, episode_length=10**9):
    generator = np.random.default_rng(seed)
    noise = HeldNoise(generator, slots)
    noise.share, draws = share, []
    for step in range(steps):
        if step % episode_length == 0:
            noise.start_episodes(np.arange(slots))
        draws.append(noise.hold(generator.random((slots, 2), np.float32))[:, 0])
    return np.array(draws)


def repeats(batch):
    return np.mean(batch["actions"][1:] == batch["actions"][:-1])


def test_each_steps_noise_is_uniform_and_a_draw_lasts_n_steps_with_a_chance_of_one_in_n():
    draws = held_draws(1.0, LONGEST_HOLD + 1, 20_000)
    np.testing.assert_allclose(np.quantile(draws[50], [0.1, 0.5, 0.9]), [0.1, 0.5, 0.9], atol=0.02)
    lasting = (draws == draws[0]).mean(axis=1)
    np.testing.assert_allclose(lasting[[1, 3, 9]], [1 / 2, 1 / 4, 1 / 10], atol=0.02)
    assert lasting[LONGEST_HOLD] == 0


@given(st.integers(1, 9), st.integers(0, 99))
def test_no_draw_outlasts_its_episode(length, seed):
    draws = held_draws(1.0, 3 * length, 16, seed, length)
    assert not (draws[length::length] == draws[length - 1 : -1 : length]).any()


def test_the_share_is_one_of_episodes():
    draws = held_draws(0.25, 200, 4000)
    assert (draws[1:] == draws[:-1]).any(axis=0).mean() == pytest.approx(0.25, abs=0.03)


@pytest.mark.parametrize("make", [small_ppo, small_dqn])
@pytest.mark.parametrize("env", [lambda: Counter(1000), lambda: Lifetimes({"a": (0, 1000, 1)})])
def test_sampling_holds_unless_it_is_turned_off(make, env):
    held, free = (sample(make(held_noise=x, rollout_fragment_length=900), env) for x in (1, 0))
    assert repeats(held) > 0.8 and repeats(free) == pytest.approx(0.5, abs=0.08)


def test_a_held_action_has_its_own_probability():
    policy = small_ppo(held_noise=1.0, rollout_fragment_length=50)
    batch = sample(policy, lambda: AnySpaces(SCALAR, SCALAR, 50))
    mean, log_std = batch["action_dist_inputs"].T
    z = (batch["actions"][:, 0] - mean) / np.exp(log_std)
    expected = -0.5 * z * z - log_std - 0.5 * np.log(2 * np.pi)
    np.testing.assert_allclose(batch["action_logp"], expected, atol=1e-4)
    assert np.isclose(z[1:], z[:-1], atol=1e-4).any()


def test_evaluation_and_recordings_draw_each_action_anew(tmp_path):
    policy, seen = small_ppo(held_noise=1.0, rollout_fragment_length=900), []
    keep = {
        "on_episode_end": lambda episode: seen.append({"actions": np.array(episode.get_actions())})
    }
    policy.evaluate(lambda: Counter(900), num_episodes=1, explore=True, callbacks=keep)
    recorder = rl.callbacks.SampleRecorder(tmp_path)
    seen.append(sample(policy, lambda: Counter(1000), callbacks=recorder))
    assert list(map(repeats, seen)) == pytest.approx([0.5, 0.5], abs=0.08)


@pytest.mark.parametrize(
    ("settings", "share"),
    [
        ({}, 0.0),
        ({"gamma": 0.9}, 0.0),
        ({"gamma": 0.999}, 0.5),
        ({"gamma": 1.0}, 0.5),
        ({"gamma": 0.999, "held_noise": [(0, 1), (200_000, 0)]}, 0.5),
    ],
)
def test_only_the_default_schedule_stretches_with_the_horizon(settings, share):
    policy = rl.PPO(**settings, **SPACES)
    policy.on_global_var_update({"timestep": 100_000})
    assert policy.learner.experience.held_noise_share == pytest.approx(share)


@pytest.mark.parametrize("value", [1.5, -0.1, "yes", [(0, 2.0)]])
def test_a_bad_share_is_refused(value):
    with pytest.raises((TypeError, ValueError), match="held_noise"):
        rl.PPO(held_noise=value)

import random

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, AnySpaces, Counter, Masked
from tests.support import SPACES, TrainBatches, fit, same_weights, sample, small_ppo


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_every_autoreset_mode_gives_the_same_transitions(mode):
    env = SyncVectorEnv([lambda: Counter(3), lambda: Counter(5)], autoreset_mode=mode)
    policy, seen, ends = small_ppo(), TrainBatches(), []
    fit(
        policy,
        env,
        seen.callback,
        {"on_episode_end": lambda episode: ends.append(episode)},
        steps_per_epoch=60,
    )
    batch = seen.joined()
    np.testing.assert_array_equal(batch["new_obs"], batch["obs"] + 1)
    np.testing.assert_array_equal(batch["t"], batch["obs"][:, 0])
    np.testing.assert_array_equal(
        batch["truncateds"], batch["t"] == np.where(batch["env_id"], 4, 2)
    )
    assert [info["t"] for info in batch["infos"]] == list(batch["t"] + 1)
    assert policy.timestep == batch.count == sum(copy.total_steps for copy in env.envs)
    assert {(e.env_id, e.length, e.last_observation_for()[0]) for e in ends} == {
        (0, 3, 3),
        (1, 5, 5),
    }
    assert not env.closed


@pytest.mark.parametrize("mode", list(AutoresetMode))
def test_masks_in_a_vector_envs_info_are_obeyed(mode):
    env = SyncVectorEnv([lambda: Masked(in_info=True)] * 2, autoreset_mode=mode)
    batch = sample(small_ppo(), env, rounds=3)
    assert batch["action_mask"][np.arange(batch.count), batch["actions"]].all()
    assert not batch["new_action_mask"][batch["truncateds"]].any()


def test_gymnasiums_numpy_cartpole():
    env = gym.make_vec("CartPole-v1", 16, "vector_entry_point")
    batch = sample(small_ppo(rollout_fragment_length=40), env)
    assert (batch["rewards"] == 1).all()
    goes_on = ~batch.trajectory_ends()[:-1]
    np.testing.assert_array_equal(batch["new_obs"][:-1][goes_on], batch["obs"][1:][goes_on])
    assert small_ppo().evaluate(env, num_episodes=20)["episode_len_mean"] > 7


def test_an_async_vector_env_trains_after_tensorflow_has_run():
    policy = small_ppo()
    fit(policy, "CartPole-v1")
    env = AsyncVectorEnv([lambda: gym.make("CartPole-v1")] * 2, context="spawn")
    fit(policy, env)
    with pytest.raises(ValueError, match="validation_env"):
        fit(policy, env, validation_episodes=1)
    env.close()
    assert policy.timestep >= 40


def test_values_rewritten_in_place_are_stored_as_they_were():
    batch = sample(small_ppo(), Counter(3, in_place=True))
    assert batch["obs"][:4, 0].tolist() == [0, 1, 2, 0]
    assert batch["new_obs"][:4, 0].tolist() == [1, 2, 3, 1]
    assert [info["nested"]["t"][0] for info in batch["infos"][:4]] == [1, 2, 3, 1]


def test_a_seed_reproduces_and_leaves_global_generators_alone():
    def run(seed):
        policy, seen = small_ppo(seed=seed), TrainBatches()
        fit(policy, "CartPole-v1", seen.callback, num_envs=4, steps_per_epoch=80)
        return policy, seen[0]

    tf.random.set_seed(5)
    expected = float(tf.random.uniform(()))
    tf.random.set_seed(5)
    states = random.getstate(), np.random.get_state()[1].tobytes()
    (first, batch), (second, _), (other, _) = run(1), run(1), run(2)
    assert same_weights(first, second)
    assert not same_weights(first, other)
    assert len({row.tobytes() for row in batch["obs"][::10]}) == 4
    assert states == (random.getstate(), np.random.get_state()[1].tobytes())
    assert float(tf.random.uniform(())) == expected


@pytest.mark.parametrize(
    ("spoil", "cause"),
    [
        (lambda r: (r[0] * np.nan, *r[1:]), "observation holds NaN"),
        (lambda r: (r[0] * np.inf, *r[1:]), "infinite"),
        (lambda r: (r[0], np.nan, *r[2:]), "reward is NaN"),
        (lambda r: (r[0], -np.inf, *r[2:]), "reward is infinite"),
        (lambda r: (r[0], None, *r[2:]), "reward"),
        (lambda r: (np.zeros(3), *r[1:]), r"shape \(3,\)"),
        (lambda r: r[:3] + r[4:], "five values"),
    ],
)
def test_bad_output_names_the_env_the_step_and_the_cause(spoil, cause):
    class Spoilt(Counter):
        def step(self, action):
            result = super().step(action)
            return spoil(result) if self.t == 3 else result

    policy = small_ppo(**SPACES)
    before = policy.get_weights()
    with pytest.raises(ValueError, match=f"Spoilt.*step 3.*{cause}"):
        fit(policy, Spoilt, num_envs=2)
    assert same_weights(policy, before)


def test_loosely_typed_output_gives_the_clean_result():
    class Loose(Counter):
        def step(self, action):
            observation, reward, terminated, truncated, info = super().step(action)
            reward = np.array([reward]) if self.t % 2 else int(reward)
            return float(observation[0]), reward, int(terminated), np.bool_(truncated), info

    clean, loose = (sample(small_ppo(), env, num_envs=2) for env in (Counter, Loose))
    for name in ("obs", "rewards", "truncateds", "advantages"):
        np.testing.assert_array_equal(loose[name], clean[name])


def test_factories_get_a_context_or_keywords():
    contexts = []

    def with_context(settings):
        contexts.append(settings)
        return Counter(settings["length"])

    for factory in (with_context, lambda env_config=None: Counter(**env_config), Counter):
        batch = sample(small_ppo(), factory, env_config={"length": 2}, num_envs=2)
        assert batch["t"].max() == 1
    assert [(c.worker_index, c.vector_index) for c in contexts] == [(0, 0), (0, 1)]
    assert sample(small_ppo(), "CartPole-v1", env_config={"max_episode_steps": 3})["t"].max() == 2


def test_what_fit_made_it_closes_and_an_instance_stays_open():
    made, given = [], Counter()
    policy = small_ppo()
    fit(policy, lambda: made.append(Counter()) or made[-1], validation_episodes=1)
    fit(policy, given, validation_episodes=1)
    fit(policy, lambda: given, num_envs=None)
    assert [env.closed for env in made] == [True, True]
    assert not given.closed
    assert given.total_steps == 40


@pytest.mark.parametrize(
    ("env", "options", "message"),
    [
        ("CartPol-v1", {}, "no env 'CartPol-v1'.*CartPole"),
        (Counter(), {"num_envs": 2}, "cannot be copied"),
        (Counter(), {"env_config": {"length": 2}}, "already made"),
        (Counter(), {"restart_failed_envs": True}, "makes the env again"),
        (7, {}, "must be a Gymnasium id"),
        (lambda: None, {}, "must return an env"),
        (lambda: AnySpaces(gym.spaces.Text(3)), {}, "Text.*not supported"),
        ("CartPole-v1", {}, "observation space.*built for"),
        (lambda: AnySpaces(SCALAR, gym.spaces.Discrete(2, start=1)), {}, "action space.*built for"),
    ],
)
def test_a_bad_env_is_refused(env, options, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fit(small_ppo(**SPACES), env, **options)


def test_an_endless_episode_is_an_error_where_whole_ones_are_needed(monkeypatch):
    monkeypatch.setattr("kerasrl_cb.sampling.sampler.MAX_EPISODE_STEPS", 50)
    with pytest.raises(RuntimeError, match="TimeLimit"):
        rl.RandomPolicy().evaluate(lambda: Counter(10**9), num_episodes=1)

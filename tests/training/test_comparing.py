"""Seeded evaluation, its figures, and the limits that end a run."""

import functools
import time

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv
from hypothesis import given, settings
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.callbacks import Checkpoint, StopAt
from tests.envs_with_known_answers import Counter, Lifetimes, Lottery, Match
from tests.support import SPACES, adds, fit, same_weights, small_dqn, small_ppo

POLICY = small_ppo(**SPACES)
SOURCES = {
    "class": lambda count: Lottery,
    "instance": lambda count: Lottery(),
    **{
        mode.name: lambda count, mode=mode: SyncVectorEnv([Lottery] * count, autoreset_mode=mode)
        for mode in AutoresetMode
    },
}


@settings(max_examples=40)
@given(
    st.sampled_from(list(SOURCES)),
    st.integers(1, 5),
    st.integers(1, 9),
    st.integers(0, 999),
    st.booleans(),
)
def test_episode_i_has_seed_plus_i(source, num_envs, count, seed, is_watched):
    logs = POLICY.evaluate(
        SOURCES[source](num_envs),
        num_envs=num_envs if source == "class" else None,
        num_episodes=count,
        seed=np.int64(seed),
        per_episode=True,
        callbacks={"on_episode_end": lambda: None} if is_watched else None,
    )
    lengths = [Lottery.length_for(seed + i) for i in range(count)]
    assert logs["episode_lengths"] == logs["episode_returns"] == lengths
    assert logs["episode_return_std"] == pytest.approx(np.std(lengths))
    assert logs["success_rate"] == pytest.approx(np.mean(np.array(lengths) > 4))


@pytest.mark.parametrize("is_team", [False, True])
def test_a_seed_also_fixes_exploring_whatever_the_number_of_envs(is_team):
    policy = small_ppo()
    if is_team:
        seat = lambda episode: "ab"[episode.episode_id % 2]  # noqa: E731
        policy = rl.MultiAgentPolicy({"a": policy, "b": small_dqn()}, policy_mapping_fn=seat)
    play = functools.partial(policy.evaluate, "CartPole-v1", explore=True, per_episode=True)
    runs = [
        play(seed=seed, num_envs=count)["episode_returns"]
        for seed, count in [(3, 1), (3, 4), (4, 3)]
    ]
    assert runs[0] == runs[1] != runs[2] and runs[0][1:] == runs[2][:-1]


def test_a_seeded_episode_that_fails_is_played_again_or_is_an_error():
    class Flaky(Lottery):
        failures = 1

        def step(self, action):
            if self.t == 2 and Flaky.failures:
                Flaky.failures -= 1
                raise OSError("lost")
            return super().step(action)

    play = functools.partial(
        POLICY.evaluate, Flaky, seed=0, per_episode=True, restart_failed_envs=True
    )
    assert play()["episode_lengths"] == list(map(Lottery.length_for, range(10)))
    Flaky.failures = 10**9
    with pytest.raises(OSError, match="lost"):
        play()


def test_validation_with_a_seed_meets_the_same_episodes_and_changes_no_learning():
    policies, explores = [small_ppo(), small_ppo()], set()
    fit(policies[0], Lottery, epochs=3)
    note = {"on_episode_end": lambda worker: worker.in_evaluation and explores.add(worker.explores)}
    options = {"validation_episodes": 6, "validation_seed": 7, "validation_explore": True}
    logs = fit(policies[1], Lottery, note, epochs=3, **options).history
    expected = np.mean([Lottery.length_for(7 + i) for i in range(6)])
    assert logs["val_episode_return_mean"] == pytest.approx([expected] * 3) and explores == {True}
    assert {"success_rate", "val_success_rate", "episode_return_std"} <= logs.keys()
    assert same_weights(*policies)


def test_success_is_logged_only_where_an_env_speaks_of_it():
    class Sometimes(Match):
        def step(self, action):
            *rest, _ = super().step(action)
            return *rest, {"success": np.float32([1])} if self.sign > 0 else {}

    class Team(Lifetimes):
        def step(self, actions):
            *rest, _ = super().step(actions)
            return *rest, {"a": {"is_success": True}, "b": {"is_success": self.t < 4}}

    assert "success_rate" not in POLICY.evaluate(Counter)
    assert 0.3 < POLICY.evaluate(Sometimes, num_episodes=200)["success_rate"] < 0.7
    assert POLICY.evaluate(Team)["success_rate"] == 0.5


def test_keras_monitors_maximise_the_success_rate():
    stop = keras.callbacks.EarlyStopping("success_rate")
    fit(small_ppo(), Lottery, stop)
    assert stop.mode == "max"


@pytest.mark.parametrize(
    ("make", "env", "num_envs"),
    [
        (small_ppo, Counter, 3),
        (small_dqn, Counter, 1),
        (lambda: rl.PG(hidden_units=[4]), lambda: Counter(100), 2),
        (small_ppo, lambda: SyncVectorEnv([Counter] * 3), 3),
        (lambda: rl.MultiAgentPolicy({"a": small_ppo(), "b": small_dqn()}), Lifetimes, 2),
    ],
)
def test_max_steps_is_passed_by_less_than_one_step_of_all_envs(make, env, num_envs):
    policy = make()
    for limit in (131, 131, 250):
        before = policy.timestep
        history = policy.fit(env, max_steps=limit, steps_per_epoch=50, num_envs=num_envs, verbose=0)
        assert limit <= policy.timestep < limit + num_envs
        assert bool(history.epoch) == (before < limit)


def test_max_steps_with_epochs_checkpoints_and_the_progress_bar(tmp_path, capsys):
    def run(**limits):
        policy = small_ppo()
        policy.fit(
            Counter, num_envs=1, steps_per_epoch=20, callbacks=Checkpoint(tmp_path), **limits
        )
        return policy.timestep, capsys.readouterr().out

    assert run(max_steps=45, epochs=1)[0] == 20
    steps, printed = run(max_steps=45)
    assert steps == 45 and "Epoch 3/3" in printed
    assert "`max_steps` is 45" in run(max_steps=45)[1]
    assert run(max_steps=50)[0] == 50
    with pytest.raises(ValueError, match="max_steps"):
        rl.BC().fit(np.zeros((4, 1)), np.zeros(4, int), max_steps=4)


@pytest.mark.parametrize(
    ("stop", "key", "values"),
    [
        (StopAt("score", 3), "score", [1, None, 3, 4]),
        (StopAt("my_loss", 0.5), "my_loss", [2, 1, 0.5, 0]),
        (StopAt("cost", 1, mode="min"), "cost", [2, np.nan, 0, 0]),
        (StopAt(value=9), "episode_reward_mean", [1, 8, 10, 10]),
    ],
)
def test_stop_at_a_score(stop, key, values):
    assert fit(small_ppo(), Counter, adds(key, values), stop, epochs=4).epoch == [0, 1, 2]


def test_stop_at_watches_validation_if_there_is_any():
    history = fit(
        small_ppo(), Counter, StopAt(value=6), epochs=3, validation_env=lambda: Counter(6)
    )
    assert history.epoch == [0]


def test_stop_at_a_time_ends_an_epoch_early():
    wait = {"on_sample_end": lambda: time.sleep(0.05)}
    fit(policy := small_ppo(), Counter, wait, StopAt(seconds=0.04), steps_per_epoch=1000)
    assert policy.timestep == 10


def test_stop_at_says_what_is_wrong():
    for bad in ({}, {"monitor": "loss"}, {"monitor": 475}, {"value": np.nan}, {"seconds": -1}):
        with pytest.raises((TypeError, ValueError), match="value|seconds"):
            StopAt(**bad)
    with pytest.warns(UserWarning, match="`reward` is not in the logs"):
        fit(small_ppo(), Counter, StopAt("reward", 1))


def test_a_gymnasium_id_gives_the_episodes_of_a_loop_by_hand():
    policy, env, returns = small_ppo(), gym.make("CartPole-v1"), []
    logs = policy.evaluate("CartPole-v1", num_episodes=11, seed=5, per_episode=True)
    for seed in range(5, 16):
        (observation, _), ends = env.reset(seed=seed), []
        returns.append(0)
        while not any(ends):
            observation, reward, *ends, _ = env.step(policy.predict([observation])[0])
            returns[-1] += reward
    assert logs["episode_returns"] == returns

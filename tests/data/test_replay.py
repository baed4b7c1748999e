import tracemalloc

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from tests.envs_with_known_answers import Counter, Lifetimes
from tests.support import SPACES, TrainBatches, fit, without_xla


def steps(episode, start, stop, length, agent=0):
    t = np.arange(start, stop)
    return rl.SampleBatch(
        obs=t,
        new_obs=t + 1,
        rewards=t + 1.0,
        t=t,
        eps_id=t * 0 + episode,
        agent_index=t * 0 + agent,
        terminateds=t < 0,
        truncateds=t + 1 == length,
        length=t * 0 + length,
    )


def small_dqn(**settings):
    return without_xla(rl.DQN(hidden_units=[8], learning_starts=20, seed=0, **settings))


@given(
    st.lists(st.integers(1, 7), min_size=3, max_size=12),
    st.integers(1, 4),
    st.integers(1, 4),
    st.booleans(),
)
def test_windows_cross_fragments_but_not_episodes(lengths, n_step, fragment, prioritized):
    buffer = rl.ReplayBuffer(20, n_step, 0.5, prioritized, seed=0)
    for episode, length in enumerate(lengths):
        for start in range(0, length, fragment):
            stop = min(start + fragment, length)
            buffer.add(
                steps(episode, start, stop, length).concat(steps(episode, start, stop, length, 1))
            )
            for row in buffer.sample(8).rows() if buffer.can_sample else ():
                span = min(n_step, row["length"] - row["obs"])
                assert row["new_obs"] == row["obs"] + span
                assert row["discounts"] == 0.5**span
                assert row["rewards"] == sum(0.5**k * (row["obs"] + k + 1) for k in range(span))
                assert row["truncateds"] == (row["new_obs"] == row["length"])


@pytest.mark.parametrize("env", [Counter, Lifetimes])
def test_a_ring_wrapped_twice_keeps_true_transitions(env):
    seen = TrainBatches()
    fit(
        small_dqn(replay_capacity=37, n_step=1), env, seen.callback, steps_per_epoch=120, num_envs=3
    )
    np.testing.assert_array_equal(seen.joined()["new_obs"], seen.joined()["obs"] + 1)


def test_three_steps_on_episodes_of_two():
    seen = TrainBatches()
    fit(small_dqn(n_step=3, gamma=0.9), lambda: Counter(2), seen.callback, steps_per_epoch=40)
    first = seen.joined().select(seen.joined()["obs"][:, 0] == 0)
    np.testing.assert_allclose(first["discounts"], 0.81, rtol=1e-6)
    np.testing.assert_allclose(first["rewards"], 1.9, rtol=1e-6)
    assert (first["new_obs"] == 2).all()


def test_draws_and_weights_follow_priorities():
    buffer = rl.ReplayBuffer(2000, prioritized=True, alpha=1.0, beta=1.0, seed=0)
    buffer.add(steps(0, 0, 2000, 2000))
    errors = np.zeros(2000)
    errors[[3, 1500]] = 1.0, -3.0
    buffer.update_priorities(np.arange(2000), errors)
    buffer.update_priorities([3], [np.nan])
    batch = buffer.sample(4000)
    assert np.mean(batch["obs"] == 1500) == pytest.approx(0.75, abs=0.03)
    rare, common = (batch["weights"][batch["obs"] == row][0] for row in (3, 1500))
    assert rare / common == pytest.approx(3.0, rel=1e-4)


def test_learning_updates_priorities():
    policy = small_dqn(prioritized_replay=True)
    fit(policy, Counter, steps_per_epoch=60)
    assert policy.replay_buffer.sample(64)["weights"].std() > 0


def test_a_capacity_beyond_memory_is_refused_with_both_sizes():
    with pytest.raises(
        ValueError, match=r"needs at least [\d,.]+ GB, but this machine has [\d,.]+ GB"
    ):
        rl.DQN(replay_capacity=10**13, **SPACES)
    images = spaces.Box(0, 255, (4, 84, 84), np.uint8)
    with pytest.raises(ValueError, match="replay_capacity"):
        rl.DQN(replay_capacity=10**9, observation_space=images, action_space=spaces.Discrete(2))


@pytest.mark.parametrize("axis", [1, 3])
def test_stacked_frames_are_stored_once_and_come_back_whole(axis):
    frames = np.random.default_rng(0).integers(256, size=(604, 84, 84), dtype=np.uint8)
    stacks = np.stack([frames[k : k + 601] for k in range(4)], axis=axis)
    tracemalloc.start()
    buffer = rl.ReplayBuffer(300, seed=0)
    for start in range(0, 600, 4):
        rows = np.arange(start, start + 4)
        buffer.add(rl.SampleBatch(obs=stacks[rows], new_obs=stacks[rows + 1], t=rows))
    used = tracemalloc.get_traced_memory()[0]
    tracemalloc.stop()
    assert used / 600 < 7600
    restored = rl.ReplayBuffer(300, seed=0)
    restored.set_state(buffer.get_state())
    for batch in (buffer.sample(16), restored.sample(16)):
        np.testing.assert_array_equal(batch["obs"], stacks[batch["t"]])
        np.testing.assert_array_equal(batch["new_obs"], stacks[batch["t"] + 1])


def test_a_late_column_is_zero_before_and_the_dataset_sees_it():
    buffer = rl.ReplayBuffer(10, seed=0)
    buffer.add(rl.SampleBatch(obs={"x": np.array([0])}))
    buffer.add(rl.SampleBatch(obs={"x": np.array([1])}, bonus=[5]))
    buffer.add(rl.SampleBatch(obs={"x": np.array([0.5])}, bonus=[2.5]))
    batch = next(buffer.as_dataset(32).as_numpy_iterator())
    np.testing.assert_array_equal(batch["bonus"], 5.0 * batch["obs"]["x"])
    assert 0 < batch["obs"]["x"].mean() < 1


def test_weights_undo_the_preference_by_beta():
    buffer = rl.ReplayBuffer(2, prioritized=True, alpha=1.0, beta=0.5, seed=0)
    buffer.add(rl.SampleBatch(obs=[0, 1]))
    buffer.update_priorities(np.arange(2), np.array([1.0, 4.0]))
    rows = buffer.sample(100)
    np.testing.assert_allclose(rows["weights"], np.array([1.0, 0.5])[rows["obs"]], rtol=1e-5)

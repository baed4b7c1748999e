"""Memory for the algorithms that learn from replay or from recorded rows."""

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.data.sequence_replay import SequenceReplay
from tests.envs_with_known_answers import SCALAR, AnySpaces, Recall
from tests.support import TrainBatches, fit, sample, small_dqn, small_ppo


@given(st.integers(1, 12), st.integers(1, 9), st.integers(1, 4), st.integers(20, 60), st.booleans())
def test_runs_stay_within_an_episode_and_within_what_is_held(
    episode, length, n_step, capacity, prioritized
):
    """Two envs take turns with 3 steps each. A row's reward is its step over the env's life."""
    options = {"capacity": capacity, "n_step": n_step, "gamma": 0.5, "prioritized": prioritized}
    replay, held = SequenceReplay(**options, length=length, seed=0), []
    for start in range(0, 48, 3):
        for env in (0, 1000):
            steps = np.arange(start, start + 3)
            rows = {
                "obs": steps + env,
                "new_obs": steps + env + 1,
                "rewards": 1.0 * steps,
                "t": steps % episode,
            }
            replay.add(
                rl.SampleBatch(
                    rows, eps_id=steps // episode + env, dones=(steps + 1) % episode == 0
                )
            )
            held = [*held, *rows["obs"]][-capacity:]
    restored = SequenceReplay(**options, length=length, seed=0)
    restored.set_state(replay.get_state())
    for own in (replay, restored):
        runs = {
            name: column.reshape(-1, length) for name, column in own.sample(300 * length).items()
        }
        observed, is_counted = runs["obs"], runs["sequence_mask"] > 0
        assert (runs["eps_id"] == runs["eps_id"][:, :1]).all() and set(observed.flat) <= set(held)
        assert (np.diff(observed)[is_counted[:, 1:]] == 1).all() and is_counted.any(axis=1).all()
        is_first = (runs["t"][:, 0] == 0) | ~np.isin(observed[:, 0] - 1, held)
        assert not is_counted[~is_first, : length // 4].any()
        steps = runs["new_obs"] - observed
        np.testing.assert_array_equal(steps, np.minimum(n_step, observed[:, -1:] + 1 - observed))
        sums = sum((steps > k) * 0.5**k * (observed % 1000 + k) for k in range(n_step))
        np.testing.assert_allclose([runs["rewards"], runs["discounts"]], [sums, 0.5**steps])


@pytest.mark.parametrize("n_step", [1, 3])
def test_a_run_is_valued_as_it_was_acted_and_so_are_its_next_steps(n_step):
    policy = small_dqn(
        use_lstm=True,
        lstm_cell_size=4,
        max_seq_len=8,
        lr=0.0,
        n_step=n_step,
        normalize_observations=False,
        normalize_rewards=False,
        rollout_fragment_length=5,
    )
    fit(policy, lambda: AnySpaces(length=11), num_envs=2, steps_per_epoch=100)
    rows = policy.replay_buffer.sample(160)
    inputs, is_counted = policy.as_inputs(policy.prepare_batch(rows)), rows["sequence_mask"] > 0
    q_values = policy.q_values(policy.q_network, inputs).numpy()
    np.testing.assert_allclose(
        q_values[is_counted], rows["action_dist_inputs"][is_counted], atol=1e-5
    )
    acted = dict(zip(rows["obs"][:, 0], rows["action_dist_inputs"], strict=True))
    known = is_counted & np.isin(rows["new_obs"][:, 0], list(acted))
    following = policy.q_values(policy.target_q_network, inputs.following).numpy()
    np.testing.assert_allclose(
        following[known], [acted[x] for x in rows["new_obs"][known, 0]], atol=1e-5
    )
    assert known.sum() > 30


class ContinuousRecall(Recall):
    action_space = spaces.Box(-1, 1, (1,))

    def step(self, action):
        observation, _, over, *rest = super().step(0)
        return observation, over * float(action[0] * self.sign + 1) / 2, over, *rest


@pytest.mark.parametrize(
    ("cls", "env"), [(rl.DQN, Recall), (rl.SAC, ContinuousRecall), (rl.TD3, ContinuousRecall)]
)
def test_it_learns_to_remember(cls, env):
    policy = cls(
        use_lstm=True,
        lstm_cell_size=16,
        max_seq_len=4,
        train_batch_size=64,
        learning_starts=200,
        seed=0,
    )
    fit(policy, env, steps_per_epoch=2400)
    assert policy.evaluate(env, num_episodes=40)["episode_return_mean"] > 0.9


def recalled(count):
    signs = np.random.default_rng(0).choice([-1.0, 1.0], count)
    observations = np.c_[signs, np.zeros((count, 3))].reshape(-1, 1)
    return {
        "obs": observations,
        "actions": np.repeat(signs > 0, 4).astype(int),
        "dones": np.tile([0, 0, 0, 1], count),
    }


def test_cloning_learns_to_remember_also_from_rows_out_of_order():
    rows = recalled(500) | {"eps_id": np.arange(2000) // 4, "t": np.arange(2000) % 4}
    for data in (recalled(500), rl.SampleBatch(rows).shuffle(0)):
        policy = rl.BC(use_lstm=True, lstm_cell_size=8, lr=0.01, seed=0)
        policy.fit(data, epochs=3, verbose=0)
        assert policy.evaluate(data)["loss"] < 0.1
        assert policy.evaluate(Recall, num_episodes=40)["episode_return_mean"] == 1


def test_recorded_rows_without_episodes_are_refused():
    with pytest.raises(ValueError, match="where episodes end"):
        rl.BC(use_lstm=True).fit(np.zeros((4, 1)), np.zeros(4, int))


def test_off_policy_memory_learns_from_another_policys_recording():
    data, seen = sample(small_ppo(rollout_fragment_length=40), AnySpaces), TrainBatches()
    policy = small_dqn(
        use_lstm=True, observation_space=SCALAR, action_space=AnySpaces().action_space
    )
    policy.fit(data, callbacks=seen.callback, verbose=0)
    rows = seen.joined()
    assert not rows["window_steps"].any()
    np.testing.assert_array_equal(rows["state_in_0"].any(axis=1), rows["t"] > 0)

import numpy as np
import pytest
import tensorflow as tf

import kerasrl_cb as rl
from tests.envs_with_known_answers import Masked
from tests.support import fit, reloaded, sample, small_ppo


def test_targets_are_q_lambda_returns_of_the_best_allowed_values():
    policy = small_ppo(rl.PQN, gamma=0.9, lambda_=0.5, rollout_fragment_length=3)
    fit(policy, Masked)
    rows = sample(policy, Masked)
    values = policy.predict(rows["new_obs"], outputs=["value"])["value"]
    expected, following = [], values[-1]
    for reward, value in zip(rows["rewards"][::-1], values[::-1], strict=True):
        following = reward + 0.9 * (0.5 * value + 0.5 * following)
        expected.insert(0, following)
    np.testing.assert_allclose(rows["value_targets"], expected, rtol=1e-4)


def test_it_learns_the_best_allowed_action_and_serves_it_with_memory(tmp_path):
    policy = rl.PQN(use_lstm=True, lstm_cell_size=8, max_seq_len=4, gamma=0.5, lr=1e-2, seed=0)
    fit(policy, Masked, num_envs=16, steps_per_epoch=6000)
    # The last mask is empty, and its value must not count as minus infinity.
    assert 0 < sample(policy, Masked)["value_targets"].mean() < 6
    reloaded(policy, tmp_path).export(tmp_path / "served")
    served = tf.saved_model.load(tmp_path / "served")
    masks = np.int8([[1, 1, 0, 0], [1, 0, 1, 0], [0, 1, 0, 1]])
    observations = {"x": np.zeros((3, 1), np.float32), "action_mask": masks}
    assert served.serve(observations, served.initial_state(3))[0].numpy().tolist() == [1, 2, 3]


def test_what_it_cannot_learn_from_is_refused(tmp_path):
    with pytest.raises(ValueError, match="PQN needs a Discrete"):
        fit(rl.PQN(), "Pendulum-v1")
    recorder = rl.callbacks.SampleRecorder(tmp_path)
    fit(small_ppo(), "CartPole-v1", recorder)
    with pytest.raises(ValueError, match="PQN learns only from rows that it sampled"):
        rl.PQN().fit(rl.load_samples(tmp_path), verbose=0)

"""`make_atari`, on the real emulator."""

import gymnasium as gym
import numpy as np
import pytest

import kerasrl_cb as rl


def test_the_logs_show_the_games_own_score():
    env = rl.make_atari("ALE/SpaceInvaders-v5", 2, max_num_frames_per_episode=2000)
    assert env.single_observation_space.shape == (4, 84, 84)
    returns = rl.RandomPolicy(seed=0).evaluate(env, num_episodes=2, per_episode=True)[
        "episode_returns"
    ]
    assert min(returns) > 0 and not np.any(np.mod(returns, 5))


def test_a_raw_id_is_refused_with_the_line_to_write():
    with pytest.raises(ValueError, match=r"rl.make_atari\('ALE/Pong-v5'\)"):
        rl.PPO().fit("ale_py:ALE/Pong-v5")
    config = {"obs_type": "ram", "max_episode_steps": 3}
    assert (
        rl.PPO().evaluate("ALE/Pong-v5", env_config=config, num_episodes=1)["episode_len_mean"] == 3
    )


def test_other_ids_are_refused():
    with pytest.raises(ValueError, match="not an Atari game"):
        rl.make_atari("CartPole-v1")
    with pytest.raises(gym.error.Error, match="Pong"):
        rl.make_atari("ALE/Ponk-v5")

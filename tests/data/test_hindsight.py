"""Relabelled rows against an env in which every row says where it came from."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, Counter, Walk
from tests.support import TrainBatches, fit, reloaded, small_dqn


class OneRowWalk(Walk):
    def compute_reward(self, achieved_goal, desired_goal, info):
        return float(achieved_goal[0] == desired_goal[0]) * info["prize"][0] - 1

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return bool(achieved_goal[0] == desired_goal[0])


def make(**settings):
    return small_dqn(**{"hindsight": True, "gamma": 0.5, "replay_capacity": 101} | settings)


def wrapped():
    return gym.wrappers.RecordEpisodeStatistics(gym.wrappers.TimeLimit(Walk(), 99))


@pytest.mark.parametrize(
    ("env", "num_envs", "settings"),
    [
        (Walk, 1, {}),
        (OneRowWalk, 3, {"n_step": 3, "rollout_fragment_length": 4}),
        (wrapped, 2, {"n_step": 2, "prioritized_replay": True, "rollout_fragment_length": 1}),
        (lambda: gym.vector.SyncVectorEnv([wrapped] * 2), 2, {"n_step": 4}),
    ],
)
def test_goals_come_from_the_episodes_future_and_rewards_follow(env, num_envs, settings):
    fit(policy := make(**settings), env, num_envs=num_envs, steps_per_epoch=330)
    assert len(policy.replay_buffer) == 101
    Walk.check_relabelled(policy.replay_buffer.sample(3000), policy.config["n_step"])


def test_a_resumed_run_relabels_its_old_rows_by_their_infos(tmp_path):
    for epochs in (1, 2):
        policy, seen = make(n_step=2, train_batch_size=256), TrainBatches()
        fit(
            policy,
            OneRowWalk,
            seen.callback,
            rl.callbacks.Checkpoint(tmp_path),
            epochs=epochs,
            steps_per_epoch=160,
        )
    Walk.check_relabelled(rl.SampleBatch.concat_samples(seen[:12]), 2)
    policy.configure(n_step=3, replay_capacity=70)
    Walk.check_relabelled(policy.replay_buffer.sample(3000), 3)
    fit(loaded := reloaded(policy, tmp_path), Walk, steps_per_epoch=64)
    Walk.check_relabelled(loaded.replay_buffer.sample(3000), 3)


def test_an_end_that_no_goal_explains_holds_for_any_goal():
    class Crashing(Walk):
        def step(self, action):
            observation, reward, _, _, info = super().step(action)
            return observation, reward, self.t == 2, False, info

        def compute_terminated(self, achieved_goal, desired_goal, info):
            return False

    fit(policy := make(), Crashing, steps_per_epoch=64)
    rows = policy.replay_buffer.sample(500)
    np.testing.assert_array_equal(rows["terminateds"], rows["t"] == 1)


@pytest.mark.parametrize(
    ("settings", "env", "cause"),
    [
        ({}, Counter, "Dict observation with `achieved_goal`"),
        ({}, type("Mute", (Walk,), {"compute_reward": None}), "`compute_reward.*Mute has none"),
        ({"use_lstm": True}, Walk, "use_lstm"),
        ({"view_requirements": {"past": rl.ViewRequirement("obs", -1)}}, Walk, "view `past`"),
        ({}, lambda: gym.wrappers.TransformReward(Walk(), lambda r: 9 * r), "two kinds of reward"),
        (
            {},
            type(
                "Odd",
                (Walk,),
                {
                    "observation_space": spaces.Dict(
                        achieved_goal=SCALAR, desired_goal=spaces.Discrete(2)
                    )
                },
            ),
            "one kind and shape",
        ),
    ],
)
def test_what_cannot_be_relabelled_is_refused_before_any_update(settings, env, cause):
    policy = make(**settings)
    with pytest.raises(ValueError, match=cause):
        fit(policy, env)
    assert not int(policy.optimizer.iterations)


def test_a_wrapper_that_scales_a_sparse_reward_is_found_when_one_is_paid():
    class Sparse(Walk):
        def step(self, action):
            observation, _, *rest = super().step(action)
            return observation, float(self.t == 7), *rest

        def compute_reward(self, achieved_goal, desired_goal, info):
            return achieved_goal[..., 0] % 100 == 7

    fit(make(), Sparse, steps_per_epoch=64)
    with pytest.raises(ValueError, match="gives 1 for a step that paid 10"):
        fit(
            make(),
            lambda: gym.wrappers.TransformReward(Sparse(), lambda r: 10 * r),
            steps_per_epoch=64,
        )


def test_it_can_be_turned_on_before_the_policy_is_built():
    fit(policy := small_dqn().configure(hindsight=True, gamma=0.5), Walk, steps_per_epoch=96)
    Walk.check_relabelled(policy.replay_buffer.sample(3000), 1)


@pytest.mark.parametrize("cls", [rl.SAC, rl.TD3])
def test_point_maze(cls):
    policy, seen = small_dqn(cls, hindsight=True), TrainBatches()
    config = {"continuing_task": False, "max_episode_steps": 20}
    fit(
        policy,
        "gymnasium_robotics:PointMaze_UMaze-v3",
        seen.callback,
        env_config=config,
        steps_per_epoch=200,
    )
    rows = seen.joined()
    distances = np.linalg.norm(
        rows["new_obs"]["achieved_goal"] - rows["obs"]["desired_goal"], axis=1
    )
    np.testing.assert_array_equal([rows["rewards"], rows["terminateds"]], [distances <= 0.45] * 2)
    assert 0.4 < rows["rewards"].mean() < 0.9

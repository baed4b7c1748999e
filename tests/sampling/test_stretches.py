"""Steps that are stored together give the rows and returns of steps that are stored one by one."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

import kerasrl_cb as rl
from kerasrl_cb.utils.trees import tree_leaves
from tests.envs_with_known_answers import SCALAR, Counter
from tests.support import small_ppo


class Drifting(Counter):
    """Long episodes of random lengths and rewards, which reuse their arrays."""

    def __init__(self, first_mask=None, fails_at=None):
        super().__init__(in_place=True)
        self.first_mask, self.fails_at = first_mask, fails_at

    def reset(self, *, seed=None, options=None):
        first = super().reset(seed=seed)
        self.length, self.terminates = (
            self.np_random.integers(1, 120),
            self.np_random.random() < 0.5,
        )
        return first

    def step(self, action):
        if self.total_steps == self.fails_at:
            raise OSError("unplugged")
        observation, _, *ends, info = super().step(action)
        if self.first_mask is not None and self.total_steps >= self.first_mask:
            info = info | {"action_mask": np.array([self.t % 3 > 0, self.t % 3 < 2])}
        return observation, self.np_random.random() + action, *ends, info


def nested():
    space = gym.spaces.Dict(a=SCALAR, b=gym.spaces.Tuple([gym.spaces.Discrete(3)]))
    return gym.wrappers.TransformObservation(
        Drifting(), lambda x: {"a": x, "b": (int(x[0]) % 3,)}, space
    )


def vector(mode):
    return lambda: SyncVectorEnv([Drifting] * 3, autoreset_mode=mode)


CASES = {
    "plain": (Drifting, {}),
    "memory": (Drifting, {"use_lstm": True, "lstm_cell_size": 4}),
    "nested": (nested, {}),
    "masks that begin late": (lambda: Drifting(first_mask=7), {}),
    "an env that fails": (lambda: Drifting(fails_at=90), {}),
    **{mode.name: (vector(mode), {}) for mode in AutoresetMode},
}


@pytest.mark.parametrize("case", CASES)
def test_a_hook_that_sees_each_step_changes_no_row(case):
    env, settings = CASES[case]

    def play(*callbacks):
        policy = small_ppo(rollout_fragment_length=100, **settings)
        options = {"num_envs": 3, "restart_failed_envs": True, "callbacks": callbacks}
        with rl.Algorithm(policy, env, **options) as run:
            rows = rl.SampleBatch.concat_samples([run.env_runner.sample() for _ in range(3)])
            returns = [episode.total_reward for episode in run.metrics.store.new_episodes]
        rows["infos"] = [info["t"] for info in rows["infos"]]
        return tree_leaves(dict(rows)), returns

    together, one_by_one = play(), play({"on_episode_step": lambda episode: None})
    assert len(together[1]) > 5
    np.testing.assert_equal(together, one_by_one)

"""Flips bits to match a goal. Chance never gets there, but every episode gets somewhere."""

import gymnasium as gym
import numpy as np

import kerasrl_cb as rl


class BitFlip(gym.Env):
    def __init__(self, bits=15):
        self.bits, self.action_space = bits, gym.spaces.Discrete(bits)
        keys = ("achieved_goal", "desired_goal")
        self.observation_space = gym.spaces.Dict(
            {key: gym.spaces.MultiBinary(bits) for key in keys}
        )

    def compute_terminated(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal).all(axis=-1)

    def compute_reward(self, achieved_goal, desired_goal, info):
        return self.compute_terminated(achieved_goal, desired_goal, info) - 1.0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.state, self.goal = self.np_random.integers(2, size=(2, self.bits), dtype=np.int8)
        self.steps = 0
        return self.observe(), {}

    def step(self, action):
        self.state[action] ^= 1
        self.steps += 1
        is_there = bool(self.compute_terminated(self.state, self.goal, {}))
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, is_there, self.steps == self.bits, {"is_success": is_there}

    def observe(self):
        return {"achieved_goal": self.state.copy(), "desired_goal": self.goal.copy()}


def main(max_steps=40_000, bits=15):
    policy = rl.DQN(hindsight=True, gamma=0.9, seed=0)
    policy.fit(BitFlip, env_config={"bits": bits}, max_steps=max_steps)
    return policy.evaluate(BitFlip, env_config={"bits": bits}, num_episodes=100)["success_rate"]


if __name__ == "__main__":
    print(main())

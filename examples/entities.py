"""Steps towards the nearest of any number of targets on a line, in whatever order they come."""

import gymnasium as gym
import numpy as np

import kerasrl_cb as rl


class Targets(gym.Env):
    observation_space = gym.spaces.Sequence(gym.spaces.Box(-1, 1, (1,)), stack=True)
    action_space = gym.spaces.Discrete(3)  # left, right, stay

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.targets = self.np_random.uniform(-1, 1, (self.np_random.integers(6), 1))
        return self.targets.astype(np.float32), {}

    def step(self, action):
        best = int(min(self.targets[:, 0], key=abs) > 0) if len(self.targets) else 2
        return self.targets.astype(np.float32), float(action == best), True, False, {}


def main(max_steps=40_000):
    policy = rl.PPO(max_entities=5, seed=0)
    policy.fit(Targets, max_steps=max_steps)
    print(policy.predict([[[0.9], [-0.2]], []]))
    return policy.evaluate(Targets, num_episodes=300)["episode_return_mean"]


if __name__ == "__main__":
    print(main())

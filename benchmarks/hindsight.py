"""Env steps a second of one plain DQN with hindsight replay, beside Stable-Baselines3's.

python -m benchmarks.hindsight
"""

import json
import statistics
import sys
import time

import gymnasium as gym
import numpy as np

from benchmarks.harness import ONE_THREAD, run_module

BITS, WARM_UP, STEPS, TURNS = 15, 2000, 8000, 3


class BitFlip(gym.Env):
    """The example's env, which the peers cannot import."""

    action_space = gym.spaces.Discrete(BITS)
    observation_space = gym.spaces.Dict(
        dict.fromkeys(
            ("observation", "achieved_goal", "desired_goal"), gym.spaces.MultiBinary(BITS)
        )
    )

    def compute_reward(self, achieved: np.ndarray, desired: np.ndarray, info: object) -> np.ndarray:
        return (achieved == desired).all(axis=-1) - np.float32(1)

    def reset(self, *, seed: int | None = None, options: object = None) -> tuple:
        super().reset(seed=seed)
        (self.state, self.goal), self.steps = (
            self.np_random.integers(2, size=(2, BITS), dtype=np.int8),
            0,
        )
        return self.observe(), {}

    def step(self, action: int) -> tuple:
        self.state[action] ^= 1
        self.steps += 1
        reward = float(self.compute_reward(self.state, self.goal, {}))
        return self.observe(), reward, reward == 0, self.steps == BITS, {}

    def observe(self) -> dict[str, np.ndarray]:
        return {
            "observation": self.state.copy(),
            "achieved_goal": self.state.copy(),
            "desired_goal": self.goal,
        }


def rate(library: str) -> float:
    """One update of 64 per 4 steps, on a 64×64 network."""
    if library == "ours":
        from benchmarks.contenders.ours import make_policy
        from benchmarks.workloads import WORKLOADS

        policy = make_policy(WORKLOADS["dqn-cartpole"]).configure(hindsight=True)

        def train(steps: int) -> None:
            policy.fit(BitFlip, steps_per_epoch=steps, verbose=0)
    else:
        from stable_baselines3 import DQN, HerReplayBuffer

        options = {"replay_buffer_class": HerReplayBuffer, "buffer_size": 100_000, "batch_size": 64}
        model = DQN("MultiInputPolicy", BitFlip(), learning_starts=1000, **options)

        def train(steps: int) -> None:
            model.learn(steps, reset_num_timesteps=False)

    train(WARM_UP)
    started = time.perf_counter()
    train(STEPS)
    return STEPS / (time.perf_counter() - started)


if __name__ == "__main__":
    if sys.argv[1:]:
        print(json.dumps(rate(sys.argv[1])))
    else:
        name = "benchmarks.hindsight"
        turns = [
            (run_module(name, "ours"), run_module(name, "sb3", peer=True, variables=ONE_THREAD))
            for _ in range(TURNS)
        ]
        print(np.round(turns), f"{statistics.median(ours / peer for ours, peer in turns):.2f}×")

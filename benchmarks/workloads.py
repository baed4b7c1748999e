"""The speed workloads. Every library gets the same env, networks, batches and updates."""

import time
from dataclasses import dataclass
from typing import Any

import gymnasium as gym


@dataclass(frozen=True)
class Workload:
    algorithm: str
    env: str
    num_envs: int
    fragment: int
    minibatch: int
    passes: int
    peers: tuple[str, ...]
    hidden_units: tuple[int, ...] = (64, 64)
    lstm: int = 0
    num_workers: int = 0
    warm_up_rounds: int = 2

    @property
    def steps_per_round(self) -> int:
        return self.num_envs * self.fragment

    @property
    def is_vector(self) -> bool:
        return self.env in ("pong", "numpy-cartpole")


BOTH = ("sb3", "sbx")
COMPILED = "compiled CartPole"
WORKLOADS = {
    "ppo-cartpole": Workload("PPO", "CartPole-v1", 8, 256, 64, 10, BOTH),
    "ppo-halfcheetah": Workload("PPO", "HalfCheetah-v5", 1, 2048, 64, 10, BOTH),
    "ppo-lstm": Workload("PPO", "CartPole-v1", 8, 128, 256, 10, ("sb3",), lstm=64),
    "ppo-multi-agent": Workload("PPO", "simple_spread", 8, 250, 500, 4, ("rllib",)),
    "dqn-cartpole": Workload("DQN", "CartPole-v1", 1, 4, 64, 1, BOTH),
    "ppo-pong": Workload("PPO", "pong", 8, 128, 256, 4, ("sb3",)),
    # The first episodes to reach their time limit, in round 16 or so, bring one more compilation.
    "ppo-wide": Workload("PPO", "numpy-cartpole", 1024, 32, 4096, 4, BOTH, warm_up_rounds=16),
    "sac-pendulum": Workload("SAC", "Pendulum-v1", 1, 1, 256, 1, BOTH, (256, 256)),
    "ppo-cartpole-one-worker": Workload(
        "PPO", "CartPole-v1", 8, 256, 64, 10, ("rllib",), num_workers=1
    ),
    "appo-one-worker": Workload("APPO", "CartPole-v1", 8, 64, 512, 1, ("rllib",), num_workers=1),
    "ppo-compiled": Workload("PPO", COMPILED, 8, 256, 64, 10, ("rejax",), warm_up_rounds=8),
    "ppo-compiled-wide": Workload("PPO", COMPILED, 1024, 32, 4096, 4, ("rejax",)),
    "pqn-compiled": Workload("PQN", COMPILED, 32, 64, 128, 4, ("rejax",), warm_up_rounds=8),
    "dqn-compiled": Workload("DQN", COMPILED, 4, 1, 64, 1, ("rejax",), warm_up_rounds=3000),
}
LEARNING_STARTS = 256
TARGET_PERIOD = 1000


def make_env(workload: Workload) -> Any:
    """A vector env, or one copy of any other."""
    if workload.env == COMPILED:
        from kerasrl_cb.tensor_envs import CartPole

        return CartPole()
    if workload.env == "pong":
        from ale_py.vector_env import AtariVectorEnv

        return AtariVectorEnv("pong", workload.num_envs)
    if workload.env == "numpy-cartpole":
        return gym.make_vec("CartPole-v1", workload.num_envs, "vector_entry_point")
    if workload.env == "simple_spread":
        from mpe2 import simple_spread_v4

        return simple_spread_v4.parallel_env()
    return gym.make(workload.env)


class WaitingCartPole(gym.Wrapper):
    def __init__(self, seconds: float) -> None:
        super().__init__(gym.make("CartPole-v1"))
        self._seconds = seconds

    def step(self, action: Any) -> Any:
        time.sleep(self._seconds)
        return super().step(action)

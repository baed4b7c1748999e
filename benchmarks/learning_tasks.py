"""The learning benchmark's rows. Each has the defaults, but for the settings given here."""

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from importlib import import_module
from typing import Any

import gymnasium as gym
import numpy as np

# The defaults were chosen on seeds 0 to 4.
FIRST_SEED = 100
NO_VELOCITIES = "CartPole without velocities"
NO_SPIN = "Pendulum without its velocity"
BITS, MAZE, SPREAD = "15 bits to flip", "PointMaze_UMaze-v3", "simple_spread"
REPEAT = "POPGym's RepeatPreviousEasy"


def _cartpole_without_velocities() -> gym.Env:
    return import_module("examples.lstm").cartpole_without_velocities()


def _pendulum_without_velocity() -> gym.Env:
    space = gym.spaces.Box(-1, 1, (2,))
    return gym.wrappers.TransformObservation(gym.make("Pendulum-v1"), lambda x: x[:2], space)


_MAKERS: dict[str, Callable[[], Any]] = {
    NO_VELOCITIES: _cartpole_without_velocities,
    NO_SPIN: _pendulum_without_velocity,
    BITS: lambda: import_module("examples.hindsight").BitFlip(),
    MAZE: lambda: gym.make(f"gymnasium_robotics:{MAZE}", continuing_task=False),
    SPREAD: lambda: import_module("mpe2.simple_spread_v4").parallel_env(),
    REPEAT: lambda: import_module("popgym.envs.repeat_previous").RepeatPreviousEasy(),
}


@dataclass(frozen=True)
class Task:
    """With a `reward_scale`, the policy also sees 100 x + 1,000. Scores are in the first units."""

    policy: str
    env: str
    steps: int
    target: str = ""
    settings: dict[str, Any] = field(default_factory=dict)
    reward_scale: float = 1.0
    num_seeds: int | None = None

    @property
    def seeds(self) -> range:
        is_mujoco = self.env.endswith("-v5")
        return range(FIRST_SEED, FIRST_SEED + (self.num_seeds or (3 if is_mujoco else 5)))

    def make_env(self) -> gym.Env:
        if self.env in _MAKERS:
            return _MAKERS[self.env]()
        if self.env.startswith("MiniGrid"):
            from minigrid.wrappers import ImgObsWrapper

            return ImgObsWrapper(gym.make(self.env))
        env = gym.make(self.env)
        if self.reward_scale == 1.0:
            return env
        unbounded = gym.spaces.Box(-np.inf, np.inf, env.observation_space.shape)
        env = gym.wrappers.TransformObservation(env, lambda x: 100 * x + 1000, unbounded)
        return gym.wrappers.TransformReward(env, lambda reward: self.reward_scale * reward)


TASKS = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 100_000, "500"),
    "ppo-acrobot": Task("PPO", "Acrobot-v1", 300_000, "−80"),
    "ppo-pendulum": Task("PPO", "Pendulum-v1", 100_000, "−172"),
    "ppo-mountaincar": Task("PPO", "MountainCar-v0", 500_000, "−115"),
    "ppo-mountaincar-continuous": Task("PPO", "MountainCarContinuous-v0", 100_000, "90"),
    "ppo-lunarlander": Task("PPO", "LunarLander-v3", 500_000, "260"),
    "ppo-halfcheetah": Task("PPO", "HalfCheetah-v5", 1_000_000, "5,800"),
    "ppo-hopper": Task("PPO", "Hopper-v5", 1_000_000, "3,300"),
    "ppo-walker": Task("PPO", "Walker2d-v5", 1_000_000, "4,000"),
    "ppo-ant": Task("PPO", "Ant-v5", 1_000_000, "2,600"),
    "ppo-swimmer": Task("PPO", "Swimmer-v5", 1_000_000, "282", {"gamma": 0.9999}),
    "ppo-doorkey": Task("PPO", "MiniGrid-DoorKey-5x5-v0", 100_000, "0.9"),
    "ppo-lstm": Task("PPO", NO_VELOCITIES, 150_000, "", {"use_lstm": True}),
    "appo-cartpole": Task("APPO", "CartPole-v1", 300_000, "495", num_seeds=3),
    "appo-lunarlander": Task("APPO", "LunarLander-v3", 1_000_000, "230", num_seeds=3),
    "appo-hopper": Task("APPO", "Hopper-v5", 1_000_000, "2,400"),
    "impala-cartpole": Task("IMPALA", "CartPole-v1", 300_000, "495", num_seeds=3),
    "impala-lunarlander": Task("IMPALA", "LunarLander-v3", 1_000_000, "230", num_seeds=3),
    "pqn-cartpole": Task("PQN", "CartPole-v1", 500_000, "475", num_seeds=3),
    "pqn-acrobot": Task("PQN", "Acrobot-v1", 500_000, "−90", num_seeds=3),
    "pg-cartpole": Task("PG", "CartPole-v1", 500_000),
    "a2c-cartpole": Task("A2C", "CartPole-v1", 500_000, "none under 450"),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 50_000, "500"),
    "dqn-acrobot": Task("DQN", "Acrobot-v1", 100_000, "−80"),
    "dqn-mountaincar": Task("DQN", "MountainCar-v0", 120_000, "−105"),
    "dqn-lunarlander": Task("DQN", "LunarLander-v3", 100_000, "200, none under 100"),
    "sac-pendulum": Task("SAC", "Pendulum-v1", 10_000, "−165"),
    "td3-pendulum": Task("TD3", "Pendulum-v1", 10_000, "−165"),
    "sac-mountaincar-continuous": Task("SAC", "MountainCarContinuous-v0", 50_000, "93"),
    "sac-halfcheetah": Task("SAC", "HalfCheetah-v5", 100_000, "5,300"),
}
TASKS |= {
    f"{name}-times-{scale:g}": replace(TASKS[name], target="", reward_scale=scale, num_seeds=3)
    for name in ("ppo-pendulum", "a2c-cartpole", "dqn-cartpole", "sac-pendulum", "td3-pendulum")
    for scale in (1000.0, 0.001)
}
# Each beside the same without its feature.
_FEATURES = {
    "dqn-bits": (Task("DQN", BITS, 20_000, "0.95", {"gamma": 0.9}), "hindsight"),
    "sac-maze": (Task("SAC", MAZE, 20_000, "0.9"), "hindsight"),
    "dqn-no-velocities": (Task("DQN", NO_VELOCITIES, 50_000, "450"), "use_lstm"),
    "sac-no-velocity": (Task("SAC", NO_SPIN, 8_000, "−250"), "use_lstm"),
    "dqn-repeat": (Task("DQN", REPEAT, 15_000, "ahead of none", {"gamma": 0.5}), "use_lstm"),
    "ppo-spread": (Task("PPO", SPREAD, 500_000, "the plain critic's"), "centralized_critic"),
}
for _name, (_task, _feature) in _FEATURES.items():
    TASKS[_name] = replace(_task, settings=_task.settings | {_feature: True}, num_seeds=3)
    TASKS[f"{_name}-without"] = replace(_task, target="", num_seeds=3)

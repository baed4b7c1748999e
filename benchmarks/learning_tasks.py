"""The learning benchmark's rows. Tuned settings live here, and never in the package."""

from dataclasses import dataclass, field
from typing import Any


@dataclass(frozen=True)
class Task:
    policy: str
    env: str
    steps: int
    target: str
    settings: dict[str, Any] = field(default_factory=dict)
    num_envs: int | None = None
    seeds: int = 5


def decay(start: float, steps: int) -> list[tuple[int, float]]:
    return [(0, start), (steps, 0.0)]


NO_VELOCITIES = "CartPole without velocities"
_PARTLY_OBSERVED = {
    "rollout_fragment_length": 128,
    "minibatch_size": 256,
    "lr_schedule": decay(2e-3, 150_000),
}

TASKS = {
    "ppo-cartpole": Task("PPO", "CartPole-v1", 100_000, "495, none under 400"),
    "ppo-acrobot": Task("PPO", "Acrobot-v1", 300_000, "−86"),
    "ppo-pendulum": Task(
        "PPO",
        "Pendulum-v1",
        200_000,
        "−180",
        {"gamma": 0.95, "lr_schedule": decay(2e-3, 200_000), "kl_coeff": 0},
    ),
    "ppo-lunarlander": Task(
        "PPO",
        "LunarLander-v3",
        1_000_000,
        "245",
        {
            "gamma": 0.999,
            "lambda_": 0.98,
            "entropy_coeff": 0.01,
            "minibatch_size": 256,
            "lr_schedule": decay(1e-3, 1_000_000),
            "kl_coeff": 0,
        },
        num_envs=16,
    ),
    "ppo-hopper": Task("PPO", "Hopper-v5", 1_000_000, "2,400", seeds=3),
    "ppo-halfcheetah": Task(
        "PPO",
        "HalfCheetah-v5",
        1_000_000,
        "5,000",
        {
            "gamma": 0.98,
            "lambda_": 0.92,
            "activation": "relu",
            "hidden_units": [128, 128],
            "initial_log_std": -1.5,
            "minibatch_size": 256,
            "lr_schedule": decay(4e-4, 1_000_000),
            "kl_coeff": 0,
        },
        seeds=3,
    ),
    "ppo-lstm": Task("PPO", NO_VELOCITIES, 150_000, "490", _PARTLY_OBSERVED | {"use_lstm": True}),
    "ppo-no-memory": Task("PPO", NO_VELOCITIES, 150_000, "under 100", _PARTLY_OBSERVED),
    "pg-cartpole": Task("PG", "CartPole-v1", 500_000, "475"),
    "a2c-cartpole": Task("A2C", "CartPole-v1", 500_000, "475"),
    "dqn-cartpole": Task("DQN", "CartPole-v1", 100_000, "475"),
    "dqn-acrobot": Task(
        "DQN",
        "Acrobot-v1",
        120_000,
        "−80",
        {
            "grad_clip": 10.0,
            "lr_schedule": decay(2e-3, 120_000),
            "gradient_steps": 16,
            "train_batch_size": 128,
        },
        num_envs=8,
    ),
    "dqn-mountaincar": Task(
        "DQN",
        "MountainCar-v0",
        120_000,
        "−110",
        # RL Baselines3 Zoo's settings, and then a falling rate.
        {
            "hidden_units": [256, 256],
            "grad_clip": 10.0,
            "normalize_observations": False,
            "double_q": False,
            "dueling": False,
            "gamma": 0.98,
            "lr_schedule": [(60_000, 4e-3), (120_000, 0.0)],
            "epsilon_schedule": [(0, 1.0), (24_000, 0.07)],
            "replay_capacity": 10_000,
            "target_network_update_freq": 600,
            "rollout_fragment_length": 16,
            "gradient_steps": 8,
            "train_batch_size": 128,
        },
    ),
    "sac-pendulum": Task("SAC", "Pendulum-v1", 20_000, "−165"),
    "td3-pendulum": Task("TD3", "Pendulum-v1", 20_000, "−165"),
    "sac-halfcheetah": Task("SAC", "HalfCheetah-v5", 100_000, "SBX's", seeds=3),
    "sbx-halfcheetah": Task("SBX's SAC", "HalfCheetah-v5", 100_000, "", seeds=3),
}

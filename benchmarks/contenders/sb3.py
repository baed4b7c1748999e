"""Stable-Baselines3, sb3-contrib for the LSTM, and the code that SBX shares with them."""

from typing import Any

import numpy as np
import sb3_contrib
import stable_baselines3
import torch
from stable_baselines3.common.callbacks import BaseCallback
from stable_baselines3.common.vec_env import DummyVecEnv, VecEnv

from benchmarks.contenders.timing import Stopwatch, main
from benchmarks.workloads import LEARNING_STARTS, TARGET_PERIOD, Workload, make_env


class FromGymnasium(VecEnv):
    """The thinnest adapter. It counts a call that only resets as a step, which favours the peer."""

    def __init__(self, env: Any) -> None:
        self.env = env
        self.infos: list[dict] = [{} for _ in range(env.num_envs)]
        super().__init__(env.num_envs, env.single_observation_space, env.single_action_space)

    def reset(self) -> Any:
        return self.env.reset(seed=0)[0]

    def step_async(self, actions: np.ndarray) -> None:
        self.actions = actions

    def step_wait(self) -> Any:
        observations, rewards, terminated, truncated, _ = self.env.step(self.actions)
        return observations, rewards.astype(np.float32), terminated | truncated, self.infos

    def close(self) -> None:
        self.env.close()

    def get_attr(self, attr_name: str, indices: Any = None) -> list[Any]:
        return [None] * self.num_envs

    def env_is_wrapped(self, wrapper_class: Any, indices: Any = None) -> list[bool]:
        return [False] * self.num_envs

    set_attr = env_method = None


class Timed(BaseCallback):
    def __init__(self, stopwatch: Stopwatch) -> None:
        super().__init__()
        self.stopwatch, self.is_done = stopwatch, False

    def _on_rollout_start(self) -> None:
        self.is_done = self.stopwatch.is_done(self.model.num_timesteps)

    def _on_step(self) -> bool:
        return not self.is_done


def learn(library: Any, workload: Workload, stopwatch: Stopwatch) -> None:
    if workload.is_vector:
        env = FromGymnasium(make_env(workload))
    else:
        env = DummyVecEnv([lambda: make_env(workload)] * workload.num_envs)
    cls, policy = getattr(library, workload.algorithm), "MlpPolicy"
    network: dict[str, Any] = {"net_arch": list(workload.hidden_units)}
    if workload.algorithm == "PPO":
        settings = {"n_steps": workload.fragment, "n_epochs": workload.passes}
    else:
        settings = {"train_freq": workload.fragment, "gradient_steps": workload.passes}
        settings["learning_starts"] = LEARNING_STARTS
    if workload.algorithm == "DQN":
        settings["target_update_interval"] = TARGET_PERIOD
        # As in ours: epsilon is at its floor after 10,000 steps.
        settings |= {"exploration_fraction": 1e-5, "exploration_final_eps": 0.02}
    if workload.lstm:
        cls, policy = sb3_contrib.RecurrentPPO, "MlpLstmPolicy"
        network["lstm_hidden_size"] = workload.lstm
    if workload.env == "pong":
        policy, network = "CnnPolicy", {}
    model = cls(
        policy, env, batch_size=workload.minibatch, policy_kwargs=network, device="cpu", **settings
    )
    model.learn(10**9, callback=Timed(stopwatch), log_interval=None)


def run(workload: Workload, stopwatch: Stopwatch, threads: int) -> None:
    torch.set_num_threads(threads)
    learn(stable_baselines3, workload, stopwatch)


if __name__ == "__main__":
    main(run)

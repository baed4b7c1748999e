"""RLlib's PPO and APPO, on a Ray that is started the way the package starts its own."""

import contextlib
import runpy
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.contenders.timing import Stopwatch, main
from benchmarks.workloads import Workload, make_env

# The peers' environment has no TensorFlow, so the package itself cannot be imported.
local_ray = runpy.run_path(str(Path(__file__).parents[2] / "kerasrl_cb/remote/local_ray.py"))[
    "local_ray"
]


@contextlib.contextmanager
def ppo(workload: Workload, threads: int, seed: int = 0) -> Iterator[Any]:
    with local_ray(num_gpus=0):
        import torch
        from ray.rllib.algorithms.appo import APPOConfig
        from ray.rllib.algorithms.ppo import PPOConfig
        from ray.rllib.env.wrappers.pettingzoo_env import ParallelPettingZooEnv
        from ray.tune.registry import register_env

        is_multi_agent = workload.env == "simple_spread"
        wrap = ParallelPettingZooEnv if is_multi_agent else lambda env: env
        register_env("workload", lambda _: wrap(make_env(workload)))
        if workload.algorithm == "APPO":
            # Each batch is then learned from at most once.
            config = APPOConfig().env_runners(rollout_fragment_length=workload.fragment)
            config.training(circular_buffer_num_batches=1, circular_buffer_iterations_per_batch=1)
            config.reporting(min_time_s_per_iteration=0.5)
        else:
            config = PPOConfig().training(vf_clip_param=1e6)
        config = (
            config.environment("workload", disable_env_checking=True)
            .env_runners(
                num_env_runners=workload.num_workers, num_envs_per_env_runner=workload.num_envs
            )
            .rl_module(
                model_config={
                    "fcnet_hiddens": list(workload.hidden_units),
                    "vf_share_layers": False,
                }
            )
            .training(
                train_batch_size_per_learner=workload.steps_per_round,
                minibatch_size=workload.minibatch,
                num_epochs=workload.passes,
                lr=3e-4,
                lambda_=0.95,
                clip_param=0.2,
                grad_clip=0.5,
                vf_loss_coeff=0.5,
            )
            .debugging(seed=seed, log_level="ERROR")
        )
        if is_multi_agent:
            config.multi_agent(policies={"shared"}, policy_mapping_fn=lambda *_, **__: "shared")
        algorithm = config.build_algo()
        torch.set_num_threads(threads)
        try:
            yield algorithm
        finally:
            algorithm.stop()


def run(workload: Workload, stopwatch: Stopwatch, threads: int) -> None:
    with ppo(workload, threads) as algorithm:
        while not stopwatch.is_done(int(algorithm.train()["num_env_steps_sampled_lifetime"])):
            pass


if __name__ == "__main__":
    main(run)

"""APPO's env steps a second as a multiple of PPO's, with the same updates.

python -m benchmarks.overlap [workers]
"""

import statistics
import sys

import kerasrl_cb as rl
from benchmarks.workloads import WaitingCartPole

TURNS, ROUNDS = 5, 5


def uneven(config: rl.EnvContext) -> WaitingCartPole:
    return WaitingCartPole(0.01 if config.worker_index == 2 else 0.002)


def on_uneven_workers() -> None:
    for count in (1, 2, 4, 8):
        for kind in (rl.PPO, rl.APPO):
            options = {"num_workers": count, "num_envs": 1, "steps_per_epoch": count * 512}
            with rl.Algorithm(kind(seed=0, rollout_fragment_length=128), uneven, **options) as run:
                speeds = [run.train()["steps_per_second"] for _ in range(4)][1:]
            print(f"{count} workers, {kind.__name__}: {statistics.median(speeds):,.0f} steps/s")


def in_one_process() -> None:
    envs = {
        "CartPole": "CartPole-v1",
        "Acrobot": "Acrobot-v1",
        "a CartPole that waits": lambda: WaitingCartPole(0.0002),
    }
    for name, env in envs.items():
        options = {"steps_per_epoch": ROUNDS * 2048}
        with (
            rl.Algorithm(rl.PPO(seed=0), env, **options) as ppo,
            rl.Algorithm(rl.APPO(seed=0), env, **options) as appo,
        ):
            # As many passes as make learning take about as long as sampling.
            timers = [ppo.train() for _ in range(2)][1]["timers"]
            ratio = timers["sample_time_s"] / timers["learn_time_s"]
            passes = max(round(ppo.config["num_sgd_iter"] * ratio), 1)
            for run in (ppo, appo):
                run.get_policy().configure(num_sgd_iter=passes)
            turns = [(ppo.train(), appo.train()) for _ in range(TURNS + 1)][1:]
        ratios = [ahead["steps_per_second"] / plain["steps_per_second"] for plain, ahead in turns]
        share = statistics.median(
            r["timers"]["sample_time_s"] / r["time_this_iter_s"] for r, _ in turns
        )
        spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
        print(f"{name}, {share:.0%} sampling: {statistics.median(ratios):.2f}× ({spread})")


if __name__ == "__main__":
    (on_uneven_workers if sys.argv[1:] == ["workers"] else in_one_process)()

"""APPO's env steps a second as a multiple of PPO's, with the same updates, in one process.

python -m benchmarks.overlap
"""

import statistics
import time

import gymnasium as gym

import kerasrl_cb as rl

TURNS, ROUNDS = 5, 10


class Waiting(gym.Wrapper):
    def step(self, action: int) -> tuple:
        if self.np_random.random() < 0.125:
            time.sleep(0.0001)
        return super().step(action)


def main() -> None:
    envs = {
        "CartPole": "CartPole-v1",
        "Acrobot": "Acrobot-v1",
        "a CartPole that waits": lambda: Waiting(gym.make("CartPole-v1")),
    }
    for name, env in envs.items():
        options = {"steps_per_epoch": ROUNDS * 2048}
        with (
            rl.Algorithm(rl.PPO(seed=0), env, **options) as ppo,
            rl.Algorithm(rl.APPO(seed=0), env, **options) as appo,
        ):
            turns = [(ppo.train(), appo.train()) for _ in range(TURNS + 1)][1:]
        ratios = [ahead["steps_per_second"] / plain["steps_per_second"] for plain, ahead in turns]
        share = statistics.median(
            r["timers"]["sample_time_s"] / r["time_this_iter_s"] for r, _ in turns
        )
        spread = f"{min(ratios):.2f}–{max(ratios):.2f}"
        print(f"{name}, {share:.0%} sampling: {statistics.median(ratios):.2f}× ({spread})")


if __name__ == "__main__":
    main()

"""One policy, shared by the three agents of `simple_spread`. Needs `pip install mpe2`."""

from mpe2 import simple_spread_v4

import kerasrl_cb as rl


def main(epochs=20, steps_per_epoch=10_000):
    policy = rl.PPO(rollout_fragment_length=250, minibatch_size=500, num_sgd_iter=4, seed=0)
    history = policy.fit(
        simple_spread_v4.parallel_env, epochs=epochs, steps_per_epoch=steps_per_epoch
    )
    return history.history["episode_return_mean"][-1]


if __name__ == "__main__":
    print(main())

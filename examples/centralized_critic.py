"""Each agent acts on its own observation, while the critic sees the whole state. Needs mpe2."""

from mpe2 import simple_spread_v4

import kerasrl_cb as rl


def main(epochs=20, steps_per_epoch=10_000):
    policy = rl.PPO(centralized_critic=True, minibatch_size=500, num_sgd_iter=4, seed=0)
    history = policy.fit(
        simple_spread_v4.parallel_env, epochs=epochs, steps_per_epoch=steps_per_epoch
    )
    return {key: history.history[key][-1] for key in ("episode_return_mean", "vf_explained_var")}


if __name__ == "__main__":
    print(main())

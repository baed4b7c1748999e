"""The last four observations and the last action stand in for hidden velocities."""

import kerasrl_cb as rl
from examples.lstm import cartpole_without_velocities


def main(epochs=15, steps_per_epoch=10_000):
    views = {
        "frames": rl.ViewRequirement("obs", "-3:0"),
        "prev_actions": rl.ViewRequirement("actions", -1),
    }
    policy = rl.PPO(view_requirements=views, seed=0)
    policy.fit(cartpole_without_velocities, epochs=epochs, steps_per_epoch=steps_per_epoch)
    logs = policy.evaluate(cartpole_without_velocities, num_episodes=50, explore=True)
    return logs["episode_return_mean"]


if __name__ == "__main__":
    print(main())

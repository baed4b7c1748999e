"""Trains Pong once, and writes its curve. Run it again to resume.

python -m benchmarks.pong
"""

import keras

import kerasrl_cb as rl
from benchmarks.harness import OUTPUTS
from benchmarks.learning_tasks import FIRST_SEED


def pong() -> object:
    return rl.make_atari("PongNoFrameskip-v4", 16)


def small_network() -> keras.Model:
    """That of Mnih et al. (2013), at about a quarter of the default network's arithmetic."""
    relu = {"activation": "relu", "kernel_initializer": keras.initializers.Orthogonal(2**0.5)}
    convolutions = [keras.layers.Conv2D(16, 8, 4, **relu), keras.layers.Conv2D(32, 4, 2, **relu)]
    top = [keras.layers.Flatten(), keras.layers.Dense(256, **relu)]
    return keras.Sequential([keras.Input((84, 84, 4)), *convolutions, *top])


def main() -> None:
    keras.utils.set_random_seed(FIRST_SEED)
    policy = rl.PPO(
        encoder=small_network(),
        rollout_fragment_length=64,
        num_sgd_iter=3,
        minibatch_size=256,
        # At their first values, the return levels off at about 15.
        lr_schedule=[(2_500_000, 1e-3), (2_600_000, 2e-4)],
        entropy_coeff_schedule=[(2_500_000, 0.01), (2_600_000, 0.002)],
        seed=FIRST_SEED,
    )
    callbacks = [rl.callbacks.Checkpoint(OUTPUTS / "pong", 1), rl.callbacks.StopAt(value=18)]
    history = policy.fit(
        pong, max_steps=5_000_000, steps_per_epoch=50_000, callbacks=callbacks, verbose=2
    )
    rl.plot_history(history, path=OUTPUTS / "pong.png")
    # Greedy play can fall into a rally that repeats until the game's time limit.
    print(policy.timestep, policy.evaluate(pong, num_episodes=32, explore=True, per_episode=True))


if __name__ == "__main__":
    main()

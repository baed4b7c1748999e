"""Trains CartPole, exports a SavedModel, and plays an episode with TensorFlow alone."""

from pathlib import Path

import gymnasium as gym
import tensorflow as tf

import kerasrl_cb as rl


def main(epochs=6, steps_per_epoch=10_000, folder=Path("outputs")):
    policy = rl.PPO(seed=0)
    history = policy.fit(
        "CartPole-v1", epochs=epochs, steps_per_epoch=steps_per_epoch, validation_episodes=10
    )
    policy.export(folder / "cartpole")

    model, env = tf.saved_model.load(folder / "cartpole"), gym.make("CartPole-v1")
    observation, _ = env.reset(seed=0)
    total, over = 0.0, False
    while not over:
        action = model.serve(observation[None]).numpy()[0]
        observation, reward, terminated, truncated, _ = env.step(action)
        total, over = total + reward, terminated or truncated
    print(f"The SavedModel in {folder / 'cartpole'} kept the pole up for {total:.0f} steps.")
    return {"training": history.history["episode_return_mean"][-1], "exported": total}


if __name__ == "__main__":
    main()

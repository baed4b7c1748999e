"""An env written in TensorFlow: ordering stock under random demand, compiled with the policy."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

import kerasrl_cb as rl

SHELF, MOST_DEMAND = 20, 8


class Inventory(rl.TensorEnv):
    """An order arrives a day later, and costs 4 plus 1 a piece. A piece sells for 3."""

    observation_space = spaces.Dict(
        stock=spaces.Box(0, SHELF, (1,)), action_mask=spaces.MultiBinary(SHELF + 1)
    )
    action_space = spaces.Discrete(SHELF + 1)
    max_episode_steps, noise_size = 30, 1

    def initial(self, noise):
        return tf.floor(noise[:, 0] * (SHELF + 1))

    def observation(self, stock):
        fits = stock[:, None] + np.arange(SHELF + 1, dtype="float32") <= SHELF
        return {"stock": stock[:, None], "action_mask": fits}

    def transition(self, stock, actions, noise):
        ordered = tf.cast(actions, tf.float32)
        sold = tf.minimum(stock, tf.floor(noise[:, 0] * (MOST_DEMAND + 1)))
        profit = 3 * sold - ordered - 4 * tf.sign(ordered) - 0.1 * stock
        return stock - sold + ordered, profit, tf.zeros_like(stock, tf.bool)


def main(epochs=20, steps_per_epoch=16_384):
    policy = rl.PQN(gamma=0.95, seed=0)
    policy.fit(Inventory(), epochs=epochs, steps_per_epoch=steps_per_epoch)
    stock = tf.range(SHELF + 1.0)
    orders = policy.predict(tf.nest.map_structure(np.array, Inventory().observation(stock)))
    print("Orders, from an empty shelf to a full one:", orders)
    return policy.evaluate(Inventory(), num_episodes=100)["episode_return_mean"]


if __name__ == "__main__":
    print(f"Profit in 30 days: {main():.1f}")

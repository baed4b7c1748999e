"""A pair of choices in which the second depends on the first, which independent parts cannot do."""

import tempfile
from pathlib import Path

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf

import kerasrl_cb as rl

SIZE = 3


class Pair(rl.Distribution):
    """`parameters` is the first choice's logits, then the second's for each first."""

    noise_size = 2 * SIZE

    def __init__(self, parameters):
        self.parameters = parameters
        logits = tf.nn.log_softmax(tf.reshape(parameters, [-1, SIZE + 1, SIZE]))
        self.first, self.second = logits[:, 0], logits[:, 1:]
        self.joint = self.first[:, :, None] + self.second

    def choose(self, first_bonus, second_bonus):
        first = tf.argmax(self.first + first_bonus, axis=1, output_type=tf.int32)
        given = tf.reduce_sum(self.second * tf.one_hot(first, SIZE)[:, :, None], axis=1)
        return first, tf.argmax(given + second_bonus, axis=1, output_type=tf.int32)

    def sample(self, noise):
        gumbel = -tf.math.log(-tf.math.log(noise + 1e-20))
        return self.choose(*tf.split(gumbel, 2, axis=1))

    def mode(self):
        return self.choose(0.0, 0.0)

    def log_prob(self, actions):
        first, second = (tf.one_hot(part, SIZE) for part in actions)
        return tf.reduce_sum(self.joint * first[:, :, None] * second[:, None], axis=[1, 2])

    def entropy(self):
        return -tf.reduce_sum(tf.exp(self.joint) * self.joint, axis=[1, 2])

    def kl(self, other):
        return tf.reduce_sum(tf.exp(self.joint) * (self.joint - other.joint), axis=[1, 2])


@keras.saving.register_keras_serializable("examples")
class PairPPO(rl.PPO):
    def build_networks(self):
        self.policy_network = self.make_network(SIZE * (SIZE + 1), gain=0.01)

    def make_distribution(self, parameters, inputs=None):
        return Pair(parameters)

    def action_distribution(self, inputs):
        return Pair(self.policy_network(inputs))


class Sum(gym.Env):
    """Pays for two numbers that add up to the one shown, modulo `SIZE`."""

    observation_space = gym.spaces.Discrete(SIZE)
    action_space = gym.spaces.Tuple([gym.spaces.Discrete(SIZE)] * 2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wanted = self.np_random.integers(SIZE)
        return self.wanted, {}

    def step(self, action):
        return self.wanted, float(sum(action) % SIZE == self.wanted), True, False, {}


def main(folder, max_steps=10_000):
    policy = PairPPO(seed=0)
    policy.fit(Sum, max_steps=max_steps)
    policy.save(Path(folder, "pair.keras"))
    keras.models.load_model(Path(folder, "pair.keras")).export(Path(folder, "serving"))
    first, second = tf.saved_model.load(str(Path(folder, "serving"))).serve(np.arange(SIZE))
    return ((first + second) % SIZE).numpy().tolist()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        print(main(scratch))

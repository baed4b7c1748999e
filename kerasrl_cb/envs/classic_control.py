"""Four classic tasks as `TensorEnv`s, with the spaces, dynamics and time limits of Gymnasium's."""

import math

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.envs.tensor_env import TensorEnv

__all__ = ["Acrobot", "CartPole", "MountainCar", "Pendulum"]
type Step = tuple[tf.Tensor, tf.Tensor, tf.Tensor]


def _within(*limits: float) -> spaces.Box:
    high = np.array(limits, np.float32)
    return spaces.Box(-high, high)


def _wrapped(angle: tf.Tensor) -> tf.Tensor:
    return (angle + math.pi) % math.tau - math.pi


class CartPole(TensorEnv):
    """CartPole-v1 (Barto et al., 1983)."""

    _FALLEN, _EDGE = math.radians(12), 2.4
    max_episode_steps, noise_size = 500, 4

    def __init__(self) -> None:
        self.observation_space = _within(2 * self._EDGE, np.inf, 2 * self._FALLEN, np.inf)
        self.action_space = spaces.Discrete(2)

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return 0.1 * noise - 0.05

    def observation(self, state: tf.Tensor) -> tf.Tensor:
        return state

    def transition(self, state: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        _, speed, angle, spin = tf.unstack(state, axis=1)
        sin, cos, pole_share, half_length = tf.sin(angle), tf.cos(angle), 0.1 / 1.1, 0.5
        push = tf.where(actions == 1, 10.0, -10.0) / 1.1 + pole_share * half_length * spin**2 * sin
        turn = (9.8 * sin - cos * push) / (half_length * (4 / 3 - pole_share * cos**2))
        state += 0.02 * tf.stack(
            [speed, push - pole_share * half_length * turn * cos, spin, turn], 1
        )
        is_over = (tf.abs(state[:, 0]) > self._EDGE) | (tf.abs(state[:, 2]) > self._FALLEN)
        return state, tf.ones_like(speed), is_over


class Pendulum(TensorEnv):
    """Pendulum-v1."""

    max_episode_steps, noise_size = 200, 2

    def __init__(self) -> None:
        self.observation_space, self.action_space = _within(1, 1, 8), _within(2)

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return (2 * noise - 1) * [math.pi, 1.0]

    def observation(self, state: tf.Tensor) -> tf.Tensor:
        angle, spin = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(angle), tf.sin(angle), spin], 1)

    def transition(self, state: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        angle, spin = tf.unstack(state, axis=1)
        torque = tf.clip_by_value(actions[:, 0], -2.0, 2.0)
        cost = _wrapped(angle) ** 2 + 0.1 * spin**2 + 0.001 * torque**2
        spin = tf.clip_by_value(spin + 0.05 * (15 * tf.sin(angle) + 3 * torque), -8.0, 8.0)
        return tf.stack([angle + 0.05 * spin, spin], 1), -cost, tf.zeros_like(cost, tf.bool)


class MountainCar(TensorEnv):
    """MountainCar-v0 (Moore, 1990)."""

    max_episode_steps, noise_size = 200, 1

    def __init__(self) -> None:
        self.observation_space = spaces.Box(*np.array([[-1.2, -0.07], [0.6, 0.07]], np.float32))
        self.action_space = spaces.Discrete(3)

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return tf.concat([0.2 * noise - 0.6, tf.zeros_like(noise)], 1)

    def observation(self, state: tf.Tensor) -> tf.Tensor:
        return state

    def transition(self, state: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        place, speed = tf.unstack(state, axis=1)
        speed += 0.001 * tf.cast(actions - 1, tf.float32) - 0.0025 * tf.cos(3 * place)
        speed = tf.clip_by_value(speed, -0.07, 0.07)
        place = tf.clip_by_value(place + speed, -1.2, 0.6)
        speed = tf.where(place <= -1.2, tf.maximum(speed, 0.0), speed)
        return tf.stack([place, speed], 1), -tf.ones_like(place), (place >= 0.5) & (speed >= 0)


class Acrobot(TensorEnv):
    """Acrobot-v1 (Sutton, 1996): two links of unit mass, length and inertia."""

    _FASTEST = np.array([4 * math.pi, 9 * math.pi], np.float32)
    max_episode_steps, noise_size = 500, 4

    def __init__(self) -> None:
        self.observation_space = _within(1, 1, 1, 1, *self._FASTEST)
        self.action_space = spaces.Discrete(3)

    def initial(self, noise: tf.Tensor) -> tf.Tensor:
        return 0.2 * noise - 0.1

    def observation(self, state: tf.Tensor) -> tf.Tensor:
        first, second, *spins = tf.unstack(state, axis=1)
        return tf.stack([tf.cos(first), tf.sin(first), tf.cos(second), tf.sin(second), *spins], 1)

    def _slopes(self, state: tf.Tensor, torque: tf.Tensor) -> tf.Tensor:
        """Solves inertia × acceleration = force for the two joints."""
        first, second, spin_1, spin_2 = tf.unstack(state, axis=1)
        inertia_1, coupling, inertia_2 = 3.5 + tf.cos(second), 1.25 + 0.5 * tf.cos(second), 1.25
        swing, weight = 0.5 * tf.sin(second), 4.9 * tf.sin(first + second)
        force_1 = swing * spin_2 * (spin_2 + 2 * spin_1) - 14.7 * tf.sin(first) - weight
        force_2 = torque - swing * spin_1**2 - weight
        determinant = inertia_1 * inertia_2 - coupling**2
        turn_1 = (inertia_2 * force_1 - coupling * force_2) / determinant
        turn_2 = (inertia_1 * force_2 - coupling * force_1) / determinant
        return tf.stack([spin_1, spin_2, turn_1, turn_2], 1)

    def transition(self, state: tf.Tensor, actions: tf.Tensor, noise: tf.Tensor) -> Step:
        # One Runge-Kutta step of 0.2 s.
        torque = tf.cast(actions - 1, tf.float32)
        slopes = [self._slopes(state, torque)]
        for time in (0.1, 0.1, 0.2):
            slopes.append(self._slopes(state + time * slopes[-1], torque))
        state += 0.2 / 6 * (slopes[0] + 2 * slopes[1] + 2 * slopes[2] + slopes[3])
        angles = _wrapped(state[:, :2])
        spins = tf.clip_by_value(state[:, 2:], -self._FASTEST, self._FASTEST)
        is_up = -tf.cos(angles[:, 0]) - tf.cos(angles[:, 0] + angles[:, 1]) > 1
        return tf.concat([angles, spins], 1), tf.cast(is_up, tf.float32) - 1, is_up

"""`TensorEnv`: an env as pure functions of tensors."""

from typing import TYPE_CHECKING

import gymnasium as gym
import tensorflow as tf

from kerasrl_cb.utils.trees import Tree


class TensorEnv:
    """An env written in TensorFlow, which is compiled together with the policy.

    Its three methods are pure, and take a batch of copies along the first axis. `state` is any nest
    of tensors. `noise` is uniform in [0, 1), of shape [batch, `noise_size`], and is the only source
    of chance. Changing an attribute compiles the env again, so keep what changes often in a
    `tf.Variable`.

    Attributes:
        observation_space: of one copy. A Dict may hold an `action_mask`.
        action_space: of one copy.
        max_episode_steps: where episodes are truncated, or None for never.
        noise_size: the random numbers that each copy gets in each call.
    """

    observation_space: gym.Space
    action_space: gym.Space
    max_episode_steps: int | None = None
    noise_size: int

    def initial(self, noise: tf.Tensor) -> Tree:
        """The state at an episode's start."""
        raise NotImplementedError("It is not defined.")

    def observation(self, state: Tree) -> Tree:
        """What the policy sees, nested as `observation_space` is."""
        raise NotImplementedError("It is not defined.")

    def transition(
        self, state: Tree, actions: Tree, noise: tf.Tensor
    ) -> tuple[Tree, tf.Tensor, tf.Tensor]:
        """The next state, the rewards, and whether each episode has terminated."""
        raise NotImplementedError("It is not defined.")

    def as_gymnasium(self) -> gym.Env:
        """One copy as a Gymnasium env, for wrappers and other tools."""
        from kerasrl_cb.envs.tensor_batch import OneTensorEnv

        return OneTensorEnv(self)

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: object) -> None:
            super().__setattr__(name, value)
            vars(self)["_revision"] = revision_of(self) + 1


def revision_of(env: TensorEnv) -> int:
    """Compiled code has the attributes' values built in, and is good until this changes."""
    return vars(env).get("_revision", 0)

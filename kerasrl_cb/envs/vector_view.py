"""A run's envs in the form that callbacks for RLlib's current stack expect."""

from collections.abc import Sequence
from typing import Any, NoReturn

import gymnasium as gym


class VectorView(gym.vector.VectorEnv):
    """Reaches the copies as a `SyncVectorEnv` does, but leaves stepping them to the run."""

    def __init__(self, envs: Sequence[object]) -> None:
        self.envs, self.num_envs = envs, len(envs)

    def get_attr(self, name: str) -> tuple[object, ...]:
        return tuple(_attribute(env, name) for env in self.envs)

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[object, ...]:
        return tuple(own(*args, **kwargs) if callable(own) else own for own in self.get_attr(name))

    def set_attr(self, name: str, values: object) -> None:
        each = values if isinstance(values, list | tuple) else [values] * self.num_envs
        for env, value in zip(self.envs, each, strict=True):
            getattr(type(env), "set_wrapper_attr", setattr)(env, name, value)

    def render(self) -> tuple[Any, ...]:
        return self.call("render")

    def step(self, *_: object, **__: object) -> NoReturn:  # type: ignore[override]
        raise RuntimeError("Only the run steps and resets its envs.")

    reset = step


def _attribute(env: object, name: str) -> object:
    return getattr(type(env), "get_wrapper_attr", getattr)(env, name)

"""What all batches of environments share."""

import contextlib
import copy
import functools
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from typing import Any, Protocol

import gymnasium as gym
import numpy as np

from kerasrl_cb.envs.vector_view import VectorView
from kerasrl_cb.spaces.layout import FLOAT32_MAX, MASK_KEY, Layout, sum_of_squares
from kerasrl_cb.utils.aliases import Advising

AGENT_ID = "agent0"
SUCCESS_KEYS = ("is_success", "success")


class Env(Protocol):
    """A user's env. Gymnasium's, PettingZoo's and RLlib's differ in what these take and give."""

    def reset(self, *args: Any, **kwargs: Any) -> Any: ...
    def step(self, *args: Any, **kwargs: Any) -> Any: ...


def _with_own_containers(value: object) -> Any:
    """An env may change its config. Objects such as a simulator, or an array, stay shared."""
    if isinstance(value, dict | list):
        own = copy.copy(value)
        for key in value if isinstance(value, dict) else range(len(value)):
            own[key] = _with_own_containers(value[key])
        return own
    if type(value) is tuple:
        return tuple(map(_with_own_containers, value))
    return copy.copy(value) if isinstance(value, set | deque) else value


class EnvContext(dict[str, Any]):
    """The `env_config` dict, with attributes that say which copy of the env this is."""

    def __init__(
        self,
        env_config: Mapping[str, object] | None = None,
        worker_index: int = 0,
        vector_index: int = 0,
        num_workers: int = 0,
        recreated_worker: bool = False,
    ) -> None:
        super().__init__(env_config or {})
        self.worker_index = worker_index
        self.vector_index = vector_index
        self.num_workers = num_workers
        self.recreated_worker = recreated_worker

    def for_copy(self, vector_index: int) -> "EnvContext":
        return EnvContext(
            _with_own_containers(dict(self)),
            self.worker_index,
            vector_index,
            self.num_workers,
            self.recreated_worker,
        )


class BaseEnv(Advising):
    """A batch of environments, as callbacks see it in `base_env` and `env`."""

    _advice = {"poll send_actions try_reset try_restart": "Only the run steps and resets its envs."}
    # Whether some copies can wait while others step.
    can_pause = True
    # Whether opening these took playing a training env, to check its copy.
    has_disturbed_training = False

    def __init__(
        self, envs: Sequence[Env], name: str, seed: int, make: Callable[[int], Env] | None
    ) -> None:
        """`make` makes copy i again. It is None for a user's instance, which we never close."""
        self.envs = list(envs)
        self.num_envs = len(envs)
        self.name = name
        self.make = make
        self.steps_taken = 0
        self.reseed(seed)

    def reseed(self, seed: int, *, insists: bool = False) -> None:
        """Seeds the next reset of copy i with `seed + i`; if it `insists`, after a failure too."""
        self._seed, self._seed_step = seed, 0 if insists else self.num_envs
        self._unseeded = set(range(self.num_envs))

    def get_sub_environments(self, as_dict: bool = False) -> list[Env] | dict[int, Env]:
        return dict(enumerate(self.envs)) if as_dict else self.envs

    get_unwrapped = get_sub_environments

    @property
    def unwrapped(self) -> Any:
        """The copies as a Gymnasium vector env, with `envs`, `call`, `get_attr` and `set_attr`."""
        first = self.outermost[0]
        return first.unwrapped if isinstance(first, gym.vector.VectorEnv) else VectorView(self.envs)

    def render(self) -> tuple[object, ...]:
        """A frame from each copy."""
        return self.unwrapped.render()

    def call(self, name: str, *args: object, **kwargs: object) -> tuple[object, ...]:
        return self.unwrapped.call(name, *args, **kwargs)

    def get_attr(self, name: str) -> tuple[object, ...]:
        return self.unwrapped.get_attr(name)

    def set_attr(self, name: str, values: object) -> None:
        self.unwrapped.set_attr(name, values)

    @property
    def outermost(self) -> list[Env]:
        """The objects that the user's id or function gave."""
        return self.envs

    @property
    def first(self) -> Env:
        """The first copy, or a vector env that has none to hand out."""
        return (self.envs or self.outermost)[0]

    def agent_spaces(self) -> dict[Hashable, tuple[gym.Space, gym.Space]]:
        """The observation and action space of each agent that is known in advance."""
        raise NotImplementedError

    def state_space(self) -> gym.spaces.Box | None:
        """Of the global state, where a multi-agent env has one."""
        return None

    def next_seed(self, index: int) -> int | None:
        """A copy is seeded at its first reset only, and follows its own stream from there."""
        if index not in self._unseeded:
            return None
        self._unseeded.remove(index)
        return self._seed + index

    def remake(self, index: int) -> None:
        assert self.make is not None
        # A broken env may well fail to close; its first error is the one that counts.
        with contextlib.suppress(Exception):
            close_envs([self.envs[index]])
        self.envs[index] = self.make(index)
        self._seed += self._seed_step
        self._unseeded.add(index)

    def close(self) -> None:
        if self.make is not None:
            close_envs(self.envs)

    def checked[Stacked](
        self,
        stack: Callable[[Sequence[Any]], Stacked],
        values: Sequence[object],
        sources: Iterable[object],
    ) -> Stacked:
        """`stack(values)`, or an error that says which source gave the bad value."""
        try:
            return stack(values)
        except ValueError as error:
            for source, value in zip(sources, values, strict=True):
                try:
                    stack([value])
                except ValueError as cause:
                    raise self.bad_output(cause, source) from None
            raise self.bad_output(error) from None

    def bad_output(self, cause: object, source: object = None) -> ValueError:
        copy = "" if source is None else f" (copy {source})"
        return ValueError(
            f"The env {self.name}{copy} returned bad data at step {self.steps_taken}: {cause}. "
            "Fix the env, or wrap it so that its values are finite and fit its spaces."
        )


class SeveralAgents(Exception):
    """A `gymnasium.Env` has turned out to give observations by agent."""


def check_is_one_agent(result: object, space: gym.Space) -> None:
    """From what `reset` returned. RLlib's multi-agent envs are Gymnasium envs too."""
    observation = result[0] if isinstance(result, tuple) and result else result
    if isinstance(observation, Mapping) and observation:
        keys = space.keys() if isinstance(space, gym.spaces.Dict) else ()
        if observation.keys().isdisjoint(keys):
            with contextlib.suppress(ValueError):
                Layout(space, "observation").stack(list(observation.values()))
                raise SeveralAgents


def mask_method(env: Env) -> Callable[[], object] | None:
    """sb3-contrib's `action_masks()`, from the outermost wrapper that has it."""
    find = getattr(env, "get_wrapper_attr", None) or functools.partial(getattr, env)
    try:
        method = find("action_masks")
    except AttributeError:
        return None
    return method if callable(method) else None


def with_mask(result: Any, method: Callable[[], object]) -> Any:
    """What `reset` or `step` returned, with the method's mask in its `info`."""
    *values, info = result
    has_terminated = len(values) > 2 and values[2]
    if has_terminated or not isinstance(info, dict) or MASK_KEY in info:
        return result
    return *values, {**info, MASK_KEY: method()}


def close_envs(envs: Sequence[Env]) -> None:
    """Closes all, even if one fails."""
    with contextlib.ExitStack() as stack:
        for env in envs:
            if hasattr(env, "close"):
                stack.callback(env.close)


def reward_array(rewards: Any) -> np.ndarray:
    try:
        array = np.array(rewards, float)
        if array.ndim != 1:
            array = array.reshape(len(rewards))
    except TypeError, ValueError:
        # Some envs give a one-element array on some steps and a float on others.
        if not all(np.size(r) == 1 and np.asarray(r).dtype.kind in "biuf" for r in rewards):
            raise ValueError(f"a reward is not a single number: {rewards!r}") from None
        array = np.array([np.ravel(reward)[0] for reward in rewards], float)
    if not sum_of_squares(array) < FLOAT32_MAX**2:
        raise ValueError(f"the reward is {'NaN' if np.isnan(array).any() else 'infinite'}")
    return array


def snapshot(value: Any) -> Any:
    """A copy of an `info` value that survives the env rewriting it in place."""
    if isinstance(value, dict):
        return {key: snapshot(item) for key, item in value.items()} if value else {}
    if type(value) in (list, tuple):
        return type(value)(map(snapshot, value))
    return value.copy() if isinstance(value, np.ndarray | set) else value


def success_in(info: object) -> float | None:
    """What an episode's last `info` says of its success, from 0 to 1, if anything."""
    if isinstance(info, Mapping):
        for key in SUCCESS_KEYS:
            value = np.asarray(info[key]) if key in info else None
            if value is not None and value.size == 1 and value.dtype.kind in "biuf":
                return float(np.clip(np.nan_to_num(float(value.item())), 0, 1))
    return None

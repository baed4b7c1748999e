"""Copies of a user's env that are the same env, and share nothing that stepping changes."""

import copy
import io
import pickle
from collections.abc import Iterator, Sequence
from typing import cast

import cloudpickle
import gymnasium as gym
import numpy as np
from gymnasium.utils import EzPickle
from gymnasium.vector import AsyncVectorEnv, VectorEnv

from kerasrl_cb.envs.base import Env
from kerasrl_cb.utils.trees import tree_leaves

_PROBE_STEPS = 30
# An engine that has been used adds up its forces in another order, which differs at each reset.
_TOLERANCE, _PROBES = 1e-3, 5
_STATISTICS = ("obs_rms", "return_rms")


def layers_of(env: Env) -> Iterator[Env]:
    """The env's wrappers from the outside in, and then the env itself."""
    yield env
    attributes = getattr(env, "__dict__", {})
    inner = attributes.get("env", attributes.get("aec_env"))
    if hasattr(inner, "step") and hasattr(inner, "reset"):
        yield from layers_of(cast(Env, inner))


def cores_of(env: Env) -> list[Env]:
    """What is inside all wrappers: one env, or each of a vector's."""
    *_, core = layers_of(env)
    copies = vars(core).get("envs") if isinstance(core, VectorEnv) else None
    return [inner for own in copies for inner in cores_of(own)] if copies else [core]


def share_a_core(envs: Sequence[Env]) -> bool:
    cores = [id(core) for env in envs for core in cores_of(env)]
    return len(set(cores)) < len(cores)


def rebuild(kind: type[EzPickle], arguments: dict[str, object]) -> EzPickle:
    """An `EzPickle` env from its constructor's arguments."""
    env = object.__new__(kind)
    env.__setstate__(arguments)
    return env


def _is_copyable(value: object, owner: object) -> bool:
    """Tried by pickling, since a failed `deepcopy` leaves half-made native objects behind."""

    class Trial(cloudpickle.Pickler):
        def persistent_id(self, part: object) -> str | None:
            return "owner" if part is owner else None

    try:
        Trial(io.BytesIO()).dump(value)
    except TypeError, ValueError, pickle.PicklingError:
        return False
    return True


def copyable_attributes(env: object) -> dict[str, object]:
    """`EzPickle` alone would keep only the constructor's arguments, and lose all later changes."""
    return {name: value for name, value in vars(env).items() if _is_copyable(value, env)}


def _same_play(first: gym.Env, second: gym.Env) -> bool:
    actions = copy.deepcopy(first.action_space)
    actions.seed(0)
    results: list[tuple[object, ...]] = [env.reset(seed=0)[:1] for env in (first, second)]
    for _ in range(_PROBE_STEPS):
        pairs = zip(*map(tree_leaves, results), strict=True)
        if not all(
            np.allclose(ours, theirs, rtol=_TOLERANCE, atol=_TOLERANCE) for ours, theirs in pairs
        ):
            return False
        if any(results[0][2:]):
            break
        action = actions.sample()
        results = [env.step(action)[:4] for env in (first, second)]
    return True


def _check_is_same(original: object, rebuilt: object) -> bool:
    """For when a part, such as a physics engine, was made anew. Says if it played both."""
    if not (isinstance(original, gym.Env) and isinstance(rebuilt, gym.Env)):
        return False
    if not any(_same_play(original, rebuilt) for _ in range(_PROBES)):
        raise TypeError("a part of it can only be made anew, and then plays differently")
    return True


def independent_copy(env: Env) -> tuple[Env, bool]:
    """The copy, and whether the original had to be played to check it."""
    # A copy would share the original's pipes, and close them.
    if isinstance(getattr(env, "unwrapped", env), AsyncVectorEnv):
        raise TypeError("it runs in other processes")
    memo: dict[int, object] = {}
    was_played = False
    for core in cores_of(env):
        if isinstance(core, EzPickle):
            memo[id(core)] = rebuilt = rebuild(type(core), copy.deepcopy(core.__getstate__()))
            attributes = copyable_attributes(core)
            vars(rebuilt).update(copy.deepcopy(attributes, memo))
            if len(attributes) < len(vars(core)):
                was_played |= _check_is_same(core, rebuilt)
    return copy.deepcopy(env, memo), was_played


def follow_statistics(env: Env, leader: Env) -> None:
    """Has `env`'s normalising wrappers use `leader`'s statistics, and never update them."""
    for own, theirs in zip(layers_of(env), layers_of(leader), strict=False):
        if type(own) is type(theirs) and hasattr(type(own), "update_running_mean"):
            setattr(own, "update_running_mean", False)  # noqa: B010
            own.__dict__.update(
                {name: vars(theirs)[name] for name in _STATISTICS if name in vars(own)}
            )
        elif isinstance(own, VectorEnv) and "envs" in vars(own) and "envs" in vars(theirs):
            for copy_of_env in vars(own)["envs"]:
                follow_statistics(copy_of_env, vars(theirs)["envs"][0])

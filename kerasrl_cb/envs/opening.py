"""From whatever a user passes as `env` to a batch of environments."""

import contextlib
from collections.abc import Callable, Sequence
from typing import TypeGuard, cast

import gymnasium as gym
from gymnasium.vector import VectorEnv

from kerasrl_cb.envs.atari import refuse_raw_frames
from kerasrl_cb.envs.base import (
    BaseEnv,
    Env,
    EnvContext,
    close_envs,
)
from kerasrl_cb.envs.copying import cores_of, independent_copy, share_a_core
from kerasrl_cb.envs.multi_agent import OneAgentEnvs, multi_agent_kind
from kerasrl_cb.envs.single_agent import SingleAgentEnvs
from kerasrl_cb.envs.tensor_batch import TensorEnvs
from kerasrl_cb.envs.tensor_env import TensorEnv
from kerasrl_cb.envs.vector import VectorEnvs
from kerasrl_cb.utils.arguments import required_parameters, signature_of


def is_instance(env: object) -> TypeGuard[Env]:
    return not isinstance(env, type) and hasattr(env, "step") and hasattr(env, "reset")


def _make_from_id(env_id: str, context: EnvContext) -> Env:
    try:
        # Our own checks cover every step, and name the step.
        env = gym.make(env_id, **{"disable_env_checker": True, **context})
    except (gym.error.UnregisteredEnv, gym.error.DeprecatedEnv) as error:
        raise ValueError(
            f"Gymnasium has no env {env_id!r}: {error} Check the id, or import the package "
            "that registers it before you pass it."
        ) from error
    refuse_raw_frames(env)
    return env


def _call_factory(factory: Callable[..., Env], context: EnvContext) -> Env:
    parameters = signature_of(factory).parameters
    first = next(iter(parameters.values()), None)
    if first and first.name in required_parameters(factory) and first.kind != first.KEYWORD_ONLY:
        env = factory(context)
    elif named := [name for name in ("config", "env_config") if name in parameters]:
        env = factory(**{named[0]: context})
    else:
        env = factory(**context)
    if not (is_instance(env) or isinstance(env, TensorEnv)):
        raise TypeError(f"{factory!r} must return an env with `reset` and `step`, not {env!r}.")
    return env


def _name_of(env: Env) -> str:
    spec_id = getattr(getattr(env, "spec", None), "id", None)
    return spec_id or type(getattr(env, "unwrapped", env)).__name__


def _maker(env: object, context: EnvContext) -> Callable[[int], Env] | None:
    if isinstance(env, str):
        return lambda index: _make_from_id(env, context.for_copy(index))
    if is_instance(env) or isinstance(env, TensorEnv):
        if context:
            raise ValueError(
                "`env_config` cannot change an env that is already made. Pass its id, its class "
                "or a function that makes it."
            )
        return None
    if callable(env):
        return lambda index: _call_factory(env, context.for_copy(index))
    raise TypeError(
        "`env` must be a Gymnasium id, an env, or a class or function that makes one. "
        f"Received: {env!r:.200}"
    )


def _apart_from(in_use: Sequence[Env], env: Env) -> tuple[Env, bool]:
    """`env`, or a copy if stepping it would step one in use; and whether that was disturbed."""
    taken = {id(core) for other in in_use for core in cores_of(other)}
    if taken.isdisjoint(map(id, cores_of(env))):
        return env, False
    try:
        return independent_copy(env)
    except Exception as error:
        raise ValueError(
            f"Validation needs an env of its own, and {_name_of(env)} cannot be copied ({error}). "
            "Pass `validation_env=`, or as `env` an id or a function that makes a new one."
        ) from error


def open_envs(
    env: object,
    num_envs: int | None,
    default_num_envs: int,
    context: EnvContext,
    seed: int,
    *,
    maps_agents: bool,
    in_use: Sequence[Env] = (),
) -> BaseEnv:
    """Opens the copies of a user's `env`.

    Args:
        maps_agents: whether even a lone agent must be mapped to one of several policies.
        in_use: the training envs, which these must not step.
    """
    make = _maker(env, context)
    given = make(0) if make else cast(Env, env)
    if isinstance(tensor_env := given, TensorEnv):
        if not maps_agents:
            return TensorEnvs(tensor_env, num_envs or default_num_envs, seed)
        given, make = tensor_env.as_gymnasium(), lambda index: tensor_env.as_gymnasium()
    first, has_disturbed = _apart_from(in_use, given)
    envs = [first]
    if first is not given:
        # The copy is ours to close, and there is only the one.
        make, default_num_envs = (lambda index: first), 1
    with contextlib.ExitStack() as on_error:
        if make:
            on_error.callback(close_envs, envs)
        vector = first if isinstance(first, VectorEnv) else None
        while make and not vector and len(envs) < (num_envs or default_num_envs):
            another = make(len(envs))
            if another is envs[0]:
                make = None
            else:
                envs.append(another)
        if share_a_core(envs):
            raise ValueError(
                f"The copies of {_name_of(first)} all wrap one env, so each would step the others' "
                "episodes. Make the env inside the function, or pass the env itself."
            )
        available = vector.num_envs if vector else len(envs)
        if num_envs not in (None, available):
            raise ValueError(
                f"num_envs={num_envs}, but this env has {available} and cannot be copied. Leave "
                "`num_envs` out, or pass an id or a function that makes a new env at each call."
            )
        if vector and maps_agents:
            raise ValueError(
                "A `VectorEnv` cannot map its agent to several policies. Pass an id or a "
                "function that makes one env."
            )
        if vector:
            opened: BaseEnv = VectorEnvs(vector, _name_of(envs[0]), seed, make)
        else:
            kind = multi_agent_kind(envs[0]) or (OneAgentEnvs if maps_agents else SingleAgentEnvs)
            opened = kind(envs, _name_of(envs[0]), seed, make)
        opened.has_disturbed_training = has_disturbed
        on_error.pop_all()
    return opened

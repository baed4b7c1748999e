"""PettingZoo and RLlib-style environments behind one way of stepping."""

import copy
from collections.abc import Callable, Hashable, Mapping
from typing import Any, NamedTuple, Protocol, cast

import gymnasium as gym
import numpy as np

from kerasrl_cb.envs.base import (
    AGENT_ID,
    BaseEnv,
    Env,
    check_is_one_agent,
    mask_method,
    snapshot,
    with_mask,
)
from kerasrl_cb.utils.arguments import accepted_keywords

ALL = "__all__"
ANY_AGENT = None
_AGENT_LISTS = ("possible_agents", "observation_spaces", "_agent_ids")
ByAgent = Mapping[Any, Any]


class PettingZooEnv(Env, Protocol):
    """`agent_selection`, `last` and the two tables of rewards are for turn-based envs only."""

    agents: list[Hashable]
    agent_selection: Hashable
    rewards: dict[Hashable, float]
    _cumulative_rewards: dict[Hashable, float]

    def last(self) -> tuple[object, float, bool, bool, dict[str, object]]: ...


class AgentSteps(NamedTuple):
    """What one env told its agents. Each live agent in `observations` acts next."""

    observations: ByAgent
    infos: ByAgent
    rewards: ByAgent = {}
    terminated: ByAgent = {}
    truncated: ByAgent = {}
    all_terminated: bool = False
    all_truncated: bool = False
    # What it said next, in the same step. An agent that has just ended may begin again there.
    then: "AgentSteps | None" = None


class MalformedOutput(ValueError):
    """An env answered in a form that its kind does not allow."""


class DictEnvs(BaseEnv):
    """RLlib-style envs: dicts by agent, with `"__all__"` for the episode's end."""

    def spaces_of(self, agent_id: Hashable) -> tuple[gym.Space, gym.Space] | None:
        env = self.envs[0]
        pair = []
        for name in ("observation_space", "action_space"):
            if callable(space := getattr(env, name, None)):
                space = None if agent_id is ANY_AGENT else space(agent_id)
            elif agent_id in (by_agent := getattr(env, f"{name}s", None) or {}):
                space = by_agent[agent_id]
            elif isinstance(space, Mapping) and agent_id in space.keys():  # noqa: SIM118
                space = space[agent_id]
            pair.append(space)
        observed, acted = pair
        return None if observed is None or acted is None else (observed, acted)

    def _known_agents(self) -> list[Hashable]:
        env = self.envs[0]
        for name in (*_AGENT_LISTS, "agents"):
            if agents := getattr(env, name, None):
                return sorted(agents, key=str) if isinstance(agents, set) else list(agents)
        both = [getattr(env, name, None) for name in ("observation_space", "action_space")]
        if all(isinstance(s, Mapping) for s in both) and set(both[0]) == set(both[1]):  # type: ignore[arg-type]
            return list(both[0])  # type: ignore[arg-type]
        return [ANY_AGENT]

    def agent_spaces(self) -> dict[Hashable, tuple[gym.Space, gym.Space]]:
        spaces = {agent_id: self.spaces_of(agent_id) for agent_id in self._known_agents()}
        return {agent_id: pair for agent_id, pair in spaces.items() if pair is not None}

    def state_space(self) -> gym.spaces.Box | None:
        """PettingZoo's `state_space` is optional, and its base class's `state` only raises."""
        env: Any = self.envs[0]
        if not callable(getattr(env, "state", None)):
            return None
        self.reset(0)
        self.reseed(self._seed)
        try:
            return gym.spaces.Box(-np.inf, np.inf, np.shape(env.state()))
        except NotImplementedError:
            return None

    def state(self, index: int) -> np.ndarray:
        state = np.array(cast(Any, self.envs[index]).state(), np.float32)
        if not np.isfinite(state).all():
            raise self.bad_output("`state()` is not finite", index)
        return state

    def reset(self, index: int) -> AgentSteps:
        env, seed = self.envs[index], self.next_seed(index)
        result = env.reset(**dict.fromkeys(accepted_keywords(env.reset, ["seed"]), seed))
        observations, infos = result if isinstance(result, tuple) else (result, {})
        if not isinstance(observations, Mapping):
            raise MalformedOutput(
                "`reset` must return a dict of observations by agent; a single-agent env must "
                "subclass `gymnasium.Env`"
            )
        return AgentSteps(observations, infos or {})

    def step(self, index: int, actions: ByAgent) -> AgentSteps:
        result = self.envs[index].step(actions)
        if len(result) not in (4, 5) or not all(isinstance(part, Mapping) for part in result):
            raise MalformedOutput("`step` must return four or five dicts by agent")
        if len(result) == 5:
            observations, rewards, terminated, truncated, infos = result
        else:
            observations, rewards, dones, infos = result
            truncated = {a: True for a in dones if infos.get(a, {}).get("TimeLimit.truncated")}
            terminated = {agent: done for agent, done in dones.items() if agent not in truncated}
        ends = self._episode_ends(index, terminated, truncated)
        return AgentSteps(observations, infos, rewards, terminated, truncated, *ends)

    def _episode_ends(
        self, index: int, terminated: ByAgent, truncated: ByAgent
    ) -> tuple[bool, bool]:
        if ALL not in terminated and ALL not in truncated:
            raise MalformedOutput(f'`step` must say whether the episode is over under "{ALL}"')
        return bool(terminated.get(ALL)), bool(truncated.get(ALL))


class _PettingZooEnvs(DictEnvs):
    envs: list[PettingZooEnv]  # type: ignore[assignment]

    def _known_agents(self) -> list[Hashable]:
        known = super()._known_agents()
        if known == [ANY_AGENT]:
            # Without `possible_agents`, only a reset names any.
            self.envs[0].reset(seed=self._seed)
            known = super()._known_agents()
        return known


class ParallelEnvs(_PettingZooEnvs):
    """PettingZoo's parallel envs: the episode is over when no agent is left."""

    def step(self, index: int, actions: ByAgent) -> AgentSteps:
        steps = super().step(index, actions)
        live = set(self.envs[index].agents)
        # `agents` has the last word: a wrapper may clear the flags of one that has left.
        if gone := [a for a in actions if a not in live and not steps.truncated.get(a)]:
            return steps._replace(terminated={**steps.terminated, **dict.fromkeys(gone, True)})
        return steps

    def _episode_ends(
        self, index: int, terminated: ByAgent, truncated: ByAgent
    ) -> tuple[bool, bool]:
        over = all(terminated.get(a) or truncated.get(a) for a in self.envs[index].agents)
        return _by_truncation(over, truncated)


class TurnBasedEnvs(_PettingZooEnvs):
    """PettingZoo's agent-by-agent envs, played as its `agent_iter` and `last()` loop plays them.

    A step is one agent's move, and the turns of any dead agents that follow it.
    """

    def __init__(
        self, envs: list[Env], name: str, seed: int, make: Callable[[int], Env] | None
    ) -> None:
        super().__init__(envs, name, seed, make)
        self._last_pays = False

    def reset(self, index: int) -> AgentSteps:
        self.envs[index].reset(seed=self.next_seed(index))
        return self._until_next_move(self.envs[index], [], {})

    def step(self, index: int, actions: ByAgent) -> AgentSteps:
        env = self.envs[index]
        agents, (action,) = list(env.agents), actions.values()
        env.step(action)
        return self._until_next_move(env, agents, {} if self._last_pays else _unaccumulated(env))

    def _until_next_move(
        self, env: PettingZooEnv, agents: list[Hashable], rewards: dict[Hashable, float]
    ) -> AgentSteps:
        observations, infos, terminated, truncated = {}, {}, {}, {}
        move = None
        while remaining := env.agents:
            agent = env.agent_selection
            observation, reward, *ends, info = env.last()
            self._last_pays = self._last_pays or bool(reward)
            if not any(ends):
                move = AgentSteps({agent: observation}, {agent: info}, {agent: reward})
                break
            if agent in terminated:
                # This env never removes its dead agents.
                break
            observations[agent], infos[agent] = snapshot(observation), snapshot(info)
            terminated[agent], truncated[agent] = ends
            rewards[agent] = rewards.get(agent, 0) + reward
            env.step(None)
        staying = remaining if move else ()
        terminated |= {a: True for a in agents if a not in staying and a not in terminated}
        if move and not (terminated or rewards):
            return move
        over = _by_truncation(move is None, truncated)
        return AgentSteps(observations, infos, rewards, terminated, truncated, *over, then=move)


def _unaccumulated(env: PettingZooEnv) -> dict[Hashable, float]:
    """The rewards of an env that never adds them up for `last()`, which would always give 0."""
    rewards = env.rewards
    is_lost = any(rewards.values()) and not any(env._cumulative_rewards.values())
    return dict(rewards) if is_lost else {}


class OneAgentEnvs(DictEnvs):
    """Gymnasium envs whose one agent is mapped to one of several policies."""

    envs: list[gym.Env]  # type: ignore[assignment]

    def _known_agents(self) -> list[Hashable]:
        return [AGENT_ID]

    def reset(self, index: int) -> AgentSteps:
        env = self.envs[index]
        result = env.reset(seed=self.next_seed(index))
        if not self.steps_taken:
            check_is_one_agent(result, env.observation_space)
        observation, info = with_mask(result, method) if (method := mask_method(env)) else result
        return AgentSteps({AGENT_ID: observation}, {AGENT_ID: info})

    def step(self, index: int, actions: ByAgent) -> AgentSteps:
        result = self.envs[index].step(actions[AGENT_ID])
        if len(result) != 5:
            raise MalformedOutput("`step` must return five values, as in Gymnasium")
        if method := mask_method(self.envs[index]):
            result = with_mask(result, method)
        observations, rewards, terminated, truncated, infos = ({AGENT_ID: x} for x in result)
        return AgentSteps(observations, infos, rewards, terminated, truncated, *result[2:4])


def _by_truncation(over: bool, truncated: ByAgent) -> tuple[bool, bool]:
    cut_short = over and any(truncated.values())
    return over and not cut_short, cut_short


def multi_agent_kind(env: Env) -> Callable[..., DictEnvs] | None:
    """A `gymnasium.Env` that shows no sign of agents may still raise `SeveralAgents` later."""
    if hasattr(env, "observe") and hasattr(env, "agent_iter"):
        return TurnBasedEnvs
    if callable(getattr(env, "observation_space", None)):
        return ParallelEnvs
    if not isinstance(env, gym.Env):
        return DictEnvs
    inner = env.unwrapped
    spaces = [getattr(env, name, None) for name in ("observation_space", "action_space")]
    if any(space is None for space in spaces) or any(hasattr(inner, name) for name in _AGENT_LISTS):
        return DictEnvs
    return DictEnvs if _spaces_are_by_agent(env) else None


def _spaces_are_by_agent(env: gym.Env) -> bool:
    """Two Dicts with the same keys may be one agent's or several agents'. Only a step tells."""
    observed, acted = env.observation_space, env.action_space
    if not (isinstance(observed, gym.spaces.Dict) and isinstance(acted, gym.spaces.Dict)):
        return False
    if observed.keys() != acted.keys():
        return False
    first = env.reset()
    present = first[0] if isinstance(first, tuple) else first
    actions = copy.deepcopy(acted).sample()
    return isinstance(env.step({key: actions[key] for key in present})[1], Mapping)

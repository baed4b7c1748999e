"""PettingZoo and RLlib-style environments behind one way of stepping."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import gymnasium as gym

from kerasrl_cb.envs.base import AGENT_ID, BaseEnv
from kerasrl_cb.utils.arguments import accepted_keywords

ALL = "__all__"
ANY_AGENT = None
ByAgent = Mapping[Any, Any]


class AgentSteps(NamedTuple):
    """What one env told its agents. Each live agent in `observations` acts next."""

    observations: ByAgent
    infos: ByAgent
    rewards: ByAgent = {}
    terminated: ByAgent = {}
    truncated: ByAgent = {}
    all_terminated: bool = False
    all_truncated: bool = False


class MalformedOutput(ValueError):
    """An env answered in a form that its kind does not allow."""


class DictEnvs(BaseEnv):
    """RLlib-style envs: dicts by agent, with `"__all__"` for the episode's end."""

    def spaces_of(self, agent_id: Any) -> tuple[Any, Any] | None:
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
        return None if any(space is None for space in pair) else (pair[0], pair[1])

    def _known_agents(self) -> list[Any]:
        env = self.envs[0]
        for name in ("possible_agents", "observation_spaces", "_agent_ids", "agents"):
            if agents := getattr(env, name, None):
                return sorted(agents, key=str) if isinstance(agents, set) else list(agents)
        both = [getattr(env, name, None) for name in ("observation_space", "action_space")]
        if all(isinstance(s, Mapping) for s in both) and set(both[0]) == set(both[1]):  # type: ignore[arg-type]
            return list(both[0])  # type: ignore[arg-type]
        return [ANY_AGENT]

    def agent_spaces(self) -> dict[Any, tuple[Any, Any]]:
        spaces = {agent_id: self.spaces_of(agent_id) for agent_id in self._known_agents()}
        return {agent_id: pair for agent_id, pair in spaces.items() if pair is not None}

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

    def step(self, index: int, actions: dict[Any, Any]) -> AgentSteps:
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

    def _episode_ends(self, index: int, terminated: Any, truncated: Any) -> tuple[bool, bool]:
        if ALL not in terminated and ALL not in truncated:
            raise MalformedOutput(f'`step` must say whether the episode is over under "{ALL}"')
        return bool(terminated.get(ALL)), bool(truncated.get(ALL))


class ParallelEnvs(DictEnvs):
    """PettingZoo's parallel envs: the episode is over when no agent is left."""

    def _episode_ends(self, index: int, terminated: Any, truncated: Any) -> tuple[bool, bool]:
        over = all(terminated.get(a) or truncated.get(a) for a in self.envs[index].agents)
        return _by_truncation(over, truncated)


class TurnBasedEnvs(DictEnvs):
    """PettingZoo's agent-by-agent envs. A step is one agent's move."""

    def reset(self, index: int) -> AgentSteps:
        self.envs[index].reset(seed=self.next_seed(index))
        return self._until_next_move(self.envs[index], {})

    def step(self, index: int, actions: dict[Any, Any]) -> AgentSteps:
        env = self.envs[index]
        env.step(actions[env.agent_selection])
        return self._until_next_move(env, dict(env.rewards))

    @staticmethod
    def _until_next_move(env: Any, rewards: dict[Any, Any]) -> AgentSteps:
        observations, infos, terminated, truncated = {}, {}, {}, {}
        while True:
            # Each access passes through all of the env's wrappers.
            agents, terminations, truncations = env.agents, env.terminations, env.truncations
            for agent in agents:
                if (terminations[agent] or truncations[agent]) and agent not in terminated:
                    terminated[agent], truncated[agent] = terminations[agent], truncations[agent]
                    observations[agent], infos[agent] = env.observe(agent), env.infos[agent]
            over = all(agent in terminated for agent in agents)
            if over or (mover := env.agent_selection) not in terminated:
                break
            env.step(None)
        if not over:
            observations[mover], infos[mover] = env.observe(mover), env.infos[mover]
        ends = _by_truncation(over, truncated)
        return AgentSteps(observations, infos, rewards, terminated, truncated, *ends)


class OneAgentEnvs(DictEnvs):
    """Gymnasium envs whose one agent is mapped to one of several policies."""

    def _known_agents(self) -> list[Any]:
        return [AGENT_ID]

    def reset(self, index: int) -> AgentSteps:
        observation, info = self.envs[index].reset(seed=self.next_seed(index))
        return AgentSteps({AGENT_ID: observation}, {AGENT_ID: info})

    def step(self, index: int, actions: dict[Any, Any]) -> AgentSteps:
        result = self.envs[index].step(actions[AGENT_ID])
        if len(result) != 5:
            raise MalformedOutput("`step` must return five values, as in Gymnasium")
        observations, rewards, terminated, truncated, infos = ({AGENT_ID: x} for x in result)
        return AgentSteps(observations, infos, rewards, terminated, truncated, *result[2:4])


def _by_truncation(over: bool, truncated: ByAgent) -> tuple[bool, bool]:
    cut_short = over and any(truncated.values())
    return over and not cut_short, cut_short


def multi_agent_kind(env: Any) -> Callable[..., DictEnvs] | None:
    """Tells the kinds apart without a trial reset, which the env's owner would notice."""
    if hasattr(env, "observe") and hasattr(env, "agent_iter"):
        return TurnBasedEnvs
    if callable(getattr(env, "observation_space", None)):
        return ParallelEnvs
    if not isinstance(env, gym.Env):
        return DictEnvs
    # RLlib's multi-agent envs are Gymnasium envs too.
    inner = env.unwrapped
    code = getattr(inner.step, "__code__", None)
    declared = any(
        hasattr(inner, n) for n in ("possible_agents", "observation_spaces", "_agent_ids")
    )
    return DictEnvs if declared or (code and repr(ALL) in repr(code.co_consts)) else None

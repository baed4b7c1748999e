"""`Episode`: what episode hooks are handed."""

import statistics
import time
from collections import defaultdict
from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from typing import Any

import numpy as np

from kerasrl_cb.callbacks.metrics import EpisodeSummary, as_number
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.envs.base import AGENT_ID
from kerasrl_cb.sampling.episode_aliases import EpisodeAliases
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.utils.trees import Tree, tree_rows

Info = dict[str, Any]
Indices = int | slice | Sequence[int] | None
AgentIds = Hashable | Collection[Hashable]


class AgentHistory:
    """One agent's episode so far. `rewards[i]` is all that followed `actions[i]`."""

    def __init__(self, observation: Tree, info: Info) -> None:
        self.observations, self.infos = [observation], [info]
        self.actions: list[Tree] = []
        self.rewards: list[float] = []
        self.done = self.truncated = False
        # The batch that the latest action came in, and this agent's row of it.
        self.outputs: dict[str, Tree] = {}
        self.row = 0

    def add_action(self, outputs: dict[str, Tree], row: int, reward: float) -> None:
        self.outputs, self.row = outputs, row
        self.actions.append(tree_rows(outputs["env_actions"], row))
        self.rewards.append(reward)

    def add_observation(self, observation: Tree, info: Info) -> None:
        self.observations.append(observation)
        self.infos.append(info)


def _picked(values: Sequence[object], indices: Indices) -> object:
    if indices is None:
        return list(values)
    return [values[i] for i in indices] if isinstance(indices, Sequence) else values[indices]


class Episode(EpisodeAliases):
    """One episode of one env, with the names of both RLlib's old and its current episodes.

    Attributes:
        episode_id: a random integer from the policy's seed.
        length: env steps so far.
        total_reward: the sum over all agents.
        agent_rewards: each agent's sum, by `(agent_id, policy_id)`.
        user_data: yours, for the length of the episode.
        custom_metrics: numbers, reported as `<name>_mean`, `_min` and `_max`.
        hist_data: lists of numbers, reported in `hist_stats`.
        media: anything, reported in `episode_media`.
    """

    def __init__(
        self,
        episode_id: int,
        env_id: int = 0,
        policies: Mapping[str, ActingModel] | None = None,
        choose_policy: Callable[[Hashable, "Episode"], str] | None = None,
    ) -> None:
        self.episode_id, self.env_id = episode_id, env_id
        self.length = 0
        self.total_reward = 0.0
        self.agent_rewards: dict[tuple[Hashable, str], float] = defaultdict(float)
        self.user_data: dict[Hashable, Any] = {}
        self.custom_metrics: dict[str, Any] = {}
        self.hist_data: dict[str, Any] = {}
        self.media: dict[str, object] = {}
        self.is_terminated = self.is_truncated = False
        self.histories: dict[Hashable, AgentHistory] = {}
        self._policies, self._choose_policy = policies or {}, choose_policy
        self._policy_ids: dict[Hashable, str] = {}
        self._successes: list[float] = []
        self._started = time.perf_counter()
        self._ended: float | None = None

    def __len__(self) -> int:
        return self.length

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"Episode(id={self.episode_id}, length={self.length}, return={self.total_reward})"

    @property
    def id_(self) -> int:
        return self.episode_id

    @property
    def custom_data(self) -> dict[Hashable, Any]:
        return self.user_data

    @property
    def is_done(self) -> bool:
        return self.is_terminated or self.is_truncated

    def finish(self, terminated: bool, truncated: bool) -> None:
        self.is_terminated, self.is_truncated = bool(terminated), bool(truncated)
        self._ended = time.perf_counter()

    def note_success(self, success: float | None) -> None:
        """With several agents, the episode's success is the mean of theirs."""
        if success is not None:
            self._successes.append(success)

    def get_return(self) -> float:
        return self.total_reward

    def get_duration_s(self) -> float:
        return (self._ended or time.perf_counter()) - self._started

    def get_agents(self) -> list[Hashable]:
        return list(self.histories)

    def policy_for(self, agent_id: Hashable = AGENT_ID) -> str:
        """The mapping is asked once per agent per episode."""
        if agent_id not in self._policy_ids:
            choose = self._choose_policy
            self._policy_ids[agent_id] = choose(agent_id, self) if choose else DEFAULT_POLICY_ID
        return self._policy_ids[agent_id]

    module_for = policy_for

    @property
    def policy_map(self) -> Mapping[str, ActingModel]:
        return self._policies

    @property
    def agent_episodes(self) -> dict[Hashable, "Episode"]:
        """Each agent's part so far, as an episode of one agent with `agent_id` and `module_id`."""
        parts = {}
        for agent_id, history in self.histories.items():
            parts[agent_id] = part = Episode(self.episode_id, self.env_id, self._policies)
            policy_id = part._policy_ids[AGENT_ID] = self.policy_for(agent_id)
            part.histories, part.length = {AGENT_ID: history}, len(history.actions)
            part.total_reward = self.agent_rewards.get((agent_id, policy_id), 0.0)
            part.finish(history.done and not history.truncated, history.truncated)
            vars(part).update(agent_id=agent_id, module_id=policy_id)
        return parts

    def _latest(self, field: str, agent_id: Hashable, back: int = 1) -> Any:
        if agent_id == AGENT_ID and agent_id not in self.histories and self.histories:
            raise KeyError(f"Say which agent you mean: one of {self.get_agents()}.")
        values = getattr(self.histories.get(agent_id), field, ())
        return values[-back] if len(values) >= back else None

    def last_observation_for(self, agent_id: Hashable = AGENT_ID) -> Tree:
        return self._latest("observations", agent_id)

    last_raw_obs_for = last_observation_for

    def last_info_for(self, agent_id: Hashable = AGENT_ID) -> Info:
        return self._latest("infos", agent_id)

    def last_action_for(self, agent_id: Hashable = AGENT_ID) -> Tree:
        """The action as the env received it; zeros before the first."""
        return self._action(agent_id, 1)

    def prev_action_for(self, agent_id: Hashable = AGENT_ID) -> Tree:
        return self._action(agent_id, 2)

    def _action(self, agent_id: Hashable, back: int) -> Tree:
        action = self._latest("actions", agent_id, back)
        if action is None and self._policies:
            return tree_rows(self._policies[self.policy_for(agent_id)].action_layout.zeros(1), 0)
        return action

    def last_reward_for(self, agent_id: Hashable = AGENT_ID) -> float:
        return self._latest("rewards", agent_id) or 0.0

    def prev_reward_for(self, agent_id: Hashable = AGENT_ID) -> float:
        return self._latest("rewards", agent_id, 2) or 0.0

    def last_done_for(self, agent_id: Hashable = AGENT_ID) -> bool:
        return agent_id in self.histories and self.histories[agent_id].done

    def last_extra_action_outs_for(self, agent_id: Hashable = AGENT_ID) -> dict[str, Tree]:
        history = self.histories[agent_id]
        outputs = tree_rows(history.outputs, history.row)
        return {name: value for name, value in outputs.items() if not name.endswith("actions")}

    def rnn_state_for(self, agent_id: Hashable = AGENT_ID) -> list[np.ndarray]:
        outputs = self.last_extra_action_outs_for(agent_id)
        initial = self._policies[self.policy_for(agent_id)].action_runner.initial_memory()
        return [outputs.get(f"state_out_{index}", state) for index, state in enumerate(initial)]

    def _series(self, field: str, indices: Indices, agent_ids: AgentIds) -> Any:
        if list(self.histories) == [AGENT_ID] and agent_ids is None:
            return _picked(getattr(self.histories[AGENT_ID], field), indices)
        if isinstance(agent_ids, list | tuple | set):
            agents = list(agent_ids)
        else:
            agents = self.get_agents() if agent_ids is None else [agent_ids]
        series = {agent: getattr(self.histories[agent], field) for agent in agents}
        return {agent: _picked(values, indices) for agent, values in series.items() if values}

    def get_observations(self, indices: Indices = None, agent_ids: AgentIds = None) -> Any:
        """By int, list or slice over the whole episode; with several agents, a dict by agent."""
        return self._series("observations", indices, agent_ids)

    def get_actions(self, indices: Indices = None, agent_ids: AgentIds = None) -> Any:
        return self._series("actions", indices, agent_ids)

    def get_rewards(self, indices: Indices = None, agent_ids: AgentIds = None) -> Any:
        return self._series("rewards", indices, agent_ids)

    def get_infos(self, indices: Indices = None, agent_ids: AgentIds = None) -> Any:
        return self._series("infos", indices, agent_ids)

    def summary(self) -> EpisodeSummary:
        policy_rewards: dict[str, list[float]] = {}
        for (_, policy_id), reward in self.agent_rewards.items() if self._choose_policy else ():
            policy_rewards.setdefault(policy_id, []).append(reward)
        return EpisodeSummary(
            self.total_reward,
            self.length,
            policy_rewards,
            {str(name): as_number(name, value) for name, value in self.custom_metrics.items()},
            {str(name): _as_numbers(name, values) for name, values in self.hist_data.items()},
            statistics.fmean(self._successes) if self._successes else None,
            dict(self.media),
        )


def _as_numbers(name: str, values: object) -> list[float]:
    try:
        return np.array(values, float, ndmin=1).tolist()
    except TypeError, ValueError:
        raise TypeError(
            f"`hist_data[{name!r}]` must be a list of numbers: {values!r:.80}"
        ) from None

"""Sampling from multi-agent envs, with one batched call per policy per step."""

from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import TYPE_CHECKING, NamedTuple

import numpy as np

from kerasrl_cb.data.sample_batch import object_column
from kerasrl_cb.envs.base import SeveralAgents, reward_array, snapshot, success_in
from kerasrl_cb.envs.multi_agent import ALL, AgentSteps, ByAgent, DictEnvs, MalformedOutput
from kerasrl_cb.networks.inputs import GLOBAL_STATE
from kerasrl_cb.sampling.buffers import NEW_STATE
from kerasrl_cb.sampling.collector import Track, missing_last_observation, slots_of
from kerasrl_cb.sampling.episode import AgentHistory, Episode, Info
from kerasrl_cb.sampling.sampler import Sampler
from kerasrl_cb.spaces.layout import MASK_KEY
from kerasrl_cb.spaces.masks import stack_masks
from kerasrl_cb.utils.trees import Tree, tree_rows

if TYPE_CHECKING:
    from kerasrl_cb.sampling.worker import RolloutWorker

_MAX_REMEMBERED_SPACES = 4096


class _Arrival(NamedTuple):
    episode: Episode
    agent_id: Hashable
    observation: Tree
    info: Info

    def __str__(self) -> str:
        return f"{self.episode.env_id}, agent {self.agent_id!r}"


class _Outcome(NamedTuple):
    track: Track
    observation: Tree
    info: Info
    terminated: bool
    truncated: bool


class AgentSampler(Sampler):
    env: DictEnvs

    def __init__(self, worker: "RolloutWorker", env: DictEnvs, num_timesteps: int) -> None:
        super().__init__(worker, env, num_timesteps)
        # All by policy: who acts next, and what the envs have said that is not yet stored.
        self._ready: dict[str, list[Track]] = defaultdict(list)
        self._arrivals: dict[str, list[_Arrival]] = defaultdict(list)
        self._outcomes: dict[str, list[_Outcome]] = defaultdict(list)
        self._masked: set[str] = set()
        self._fitting_spaces: dict[Hashable, object] = {}

    def _choose_policy(self, agent_id: Hashable, episode: Episode) -> str:
        policy_id = self.worker.model.roster.policy_id_for(agent_id, episode, self.worker)
        spaces = self.env.spaces_of(agent_id)
        if spaces and (key := (policy_id, *map(id, spaces))) not in self._fitting_spaces:
            self.policy_map[policy_id].builder.adapt_to(
                *spaces, f"Agent {agent_id!r} of {self.env.name}"
            )
            if len(self._fitting_spaces) >= _MAX_REMEMBERED_SPACES:
                self._fitting_spaces.clear()
            # Holding the spaces keeps their ids from being reused.
            self._fitting_spaces[key] = spaces
        return policy_id

    def _ask_env(
        self,
        faults: dict[int, Exception],
        call: Callable[..., AgentSteps],
        index: int,
        *given: object,
    ) -> AgentSteps | None:
        try:
            return call(index, *given)
        except SeveralAgents:
            raise
        except MalformedOutput as error:
            raise self.env.bad_output(error, index) from None
        except Exception as error:
            faults[index] = error
            return None

    def _start(self, indices: list[int]) -> None:
        faults: dict[int, Exception] = {}
        started = []
        for index, episode_id in zip(indices, self.draw_episode_ids(indices).tolist(), strict=True):
            episode = self.create_episode(index, episode_id, self._choose_policy)
            if (first := self._ask_env(faults, self.env.reset, index)) is not None:
                self._digest(episode, first)
                self.idle.remove(index)
                started.append(episode)
        self._store()
        for episode in started:
            self.fire("on_episode_start", episode.env_id, episode)
        self.handle_faults(faults)

    def _act(self) -> dict[int, dict[Hashable, Tree]]:
        actions: dict[int, dict[Hashable, Tree]] = defaultdict(dict)
        ready, self._ready = self._ready, defaultdict(list)
        for policy_id, waiting in ready.items():
            if not (tracks := [track for track in waiting if track.stop is None]):
                continue
            policy, buffers = self.policy_map[policy_id], self.collector.buffers[policy_id]
            slots = slots_of(tracks)
            inputs = buffers.inputs(slots)
            if (blocked := policy.action_runner.first_blocked_row(inputs)) is not None:
                raise self.blocked_agent(tracks[blocked])
            if self.seeded and self.explore:
                envs = [track.episode.env_id for track in tracks]
                inputs["noise"] = self.seeded_noise(policy.action_runner, envs)
            elif (held := self.held_noise(policy_id)).share:
                fresh = policy.action_runner.noise_for(inputs, self.generator)
                inputs["noise"] = held.hold(fresh, slots)
            outputs = policy.action_runner.act(
                inputs, self.generator, explore=self.explore, steady=False
            )
            agent_ids = object_column([track.agent_id for track in tracks])
            self.collector.add_to_open_rows(policy_id, slots, {**outputs, "agent_id": agent_ids})
            per_agent = policy.action_layout.unstack(outputs["env_actions"])
            for row, track in enumerate(tracks):
                actions[track.episode.env_id][track.agent_id] = per_agent[row]
                track.reward = 0.0
                if self.is_watched:
                    track.episode.histories[track.agent_id].add_action(outputs, row, 0.0)
        return actions

    def _step(self) -> None:
        actions = self._act()
        self.env.steps_taken += 1
        faults: dict[int, Exception] = {}
        stepped = []
        for index, episode in enumerate(self.episodes):
            if episode is not None:
                result = self._ask_env(faults, self.env.step, index, actions[index])
                if result is not None:
                    self.tally.add_step(episode)
                    self._digest(episode, result)
                    stepped.append(episode)
        self._store()
        for episode in stepped:
            self.fire("on_episode_step", episode.env_id, episode)
        for episode in stepped:
            if episode.is_done:
                self.end_episode(episode)
        self.handle_faults(faults)

    def _digest(self, episode: Episode, result: AgentSteps) -> None:
        """Sorts what one env said into agents that arrive and rows that close."""
        live = self.collector.tracks_of(episode).live
        observations, infos = result.observations, result.infos
        terminated, truncated = result.terminated, result.truncated
        is_over = result.all_terminated or result.all_truncated
        for agent_id, observation in observations.items():
            if agent_id not in live and agent_id != ALL:
                info = infos.get(agent_id) or {}
                done = is_over or terminated.get(agent_id) or truncated.get(agent_id)
                if agent_id not in episode.histories or not done:
                    episode.histories[agent_id] = AgentHistory(
                        snapshot(observation), snapshot(info)
                    )
                episode.histories[agent_id].done = bool(done)
                if not done:
                    policy_id = episode.policy_for(agent_id)
                    self.tally.add_reward(episode, agent_id, policy_id, 0.0)
                    self._arrivals[policy_id].append(_Arrival(episode, agent_id, observation, info))
        self._pay(episode, live, result.rewards)

        flagged = [a for flags in (terminated, truncated) for a, flag in flags.items() if flag]
        for agent_id in live if is_over else dict.fromkeys([*observations, *flagged]):
            if (track := live.get(agent_id)) is None:
                continue
            observation = observations.get(agent_id)
            ends = bool(terminated.get(agent_id)), bool(truncated.get(agent_id))
            if is_over and not any(ends):
                ends = self._ends_of_unmarked(track, observation, result)
            info = infos.get(agent_id) or {}
            if info and any(ends):
                episode.note_success(success_in(info))
            self._outcomes[track.policy_id].append(_Outcome(track, observation, info, *ends))
        if is_over:
            for shared in (infos, infos.get(ALL), infos.get("__common__")):
                episode.note_success(success_in(shared))
            episode.finish(result.all_terminated, result.all_truncated)
        if result.then is not None:
            if not live.keys().isdisjoint(result.then.observations.keys() & {*flagged}):
                self._store()
            self._digest(episode, result.then)

    def _ends_of_unmarked(
        self, track: Track, observation: Tree, result: AgentSteps
    ) -> tuple[bool, bool]:
        if self.worker.no_done_at_end:
            return False, True
        if observation is None:
            raise missing_last_observation(track)
        return bool(result.all_terminated), bool(result.all_truncated)

    def _pay(self, episode: Episode, live: dict[Hashable, Track], rewards: ByAgent) -> None:
        """Reward that arrives while an agent waits belongs to its last action."""
        if not rewards:
            return
        sources = (f"{episode.env_id}, agent {agent_id!r}" for agent_id in rewards)
        amounts = self.env.checked(reward_array, list(rewards.values()), sources).tolist()
        for agent_id, reward in zip(rewards, amounts, strict=True):
            if not reward or agent_id == ALL:
                continue
            self.tally.add_reward(episode, agent_id, episode.policy_for(agent_id), reward)
            if (track := live.get(agent_id)) is not None:
                track.reward += reward
                if rewards_so_far := episode.histories[agent_id].rewards:
                    rewards_so_far[-1] = track.reward

    def _store(self) -> None:
        outcomes, self._outcomes = self._outcomes, defaultdict(list)
        arrivals, self._arrivals = self._arrivals, defaultdict(list)
        for policy_id, closing in outcomes.items():
            self._close_rows(policy_id, closing)
        for policy_id, arriving in arrivals.items():
            episodes, agent_ids, observations, infos = zip(*arriving, strict=True)
            stacked, masks = self._stack(policy_id, observations, infos, arriving)
            agents = list(zip(episodes, agent_ids, strict=True))
            tracks = self.collector.start_agents(policy_id, agents, stacked, masks)
            if (states := self._global_states(policy_id, tracks)) is not None:
                self.collector.add_to_open_rows(policy_id, slots_of(tracks), {GLOBAL_STATE: states})
            self.held_noise(policy_id).start_episodes(slots_of(tracks))
            self._ready[policy_id] += tracks

    def _close_rows(self, policy_id: str, closing: list[_Outcome]) -> None:
        tracks, observations, infos, terminated, truncated = map(list, zip(*closing, strict=True))
        buffers = self.collector.buffers[policy_id]
        for row, track in enumerate(tracks):
            if observations[row] is None and (terminated[row] or truncated[row]):
                observations[row] = tree_rows(buffers.read("obs", slots_of([track])), 0)
        stacked, masks = self._stack(policy_id, observations, infos, tracks)
        outcome = {
            "new_obs": stacked,
            "rewards": np.array([track.reward for track in tracks]),
            "terminateds": np.array(terminated),
            "truncateds": np.array(truncated),
        }
        if masks is not None:
            outcome["new_action_mask"] = masks
        if (states := self._global_states(policy_id, tracks)) is not None:
            outcome[NEW_STATE] = states
        if self.keeps_infos or self.is_watched:
            infos = list(map(snapshot, infos))
            outcome["infos"] = object_column(infos)
        self.collector.close_rows(policy_id, tracks, outcome)
        self._ready[policy_id] += tracks
        for row, track in enumerate(tracks) if self.is_watched else ():
            history = track.episode.histories[track.agent_id]
            history.add_observation(tree_rows(stacked, row), infos[row])
            history.done = track.stop is not None
            history.truncated = history.done and not terminated[row]

    def _global_states(self, policy_id: str, tracks: Sequence[Track]) -> np.ndarray | None:
        """For a centralised critic, which evaluation has no use for."""
        if self.policy_map[policy_id].builder.state_space is None or self.worker.in_evaluation:
            return None
        envs = [track.episode.env_id for track in tracks]
        states = {index: self.env.state(index) for index in set(envs)}
        return np.stack([states[index] for index in envs])

    def _stack(
        self,
        policy_id: str,
        observations: Sequence[Tree],
        infos: Sequence[Info],
        sources: Sequence[object],
    ) -> tuple[Tree, np.ndarray | None]:
        policy = self.policy_map[policy_id]
        stacked = self.env.checked(policy.observation_layout.stack, observations, sources)
        if policy_id not in self._masked:
            if not any(MASK_KEY in info for info in infos):
                return stacked, None
            self._masked.add(policy_id)
            if not self.worker.in_evaluation:
                policy.run_state.has_seen_info_mask = True
        masks = [info.get(MASK_KEY) for info in infos]
        return stacked, self.env.checked(
            lambda m: stack_masks(m, policy.action_layout), masks, sources
        )

    def _estimate_values(self, policy_id: str, slots: np.ndarray) -> np.ndarray:
        inputs = self.collector.buffers[policy_id].inputs(slots)
        return self.policy_map[policy_id].action_runner.values(inputs, steady=False)

    def _steps_into_episode(self, index: int) -> int:
        episode = self.episodes[index]
        return 0 if episode is None else episode.length

    def _abandon(self, index: int) -> None:
        episode = self.episodes[index]
        assert episode is not None
        for track in list(self.collector.tracks_of(episode).live.values()):
            self.collector.cut_short(track.policy_id, slots_of([track]))
            self.collector.end_track(track)

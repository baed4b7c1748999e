"""Sampling from single-agent envs: copy i keeps slot i, and no step loops over them unwatched."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, object_column
from kerasrl_cb.envs.base import AGENT_ID, snapshot
from kerasrl_cb.envs.single_agent import SingleAgentEnvs, Steps
from kerasrl_cb.sampling.actor import Columns
from kerasrl_cb.sampling.buffers import ID_COLUMNS
from kerasrl_cb.sampling.episode import AgentHistory, Info
from kerasrl_cb.sampling.sampler import Sampler
from kerasrl_cb.utils.trees import tree_rows

if TYPE_CHECKING:
    from kerasrl_cb.sampling.worker import RolloutWorker

_FEW_ENVS = 64
# A stretch's rows are copied once more, which pays only while they are small and in the cache.
_MAX_STRETCH_STEPS, _MAX_STRETCH_BYTES = 64, 256_000


class LockstepSampler(Sampler):
    env: SingleAgentEnvs

    def __init__(self, worker: "RolloutWorker", env: SingleAgentEnvs, num_timesteps: int) -> None:
        super().__init__(worker, env, num_timesteps)
        count = env.num_envs
        self.policy = self.policy_map[DEFAULT_POLICY_ID]
        self.buffers = self.collector.buffers_of(DEFAULT_POLICY_ID)
        if env.observations.sets:
            # Only the policy knows how many entities to pad to.
            env.observations = self.policy.observation_layout
        # A policy cloned from bare arrays does not know the env's bounds.
        self._clips_actions = not self.policy.action_layout.fits(self.env.actions)
        self._first_ids = np.zeros((count, len(ID_COLUMNS)), np.int64)
        self._first_ids[:, ID_COLUMNS.index("env_id")] = np.arange(count)
        # Episodes that exist, but whose vector env has yet to reset.
        self._created: set[int] = set()
        # For the coming steps, last first.
        self._noise: list[np.ndarray] = []
        self._held = self.held_noise(DEFAULT_POLICY_ID)

    def _prepare(self, *, keeps_rows: bool) -> None:
        super()._prepare(keeps_rows=keeps_rows)
        self._actor = self.policy.action_runner
        views = self.policy.config["view_requirements"].values()
        # Hooks, views and scripts need each step as soon as it is taken.
        self._needs_each_step = self.is_watched or any(v.used_for_compute_actions for v in views)
        fitting = _MAX_STRETCH_BYTES // (self.env.num_envs * self.env.observations.row_bytes or 1)
        is_single = self._needs_each_step or self._actor.is_scripted
        self._most_steps = 1 if is_single else min(fitting, _MAX_STRETCH_STEPS) + 1

    def _draw_noise(self, length: int) -> np.ndarray:
        noise = self._actor.noise(self.generator, length * self.env.num_envs)
        return noise.reshape(length, self.env.num_envs, noise.shape[1])

    def _play(self, length: int) -> None:
        if length > 1 and not self._actor.is_scripted:
            self._noise = list(self._draw_noise(length)[::-1])
        while length:
            if self.idle or self.worker.is_cancelled:
                self._advance()
                length -= 1
            else:
                length -= self._take_steps(min(length, self._most_steps), None)

    def _start(self, indices: list[int]) -> None:
        if new := [index for index in indices if index not in self._created]:
            episode_ids = self.draw_episode_ids(new)
            self._first_ids[new, ID_COLUMNS.index("eps_id")] = episode_ids
            self._created.update(new)
            for index, episode_id in (
                zip(new, episode_ids.tolist(), strict=True) if self.is_watched else ()
            ):
                self.create_episode(index, episode_id)
        starts = self.env.start(indices) if indices else None
        if starts is not None:
            slots, started = starts.indices, starts.indices.tolist()
            self.collector.start_slots(
                DEFAULT_POLICY_ID, slots, self._first_ids[slots], starts.observations, starts.masks
            )
            self._held.start_episodes(slots)
            self._created.difference_update(started)
            self.idle = sorted(set(self.idle).difference(started))
            if starts.masks is not None and not self.worker.in_evaluation:
                self.policy.run_state.has_seen_info_mask = True
            for row, index in enumerate(started) if self.is_watched else ():
                episode = self.episodes[index]
                assert episode is not None
                observation, info = tree_rows(starts.observations, row), snapshot(starts.infos[row])
                episode.histories[AGENT_ID] = AgentHistory(observation, info)
                self.collector.follow(episode, AGENT_ID, DEFAULT_POLICY_ID, index)
                self.fire("on_episode_start", index, episode)
        if self._handled_faults() and not self.env.can_pause:
            self._start(self.idle[:])

    def _handled_faults(self) -> bool:
        faults = self.env.faults
        if faults:
            self.env.faults = {}
            self.handle_faults(faults)
        return bool(faults)

    def _step(self) -> None:
        self._take_steps(1, np.flatnonzero(self.buffers.live) if self.idle else None)

    def _take_steps(self, most: int, running: np.ndarray | None) -> int:
        """A stretch of steps in which every env just goes on, and one more. Gives their number."""
        inputs = self.buffers.inputs(None)
        has_masks = "action_mask" in inputs
        stretch: list[Columns] = []
        try:
            while True:
                outputs = self._act(inputs, running)
                steps = self.env.step(outputs["env_actions"], running)
                if (
                    len(stretch) + 1 == most
                    or steps is None
                    or steps.any_ended
                    or steps.indices is not None
                    or (steps.masks is None) is has_masks
                    or self.worker.is_cancelled
                ):
                    break
                stretch.append(self._row(steps, outputs))
                inputs = self.buffers.inputs_after(stretch[-1])
        finally:
            if stretch:
                self.collector.close_steps(DEFAULT_POLICY_ID, stretch)
        if steps is not None:
            self._record(
                steps, outputs if steps.indices is None else tree_rows(outputs, steps.indices)
            )
        if self.env.faults:
            self._handled_faults()
        return len(stretch) + 1

    def _act(self, inputs: Columns, running: np.ndarray | None) -> Columns:
        """Idle slots act too and are ignored, so that the actor always sees one shape."""
        actor = self._actor
        if (blocked := actor.first_blocked_row(inputs, running)) is not None:
            raise self.blocked_agent(blocked if running is None else running[blocked])
        self._add_noise(inputs)
        outputs = actor.act(inputs, self.generator, explore=self.explore, steady=True)
        if self._clips_actions:
            outputs["env_actions"] = self.env.actions.clip(outputs["env_actions"])
        return outputs

    def _add_noise(self, inputs: Columns) -> None:
        """Without any, the actor draws its own."""
        if self._noise:
            inputs["noise"] = self._noise.pop()
        if self.seeded and self.explore:
            inputs["noise"] = self.seeded_noise(self._actor, range(self.env.num_envs))
        elif self._held.share:
            inputs["noise"] = self._held.hold(self._actor.noise_for(inputs, self.generator))

    def _row(self, steps: Steps, outputs: Columns) -> Columns:
        row = {
            **outputs,
            "new_obs": steps.observations,
            "rewards": steps.rewards,
            "terminateds": steps.terminated,
            "truncateds": steps.truncated,
        }
        if steps.masks is not None:
            row["new_action_mask"] = steps.masks
        if self.keeps_infos:
            row["infos"] = object_column(list(map(snapshot, steps.infos)))
        return row

    def _record(self, steps: Steps, outputs: Columns) -> None:
        slots, row = steps.indices, self._row(steps, outputs)
        self.collector.close_slots(DEFAULT_POLICY_ID, slots, row)
        if self.is_watched:
            infos = row["infos"] if self.keeps_infos else list(map(snapshot, steps.infos))
            self._update_episodes(steps, outputs, infos)
        else:
            self.tally.add_unwatched(slots, steps.rewards)
        if steps.any_ended:
            ended = steps.terminated | steps.truncated
            every = np.arange(len(ended)) if slots is None else slots
            successes = steps.successes(np.flatnonzero(ended))
            self._end(every[ended], every[ended & ~steps.terminated], successes)

    def _update_episodes(self, steps: Steps, outputs: Columns, infos: Sequence[Info]) -> None:
        indices = range(len(infos)) if steps.indices is None else steps.indices.tolist()
        outcomes = (steps.rewards.tolist(), steps.terminated.tolist(), steps.truncated.tolist())
        for row, (index, reward, terminated, truncated) in enumerate(
            zip(indices, *outcomes, strict=True)
        ):
            episode = self.episodes[index]
            assert episode is not None
            history = episode.histories[AGENT_ID]
            history.add_action(outputs, row, reward)
            history.add_observation(tree_rows(steps.observations, row), infos[row])
            self.tally.add_step(episode)
            self.tally.add_reward(episode, AGENT_ID, DEFAULT_POLICY_ID, reward)
            if terminated or truncated:
                history.done, history.truncated = True, not terminated
                episode.finish(terminated, truncated)
            self.fire("on_episode_step", index, episode)

    def _end(self, ended: np.ndarray, truncated: np.ndarray, successes: list[float | None]) -> None:
        self.collector.end_slots(DEFAULT_POLICY_ID, ended, truncated)
        indices = ended.tolist()
        if self.is_watched:
            for index, success in zip(indices, successes, strict=True):
                episode = self.episodes[index]
                assert episode is not None
                episode.note_success(success)
                self._end_track(index)
                self.end_episode(episode)
        else:
            lengths = self.buffers.steps_taken(ended)
            self.count_finished(indices, self.tally.unwatched_summaries(ended, lengths, successes))

    def _end_track(self, index: int) -> None:
        if (episode := self.episodes[index]) is not None:
            self.collector.end_track(self.collector.tracks_of(episode).live[AGENT_ID])

    def _estimate_values(self, policy_id: str, slots: np.ndarray) -> np.ndarray:
        # With few envs, a call for all of them is cheaper than another traced size.
        if self.env.num_envs > _FEW_ENVS >= len(slots):
            rows = np.resize(slots, _FEW_ENVS)
            return self._actor.values(self.buffers.inputs(rows), steady=True)[: len(slots)]
        return self._actor.values(self.buffers.inputs(None), steady=True)[slots]

    def _steps_into_episode(self, index: int) -> int:
        return int(self.buffers.steps_taken(None)[index]) if self.buffers.live[index] else 0

    def _abandon(self, index: int) -> None:
        self._created.discard(index)
        if self.buffers.live[index]:
            self.collector.cut_short(DEFAULT_POLICY_ID, np.array([index]))
            self._end_track(index)

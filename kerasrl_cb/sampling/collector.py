"""The collector: agents' steps in, postprocessed train batches out."""

from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.sampling.buffers import OpenRows, SlotBuffers, Slots
from kerasrl_cb.sampling.edits import RewardWatch
from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.sampling.tally import Tally
from kerasrl_cb.utils.trees import Tree


@dataclass(eq=False, slots=True)
class Track:
    """Where one agent's rows are in the buffers.

    Attributes:
        start: its first row that is not yet postprocessed.
        stop: the row after its last, once the agent is done.
        reward: what it has earned since its latest action.
        clock: the step of its episode that its latest observation belongs to.
    """

    episode: Episode
    agent_id: Hashable
    policy_id: str
    slot: int
    start: int
    stop: int | None = None
    reward: float = 0.0
    clock: int = 0

    def __str__(self) -> str:
        return f"{self.episode.env_id}, agent {self.agent_id!r}"


@dataclass(slots=True)
class EpisodeTracks:
    episode: Episode
    live: dict[Hashable, Track] = field(default_factory=dict)
    ended: list[Track] = field(default_factory=list)
    agent_indices: dict[Hashable, int] = field(default_factory=dict)


class BatchedCollector:
    """Takes the steps of many agents per call. `SampleCollector` adds methods for one.

    It alone writes the buffers. Envs in lockstep name their agents by slot, since each keeps its
    own. Agents that come and go are named by their tracks.
    """

    def __init__(
        self,
        policy_map: Mapping[str, ActingModel],
        hooks: Hooks,
        num_slots: int,
        num_timesteps: int,
    ) -> None:
        self.policy_map = policy_map
        self.hooks = hooks
        self.hook_arguments: dict[str, object] = {"worker": None, "metrics_logger": None}
        # If no hook needs single trajectories, False postprocesses a whole fragment in one call.
        self.by_trajectory = True
        self.estimate_values: Callable[[str, np.ndarray], np.ndarray] | None = self._live_values
        self.tally = Tally(num_slots)
        self.episodes: dict[int, EpisodeTracks] = {}
        self._buffers: dict[str, SlotBuffers] = {}
        self.buffers: Mapping[str, OpenRows] = self._buffers
        self._sizes = num_slots, num_timesteps
        self._processed: dict[str, list[tuple[tuple[int, int], SampleBatch]]] = {}

    def buffers_of(self, policy_id: str) -> OpenRows:
        return self._writable(policy_id)

    def _writable(self, policy_id: str) -> SlotBuffers:
        if policy_id not in self._buffers:
            self._buffers[policy_id] = SlotBuffers(self.policy_map[policy_id], *self._sizes)
        return self._buffers[policy_id]

    def tracks_of(self, episode: Episode) -> EpisodeTracks:
        if episode.episode_id not in self.episodes:
            self.episodes[episode.episode_id] = EpisodeTracks(episode)
        return self.episodes[episode.episode_id]

    def follow(self, episode: Episode, agent_id: Hashable, policy_id: str, slot: int) -> Track:
        track = Track(
            episode, agent_id, policy_id, slot, int(self._buffers[policy_id].cursor[slot])
        )
        self.tracks_of(episode).live[agent_id] = track
        return track

    def start_slots(
        self,
        policy_id: str,
        slots: np.ndarray,
        ids: np.ndarray,
        observations: Tree,
        masks: np.ndarray | None,
    ) -> None:
        """Begins an episode in each slot. `ids` has a row of `ID_COLUMNS` per slot."""
        self._buffers[policy_id].start(slots, ids, observations, masks)
        self.tally.start_unwatched(slots)

    def close_slots(self, policy_id: str, slots: Slots, row: Mapping[str, Tree]) -> None:
        """Stores an action and its outcome for each slot, or for all if `slots` is None."""
        self._buffers[policy_id].close(slots, row)

    def close_steps(self, policy_id: str, rows: Sequence[Mapping[str, Tree]]) -> None:
        """Stores several steps of all slots, in which no episode ends and none is watched."""
        self._buffers[policy_id].close_steps(rows)
        self.tally.add_stretch([row["rewards"] for row in rows])

    def fill_slots(self, policy_id: str, ids: np.ndarray, rows: Mapping[str, Tree]) -> None:
        """Stores whole steps of all slots, among which episodes may end and start."""
        self._buffers[policy_id].fill(ids, rows)

    def start_agents(
        self,
        policy_id: str,
        agents: Sequence[tuple[Episode, Hashable]],
        observations: Tree,
        masks: np.ndarray | None,
    ) -> list[Track]:
        buffers = self._writable(policy_id)
        slots = buffers.free_slots(len(agents))
        ids, tracks = [], []
        for (episode, agent_id), slot in zip(agents, slots.tolist(), strict=True):
            indices = self.tracks_of(episode).agent_indices
            index = indices.setdefault(agent_id, len(indices))
            ids.append((0, episode.episode_id, episode.env_id, index))
            tracks.append(self.follow(episode, agent_id, policy_id, slot))
        buffers.start(slots, np.array(ids, np.int64), observations, masks)
        return tracks

    def add_to_open_rows(
        self, policy_id: str, slots: np.ndarray, columns: Mapping[str, Tree]
    ) -> None:
        """Such as actions, whose outcomes `close_rows` will bring."""
        self._buffers[policy_id].write(slots, columns)

    def close_rows(self, policy_id: str, tracks: Sequence[Track], outcome: dict[str, Tree]) -> None:
        slots = slots_of(tracks)
        self._buffers[policy_id].close(slots, outcome)
        if np.count_nonzero(outcome["terminateds"]) or np.count_nonzero(outcome["truncateds"]):
            ended = outcome["terminateds"] | outcome["truncateds"]
            self.end_slots(policy_id, slots[ended], slots[ended & ~outcome["terminateds"]])
            for position in np.flatnonzero(ended).tolist():
                self.end_track(tracks[position])

    def end_slots(self, policy_id: str, ended: np.ndarray, truncated: np.ndarray) -> None:
        self._bootstrap(policy_id, truncated)
        self._buffers[policy_id].live[ended] = False

    def end_track(self, track: Track) -> None:
        tracks = self.episodes[track.episode.episode_id]
        track.stop = int(self._buffers[track.policy_id].cursor[track.slot])
        tracks.ended.append(tracks.live.pop(track.agent_id))

    def cut_short(self, policy_id: str, slots: np.ndarray) -> None:
        """Drops the open rows of a failed env, and truncates what came before."""
        buffers = self._buffers[policy_id]
        unfinished = buffers.with_unfinished_rows(slots)
        buffers.amend_last_rows(unfinished, "truncateds", True)
        self.end_slots(policy_id, slots, unfinished)

    def _live_values(self, policy_id: str, slots: np.ndarray) -> np.ndarray:
        inputs = self._buffers[policy_id].inputs(slots)
        return self.policy_map[policy_id].action_runner.act_now(inputs)["vf_preds"]

    def _bootstrap(self, policy_id: str, slots: np.ndarray) -> None:
        """Notes the value of each open row in the closed row before it."""
        if (
            len(slots)
            and self.estimate_values
            and self.policy_map[policy_id].action_runner.has_critic
        ):
            values = self.estimate_values(policy_id, slots)
            self._buffers[policy_id].amend_last_rows(slots, "values_bootstrapped", values)

    def end_episode(self, episode: Episode) -> None:
        if self.by_trajectory and episode.episode_id in self.episodes:
            self._postprocess_episode(self.episodes[episode.episode_id])
        self.episodes.pop(episode.episode_id, None)

    def _unprocessed_rows(self, track: Track) -> range:
        cursor = self._buffers[track.policy_id].cursor
        return range(track.start, int(cursor[track.slot]) if track.stop is None else track.stop)

    def _postprocess_episode(self, tracks: EpisodeTracks) -> None:
        pieces = []
        for track in (*tracks.ended, *tracks.live.values()):
            if rows := self._unprocessed_rows(track):
                index = np.arange(rows.start, rows.stop)
                batch = self._buffers[track.policy_id].take(index, np.full(len(rows), track.slot))
                pieces.append((track, batch))
        tracks.ended = []
        originals = {t.agent_id: (self.policy_map[t.policy_id], batch) for t, batch in pieces}
        for track, original in pieces:
            # `release` sorts by this key, so that hooks do not change the order of the rows.
            key = (track.slot, track.start)
            track.start += original.count
            batch = self._postprocess(track, original, originals)
            self._processed.setdefault(track.policy_id, []).append((key, batch))

    def _postprocess(
        self,
        track: Track,
        original: SampleBatch,
        originals: dict[Hashable, tuple[ActingModel, SampleBatch]],
    ) -> SampleBatch:
        policy = self.policy_map[track.policy_id]
        others = originals.copy()
        others.pop(track.agent_id, None)
        batch = policy.postprocess_trajectory(original.copy(), others, track.episode)
        if not isinstance(batch, SampleBatch):
            raise TypeError(f"`postprocess_trajectory` must return the batch, not {batch!r:.80}.")
        if "on_postprocess_trajectory" in self.hooks:
            arguments = {
                **self.hook_arguments,
                "episode": track.episode,
                "agent_id": track.agent_id,
                "policy_id": track.policy_id,
                "policies": self.policy_map,
                "postprocessed_batch": batch,
                "original_batches": originals,
            }
            self.hooks.fire(
                "on_postprocess_trajectory", arguments, RewardWatch(policy, batch).refresh
            )
        batch.check_lengths()
        return batch

    def release(self, *, finished_only: bool = False) -> MultiAgentBatch:
        """The closed rows as train batches. `finished_only` holds back episodes in progress."""
        if not finished_only:
            for policy_id, buffers in self._buffers.items():
                if self.policy_map[policy_id].action_runner.has_critic:
                    live = np.flatnonzero(buffers.live)
                    self._bootstrap(policy_id, buffers.with_unfinished_rows(live))
            for tracks in self.episodes.values() if self.by_trajectory else ():
                self._postprocess_episode(tracks)
        batches = {}
        for policy_id, buffers in self._buffers.items():
            ends = buffers.episode_ends() if finished_only else buffers.cursor
            if self.by_trajectory:
                pieces = sorted(self._processed.pop(policy_id, []), key=lambda piece: piece[0])
                batch = SampleBatch.concat_samples([piece for _, piece in pieces])
            elif (batch := buffers.take_until(ends)).count:
                batch = self.policy_map[policy_id].postprocess_trajectory(batch)
            if batch.count:
                batches[policy_id] = batch
            buffers.discard_until(ends)
        self._rewind_tracks()
        return MultiAgentBatch(batches, self.tally.take_env_steps())

    def discard(self) -> None:
        for buffers in self._buffers.values():
            buffers.discard_until(buffers.cursor)
        self._rewind_tracks()

    def _rewind_tracks(self) -> None:
        for tracks in self.episodes.values():
            tracks.ended = []
            for track in tracks.live.values():
                track.start = self._buffers[track.policy_id].first_row


def slots_of(tracks: Iterable[Track]) -> np.ndarray:
    return np.array([track.slot for track in tracks], np.intp)


def missing_last_observation(track: Track) -> ValueError:
    return ValueError(
        f"Episode {track.episode.episode_id} is over, but agent {track.agent_id!r} (policy "
        f"{track.policy_id!r}) is not marked as done and has no last observation. Have the env "
        "mark or observe every live agent at the end, or pass no_done_at_end=True to count such "
        "agents as truncated."
    )

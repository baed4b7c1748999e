"""`SampleCollector`: the collector with RLlib's one-agent methods, for users' own loops."""

from collections.abc import Hashable, Mapping

import numpy as np
import tensorflow as tf

from kerasrl_cb.callbacks.binding import Hooks, flatten_callbacks
from kerasrl_cb.callbacks.metrics_logger import MetricsLogger
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch
from kerasrl_cb.data.sample_batch import SampleBatch, Seed, object_column
from kerasrl_cb.data.sequences import sequence_dataset
from kerasrl_cb.envs.base import reward_array, snapshot
from kerasrl_cb.sampling.buffers import ID_COLUMNS
from kerasrl_cb.sampling.collector import (
    BatchedCollector,
    Track,
    missing_last_observation,
    slots_of,
)
from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.spaces.masks import stack_masks
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.trees import Tree, tree_map

_KEPT_BY_COLLECTOR = {*ID_COLUMNS, "obs", "dones", "agent_id", "action_mask"}


class SampleCollector(BatchedCollector):
    """Collects the steps of any number of agents, and gives postprocessed train batches.

    Args:
        policy_map: built policies by id.
        callbacks: anything that `fit` takes; `on_postprocess_trajectory` is the hook that fires.
        num_agents: the first number of slots per policy. It grows as needed.
        num_timesteps: the first number of rows per slot. It grows as needed.
        time_major: whether `as_dataset` gives a recurrent policy's sequences as [time, batch].
    """

    def __init__(
        self,
        policy_map: Mapping[str, ActingModel],
        callbacks: object = None,
        num_agents: int = 100,
        num_timesteps: int | None = None,
        time_major: bool = False,
    ) -> None:
        super().__init__(
            policy_map,
            Hooks(flatten_callbacks(callbacks)),
            arguments.positive_count("num_agents", num_agents),
            arguments.optional(arguments.positive_count)("num_timesteps", num_timesteps) or 32,
        )
        self.time_major = arguments.boolean("time_major", time_major)
        self.hook_arguments["metrics_logger"] = MetricsLogger()
        self._agent_steps = 0
        # By policy, the live agents in the order of their latest observations.
        self._waiting: dict[str, dict[Track, None]] = {}

    def _policy(self, policy_id: str) -> ActingModel:
        if policy_id not in self.policy_map:
            advice = arguments.suggestion(policy_id, self.policy_map)
            raise ValueError(f"`policy_map` has no policy {policy_id!r}. {advice}")
        policy = self.policy_map[policy_id]
        policy.builder.require_built()
        return policy

    def add_init_obs(
        self,
        episode_id: int,
        agent_id: Hashable,
        env_id: int,
        policy_id: str,
        obs: object,
        action_mask: object = None,
    ) -> None:
        """An agent's first observation, and its mask if that came in `info`."""
        policy = self._policy(policy_id)
        episode_id = arguments.integer(-(2**63))("episode_id", episode_id)
        known = self.episodes.get(episode_id)
        if known and agent_id in known.live:
            raise ValueError(f"Agent {agent_id!r} has already started in episode {episode_id}.")
        episode = known.episode if known else Episode(episode_id, arguments.count("env_id", env_id))
        observations = policy.observation_layout.stack([obs])
        masks = None if action_mask is None else stack_masks([action_mask], policy.action_layout)
        (track,) = self.start_agents(policy_id, [(episode, agent_id)], observations, masks)
        track.clock = episode.length
        self._waiting.setdefault(policy_id, {})[track] = None

    def add_action_reward_next_obs(
        self,
        episode_id: int,
        agent_id: Hashable,
        env_id: int,
        policy_id: str,
        agent_done: bool,
        values: Mapping[str, Tree],
    ) -> None:
        """One step of one agent.

        `values` holds `actions`, `rewards`, `new_obs` and any other columns, such as this agent's
        row of the extras from `compute_actions`. `agent_done` means terminated, unless
        `values["truncateds"]` is true.
        """
        track = (
            self.episodes[episode_id].live.get(agent_id) if episode_id in self.episodes else None
        )
        if track is None or track.policy_id != policy_id:
            raise ValueError(
                f"Agent {agent_id!r} of policy {policy_id!r} is not live in episode {episode_id}. "
                "Call `add_init_obs` first."
            )
        row = self._row(track, bool(agent_done), values)
        self.close_rows(policy_id, [track], row)
        del self._waiting[policy_id][track]
        if track.stop is None:
            self._waiting[policy_id][track] = None

        # The env has stepped when some agent gets ahead of the episode's clock.
        episode = track.episode
        track.clock = max(track.clock + 1, episode.length)
        if track.clock > episode.length:
            self.tally.add_step(episode)
        self._agent_steps += 1
        self.tally.add_reward(episode, agent_id, policy_id, row["rewards"].item())

    def _row(self, track: Track, done: bool, values: Mapping[str, Tree]) -> dict[str, Tree]:
        policy, buffers = self.policy_map[track.policy_id], self._buffers[track.policy_id]
        given = {name: value for name, value in values.items() if name not in _KEPT_BY_COLLECTOR}
        truncated = bool(given.pop("truncateds", False))
        terminated = bool(given.pop("terminateds", False)) or (done and not truncated)
        needed = ["actions", "rewards", *([] if terminated else ["new_obs"])]
        needed += [f"state_out_{index}" for index in range(buffers.num_states)]
        if missing := [name for name in needed if given.get(name) is None]:
            raise ValueError(f"`values` lacks {missing}. It has: {list(values)}.")

        row = {"terminateds": np.array([terminated]), "truncateds": np.array([truncated])}
        row["agent_id"] = object_column([track.agent_id])
        row["rewards"] = reward_array([given.pop("rewards")])
        if (new_obs := given.pop("new_obs", None)) is None:
            row["new_obs"] = buffers.read("obs", slots_of([track]))
        else:
            row["new_obs"] = policy.observation_layout.stack([new_obs])
        info = given.pop("infos", None)
        if info is not None or buffers.has_column("infos"):
            row["infos"] = object_column([snapshot(info or {})])
        mask = given.pop("new_action_mask", (info or {}).get("action_mask"))
        if mask is not None or buffers.has_column("action_mask"):
            row["new_action_mask"] = stack_masks([mask], policy.action_layout)
        if "sampled_actions" in given:
            given["env_actions"], given["actions"] = given["actions"], given.pop("sampled_actions")
        for name, value in given.items():
            row[name] = _as_row(value)
            if name != "actions":
                buffers.make_room_for(name, row[name])
        return buffers.with_blanks(row)

    def get_inference_input_dict(self, policy_id: str) -> SampleBatch:
        """A row for each live agent of the policy, in the order of their latest observations.

        It holds `obs`, views and state for `policy.compute_actions_from_input_dict`, and
        `eps_id`, `env_id` and `agent_id` to say whose row it is.
        """
        self._policy(policy_id)
        tracks = list(self._waiting.get(policy_id, ()))
        buffers, slots = self._writable(policy_id), slots_of(tracks)
        ids = dict(zip(ID_COLUMNS, buffers.ids(slots).T, strict=True))
        agent_ids = object_column([track.agent_id for track in tracks])
        return SampleBatch.from_arrays({**buffers.inputs(slots), **ids, "agent_id": agent_ids})

    def postprocess_trajectories_so_far(self, episode: Episode | int | None = None) -> None:
        """Postprocesses the new rows of one episode, given as an id or an object, or of all."""
        episode_id = getattr(episode, "episode_id", episode)
        for key in list(self.episodes) if episode is None else self.episodes.keys() & {episode_id}:
            tracks = self.episodes[key]
            for policy_id in self._buffers:
                own = (t for t in tracks.live.values() if t.policy_id == policy_id)
                self._bootstrap(policy_id, slots_of(filter(self._unprocessed_rows, own)))
            self._postprocess_episode(tracks)
            if not tracks.live:
                del self.episodes[key]

    def check_missing_dones(self, episode_id: int) -> None:
        """Raises if an agent that has acted in this finished episode was never marked done."""
        for track in list(
            self.episodes[episode_id].live.values() if episode_id in self.episodes else ()
        ):
            buffers, slots = self._buffers[track.policy_id], slots_of([track])
            if buffers.steps_taken(slots)[0] > 0:
                raise missing_last_observation(track)
            self.cut_short(track.policy_id, slots)
            self.end_track(track)
            del self._waiting[track.policy_id][track]

    def has_non_postprocessed_data(self) -> bool:
        every = (
            t for tracks in self.episodes.values() for t in (*tracks.ended, *tracks.live.values())
        )
        return any(map(self._unprocessed_rows, every))

    def total_env_steps(self) -> int:
        """Env steps since the last batch. One counts once, however many agents act in it."""
        return self.tally.env_steps

    def total_agent_steps(self) -> int:
        return self._agent_steps

    def get_multi_agent_batch_and_reset(self) -> MultiAgentBatch:
        """All rows since the last batch, postprocessed. Live agents carry on."""
        batch = self.release()
        self.episodes = {key: tracks for key, tracks in self.episodes.items() if tracks.live}
        self._agent_steps = 0
        return batch

    def as_dataset(
        self,
        batch_size: int | None = None,
        shuffle: bool = False,
        seed: Seed = None,
        policy_id: str | None = None,
    ) -> tf.data.Dataset | dict[str, tf.data.Dataset]:
        """`get_multi_agent_batch_and_reset` as a `tf.data.Dataset` of minibatches.

        With rows of several policies, the result is a dict of datasets, unless `policy_id` picks
        one. A recurrent policy's minibatch is `batch_size` padded sequences, with a `mask`.
        """
        arguments.optional(arguments.positive_count)("batch_size", batch_size)
        if policy_id is not None:
            self._policy(policy_id)

        def dataset(key: str, batch: SampleBatch) -> tf.data.Dataset:
            if "seq_lens" not in batch:
                return batch.as_dataset(batch_size, shuffle, seed)
            length = self.policy_map[key].config["max_seq_len"]
            return sequence_dataset(batch, length, self.time_major, batch_size, shuffle, seed)

        batches = self.get_multi_agent_batch_and_reset().policy_batches
        if policy_id is None and len(batches) > 1:
            return {key: dataset(key, batch) for key, batch in batches.items()}
        key = policy_id or next(iter(batches), "")
        return dataset(key, batches.get(key, SampleBatch()))


def _as_row(value: Tree) -> Tree:
    return tree_map(_as_row, value) if isinstance(value, (dict, tuple)) else np.array([value])

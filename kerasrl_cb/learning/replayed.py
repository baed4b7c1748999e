"""`Replayed`: the off-policy kind of experience."""

import functools
import math
from collections.abc import Mapping
from typing import Any, ClassVar

from kerasrl_cb.compute.private_tensorflow import read_scalar
from kerasrl_cb.data.replay import ReplayBuffer
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.data.sequence_replay import SequenceReplay
from kerasrl_cb.learning.experience import Commit, Experience, Learn, Minibatching
from kerasrl_cb.learning.protocols import Columns, Objective
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.arguments import boolean, count, optional, positive_count
from kerasrl_cb.utils.config import Setting

# By default, rounds grow to this many steps per env when each costs a trip to remote workers.
_REMOTE_FRAGMENT_LENGTH = 64
# Bounds the rows drawn for one compiled call, and so its memory.
_MAX_BYTES_PER_CALL = 256_000_000
# By setting, the buffer's own name for it.
_BUFFER_SETTINGS = {
    "replay_capacity": "capacity",
    "n_step": "n_step",
    "gamma": "gamma",
    "prioritized_replay": "prioritized",
}


class Replayed(Experience):
    """Rows go into a replay buffer, and the updates draw from all that it holds."""

    settings: ClassVar[Mapping[str, object]] = {
        "rollout_fragment_length": 4,
        "train_batch_size": Setting(64, "Rows per update.", positive_count),
        "gradient_steps": Setting(
            None,
            "Updates per round. None keeps the algorithm's ratio of updates to env steps. A number "
            "makes the default round 4 steps for DQN, and 1 for SAC and TD3.",
            optional(positive_count),
        ),
        "learning_starts": Setting(
            1000,
            "Env steps before the first update. None is 1,000, and above three continuous actions "
            "as many for each, up to 10,000.",
            optional(count),
        ),
        "replay_capacity": Setting(100_000, "Rows that replay keeps.", positive_count),
        "n_step": Setting(1, "Steps of reward in a target.", positive_count),
        "prioritized_replay": Setting(False, "Replay rows with large errors more often.", boolean),
        "hindsight": Setting(
            False,
            "Also learn as if goals that were reached had been the aim. It makes the default "
            "`n_step` 1.",
            boolean,
            fixed=True,
        ),
    }
    default_num_envs = 1
    hidden_gain = None
    reward_column = "rewards"
    added_columns = ("weights", "discounts", "sequence_mask", "window_steps")
    learns_from_transitions = True

    def __init__(self, policy: Objective) -> None:
        super().__init__(policy)
        self._buffer: ReplayBuffer | None = None

    @property
    def buffer(self) -> ReplayBuffer:
        if self._buffer is None:
            self._buffer = self._new_buffer(self._policy.config.snapshot())
        return self._buffer

    def _buffer_options(self, settings: Json) -> dict[str, Any]:
        options = {own: settings[name] for name, own in _BUFFER_SETTINGS.items()}
        return options | {"seed": self._policy.run_state.streams["replay"]}

    def _new_buffer(self, settings: Json) -> ReplayBuffer:
        if settings.get("use_lstm"):
            return SequenceReplay(**self._buffer_options(settings), length=settings["max_seq_len"])
        return ReplayBuffer(**self._buffer_options(settings))

    def check_fits(self, observations: Layout) -> None:
        if isinstance(self._buffer, SequenceReplay) != self._policy.config.get("use_lstm", False):
            # It was looked at before that setting changed.
            self._buffer = None
        self.buffer.check_fits(_example_row(observations))

    def minibatching(self) -> Minibatching:
        config = self._policy.config
        return Minibatching(config["train_batch_size"], config.get("num_sgd_iter", 1), None, False)

    @functools.cached_property
    def _caution(self) -> int:
        """With many joints, long strides and an early start lock a body into its first gait."""
        size = sum(leaf.size for leaf in self._policy.builder.actions.leaves if leaf.is_box)
        return min(size, 10) if size > 3 else 1

    @property
    def _learning_starts(self) -> int:
        steps = self._policy.config["learning_starts"]
        return 1000 * self._caution if steps is None else steps

    @property
    def _held_noise_pace(self) -> float:
        return super()._held_noise_pace * self._caution

    @property
    def is_warming_up(self) -> bool:
        """Only continuous learners, since a discrete one explores enough by itself."""
        clocks = self._policy.run_state.clocks
        if clocks.offline_steps or clocks.timestep >= self._learning_starts:
            return False
        return all(leaf.is_box for leaf in self._policy.builder.actions.leaves)

    def fragment_length(self, num_workers: int) -> int:
        config, length = self._policy.config, super().fragment_length(num_workers)
        is_chosen = "rollout_fragment_length" in config.given or config["gradient_steps"]
        return length if is_chosen or not num_workers else max(length, _REMOTE_FRAGMENT_LENGTH)

    def derived_columns(self, batch: SampleBatch) -> Columns:
        is_implied = "terminateds" not in batch and "dones" in batch
        return {"terminateds": batch["terminateds"]} if is_implied else {}

    def _add(self, rows: SampleBatch, *, as_single_steps: bool = False) -> None:
        self.buffer.add(rows, as_single_steps=as_single_steps)
        self._outliers.observe(rows["rewards"])

    def learn_from_env(self, rows: SampleBatch, env_steps: int, length: int, learn: Learn) -> None:
        self._add(rows)
        config, clocks = self._policy.config, self._policy.run_state.clocks
        if clocks.timestep < self._learning_starts or not self.buffer.can_sample:
            return
        if config["gradient_steps"] is None:
            clocks.updates_owed += env_steps / self._policy.steps_per_update
        else:
            # Beside a policy with longer fragments, a round holds several of this one's.
            fragments = length / config["rollout_fragment_length"]
            clocks.updates_owed += config["gradient_steps"] * fragments
        updates = int(clocks.updates_owed + 1e-9)
        clocks.updates_owed -= updates
        self._replay(updates, learn)

    def data_shuffler(self) -> None:
        """Replay draws at random anyway, and joins up trajectories only if they come in order."""

    def learn_from_data(self, rows: SampleBatch, learn: Learn) -> None:
        policy = self._policy
        # Several steps of another policy's actions would value that policy.
        joins_steps = policy.config["n_step"] > 1 and "n_step" in policy.config.given
        if joins_steps and not {"eps_id", "t"} <= rows.keys():
            raise ValueError("With n_step > 1, the data needs the columns `eps_id` and `t`.")
        self._add(rows, as_single_steps=not joins_steps)
        updates = -(-rows.count // policy.config["train_batch_size"])
        policy.run_state.clocks.offline_steps += updates * policy.steps_per_update
        self._replay(updates, learn)

    def _replay(self, updates: int, learn: Learn) -> None:
        buffer, size = self.buffer, self._policy.config["train_batch_size"]
        if isinstance(buffer, SequenceReplay):
            buffer.length = length = self._policy.config["max_seq_len"]
            size = max(size // length, 1) * length
        row_bytes = 2 * self._policy.builder.observations.row_bytes
        most = max(1, _MAX_BYTES_PER_CALL // (size * row_bytes))
        for done in range(0, updates, most):
            batch = buffer.sample(min(most, updates - done) * size)
            if (rewards := self._outliers.tamed(drawn := batch["rewards"])) is not drawn:
                batch["rewards"] = rewards
            stats = learn(batch)
            if buffer.prioritized:
                if "td_error" not in stats:
                    raise ValueError(
                        "Prioritised replay needs `td_error`, per row, in the loss's stats."
                    )
                rows = batch["sequence_mask"] > 0 if "sequence_mask" in batch else slice(None)
                errors = stats["td_error"][rows] / self._unit()
                buffer.update_priorities(batch["batch_indexes"][rows], errors)

    def _unit(self) -> float:
        """Of the TD errors. Priorities have a floor and a first value, which are in no units."""
        moments = self._policy.builder.reward_moments
        if moments is None:
            return 1.0
        return math.hypot(read_scalar(moments.mean), read_scalar(moments.variance) ** 0.5) or 1.0

    def stage_settings(self, settings: Json) -> Commit:
        config, buffer = self._policy.config, self._buffer
        changed = {name for name in _BUFFER_SETTINGS if settings[name] != config[name]}
        if buffer is not None and changed - {"gamma"}:
            earlier, buffer = buffer, self._new_buffer(settings)
            if self._policy.built:
                buffer.check_fits(_example_row(self._policy.builder.observations))
            buffer.take_over(earlier)

        def commit() -> None:
            self._buffer = buffer
            if buffer is not None:
                buffer.gamma = settings["gamma"]

        return commit

    def get_state(self) -> dict[str, object]:
        return super().get_state() | {"replay": self.buffer.get_state()}

    def stage_state(self, state: Json, settings: Json) -> Commit:
        buffer, commit_rest = self._new_buffer(settings), super().stage_state(state, settings)
        buffer.set_state(state["replay"])

        def commit() -> None:
            commit_rest()
            self._buffer = buffer

        return commit


def _example_row(observations: Layout) -> Columns:
    return dict.fromkeys(("obs", "new_obs"), observations.zeros(1))

"""`Experience`: what a policy learns from. `FreshRows` is the on-policy kind."""

import abc
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from kerasrl_cb.compute.private_tensorflow import read_scalar
from kerasrl_cb.data.hindsight_replay import GoalJudge
from kerasrl_cb.data.returns import discounted_sums
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.protocols import Columns, Objective, Stats
from kerasrl_cb.learning.reward_outliers import RewardOutliers
from kerasrl_cb.learning.schedules import schedule_of
from kerasrl_cb.networks.network import HIDDEN_GAIN
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.archive import Json

# Learns from one batch, with the hooks and the bookkeeping around it.
Learn = Callable[[SampleBatch], Stats]
# The second half of a change whose first half, the checks, has passed.
Commit = Callable[[], None]
# Of the default `held_noise` schedule, for a `gamma` near 1.
LONGEST_STRETCH = 50


class Minibatching(NamedTuple):
    """How a batch becomes updates.

    Attributes:
        size: rows per update, or None for all.
        shuffler: None keeps the rows in order.
        is_fed: whether batches are large enough to pay for an element of `tf.data`.
    """

    size: int | None
    passes: int
    shuffler: np.random.Generator | None
    is_fed: bool


class Experience(abc.ABC):
    """Turns sampled or recorded rows into the batches that a policy learns from.

    Attributes:
        settings: those that it adds to the policy's, and defaults that it changes.
        hidden_gain: of the default network's orthogonal weights; None for small uniform ones.
        reward_column: what `normalize_rewards` takes its scale from.
        added_columns: the names that it adds to batches.
        learns_from_transitions: whether a row must also hold the next step's inputs.
        needs_goal_methods: whether it judges rows by the env's goal methods, with their infos.
    """

    settings: ClassVar[Mapping[str, object]]
    default_num_envs: ClassVar[int]
    hidden_gain: ClassVar[float | None]
    reward_column: ClassVar[str]
    added_columns: ClassVar[tuple[str, ...]]
    learns_from_transitions: ClassVar[bool]
    needs_goal_methods: ClassVar[bool] = False

    def __init__(self, policy: Objective) -> None:
        self._policy = policy
        self._outliers = RewardOutliers()

    @abc.abstractmethod
    def minibatching(self) -> Minibatching: ...

    @abc.abstractmethod
    def learn_from_env(self, rows: SampleBatch, env_steps: int, length: int, learn: Learn) -> None:
        """Takes a round's rows, from `env_steps` steps in all and `length` steps per env."""

    @abc.abstractmethod
    def data_shuffler(self) -> np.random.Generator | None:
        """Shuffles recorded rows; None if they must come in order."""

    @abc.abstractmethod
    def learn_from_data(self, rows: SampleBatch, learn: Learn) -> None: ...

    @property
    def critic_refits(self) -> bool:
        """Whether a critic can follow, within a round, a mean that moves with its targets."""
        return False

    @property
    def max_lag(self) -> int:
        """The rounds by which rows may be older than the weights that learn from them."""
        return 0

    @property
    def is_warming_up(self) -> bool:
        """Whether the policy should act uniformly at random for now."""
        return False

    @property
    def _held_noise_pace(self) -> float:
        """Of the default schedule. Rewards that lie further off take longer to find."""
        return min(max((1 - self._policy.config["gamma"]) / 0.01, 1 / LONGEST_STRETCH), 1.0)

    @property
    def held_noise_share(self) -> float:
        config, timestep = self._policy.config, float(self._policy.run_state.clocks.timestep)
        if "held_noise" not in config.given and "held_noise" not in config.changes:
            timestep *= self._held_noise_pace
        return schedule_of(config["held_noise"])(timestep)

    def fragment_length(self, num_workers: int) -> int:
        return self._policy.config["rollout_fragment_length"]

    def check_fits(self, observations: Layout) -> None:  # noqa: B027
        """Raises if rows with these observations cannot be kept."""

    def take_goal_methods(self, judge: GoalJudge) -> None:  # noqa: B027
        """At a run's start, if it needs them."""

    def derived_columns(self, batch: SampleBatch) -> Columns:
        """Columns that the loss reads, and that a hand-made batch may only imply."""
        return {}

    def stage_settings(self, settings: Json) -> Commit:
        return lambda: None

    def get_state(self) -> dict[str, object]:
        """What only checkpoints hold."""
        return {"largest_rewards": self._outliers.largest}

    def stage_state(self, state: Json, settings: Json) -> Commit:
        def commit() -> None:
            largest = state.get("largest_rewards")
            self._outliers = RewardOutliers(largest) if largest else RewardOutliers()

        return commit


class FreshRows(Experience):
    """Each round's rows are learned from once, in one or more passes, and then dropped."""

    settings: ClassVar[Mapping[str, object]] = {}
    default_num_envs = 8
    hidden_gain = HIDDEN_GAIN
    reward_column = "value_targets"
    added_columns: ClassVar[tuple[str, ...]] = ()
    learns_from_transitions = False

    def minibatching(self) -> Minibatching:
        config, shuffler = self._policy.config, self._policy.run_state.streams["minibatches"]
        return Minibatching(
            config.get("minibatch_size"), config.get("num_sgd_iter", 1), shuffler, is_fed=True
        )

    @property
    def critic_refits(self) -> bool:
        return self._policy.config.get("num_sgd_iter", 1) > 1

    def learn_from_env(self, rows: SampleBatch, env_steps: int, length: int, learn: Learn) -> None:
        self._outliers.observe(rows["rewards"])
        if (rewards := self._outliers.tamed(rows["rewards"])) is not rows["rewards"]:
            rows = self._policy.compute_advantages(SampleBatch(rows, rewards=rewards))
        if "value_targets" in rows and self._has_no_scale():
            self._take_scale_from_rewards(rows)
        learn(rows)

    def _has_no_scale(self) -> bool:
        moments = self._policy.builder.reward_moments
        return moments is not None and not read_scalar(moments.count)

    def _take_scale_from_rewards(self, rows: SampleBatch) -> None:
        """An untrained critic's values are in no units, and would swamp small rewards for good."""
        gamma, ends = self._policy.config["gamma"], rows.trajectory_ends()
        returns = discounted_sums(rows["rewards"], gamma, ends).astype(np.float32)
        if np.std(rows["value_targets"]) > 2 * np.std(returns):
            rows["value_targets"] = returns

    def data_shuffler(self) -> np.random.Generator:
        return self._policy.run_state.streams["recorded data"]

    def learn_from_data(self, rows: SampleBatch, learn: Learn) -> None:
        learn(rows)

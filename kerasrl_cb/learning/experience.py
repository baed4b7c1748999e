"""`Experience`: what a policy learns from. `FreshRows` is the on-policy kind."""

import abc
from collections.abc import Callable, Mapping
from typing import ClassVar, NamedTuple

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.learning.protocols import Columns, Objective, Stats
from kerasrl_cb.learning.reward_outliers import RewardOutliers
from kerasrl_cb.networks.network import HIDDEN_GAIN
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.archive import Json

# Learns from one batch, with the hooks and the bookkeeping around it.
Learn = Callable[[SampleBatch], Stats]
# The second half of a change whose first half, the checks, has passed.
Commit = Callable[[], None]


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
    """

    settings: ClassVar[Mapping[str, object]]
    default_num_envs: ClassVar[int]
    hidden_gain: ClassVar[float | None]
    reward_column: ClassVar[str]
    added_columns: ClassVar[tuple[str, ...]]
    learns_from_transitions: ClassVar[bool]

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
    def is_warming_up(self) -> bool:
        """Whether the policy should act uniformly at random for now."""
        return False

    def fragment_length(self, num_workers: int) -> int:
        return self._policy.config["rollout_fragment_length"]

    def check_fits(self, observations: Layout) -> None:  # noqa: B027
        """Raises if rows with these observations cannot be kept."""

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
    added_columns = ()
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
        learn(rows)

    def data_shuffler(self) -> np.random.Generator:
        return self._policy.run_state.streams["recorded data"]

    def learn_from_data(self, rows: SampleBatch, learn: Learn) -> None:
        learn(rows)

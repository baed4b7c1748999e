"""All that a worker knows about a run, here or on another machine."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple


@dataclass(frozen=True)
class WorkerOptions:
    # An id, a function, a class or an instance: only `open_envs` looks inside.
    env: object
    env_config: Mapping[str, object]
    num_envs: int | None
    default_num_envs: int
    num_workers: int = 0
    restart_failed_envs: bool = False
    no_done_at_end: bool = False
    in_evaluation: bool = False
    # Whether `env` is the training env, whose normalising wrappers its copies then follow.
    is_training_env: bool = False
    # Whether to keep `infos` in the batches, because a callback here or on the driver sees them.
    shows_batches: bool = False


class Trial(NamedTuple):
    """One evaluation, or a worker's share of it.

    Attributes:
        seed: resets the first episode; the next gets `seed + 1`, and so on.
        records: whether recorders get the rows.
    """

    num_episodes: int
    explore: bool
    seed: int | None
    records: bool

    def part(self, start: int, stop: int) -> "Trial":
        seed = None if self.seed is None else self.seed + start
        return self._replace(num_episodes=min(stop, self.num_episodes) - start, seed=seed)


class RoundShape(NamedTuple):
    """`length` steps of every env, and then, if asked, on to the ends of their episodes.

    Attributes:
        most_steps: of all envs together, after which the round ends early.
        max_lag: the rounds by which sampling may run ahead of learning.
    """

    length: int
    complete_episodes: bool
    most_steps: float = math.inf
    max_lag: int = 0

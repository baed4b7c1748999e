"""`WorkerOptions`: all that a worker needs to know about a run, here or on another machine."""

from collections.abc import Mapping
from dataclasses import dataclass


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

"""`WorkerOptions`: all that a worker needs to know about a run, here or on another machine."""

from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True)
class WorkerOptions:
    env: Any
    env_config: dict[str, Any]
    num_envs: int | None
    default_num_envs: int
    num_workers: int = 0
    restart_failed_envs: bool = False
    no_done_at_end: bool = False
    in_evaluation: bool = False
    # Whether a callback, perhaps on the driver, looks at whole batches and so at their `infos`.
    shows_batches: bool = False

"""All that a worker knows about a run, here or on another machine."""

from collections.abc import Iterator, Mapping, MutableMapping
from dataclasses import dataclass
from typing import Any

from kerasrl_cb.sampling.protocols import PolicyHolder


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


class RunConfig(MutableMapping[str, Any]):
    """What hooks see as `config`: the model's settings as they are now, and the run's arguments."""

    def __init__(self, model: PolicyHolder, arguments: dict[str, object]) -> None:
        self._model, self._own = model, arguments

    def __getitem__(self, name: str) -> Any:
        return self._own[name] if name in self._own else self._model.config[name]

    def __setitem__(self, name: str, value: object) -> None:
        if name in self._model.config:
            self._model.config[name] = value
        self._own[name] = value

    def __delitem__(self, name: str) -> None:
        del self._own[name]

    def __iter__(self) -> Iterator[str]:
        return iter(dict.fromkeys([*self._model.config, *self._own]))

    def __len__(self) -> int:
        return sum(1 for _ in self)

    def __repr__(self) -> str:
        return repr(dict(self))

    def copy(self) -> dict[str, object]:
        return dict(self)

"""The arguments of `fit` and `Algorithm`, checked before anything is made."""

import dataclasses
from collections.abc import Mapping
from typing import Any

from kerasrl_cb.sampling.options import WorkerOptions
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.arguments import boolean, count, optional, positive_count

DEFAULT_STEPS_PER_EPOCH = 10_000
# What users of Keras, Stable-Baselines3 and keras-rl will try.
_HABITS = {
    "validation_split": "Split data with `rl.split_by_episode`, and pass `validation_data`.",
    "batch_size": "Give the policy a `minibatch_size`, or off-policy a `train_batch_size`.",
    **dict.fromkeys(("total_timesteps", "nb_steps"), "Pass `max_steps`."),
}


def _env_config(name: str, value: object) -> dict[str, object]:
    if not isinstance(value, Mapping | None):
        raise TypeError(f"`{name}` must be a dict. Received: {value!r}")
    return dict(value or {})


def _frequency(name: str, value: object) -> int | tuple[int, ...]:
    if isinstance(value, list | tuple | set | range):
        return tuple(positive_count(name, epoch) for epoch in value)
    return positive_count(name, value)


def _checked(default: object, check: arguments.Check) -> Any:
    return dataclasses.field(default=default, metadata={"check": check})


@dataclasses.dataclass(kw_only=True)
class RunSettings:
    """See `Policy.fit` for what each means."""

    epochs: int | None = _checked(None, optional(count))
    max_steps: int | None = _checked(None, optional(count))
    steps_per_epoch: int | None = _checked(None, optional(positive_count))
    num_envs: int | None = _checked(None, optional(positive_count))
    env_config: Mapping[str, object] = _checked(None, _env_config)
    validation_episodes: int = _checked(0, count)
    validation_env: object = None
    validation_data: object = None
    validation_freq: int | tuple[int, ...] = _checked(1, _frequency)
    validation_seed: int | None = _checked(None, optional(count))
    validation_explore: bool = _checked(False, boolean)
    initial_epoch: int = _checked(0, count)
    num_workers: int = _checked(0, count)
    worker_timeout_s: float = _checked(300.0, arguments.positive)
    restart_failed_envs: bool = _checked(False, boolean)
    no_done_at_end: bool = _checked(False, boolean)
    verbose: int = _checked("auto", arguments.one_of("auto", 0, 1, 2))

    def __post_init__(self) -> None:
        for field in dataclasses.fields(self):
            if check := field.metadata.get("check"):
                setattr(self, field.name, check(field.name, getattr(self, field.name)))
        if self.verbose == "auto":
            self.verbose = int(self.is_bounded)

    @property
    def is_bounded(self) -> bool:
        return self.epochs is not None or self.max_steps is not None

    @classmethod
    def from_keywords(cls, keywords: Mapping[str, Any]) -> "RunSettings":
        known = [field.name for field in dataclasses.fields(cls)]
        for name in keywords.keys() - set(known):
            advice = _HABITS.get(name) or arguments.suggestion(name, [*known, "callbacks"])
            raise TypeError(f"`{name}` is not an argument of training. {advice}")
        return cls(**keywords)

    def validates_after(self, epoch: int) -> bool:
        """`epoch` counts from 1."""
        frequency = self.validation_freq
        return epoch in frequency if isinstance(frequency, tuple) else epoch % frequency == 0

    def worker_options(
        self, env: object, default_num_envs: int, shows_batches: bool
    ) -> WorkerOptions:
        return WorkerOptions(
            env,
            self.env_config,
            self.num_envs,
            default_num_envs,
            self.num_workers,
            self.restart_failed_envs,
            self.no_done_at_end,
            shows_batches=shows_batches,
        )

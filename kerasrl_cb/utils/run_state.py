"""`RunState`: a policy's clocks and random streams."""

import dataclasses

from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.random import RandomStreams


@dataclasses.dataclass(slots=True)
class Clocks:
    timestep: int = 0
    agent_steps: int = 0
    episodes: int = 0
    iterations: int = 0
    seconds: float = 0
    recorded_rows: int = 0
    # The env steps that the updates on recorded data stand for. Target networks count them.
    offline_steps: int = 0
    last_target_update: int = 0
    # The fraction of an off-policy update that earlier rounds have earned.
    updates_owed: float = 0.0

    @property
    def progress(self) -> int:
        """What schedules follow: env steps, and recorded rows that were learned from."""
        return self.timestep + self.recorded_rows


class RunState:
    """None of this is a weight, so `restore_best_weights` does not rewind it.

    Attributes:
        has_seen_info_mask: whether the policy was trained with masks from `info`.
        spaces_are_guessed: whether they came from data, so that an env's may be wider.
        rate_share: the part of the learning rate that updates use, which PPO adapts.
        lineage: shared with the checkpoints that this object has written or resumed.
        is_replica: whether the policy is a copy on a remote worker.
    """

    def __init__(self, seed: int | None) -> None:
        self.clocks = Clocks()
        self.streams = RandomStreams(seed)
        self.has_seen_info_mask = False
        self.spaces_are_guessed = False
        self.rate_share = 1.0
        self.lineage: str | None = None
        self.is_replica = False

    def get_state(self) -> dict[str, object]:
        return {
            "counters": dataclasses.asdict(self.clocks),
            "streams": self.streams.get_state(),
            "needs_info_mask": self.has_seen_info_mask,
            "spaces_are_guessed": self.spaces_are_guessed,
            "rate_share": self.rate_share,
        }

    def set_state(self, state: Json) -> None:
        self.clocks = Clocks(**state["counters"])
        self.streams.set_state(state["streams"])
        self.has_seen_info_mask = state["needs_info_mask"]
        self.spaces_are_guessed = state["spaces_are_guessed"]
        self.rate_share = state.get("rate_share", 1.0)

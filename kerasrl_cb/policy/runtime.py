"""A policy's Python-side state, kept out of Keras's attribute tracking."""

from typing import TYPE_CHECKING, Any

from kerasrl_cb.utils.random import RandomStreams

if TYPE_CHECKING:
    # Parts and mixins call each other's methods, which exist only on the whole policy.
    PolicyPart: Any = object
else:
    PolicyPart = object

_COUNTERS = (
    *("timestep", "agent_steps", "episodes", "iterations", "seconds"),
    *("offline_steps", "last_target_update"),
)


class Runtime:
    """Counters and streams are not weights, so `restore_best_weights` does not rewind them."""

    def __init__(self, seed: int | None) -> None:
        self.counters: dict[str, Any] = dict.fromkeys(_COUNTERS, 0)
        self.streams = RandomStreams(seed)
        self.needs_info_mask = False
        # Spaces inferred from data may be narrower, or less bounded, than the env's.
        self.spaces_are_guessed = False
        # Compiled functions, by purpose. They are dropped when the model changes under them.
        self.compiled: dict[str, Any] = {}
        self.compiled_for: Any = None
        # The optimizer, and the ids of the variables that it was built for.
        self.optimized: Any = None
        self.is_trained = True
        # What each schedule last wrote, by its variable's name.
        self.scheduled: dict[str, float] = {}
        self.replay: Any = None
        # On a remote worker: what has come from the driver so far.
        self.has_followed = False
        self.followed_mapping: bytes | None = None
        self.generator: Any = None

    def get_state(self) -> dict[str, Any]:
        return {
            "counters": dict(self.counters),
            "streams": self.streams.get_state(),
            "needs_info_mask": self.needs_info_mask,
            "spaces_are_guessed": self.spaces_are_guessed,
        }

    def set_state(self, state: dict[str, Any]) -> None:
        self.counters.update(state["counters"])
        self.streams.set_state(state["streams"])
        self.needs_info_mask = state["needs_info_mask"]
        self.spaces_are_guessed = state["spaces_are_guessed"]

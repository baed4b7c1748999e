"""Exploration noise that keeps its value over several steps (after Dabney et al., 2021)."""

import numpy as np

LONGEST_HOLD = 100


class HeldNoise:
    """Repeats each slot's uniform draws, so that any distribution explores in longer strides.

    A draw lasts n steps or more with a chance of about 1/n. Each row's noise is still uniform,
    and no draw outlasts its episode.

    Attributes:
        share: of episodes in which draws are held.
    """

    def __init__(self, generator: np.random.Generator, num_slots: int) -> None:
        self.share = 0.0
        self._generator = generator
        self._noise = np.zeros((0, 0), np.float32)
        self._steps_left = np.zeros(num_slots)
        # An episode holds while its rank is below `share`, which may change as it runs.
        self._ranks = np.zeros(num_slots)

    def start_episodes(self, slots: np.ndarray) -> None:
        if (missing := int(slots.max(initial=0)) + 1 - len(self._ranks)) > 0:
            self._ranks = np.pad(self._ranks, (0, missing))
            self._steps_left = np.pad(self._steps_left, (0, missing))
        self._ranks[slots] = self._generator.random(len(slots))
        self._steps_left[slots] = 0

    def hold(self, fresh: np.ndarray, slots: np.ndarray | None = None) -> np.ndarray:
        """The noise for these slots' next actions, given a new draw for each."""
        if len(self._noise) < len(self._ranks):
            self._noise = np.resize(self._noise, (len(self._ranks), fresh.shape[1]))
        rows = slice(None) if slots is None else slots
        left = self._steps_left[rows] - 1
        is_due = (left < 1) | (self._ranks[rows] >= self.share)
        lengths = 1 / self._generator.uniform(1 / (LONGEST_HOLD + 1), 1, len(fresh))
        self._steps_left[rows] = np.where(is_due, lengths, left)
        self._noise[rows] = noise = np.where(is_due[:, None], fresh, self._noise[rows])
        return noise

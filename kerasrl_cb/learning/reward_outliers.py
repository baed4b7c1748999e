"""Keeping one faulty reward from swamping all the others in a squared error."""

from collections.abc import Sequence

import numpy as np

# A size is believed once this many rewards have come near it.
_WITNESSES = 3
# As multiples of the believed size: where outliers begin, and what they are learned as.
_OUTLIER, _REPLACEMENT = 3000.0, 30.0


class RewardOutliers:
    """Judges by `largest`: the greatest sizes of the rewards seen so far, in rising order."""

    def __init__(self, largest: Sequence[float] = (0.0,) * _WITNESSES) -> None:
        self.largest = list(largest)

    def observe(self, rewards: np.ndarray) -> None:
        # NumPy's overhead would be a noticeable part of a short off-policy round.
        if len(rewards) < 32 and max(map(abs, rewards.tolist()), default=0) <= self.largest[0]:
            return
        sizes = np.abs(rewards)
        if len(larger := sizes[sizes > self.largest[0]]):
            ranked = np.sort(np.append(larger[np.isfinite(larger)], self.largest))
            self.largest = ranked[-_WITNESSES:].tolist()

    def tamed(self, rewards: np.ndarray) -> np.ndarray:
        """`rewards` itself, unless it holds an outlier."""
        believed = next(filter(None, self.largest), 0.0)
        if self.largest[-1] <= _OUTLIER * believed:
            return rewards
        is_outlier = np.abs(rewards) > _OUTLIER * believed
        if not is_outlier.any():
            return rewards
        replacement = np.sign(rewards) * _REPLACEMENT * believed
        return np.where(is_outlier, replacement, rewards).astype(rewards.dtype)

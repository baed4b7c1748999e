"""`SequenceReplay`: replay for a policy with an LSTM (after Kapturowski et al., 2019)."""

from typing import Any

import numpy as np

from kerasrl_cb.data.replay import ReplayBuffer
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.utils.archive import Json


class SequenceReplay(ReplayBuffer):
    """Draws runs of `length` rows, each within one episode, and filled up with its last row.

    A run starts from the state that was stored with its first row. Its first quarter only brings
    that state up to date, unless the episode begins there. A sample has these further columns:

    - `sequence_mask`: 1 for the rows to learn from.
    - `trajectory_starts`: true in each run's first row.
    - `window_steps`: how many rows later a row's `new_obs` arose. No window leaves its run.
    """

    _always_links = True

    def __init__(self, *arguments: Any, length: int, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.length = length
        self._predecessors = np.zeros(self.capacity, np.int64)

    def add(self, batch: SampleBatch, *, as_single_steps: bool = False) -> None:
        """Recorded rows are joined up too, since memory needs their order."""
        kept = {name: c for name, c in batch.items() if not name.startswith("state_out_")}
        kept.setdefault("is_single_step", np.full(len(kept["rewards"]), as_single_steps))
        super().add(SampleBatch(kept))

    def _join(self, rows: np.ndarray | int, successors: np.ndarray | int) -> None:
        super()._join(rows, successors)
        is_real = np.asarray(successors) >= 0
        self._predecessors[np.asarray(successors)[is_real]] = np.asarray(rows)[is_real]

    def _sample(self, count: int) -> SampleBatch:
        length, burn_in = self.length, self.length // 4
        firsts = anchors = self._draw(max(count // length, 1))
        # The drawn row may lie anywhere in the part that is learned from.
        leads = self.generator.integers(length - burn_in, size=len(anchors))
        taken = np.zeros_like(leads)
        for _ in range(length - 1):
            earlier = self._predecessors[firsts]
            # A predecessor that has been overwritten no longer leads here.
            moves = (taken < leads + burn_in) & (self._successors[earlier] == firsts)
            firsts, taken = np.where(moves, earlier, firsts), taken + moves
        runs, is_real = self._onward(firsts, length)
        places = np.arange(length)
        is_counted = is_real & (places >= (taken - leads)[:, None])

        rewards = self._stores["rewards"].rows[runs].astype(float)
        steps = np.clip(is_real.sum(axis=1)[:, None] - 1 - places, 0, self.n_step - 1)
        steps[self._stores["is_single_step"].rows[runs]] = 0
        sums = rewards.copy()
        for ahead in range(1, min(self.n_step, length)):
            later = self.gamma**ahead * rewards[:, ahead:]
            sums[:, :-ahead] += np.where(steps[:, :-ahead] >= ahead, later, 0.0)
        extra = {
            "rewards": sums.astype(np.float32).ravel(),
            "discounts": (self.gamma ** (steps + 1.0)).astype(np.float32).ravel(),
            "sequence_mask": is_counted.astype(np.float32).ravel(),
            "trajectory_starts": np.tile(places == 0, len(runs)),
            "window_steps": steps.astype(np.int32).ravel(),
        }
        if by_anchor := self._prioritized_columns(anchors):
            extra |= {"weights": by_anchor["weights"].repeat(length), "batch_indexes": runs.ravel()}
        lasts = np.take_along_axis(runs, places + steps, axis=1)
        return self._assemble(runs.ravel(), lasts.ravel(), extra)

    def set_state(self, state: Json) -> None:
        super().set_state(state)
        self._join(np.arange(len(self)), self._successors[: len(self)])

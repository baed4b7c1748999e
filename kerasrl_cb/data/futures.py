"""`Futures`: for any row of replay, a later row of the same episode, in constant time."""

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch

# An episode that has run this long is listed in parts, since it may never end.
_LONGEST_PART = 10_000


class Futures:
    """Lists each finished episode's rows side by side, though replay holds them in pieces."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        # Twice the capacity outlasts any row that is still in replay.
        self._listed = np.zeros(2 * capacity, np.int64)
        self._num_listed = 0
        # By row: its place in the list, and how many rows its episode has from there; 0 if open.
        self._places, self._remaining = np.zeros((2, capacity), np.int64)
        # By (episode, agent, next t): the spans of an open episode, counted from the first row.
        self._open: dict[tuple[int, ...], list[range]] = {}

    def add(self, batch: SampleBatch, first: int) -> None:
        """`first` counts the rows that came before these."""
        oldest = first + batch.count - self._capacity
        self._remaining[np.arange(first, first + batch.count) % self._capacity] = 0
        dones, times, start = batch["dones"], batch["t"], 0
        ids = [batch[name] for name in ("eps_id", "agent_index") if name in batch]
        for last in batch.trajectory_ends().nonzero()[0].tolist():
            own, t = [column.item(start) for column in ids], times.item(start)
            spans = self._open.pop((*own, t), [])
            spans.append(range(first + start, first + last + 1))
            following, start = t + len(spans[-1]), last + 1
            if dones[last] or following // _LONGEST_PART > t // _LONGEST_PART:
                self._list(spans, oldest)
            else:
                self._open[(*own, following)] = spans
        while self._open and self._open[key := next(iter(self._open))][-1].stop <= oldest:
            del self._open[key]

    def _list(self, spans: list[range], oldest: int) -> None:
        numbers = np.concatenate([np.arange(span.start, span.stop) for span in spans])
        rows = numbers[numbers >= oldest] % self._capacity
        places = np.arange(self._num_listed, self._num_listed + len(rows))
        self._listed[places % len(self._listed)] = rows
        self._places[rows], self._remaining[rows] = places, np.arange(len(rows), 0, -1)
        self._num_listed += len(rows)

    def are_known(self, rows: np.ndarray) -> np.ndarray:
        return self._remaining[rows] > 0

    def draw(self, rows: np.ndarray, generator: np.random.Generator) -> np.ndarray:
        """For each known row, itself or a later one of its episode, all equally likely."""
        ahead = (generator.random(len(rows)) * self._remaining[rows]).astype(np.int64)
        return self._listed[(self._places[rows] + ahead) % len(self._listed)]

"""Which rows go into which update."""

import numpy as np


def plan_minibatches(
    count: int,
    size: int,
    passes: int,
    generator: np.random.Generator | None,
    sequence_length: int = 1,
) -> np.ndarray:
    """An [updates, size] matrix of row numbers in which each pass holds every row once.

    Rows are shared out evenly, so that no update rests on a few leftovers. Gaps are filled with
    real rows, written as `~row` to mark them as padding. Runs of `sequence_length` rows stay
    together. Without a generator, the order is kept.
    """
    runs = -(-count // sequence_length)
    width = size // sequence_length
    updates = -(-runs // width)
    order = np.tile(np.arange(runs, dtype=np.int32), (passes, 1))
    if generator is not None and updates > 1:
        generator.permuted(order, axis=1, out=order)
    if count == updates * size and sequence_length == 1:
        return order.reshape(-1, size)
    position = np.arange(width) * updates + np.arange(updates)[:, None]
    plan = order[:, position % runs].reshape(-1, width)
    padding = np.tile(position >= runs, (passes, 1))
    if sequence_length > 1:
        plan = (plan[..., None] * sequence_length + np.arange(sequence_length)).reshape(-1, size)
        padding = np.repeat(padding, sequence_length, axis=1) | (plan >= count)
        plan = np.minimum(plan, count - 1)
    return np.where(padding, ~plan, plan).astype(np.int32, copy=False)


def power_of_two_above(count: int) -> int:
    return 1 << (count - 1).bit_length()


def pad_rows(array: np.ndarray, count: int) -> np.ndarray:
    if len(array) == count:
        return array
    padded = np.zeros((count, *array.shape[1:]), array.dtype)
    padded[: len(array)] = array
    return padded

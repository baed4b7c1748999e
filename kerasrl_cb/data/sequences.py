"""A recurrent policy's batch as padded sequences, for users' own training loops."""

import numpy as np
import tensorflow as tf

from kerasrl_cb.data.sample_batch import SampleBatch, Seed, is_numeric, minibatch_dataset
from kerasrl_cb.utils.trees import Tree, tree_map, tree_rows


def sequence_dataset(
    batch: SampleBatch,
    length: int,
    time_major: bool,
    batch_size: int | None,
    shuffle: bool,
    seed: Seed,
) -> tf.data.Dataset:
    """Columns as [batch, time, ...] or [time, batch, ...]; a state and a length per sequence."""
    lengths = batch["seq_lens"]
    mask = np.arange(length) < lengths[:, None]

    def padded(rows: np.ndarray) -> np.ndarray:
        sequences = np.zeros((*mask.shape, *rows.shape[1:]), rows.dtype)
        sequences[mask] = rows
        return sequences

    columns = {name: column for name, column in batch.row_columns().items() if is_numeric(column)}
    states = {name: columns.pop(name) for name in list(columns) if name.startswith("state_in_")}
    steps = {**tree_map(padded, columns), "mask": mask.astype(np.float32)}
    whole = {**tree_rows(states, np.cumsum(lengths) - lengths), "seq_lens": lengths}
    dataset = minibatch_dataset({"steps": steps, "whole": whole}, batch_size, shuffle, seed)

    @tf.autograph.experimental.do_not_convert
    def arrange(parts: dict[str, Tree]) -> dict[str, Tree]:
        swap = tf.experimental.numpy.swapaxes
        steps = tree_map(lambda x: swap(x, 0, 1), parts["steps"]) if time_major else parts["steps"]
        return {**steps, **parts["whole"]}

    return dataset.map(arrange)

"""`split_by_episode`: data for training and for validation, with no episode in both."""

import numpy as np

from kerasrl_cb.data.offline import EpisodeSelection, RecordedData
from kerasrl_cb.data.sample_batch import SampleBatch, Seed
from kerasrl_cb.utils import arguments


def split_by_episode(
    data: object, validation_share: float = 0.2, seed: Seed = 0
) -> tuple[object, object]:
    """Two parts of anything that `fit` takes as data. Data that streams still streams.

    Rows of one episode are much alike, so a split by rows would flatter the policy.

    Args:
        validation_share: of the episodes, in the second part. Each part gets at least one.
    """
    share = arguments.number(0, 1, above_low=True)("validation_share", validation_share)
    recorded = RecordedData(data, None)
    if recorded.is_endless:
        raise ValueError("An endless dataset cannot be split. Split it before it repeats.")
    if (
        (rows := recorded.rows) is not None
        and "eps_id" not in rows
        and {"dones", "terminateds"} & rows.keys()
    ):
        rows = rows.copy(shallow=True)
        rows["eps_id"] = np.cumsum(np.append(0, rows.trajectory_ends()[:-1]))
    ids = np.zeros(0, np.int64)
    for window in recorded.windows(None) if rows is None else [rows]:
        if "eps_id" not in window:
            raise ValueError("To be split by episode, the data needs the column `eps_id`.")
        ids = np.union1d(ids, window["eps_id"])
    if len(ids) < 2:
        raise ValueError("The data has one episode, and a split needs two.")
    held_out = min(max(round(share * len(ids)), 1), len(ids) - 1)
    second, first = np.split(np.random.default_rng(seed).permutation(ids), [held_out])

    def part(own: np.ndarray) -> SampleBatch | EpisodeSelection:
        return (
            EpisodeSelection(data, own)
            if rows is None
            else rows.select(np.isin(rows["eps_id"], own))
        )

    return part(first), part(second)

"""Evaluation on recorded data: the loss, and importance-sampling estimates of the return."""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from kerasrl_cb.data.offline import RecordedData
from kerasrl_cb.data.sample_batch import SampleBatch, positions_within
from kerasrl_cb.sampling.worker_set import WorkerSet
from kerasrl_cb.training.protocols import TrainedPolicy
from kerasrl_cb.training.recorded_rows import in_policy_terms
from kerasrl_cb.utils.trees import tree_leaves

_BYTES_PER_PART = 4_000_000
_ROWS_PER_PART = 8192


class _Score(NamedTuple):
    rows: int
    loss: float
    # By (episode, agent): rows seen, rows in all if the last was seen, log-ratio, return.
    episodes: dict[tuple[int, ...], np.ndarray]


def _score(policy: TrainedPolicy, rows: SampleBatch) -> _Score:
    batch = in_policy_terms(policy, rows)
    scores = policy.learner.score(batch)
    loss, log_probs = float(np.mean(scores["loss"])), scores["logp"]
    if not {"action_logp", "rewards", "eps_id"} <= batch.keys():
        return _Score(batch.count, loss, {})
    ids = np.stack([batch["eps_id"], batch.get("agent_index", 0 * batch["eps_id"])], axis=1)
    keys, episode = np.unique(ids, axis=0, return_inverse=True)
    terms = (
        np.ones(batch.count),
        batch["dones"] * (batch["t"] + 1),
        log_probs.astype(float) - batch["action_logp"],
        policy.config["gamma"] ** batch["t"] * batch["rewards"],
    )
    sums = np.stack([np.bincount(episode.ravel(), term) for term in terms], axis=1)
    return _Score(batch.count, loss, dict(zip(map(tuple, keys.tolist()), sums, strict=True)))


def _numbered(windows: Iterator[SampleBatch]) -> Iterator[SampleBatch]:
    """Data without `eps_id` or `t` is taken to be whole episodes in order."""
    episodes = steps = 0
    for window in windows:
        window = window.copy(shallow=True)
        if "action_logp" in window and {"dones", "terminateds"} & window.keys():
            ends = np.append(window.trajectory_ends()[:-1], True)
            lengths = np.diff(np.flatnonzero(ends), prepend=-1)
            number, times = np.repeat(np.arange(len(lengths)), lengths), positions_within(lengths)
            times[number == 0] += steps
            window.update({"eps_id": episodes + number, "t": times} | dict(window))
            is_open = not window["dones"][-1]
            episodes, steps = episodes + len(lengths) - is_open, is_open * (times[-1] + 1)
        elif "action_logp" in window:
            del window["action_logp"]
        yield window


def _parts(data: RecordedData) -> Iterator[SampleBatch]:
    for window in _numbered(data.windows(None)):
        row_bytes = sum(leaf.nbytes for leaf in tree_leaves(window["obs"])) / window.count
        size = int(np.clip(_BYTES_PER_PART / row_bytes, 1, _ROWS_PER_PART))
        for start in range(0, window.count, size):
            yield window[start : start + size]


def evaluate_on_data(data: RecordedData, workers: WorkerSet) -> dict[str, Any]:
    """Estimates need `action_logp`, and rest on the episodes that the data holds in full."""
    if data.is_endless:
        raise ValueError("An endless dataset cannot be evaluated. Use `dataset.take(n)`.")
    rows, loss = 0, 0.0
    episodes: dict[tuple[int, ...], np.ndarray] = {}
    for score in workers.map_over_model(_score, _parts(data)):
        rows, loss = rows + score.rows, loss + score.rows * score.loss
        for key, sums in score.episodes.items():
            episodes[key] = episodes.get(key, 0.0) + sums
    figures = {"loss": loss / rows}
    whole = np.array([sums[2:] for sums in episodes.values() if sums[0] == sums[1]])
    if len(whole):
        log_ratios, returns = whole.T
        with np.errstate(over="ignore", invalid="ignore"):
            relative = np.exp(log_ratios - log_ratios.max())
            figures["importance_sampling"] = float(np.mean(np.exp(log_ratios) * returns))
            figures["weighted_importance_sampling"] = float(relative @ returns / relative.sum())
        figures["behavior_return"] = float(returns.mean())
    return figures

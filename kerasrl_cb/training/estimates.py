"""Evaluation on recorded data: the loss, and importance-sampling estimates of the return."""

import math
import warnings
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from kerasrl_cb.data.offline import RecordedData
from kerasrl_cb.data.sample_batch import SampleBatch, numbered_runs
from kerasrl_cb.sampling.worker_set import WorkerSet
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.training.protocols import TrainedPolicy
from kerasrl_cb.training.recorded_rows import in_policy_terms
from kerasrl_cb.utils.trees import Tree, tree_leaves

_BYTES_PER_PART = 4_000_000
_ROWS_PER_PART = 8192
# Estimates need this many episodes' worth of weight, or a quarter of all if that is fewer.
_MIN_EFFECTIVE_EPISODES = 10
# The share of the policy's episodes that may hold an action which the data could not have.
_MAX_UNSEEN_SHARE = 0.02


class _Sums(NamedTuple):
    """Over some rows, or per episode.

    Attributes:
        never_taken: the policy's chance of another action, where the recorded one was certain.
        policy_clips: how often the policy's own sample is at or past a bound.
        data_is_past: how often the recorded sample is past one.
        data_is_inexact: how often the recorded action was clipped or rounded, and its sample lost.
    """

    log_ratio: np.ndarray
    discounted_reward: np.ndarray
    never_taken: np.ndarray
    policy_clips: np.ndarray
    data_is_past: np.ndarray
    data_is_inexact: np.ndarray


class _Piece(NamedTuple):
    """Rows of one agent's episode that follow each other in the data."""

    ids: tuple[int, int]
    start: int
    stop: int
    is_last: bool
    sums: np.ndarray


class _Score(NamedTuple):
    rows: int
    loss: float
    pieces: list[_Piece]


def _reach(layout: Layout, actions: Tree, count: int) -> np.ndarray:
    """Each row's largest bounded continuous action, where the bounds are ±1."""
    reach = np.zeros(count)
    for leaf, values in zip(layout.leaves, tree_leaves(actions), strict=True):
        if leaf.is_box:
            reach = np.maximum(
                reach, (np.abs(values) * leaf.bounded).reshape(count, -1).max(axis=1)
            )
    return reach


def _terms(policy: TrainedPolicy, batch: SampleBatch, scores: Tree) -> _Sums:
    layout, count, log_probs = policy.action_layout, batch.count, scores["logp"].astype(float)
    recorded = batch.get("unclipped_actions", batch["actions"])
    reach = _reach(layout, recorded, count)
    is_rounded = np.zeros(count, bool)
    triples = (layout.leaves, tree_leaves(recorded), tree_leaves(batch["env_actions"]))
    for leaf, sampled, taken in zip(*triples, strict=True):
        if leaf.is_box and leaf.dtype.kind != "f":
            is_rounded |= (sampled == leaf.to_sample(taken)).reshape(count, -1).all(axis=1)
    is_continuous = any(leaf.is_box for leaf in layout.leaves)
    chance_of_another = 1.0 if is_continuous else -np.expm1(np.minimum(log_probs, 0.0))
    return _Sums(
        log_probs - batch["action_logp"],
        policy.config["gamma"] ** batch["t"] * batch["rewards"],
        (batch["action_logp"] == 0) * chance_of_another,
        _reach(layout, scores["sample"], count) >= 1,
        reach > 1,
        (reach == 1) | is_rounded,
    )


def _score(policy: TrainedPolicy, rows: SampleBatch) -> _Score:
    batch = in_policy_terms(policy, rows, keeps_samples=True)
    scores = policy.learner.score(batch)
    loss = float(np.mean(scores["loss"]))
    if not {"action_logp", "rewards", "eps_id"} <= batch.keys():
        return _Score(batch.count, loss, [])
    lasts = np.flatnonzero(batch.trajectory_ends())
    firsts = np.append(0, lasts[:-1] + 1)
    sums = np.add.reduceat(np.stack(_terms(policy, batch, scores), axis=1), firsts)
    agents = batch.get("agent_index", 0 * batch["eps_id"])
    ids = zip(batch["eps_id"][firsts].tolist(), agents[firsts].tolist(), strict=True)
    spans = batch["t"][firsts], batch["t"][lasts] + 1, batch["dones"][lasts]
    pieces = map(_Piece, ids, *(column.tolist() for column in spans), sums, strict=True)
    return _Score(batch.count, loss, list(pieces))


def _whole_episodes(pieces: list[_Piece]) -> list[np.ndarray]:
    """Joins pieces by their steps, since a seeded script that runs twice repeats its ids."""
    whole = []
    waiting: dict[tuple[object, int], list[tuple[int, np.ndarray]]] = defaultdict(list)
    for place, piece in sorted(enumerate(pieces), key=lambda pair: pair[1].start):
        sums = piece.sums
        if piece.start:
            if not (earlier := waiting[piece.ids, piece.start]):
                continue
            # The nearest one before it in the data is of the same run.
            nearest = min(range(len(earlier)), key=lambda i: (place - earlier[i][0]) % len(pieces))
            sums = sums + earlier.pop(nearest)[1]
        if piece.is_last:
            whole.append(sums)
        else:
            waiting[piece.ids, piece.stop].append((place, sums))
    return whole


def _why_no_estimate(episodes: _Sums, effective_size: float) -> str | None:
    def share(per_episode: np.ndarray) -> float:
        return float(np.minimum(per_episode, 1.0).mean())

    count = len(episodes.log_ratio)
    if share(episodes.never_taken) > _MAX_UNSEEN_SHARE:
        return (
            "the recorded actions were certain, so the data says nothing of the others that this "
            "policy would try. Record with explore=True."
        )
    if share(episodes.data_is_inexact) > _MAX_UNSEEN_SHARE:
        return (
            "recorded actions were clipped or rounded, so `action_logp` is not their probability."
        )
    if share(episodes.policy_clips) > _MAX_UNSEEN_SHARE and not episodes.data_is_past.any():
        return (
            "this policy's actions are often clipped to their bounds, and the recorded policy's "
            "never were, so the data cannot weigh them."
        )
    if not effective_size >= min(_MIN_EFFECTIVE_EPISODES, count / 4):
        return (
            f"their weight rests on {effective_size:.1f} of {count} episodes. Record more, or with "
            "a policy that is closer to this one."
        )
    return None


def _estimates(episodes: _Sums) -> dict[str, float]:
    log_ratios, returns = episodes.log_ratio, episodes.discounted_reward
    with np.errstate(over="ignore", invalid="ignore"):
        relative = np.exp(log_ratios - log_ratios.max())
        estimates = {
            "importance_sampling": float(np.mean(np.exp(log_ratios) * returns)),
            "weighted_importance_sampling": float(relative @ returns / relative.sum()),
        }
    effective_size = float(relative.sum() ** 2 / (relative @ relative))
    if reason := _why_no_estimate(episodes, effective_size):
        warnings.warn(f"The importance-sampling estimates are NaN: {reason}", stacklevel=2)
        estimates = dict.fromkeys(estimates, math.nan)
    return estimates | {
        "effective_sample_size": effective_size,
        "behavior_return": float(returns.mean()),
    }


def _numbered(windows: Iterator[SampleBatch]) -> Iterator[SampleBatch]:
    """Data without `eps_id` or `t` is taken to be whole episodes in order."""
    episodes = steps = 0
    for window in windows:
        window = window.copy(shallow=True)
        if "action_logp" in window and {"dones", "terminateds"} & window.keys():
            number, times = numbered_runs(np.append(window.trajectory_ends()[:-1], True))
            times[number == 0] += steps
            window.update({"eps_id": episodes + number, "t": times} | dict(window))
            is_open = not window["dones"][-1]
            episodes, steps = episodes + number[-1] + 1 - is_open, is_open * (times[-1] + 1)
        elif "action_logp" in window:
            del window["action_logp"]
        yield window


def _parts(data: RecordedData, has_memory: bool) -> Iterator[SampleBatch]:
    for window in _numbered(data.windows(None)):
        row_bytes = sum(leaf.nbytes for leaf in tree_leaves(window["obs"])) / window.count
        size = int(np.clip(_BYTES_PER_PART / row_bytes, 1, _ROWS_PER_PART))
        # A cut would start an episode's memory anew.
        size = window.count if has_memory else size
        for start in range(0, window.count, size):
            yield window[start : start + size]


def evaluate_on_data(data: RecordedData, workers: WorkerSet) -> dict[str, float]:
    """Estimates need `action_logp`, and rest on the episodes that the data holds in full."""
    if data.is_endless:
        raise ValueError("An endless dataset cannot be evaluated. Use `dataset.take(n)`.")
    rows, loss, has_memory = 0, 0.0, bool(workers.local_worker().get_policy().builder.num_states)
    pieces: list[_Piece] = []
    for score in workers.map_over_model(_score, _parts(data, has_memory)):
        rows, loss = rows + score.rows, loss + score.rows * score.loss
        pieces += score.pieces
    whole = _whole_episodes(pieces)
    return {"loss": loss / rows} | (_estimates(_Sums(*np.transpose(whole))) if whole else {})

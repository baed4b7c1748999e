"""Recorded data of every accepted kind, as a stream of `SampleBatch`es."""

import dataclasses
import os
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.data.frames import is_frame
from kerasrl_cb.data.recordings import Recording
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.data.table import Table
from kerasrl_cb.spaces.layout import MASK_KEY, Layout
from kerasrl_cb.spaces.masks import flat_mask
from kerasrl_cb.spaces.scaled_box import ScaledBox
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_map, tree_rows

Generator = np.random.Generator | None
# Small elements are joined up to either limit, which is also the reach of shuffling.
_WINDOW_ROWS, _WINDOW_BYTES = 65_536, 256_000_000
_ROWS_PER_FETCH = 1024


def _is_minari(data: object) -> bool:
    return hasattr(data, "iterate_episodes")


@dataclasses.dataclass(frozen=True, eq=False)
class EpisodeSelection:
    """Some episodes of data that streams."""

    data: object
    ids: np.ndarray


def is_recorded_data(data: object) -> bool:
    kinds = (tf.data.Dataset, Mapping, tuple, list, np.ndarray, os.PathLike, EpisodeSelection)
    if is_frame(data):
        raise TypeError("Say what the frame's columns are: `rl.load_table(frame, ...)`.")
    return isinstance(data, kinds) or _is_minari(data)


def _as_columns(element: object) -> Mapping[str, Tree]:
    if isinstance(element, tuple | list) and element and isinstance(element[0], SampleBatch):
        raise TypeError("Join the batches with `rl.SampleBatch.concat_samples`.")
    if isinstance(element, tuple | list) and len(element) == 2:
        return {"obs": element[0], "actions": element[1]}
    if not isinstance(element, Mapping):
        raise TypeError(
            "Recorded data must be a dict of columns or a pair (observations, actions), or a "
            f"dataset of either. Received: {type(element).__name__}"
        )
    for name in ("obs", "actions"):
        if name not in element:
            raise ValueError(f"The data has no column `{name}`. It has: {', '.join(element)}.")
    return element


def _minari_masks(infos: Tree, actions: Layout, count: int) -> dict[str, np.ndarray]:
    """Minari keeps an info per observation: one more than there are steps."""
    if not isinstance(infos, Mapping) or MASK_KEY not in infos:
        return {}
    masks = flat_mask(infos[MASK_KEY], actions)
    if len(masks) != count + 1:
        raise ValueError(
            f"An episode of {count} steps has {len(masks)} masks in `infos`. It needs one for "
            "each observation, the first and the last included."
        )
    return {MASK_KEY: masks[:-1], f"new_{MASK_KEY}": masks[1:]}


def _minari_batches(dataset: Any, generator: Generator) -> Iterator[SampleBatch]:
    order, actions = dataset.episode_indices, Layout(dataset.action_space, "action")
    for episode in dataset.iterate_episodes(
        order if generator is None else generator.permutation(order)
    ):
        steps = np.arange(len(episode.rewards))
        yield SampleBatch(
            _minari_masks(episode.infos, actions, len(steps)),
            obs=tree_rows(episode.observations, slice(-1)),
            new_obs=tree_rows(episode.observations, slice(1, None)),
            actions=episode.actions,
            rewards=episode.rewards,
            terminateds=episode.terminations,
            truncateds=episode.truncations,
            t=steps,
            eps_id=np.full_like(steps, episode.id),
        )


def _is_batched(columns: Mapping[str, Any], known: tuple[spaces.Space | None, ...] | None) -> bool:
    """Whether a dataset's element is many rows, judged by its shapes."""
    for name in ("rewards", "t"):
        if name in columns:
            return len(columns[name].shape) > 0
    observed, acted = (tree_leaves(columns[name])[0] for name in ("obs", "actions"))
    if known and known[0] is not None:
        return len(observed.shape) > len(Layout(known[0], "observation").leaves[0].shape)
    if not len(observed.shape) or not len(acted.shape) or observed.shape[0] != acted.shape[0]:
        return False
    if observed.shape[0] is None or len(observed.shape) > 1:
        return True
    raise ValueError(
        "It is unclear whether the dataset's elements are rows or batches. Give the policy its "
        "`observation_space` and `action_space`."
    )


def _inferred_spaces(batches: Iterable[SampleBatch]) -> tuple[spaces.Space, spaces.Space]:
    """Integers are choices among those seen, from 0 at the latest; floats are unbounded.

    Continuous actions are scaled by the range that was seen.
    """
    extremes: list[Any] = []
    for batch in batches:
        pair = (batch["obs"], batch["actions"])
        extremes.append(tree_map(lambda x: np.stack([x.min(axis=0), x.max(axis=0)]), pair))
        extremes = [tree_map(lambda *parts: np.concatenate(parts), *extremes)]

    def space_of(seen: Tree, is_action: bool) -> spaces.Space:
        if isinstance(seen, dict):
            return spaces.Dict({key: space_of(item, is_action) for key, item in seen.items()})
        if isinstance(seen, tuple):
            return spaces.Tuple([space_of(item, is_action) for item in seen])
        shape = seen.shape[1:]
        if seen.dtype.kind != "f" and (is_action or not shape):
            start = np.minimum(seen.min(axis=0).astype(int), 0)
            sizes = seen.max(axis=0).astype(int) - start + 1
            return (
                spaces.MultiDiscrete(sizes, start=start)
                if shape
                else spaces.Discrete(sizes, start=start)
            )
        if is_action:
            low, high = seen.min(axis=0).astype(float), seen.max(axis=0).astype(float)
            radius = np.where(high > low, (high - low) / 2, np.maximum(np.abs(high), 1.0))
            return ScaledBox((high + low) / 2, radius)
        if seen.dtype == np.uint8:
            return spaces.Box(0, 255, shape, np.uint8)
        return spaces.Box(-np.inf, np.inf, shape, np.float32)

    return space_of(extremes[0][0], False), space_of(extremes[0][1], True)


class RecordedData:
    """Rows to read any number of times.

    Args:
        data: arrays, a dataset, a recorder's folder or a Minari dataset.
        known_spaces: the policy's spaces, as far as it has any yet.

    Attributes:
        rows: all of them, if they are in memory.
    """

    def __init__(self, data: Any, known_spaces: tuple[spaces.Space | None, ...] | None) -> None:
        self.spaces: tuple[spaces.Space, ...] | None = None
        self.is_endless = False
        self.count: int | None = None
        self.rows: SampleBatch | None = None
        self._read: Callable[[Generator], Iterable[SampleBatch]]
        recording = (
            Recording(Path(data))
            if isinstance(data, str | os.PathLike)
            else getattr(data, "recording", None)
        )
        if recording is not None:
            self._read, self.spaces = recording.batches, recording.spaces
        elif isinstance(data, EpisodeSelection):
            whole = RecordedData(data.data, known_spaces)
            self.spaces = whole.spaces
            self._read = lambda generator: (
                rows.select(np.isin(rows["eps_id"], data.ids)) for rows in whole._read(generator)
            )
        elif _is_minari(data):
            self._read = lambda generator: _minari_batches(data, generator)
            self.spaces = (data.observation_space, data.action_space)
        elif isinstance(data, tf.data.Dataset):
            self.is_endless = bool(data.cardinality() == tf.data.INFINITE_CARDINALITY)
            batched = _is_batched(_as_columns(data.element_spec), known_spaces)
            dataset = data if batched else data.batch(_ROWS_PER_FETCH)
            self._read = lambda _: (
                SampleBatch(_as_columns(e)) for e in dataset.as_numpy_iterator()
            )
        else:
            batch = self.rows = SampleBatch(_as_columns(data))
            if isinstance(data, Table):
                batch = self.rows = data.in_spaces(*(known_spaces or (None, None)))
                self.spaces = batch.spaces
            self._read, self.count = lambda _: [batch], batch.count

    def infer_spaces(self) -> tuple[spaces.Space, spaces.Space]:
        if self.is_endless:
            raise ValueError("With an endless dataset, give the policy its two spaces.")
        return _inferred_spaces(self.windows(None))

    def windows(self, generator: Generator) -> Iterator[SampleBatch]:
        """One pass, in pieces of bounded size. A generator shuffles files or episodes."""
        held: list[SampleBatch] = []
        rows = size = total = 0
        for batch in self._read(generator):
            held.append(batch)
            rows, total = rows + batch.count, total + batch.count
            size += sum(leaf.nbytes for leaf in tree_leaves(batch))
            if rows >= _WINDOW_ROWS or size >= _WINDOW_BYTES:
                yield held[0] if len(held) == 1 else SampleBatch.concat_samples(held)
                held, rows, size = [], 0, 0
        if not total:
            raise ValueError("The data has no rows.")
        self.count = total
        if rows:
            yield SampleBatch.concat_samples(held)

"""Recorded samples: a folder of NumPy `.npz` files, with one array per column."""

import json
import time
import uuid
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf

from kerasrl_cb.data.sample_batch import SampleBatch, is_numeric
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.masks import from_sorted_order
from kerasrl_cb.spaces.serialization import space_from_json, space_to_json
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import FORMAT_VERSION, check_format_version, reading_arrays
from kerasrl_cb.utils.files import PathLike, as_file_name, replacing
from kerasrl_cb.utils.trees import Tree, tree_items, tree_leaves, tree_like, tree_map

_PATTERN = "samples-*.npz"
_METADATA = "metadata.json"


def _array_names(columns: dict[str, Tree]) -> list[str]:
    return ["/".join(as_file_name(str(key)) for key in path) for path, _ in tree_items(columns)]


def _shape_to_json(tree: Tree) -> Any:
    if isinstance(tree, dict):
        return {"dict": [[key, _shape_to_json(item)] for key, item in tree.items()]}
    return [_shape_to_json(item) for item in tree] if isinstance(tree, tuple) else None


def _shape_from_json(data: Any) -> Tree:
    if isinstance(data, dict):
        return {key: _shape_from_json(item) for key, item in data["dict"]}
    return None if data is None else tuple(map(_shape_from_json, data))


def write_samples(
    directory: Path, batch: SampleBatch, observations: Layout, actions: Layout
) -> None:
    """Adds one file. In a recording, `actions` is what the env received."""
    columns = {name: column for name, column in batch.row_columns().items() if is_numeric(column)}
    sampled = columns["actions"]
    columns["actions"] = columns.pop("env_actions")
    if any(leaf.is_box for leaf in actions.leaves):
        columns["sampled_actions"] = sampled
    metadata = {
        "format_version": FORMAT_VERSION,
        "observation_space": space_to_json(observations.space),
        "action_space": space_to_json(actions.space),
        "columns": _shape_to_json(columns),
    }
    arrays = dict(zip(_array_names(columns), tree_leaves(columns), strict=True))
    arrays[_METADATA] = np.array(json.dumps(metadata))
    # Names sort by time, and never clash between workers or runs.
    path = directory / _PATTERN.replace("*", f"{time.time_ns():020}-{uuid.uuid4().hex[:8]}")
    with (
        replacing(path) as draft,
        zipfile.ZipFile(draft, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
    ):
        for name, array in arrays.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.lib.format.write_array(member, array, allow_pickle=False)


class Recording:
    """The files of one folder, read one at a time."""

    def __init__(self, directory: Path) -> None:
        self.paths = sorted(directory.glob(_PATTERN))
        if not self.paths:
            inner = sorted({path.parent.name for path in directory.glob(f"*/{_PATTERN}")})
            advice = f" Pass `policy_id=` as one of {inner}." if inner else ""
            raise FileNotFoundError(f"There are no recorded samples in {directory}.{advice}")
        metadata = [self._read(path, with_rows=False)[0] for path in self.paths]
        names = ("observation_space", "action_space")
        for path, own in zip(self.paths, metadata, strict=True):
            if any(own[name] != metadata[0][name] for name in names):
                raise ValueError(f"{path} was recorded with other spaces than {self.paths[0]}.")
        self.spaces = tuple(space_from_json(metadata[0][name]) for name in names)
        self._shared = set.intersection(*(set(_shape_from_json(m["columns"])) for m in metadata))

    @staticmethod
    def _read(path: Path, *, with_rows: bool) -> tuple[dict[str, Any], dict[str, Tree]]:
        with reading_arrays(path) as read:
            metadata = json.loads(read(_METADATA).item())
            check_format_version(metadata["format_version"], str(path))
            shape = _shape_from_json(metadata["columns"]) if with_rows else {}
            return metadata, tree_like(shape, map(read, _array_names(shape)))

    def batches(self, generator: np.random.Generator | None = None) -> Iterator[SampleBatch]:
        """With the columns that all files have. A generator shuffles the order of the files."""
        count = len(self.paths)
        for index in range(count) if generator is None else generator.permutation(count):
            metadata, columns = self._read(self.paths[index], with_rows=True)
            if metadata["format_version"] == 1:
                for name in columns.keys() & {"action_mask", "new_action_mask"}:
                    columns[name] = from_sorted_order(
                        columns[name], Layout(self.spaces[1], "action")
                    )
            yield SampleBatch.from_arrays({n: c for n, c in columns.items() if n in self._shared})


def load_samples(
    directory: PathLike, batch_size: int | None = None, policy_id: str | None = None
) -> tf.data.Dataset:
    """Streams what `SampleRecorder` wrote, a file at a time.

    Args:
        directory: the recorder's folder.
        batch_size: rows per element. By default each element is one row, a dict of columns.
        policy_id: whose rows, if a `MultiAgentPolicy` was recorded.
    """
    recording = Recording(Path(directory, as_file_name(policy_id or "")))
    example = dict(next(recording.batches()))
    signature = tree_map(lambda x: tf.TensorSpec((None, *x.shape[1:]), x.dtype), example)
    files = tf.data.Dataset.from_generator(
        lambda: map(dict, recording.batches()), output_signature=signature
    )
    if batch_size is None:
        dataset = files.unbatch()
    else:
        dataset = files.rebatch(arguments.positive_count("batch_size", batch_size))
    # `fit` takes the spaces from here, and reads the files directly.
    dataset.recording = recording
    return dataset

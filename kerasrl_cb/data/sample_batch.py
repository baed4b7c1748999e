"""`SampleBatch`: transitions as a dict of columns."""

import builtins
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from copy import deepcopy
from typing import TYPE_CHECKING, overload

import numpy as np
import tensorflow as tf

from kerasrl_cb.data.single_step import inputs_after, inputs_at
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_length, tree_like, tree_map, tree_rows

if TYPE_CHECKING:
    from kerasrl_cb.data.views import ViewRequirement

DEFAULT_POLICY_ID = "default_policy"
Seed = int | np.integer | np.random.Generator | None
_Columns = Mapping[str, Tree] | Iterable[tuple[str, Tree]]


def object_column(values: Sequence[object]) -> np.ndarray:
    return np.fromiter(values, object, len(values))


def is_numeric(column: Tree) -> bool:
    return all(leaf.dtype.kind in "biuf" for leaf in tree_leaves(column))


def _as_column(name: str, values: Tree) -> Tree:
    if isinstance(values, np.ndarray):
        return values
    if name in (SampleBatch.INFOS, SampleBatch.AGENT_ID):
        return object_column(values)
    if isinstance(values, list) and values and isinstance(values[0], dict):
        return tree_map(lambda *rows: np.array(rows), *values)
    if isinstance(values, tuple) and all(np.isscalar(value) for value in values):
        return np.array(values)
    return tree_map(np.asarray, values)


class SampleBatch(dict[str, Tree]):
    """Transitions as columns of equal length. A column is an array, or a dict or tuple of them.

    >>> batch = SampleBatch(obs=[[0.0], [1.0]], rewards=[1.0, 0.5])
    >>> batch.count, batch[1:]["rewards"]
    (2, array([0.5]))
    """

    OBS = CUR_OBS = "obs"
    NEXT_OBS = "new_obs"
    ACTIONS = "actions"
    ENV_ACTIONS = "env_actions"
    PREV_ACTIONS = "prev_actions"
    REWARDS = "rewards"
    PREV_REWARDS = "prev_rewards"
    TERMINATEDS = "terminateds"
    TRUNCATEDS = "truncateds"
    DONES = "dones"
    INFOS = "infos"
    T = "t"
    EPS_ID = "eps_id"
    ENV_ID = "env_id"
    AGENT_ID = "agent_id"
    AGENT_INDEX = "agent_index"
    ACTION_MASK = "action_mask"
    ACTION_LOGP = "action_logp"
    ACTION_DIST_INPUTS = "action_dist_inputs"
    VF_PREDS = "vf_preds"
    VALUES_BOOTSTRAPPED = "values_bootstrapped"
    ADVANTAGES = "advantages"
    VALUE_TARGETS = "value_targets"
    OBS_EMBEDS = "obs_embeds"
    SEQ_LENS = "seq_lens"

    def __init__(self, *columns: _Columns, **named_columns: Tree) -> None:
        super().__init__()
        self.update(*columns, **named_columns)
        self.check_lengths()

    @classmethod
    def from_arrays(cls, columns: dict[str, Tree]) -> "SampleBatch":
        """Wraps columns that are known to be arrays of equal length."""
        batch = cls.__new__(cls)
        dict.update(batch, columns)
        return batch

    def __reduce__(self) -> tuple[Callable[..., "SampleBatch"], tuple[dict[str, Tree]]]:
        return SampleBatch.from_arrays, (dict(self.items()),)

    def __setitem__(self, name: str, values: Tree) -> None:
        super().__setitem__(name, _as_column(name, values))

    def update(self, *columns: _Columns, **named_columns: Tree) -> None:  # type: ignore[override]
        for name, values in dict(*columns, **named_columns).items():
            self[name] = values

    @overload
    def __getitem__(self, key: str) -> Tree: ...
    @overload
    def __getitem__(self, key: builtins.slice) -> "SampleBatch": ...
    def __getitem__(self, key: str | builtins.slice) -> Tree:
        return self.select(key) if isinstance(key, slice) else dict.__getitem__(self, key)

    def __missing__(self, name: str) -> np.ndarray:
        # Hand-made batches often carry only one of the three ways to say that an episode ended.
        if name == "truncateds" and ("terminateds" in self or "dones" in self):
            return np.zeros(self.count, bool)
        if name == "terminateds" and "dones" in self:
            return np.logical_and(self["dones"], np.logical_not(self["truncateds"]))
        if name == "dones" and "terminateds" in self:
            return np.logical_or(self["terminateds"], self["truncateds"])
        raise KeyError(f"The batch has no column `{name}`. It has: {', '.join(self)}.")

    def row_columns(self) -> dict[str, Tree]:
        """Every column with one entry per row: all but `seq_lens`."""
        return {name: column for name, column in self.items() if name != "seq_lens"}

    @property
    def count(self) -> int:
        for name, column in self.items():
            if name != "seq_lens":
                return tree_length(column)
        return 0

    def __len__(self) -> int:
        return self.count

    def env_steps(self) -> int:
        return self.count

    def agent_steps(self) -> int:
        return self.count

    def check_lengths(self) -> None:
        first = None
        for name, column in self.row_columns().items():
            for leaf in tree_leaves(column):
                if leaf.ndim == 0:
                    raise ValueError(f"Column `{name}` is a single value; give one per row.")
                first = first or (name, len(leaf))
                if len(leaf) != first[1]:
                    raise ValueError(
                        f"Column `{name}` has {len(leaf)} rows, but `{first[0]}` has {first[1]}."
                    )

    def select(self, index: builtins.slice | np.ndarray) -> "SampleBatch":
        """The rows at a slice (as views), at indices, or under a boolean mask."""
        batch = SampleBatch.from_arrays(tree_rows(self.row_columns(), index))
        if "seq_lens" in self:
            lengths = self["seq_lens"]
            sequence = np.repeat(np.arange(len(lengths)), lengths)[index]
            rows = np.arange(self.count)[index]
            breaks = (np.diff(sequence, prepend=-1) != 0) | (np.diff(rows, prepend=-2) != 1)
            batch["seq_lens"] = np.diff(np.flatnonzero(breaks), append=len(rows))
        return batch

    def slice(self, start: int, end: int) -> "SampleBatch":
        return self[start:end]

    def rows(self) -> Iterator[dict[str, Tree]]:
        columns = self.row_columns()
        return (tree_rows(columns, index) for index in range(self.count))

    def columns(self, names: Sequence[str]) -> list[Tree]:
        return [self[name] for name in names]

    def copy(self, shallow: bool = False) -> "SampleBatch":
        def copied(leaf: np.ndarray) -> np.ndarray:
            return deepcopy(leaf) if leaf.dtype == object else leaf.copy()

        return SampleBatch.from_arrays(self if shallow else tree_map(copied, self))

    def shuffle(self, seed: Seed = None) -> "SampleBatch":
        """Shuffles in place: rows, or whole sequences if there is a `seq_lens` column."""
        generator = np.random.default_rng(seed)
        if "seq_lens" in self:
            sequences = np.split(np.arange(self.count), np.cumsum(self["seq_lens"])[:-1])
            order = np.concatenate([sequences[i] for i in generator.permutation(len(sequences))])
        else:
            order = generator.permutation(self.count)
        self.update(self.select(order))
        return self

    def trajectory_ends(self) -> np.ndarray:
        """Marks each row whose successor in the batch is not the same agent's next step."""
        ends = np.zeros(self.count, bool)
        ends[-1:] = True
        for name in ("terminateds", "truncateds") if "terminateds" in self else ("dones",):
            if name in self:
                ends |= self[name].astype(bool, copy=False)
        for name in ("eps_id", "agent_index"):
            if name in self:
                ends[:-1] |= self[name][1:] != self[name][:-1]
        if "t" in self:
            ends[:-1] |= self["t"][1:] != self["t"][:-1] + 1
        return ends

    def sequence_lengths(self, max_seq_len: int) -> np.ndarray:
        """The trajectories' lengths, each cut into pieces of at most `max_seq_len`."""
        lengths = np.diff(np.flatnonzero(self.trajectory_ends()), prepend=-1)
        starts = np.flatnonzero(positions_within(lengths) % max_seq_len == 0)
        return np.diff(starts, append=self.count)

    def split_by_episode(self) -> list["SampleBatch"]:
        """One batch per `eps_id`, in order of first appearance."""
        if "eps_id" not in self:
            lengths = np.diff(np.flatnonzero(self.trajectory_ends()), prepend=-1)
            groups = np.split(np.arange(self.count), np.cumsum(lengths)[:-1])
        else:
            order = np.argsort(self["eps_id"], kind="stable")
            ids = self["eps_id"][order]
            groups = np.split(order, np.flatnonzero(ids[1:] != ids[:-1]) + 1)
        return [self.select(rows) for rows in sorted(filter(len, groups), key=lambda g: g[0])]

    def get_single_step_input_dict(
        self,
        view_requirements: "Mapping[str, ViewRequirement] | None" = None,
        index: int | str = "last",
    ) -> "SampleBatch":
        """A policy's inputs as a batch of one: a row's, or for "last", those of the step after."""
        views = view_requirements or {}
        if isinstance(index, str):
            arguments.one_of("last")("index", index)
            return SampleBatch(inputs_after(self, views))
        return SampleBatch(inputs_at(self, views, index))

    def is_terminated_or_truncated(self) -> bool:
        return bool(self["dones"][-1])

    def is_single_trajectory(self) -> bool:
        return not self.trajectory_ends()[:-1].any()

    def size_bytes(self) -> int:
        return sum(leaf.nbytes for leaf in tree_leaves(self))

    def timeslices(self, size: int) -> list["SampleBatch"]:
        return [self[start : start + size] for start in range(0, self.count, size)]

    def concat(self, other: "SampleBatch") -> "SampleBatch":
        return SampleBatch.concat_samples([self, other])

    @staticmethod
    def concat_samples(batches: Sequence["SampleBatch"]) -> "SampleBatch":
        """Joins batches. Where one lacks a column of another, its rows are zero there."""
        batches = [batch for batch in batches if batch.count] or batches[:1]
        examples = {name: column for batch in batches for name, column in batch.items()}

        def joined(name: str) -> Tree:
            parts = [
                batch[name] if name in batch else blank_rows(examples[name], batch.count)
                for batch in batches
            ]
            try:
                return tree_map(lambda *leaves: np.concatenate(leaves), *parts)
            except ValueError as error:
                raise ValueError(f"Column `{name}` differs between batches: {error}") from None

        rows = SampleBatch.from_arrays({name: joined(name) for name in examples})
        for kind in {type(batch) for batch in batches}:
            rows = kind._from_joined(rows, batches)
        return rows

    @staticmethod
    def _from_joined(rows: "SampleBatch", parts: Sequence["SampleBatch"]) -> "SampleBatch":
        """For a subclass that holds more than its rows."""
        return rows

    def as_dataset(
        self, batch_size: int | None = None, shuffle: bool = False, seed: Seed = None
    ) -> tf.data.Dataset:
        """The numeric columns as minibatches. The last may be short; no row is dropped."""
        columns = {name: c for name, c in self.row_columns().items() if is_numeric(c)}
        return minibatch_dataset(columns, batch_size, shuffle, seed)


class Postprocessing:
    """The names of the columns that postprocessing adds."""

    ADVANTAGES = SampleBatch.ADVANTAGES
    VALUE_TARGETS = SampleBatch.VALUE_TARGETS


def blank_rows(example: Tree, count: int) -> Tree:
    return tree_map(lambda leaf: np.zeros((count, *leaf.shape[1:]), leaf.dtype), example)


def wide_enough(column: np.ndarray, values: np.ndarray) -> np.ndarray:
    """`column`, converted to a wider dtype if it has integers and `values` would not fit."""
    if column.dtype == values.dtype or column.dtype.kind == "f":
        return column
    return column.astype(np.result_type(column, values), copy=False)


def follow_on(starts: Tree, ends: Tree) -> np.ndarray:
    """For each row but the last, whether its entry of `ends` is the next row's of `starts`."""
    pairs = zip(tree_leaves(starts), tree_leaves(ends), strict=True)
    return np.all([(a[1:] == b[:-1]).all(axis=tuple(range(1, a.ndim))) for a, b in pairs], axis=0)


def positions_within(lengths: np.ndarray) -> np.ndarray:
    """0, 1, ... for each of consecutive runs of the given lengths."""
    return np.arange(lengths.sum()) - np.repeat(np.cumsum(lengths) - lengths, lengths)


def numbered_runs(ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Each row's run and its place within it, where `ends` marks every run's last row."""
    lengths = np.diff(np.flatnonzero(ends), prepend=-1)
    return np.repeat(np.arange(len(lengths)), lengths), positions_within(lengths)


def minibatch_dataset(
    columns: dict[str, Tree], batch_size: int | None, shuffle: bool, seed: Seed
) -> tf.data.Dataset:
    count = tree_length(columns) if columns else 0
    size = (
        max(count, 1) if batch_size is None else arguments.positive_count("batch_size", batch_size)
    )
    indices = tf.data.Dataset.range(count)
    if shuffle and count:
        indices = indices.shuffle(count, seed=int(np.random.default_rng(seed).integers(2**31)))
    leaves = [tf.constant(leaf) for leaf in tree_leaves(columns)]
    gather = tf.autograph.experimental.do_not_convert(
        lambda rows: tree_like(columns, [tf.gather(leaf, rows) for leaf in leaves])
    )
    # Gathering a minibatch at once is many times faster than slicing rows and batching them.
    return indices.batch(size).map(gather)

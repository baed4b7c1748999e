"""One policy's pre-allocated arrays of time × slots.

A slot holds one agent at a time. Its `cursor` is the open row: the observation is there, the
action may be, and the outcome is not. Earlier rows are closed. Wherever a method takes `slots`,
None means all of them, which is one slice assignment per column while their cursors agree.
"""

import functools
from collections.abc import Mapping, Sequence
from typing import Protocol

import numpy as np

from kerasrl_cb.data.sample_batch import SampleBatch, blank_rows, positions_within, wide_enough
from kerasrl_cb.data.views import ViewRequirement, check_names_are_free
from kerasrl_cb.networks.inputs import GLOBAL_STATE
from kerasrl_cb.sampling.protocols import ActingModel
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_map, tree_rows

Slots = np.ndarray | None
# One time for all slots, a time and one slot, or positions in the flattened time × slots.
Places = int | tuple[int, slice] | np.ndarray
ID_COLUMNS = ("t", "eps_id", "env_id", "agent_index")
NEW_STATE = f"new_{GLOBAL_STATE}"
_MASKS = ("action_mask", "new_action_mask")
# Stacking fewer steps costs more than writing each.
_MIN_STACKED_STEPS = 4


def _read(column: Tree, at: Places) -> Tree:
    if type(column) is not np.ndarray:
        return tree_map(lambda leaf: _read(leaf, at), column)
    if type(at) is np.ndarray:
        return column.reshape(-1, *column.shape[2:]).take(at, axis=0)
    return column[at] if type(at) is int else column[at].copy()


def _write(column: Tree, at: Places | slice, values: Tree) -> None:
    if type(column) is not np.ndarray:
        tree_map(lambda leaf, part: _write(leaf, at, part), column, values)
    elif type(at) is np.ndarray:
        column.reshape(-1, *column.shape[2:])[at] = values
    else:
        column[at] = values


@functools.lru_cache(16)
def _one_step(count: int) -> np.ndarray:
    """What a step adds to that many rows of ids. Broadcasting one row is several times slower."""
    return np.tile([1, 0, 0, 0], (count, 1))


def _zero_where(hidden: np.ndarray, values: Tree) -> Tree:
    for leaf in tree_leaves(values):
        leaf[hidden] = 0
    return values


def _able_to_hold(column: Tree, row: Tree) -> Tree:
    if type(column) is not np.ndarray:
        return tree_map(_able_to_hold, column, row)
    if row.shape[1:] != column.shape[2:]:
        raise ValueError(f"A value of shape {row.shape[1:]} follows ones of {column.shape[2:]}.")
    return wide_enough(column, row)


class OpenRows(Protocol):
    """What samplers may do with the buffers. Only the collector writes them."""

    @property
    def live(self) -> np.ndarray: ...
    def read(self, name: str, slots: Slots) -> Tree: ...
    def steps_taken(self, slots: Slots) -> np.ndarray: ...
    def inputs(self, slots: Slots) -> dict[str, Tree]: ...
    def inputs_after(self, outcome: Mapping[str, Tree]) -> dict[str, Tree]: ...


class SlotBuffers:
    def __init__(self, policy: ActingModel, num_slots: int, num_timesteps: int) -> None:
        views: Mapping[str, ViewRequirement] = policy.config["view_requirements"]
        check_names_are_free(views, policy.learner.experience.added_columns)
        self._acting_views = {n: v for n, v in views.items() if v.used_for_compute_actions}
        self._training_views = {n: v for n, v in views.items() if v.used_for_training}
        if policy.learner.experience.learns_from_transitions:
            fed = {name: view for name, view in views.items() if view.feeds_network}
            self._training_views |= {f"new_{n}": view.one_step_later() for n, view in fed.items()}
        self._initial_memory = policy.action_runner.initial_memory()
        self.num_states = len(self._initial_memory)
        self._memory = [(f"state_in_{i}", f"state_out_{i}") for i in range(self.num_states)]
        self._config = policy.config
        self._input_names = ["obs", *(name for name, _ in self._memory)]
        # Each input, and the column of the row before that it comes from.
        self._sources = [("obs", "new_obs"), *self._memory, (GLOBAL_STATE, NEW_STATE), _MASKS]

        # Rows before `first_row` are history, kept over a cut for the views.
        self.first_row = max((view.look_back for view in views.values()), default=0)
        self.cursor = np.full(num_slots, self.first_row)
        self.live = np.zeros(num_slots, bool)
        self._columns: dict[str, Tree] = {}
        self._length = self.first_row + num_timesteps + 1
        self._shared_cursor: int | None = self.first_row
        # Until then, an open row holds inputs only.
        self._writes_open_rows = False
        self._ids = np.zeros((self._length, num_slots, len(ID_COLUMNS)), np.int64)
        # Most fragments end at the same rows, so `take_until` keeps its latest index.
        self._last_ends = b""
        self._last_index = np.zeros(0, int), np.zeros(0, int)

        observations, flags = policy.observation_layout.zeros(1), np.zeros(1, bool)
        examples = {
            "obs": observations,
            "new_obs": observations,
            "rewards": np.zeros(1, np.float32),
        }
        examples |= {"terminateds": flags, "truncateds": flags}
        examples["actions"] = policy.action_layout.sample_zeros(1)
        for names, state in zip(self._memory, self._initial_memory, strict=True):
            examples |= dict.fromkeys(names, np.asarray(state)[None])
        if (space := policy.builder.state_space) is not None:
            self._input_names.append(GLOBAL_STATE)
            examples |= dict.fromkeys(
                (GLOBAL_STATE, NEW_STATE), np.zeros((1, *space.shape), np.float32)
            )
        if policy.action_runner.has_critic:
            examples["values_bootstrapped"] = examples["rewards"]
        for name, example in examples.items():
            self._allocate(name, example)

    def _allocate(self, name: str, example: Tree) -> Tree:
        fill = np.ones if name in _MASKS else np.zeros
        shape = (self._length, len(self.cursor))
        self._columns[name] = tree_map(lambda x: fill((*shape, *x.shape[1:]), x.dtype), example)
        if name == "action_mask":
            self._input_names.append(name)
        return self._columns[name]

    def _grow(self, length: int, num_slots: int) -> None:
        def grown(old: np.ndarray, fill: int = 0) -> np.ndarray:
            new = np.full((length, num_slots, *old.shape[2:]), fill, old.dtype)
            new[: old.shape[0], : old.shape[1]] = old
            return new

        for name, column in self._columns.items():
            self._columns[name] = grown(column, 1) if name in _MASKS else tree_map(grown, column)
        self._ids, self._length = grown(self._ids), length
        if added := num_slots - len(self.cursor):
            self.cursor = np.append(self.cursor, np.full(added, self.first_row))
            self.live = np.append(self.live, np.zeros(added, bool))
            self._shared_cursor = None

    def free_slots(self, count: int) -> np.ndarray:
        if (missing := count - np.count_nonzero(~self.live)) > 0:
            self._grow(self._length, len(self.cursor) + max(int(missing), len(self.cursor)))
        return np.flatnonzero(~self.live)[:count]

    def _open_rows(self, slots: Slots) -> Places:
        if slots is None and self._shared_cursor is not None:
            return self._shared_cursor
        slots = np.arange(len(self.cursor)) if slots is None else slots
        if len(slots) == 1:
            slot = slots.item()
            return self.cursor.item(slot), slice(slot, slot + 1)
        return self.cursor[slots] * len(self.cursor) + slots

    def _put(self, at: Places, columns: Mapping[str, Tree]) -> None:
        is_slice = type(at) is not np.ndarray
        for name, values in columns.items():
            column = self._columns.get(name)
            if is_slice and type(column) is np.ndarray:
                column[at] = values
            else:
                _write(self._allocate(name, values) if column is None else column, at, values)

    def start(
        self, slots: np.ndarray, ids: np.ndarray, observations: Tree, masks: np.ndarray | None
    ) -> None:
        """Opens an agent's first row. `ids` has a row of `ID_COLUMNS` per slot."""
        at = self._open_rows(slots)
        self.live[slots] = True
        _write(self._ids, at, ids)
        self._put(at, {"obs": observations})
        if masks is not None or "action_mask" in self._columns:
            self._put(at, {"action_mask": True if masks is None else masks})
        for (name, _), state in zip(self._memory, self._initial_memory, strict=True):
            _write(self._columns[name], at, state)

    def read(self, name: str, slots: Slots) -> Tree:
        return _read(self._columns[name], self._open_rows(slots))

    def ids(self, slots: Slots) -> np.ndarray:
        return _read(self._ids, self._open_rows(slots))

    def steps_taken(self, slots: Slots) -> np.ndarray:
        """How many steps each slot's agent has taken in its episode."""
        return self.ids(slots)[:, 0]

    def has_column(self, name: str) -> bool:
        return name in self._columns

    def inputs(self, slots: Slots) -> dict[str, Tree]:
        """What the policy sees in the open rows. With `slots=None`, the arrays are not copies."""
        at = self._open_rows(slots)
        inputs = {name: _read(self._columns[name], at) for name in self._input_names}
        if self._acting_views:
            every = np.arange(len(self.cursor)) if slots is None else slots
            for name, view in self._acting_views.items():
                inputs[name] = self._view(view, self.cursor[every], every, np.zeros_like(every))
        return inputs

    def inputs_after(self, outcome: Mapping[str, Tree]) -> dict[str, Tree]:
        """Those of the next step's inputs that this outcome holds, which views are not."""
        return {name: outcome[source] for name, source in self._sources if source in outcome}

    def write(self, slots: Slots, columns: Mapping[str, Tree]) -> None:
        self._writes_open_rows = True
        self._put(self._open_rows(slots), columns)

    def make_room_for(self, name: str, row: Tree) -> None:
        """Widens a column that began with integers, so that it keeps this row's fractions."""
        if name in self._columns:
            self._columns[name] = _able_to_hold(self._columns[name], row)

    def with_blanks(self, outcome: Mapping[str, Tree]) -> dict[str, Tree]:
        """One row's outcome, with zeros for columns left out, since a reused row has old values."""
        missing = self._columns.keys() - outcome.keys() - {*self._input_names}
        blanks = {name: blank_rows(tree_rows(self._columns[name], 0), 1) for name in missing}
        return {**outcome, **blanks}

    def close(self, slots: Slots, outcome: Mapping[str, Tree]) -> None:
        """Completes the open rows, and opens the next ones with `new_obs`."""
        at = self._open_rows(slots)
        self._put(at, outcome)
        following: Places
        if isinstance(at, int):
            following = top = self._shared_cursor = at + 1
            self.cursor.fill(top)
        elif isinstance(at, tuple):
            top = self.cursor[at[1]] = at[0] + 1
            following, self._shared_cursor = (top, at[1]), None
        else:
            following, self._shared_cursor = at + len(self.cursor), None
            self.cursor[slice(None) if slots is None else slots] += 1
            top = int(following.max()) // len(self.cursor)
        if top >= self._length:
            self._grow(2 * self._length, len(self.cursor))
        if isinstance(at, int):
            np.add(self._ids[at], _one_step(len(self.cursor)), self._ids[top])
        else:
            ids = _read(self._ids, at)
            _write(self._ids, following, ids + _one_step(len(ids)))
        carried = self.inputs_after(outcome)
        for state_in, state_out in self._memory:
            carried[state_in] = _read(self._columns[state_out], at)
        self._put(following, carried)

    def close_steps(self, outcomes: Sequence[Mapping[str, Tree]]) -> None:
        """`close` for all slots, once per outcome. None may end an episode."""
        if len(outcomes) < _MIN_STACKED_STEPS:
            for outcome in outcomes:
                self.close(None, outcome)
            return
        rows = tree_map(lambda *steps: np.array(steps), *outcomes)
        times = np.arange(1, len(outcomes) + 1)[:, None, None]
        ids = self.ids(None) + times * _one_step(len(self.cursor))
        self._put_steps(0, len(outcomes), rows)
        following = self._put_steps(1, len(outcomes), self.inputs_after(rows))
        _write(self._ids, following, ids)
        self._move_cursors(len(outcomes))

    def _put_steps(self, offset: int, count: int, rows: Mapping[str, Tree]) -> slice | np.ndarray:
        """Writes arrays of time × slots from `offset` after the open rows, and says where."""
        num_slots = len(self.cursor)
        if (needed := int(self.cursor.max()) + offset + count) > self._length:
            self._grow(2 * needed, num_slots)
        at: slice | np.ndarray
        if self._shared_cursor is None:
            times = self.cursor + np.arange(offset, offset + count)[:, None]
            at = times * num_slots + np.arange(num_slots)
        else:
            at = slice(self._shared_cursor + offset, self._shared_cursor + offset + count)
        for name, values in rows.items():
            if name not in self._columns:
                self._allocate(name, tree_rows(values, 0))
            _write(self._columns[name], at, values)
        return at

    def _move_cursors(self, count: int) -> None:
        self.cursor += count
        if self._shared_cursor is not None:
            self._shared_cursor += count

    def fill(self, ids: np.ndarray, rows: Mapping[str, Tree]) -> None:
        """Closes several steps of all slots at once, from arrays of time × slots, inputs too."""
        at = self._put_steps(0, len(ids), rows)
        _write(self._ids, at, ids)
        self._move_cursors(len(ids) - 1)
        self.close(None, {"new_obs": tree_rows(rows["new_obs"], -1)})
        self.live[:] = ~(rows["terminateds"][-1] | rows["truncateds"][-1])

    def with_unfinished_rows(self, slots: np.ndarray) -> np.ndarray:
        """Those of `slots` whose last closed row is of the same episode as the open one."""
        return slots[(self.cursor[slots] > self.first_row) & (self.steps_taken(slots) > 0)]

    def amend_last_rows(self, slots: np.ndarray, name: str, values: np.ndarray | bool) -> None:
        self._columns[name][self.cursor[slots] - 1, slots] = values

    def _view(
        self, view: ViewRequirement, rows: np.ndarray, slots: np.ndarray, rows_after: np.ndarray
    ) -> Tree:
        """`rows_after` counts the closed rows of the same trajectory after each row."""
        shifts = np.array(view.shifts)
        earliest, latest = -self._ids[rows, slots, 0][:, None], rows_after[:, None]

        def gather(column: Tree, offsets: np.ndarray) -> Tree:
            shifted = rows[:, None] + np.clip(offsets, earliest, latest)
            return _read(column, shifted * len(self.cursor) + slots[:, None])

        if view.data_col == "obs":
            values = gather(self._columns["obs"], shifts)
            if (ahead := shifts > 0).any():
                # A trajectory's last observation is stored in `new_obs` alone.
                later = gather(self._columns["new_obs"], shifts[ahead] - 1)
                tree_map(lambda x, y: x.__setitem__((slice(None), ahead), y), values, later)
                _zero_where(shifts > latest + 1, values)
        else:
            values = gather(self._source(view.data_col), shifts)
            _zero_where((shifts < earliest) | (shifts > latest), values)
        return values if view.is_stacked else tree_rows(values, (slice(None), 0))

    def _source(self, name: str) -> Tree:
        if name in ID_COLUMNS:
            return self._ids[..., ID_COLUMNS.index(name)]
        if name == "dones":
            return self._columns["terminateds"] | self._columns["truncateds"]
        if name not in self._columns:
            raise ValueError(
                f"A view shows `{name}`, which is not sampled. Views can show: "
                f"{', '.join([*self._columns, *ID_COLUMNS, 'dones'])}."
            )
        return self._columns[name]

    def take(self, rows: np.ndarray, slots: np.ndarray) -> SampleBatch:
        """A copy of closed rows, each trajectory in order."""
        index = rows * len(self.cursor) + slots
        columns = {name: _read(column, index) for name, column in self._columns.items()}
        columns.update(zip(ID_COLUMNS, _read(self._ids, index).T.copy(), strict=True))
        columns["dones"] = columns["terminateds"] | columns["truncateds"]
        batch = SampleBatch.from_arrays(columns)
        if self._training_views:
            last_rows = np.flatnonzero(batch.trajectory_ends())
            rows_after = np.repeat(last_rows, np.diff(last_rows, prepend=-1)) - np.arange(len(rows))
            for name, view in self._training_views.items():
                batch[name] = self._view(view, rows, slots, rows_after)
        if self._memory and (longest := self._config.get("max_seq_len")):
            batch["seq_lens"] = batch.sequence_lengths(longest)
        return batch

    def take_until(self, ends: np.ndarray) -> SampleBatch:
        """Each slot's rows before its entry in `ends`, slot by slot."""
        if self._last_ends != ends.tobytes():
            counts = ends - self.first_row
            slots = np.repeat(np.arange(len(counts)), counts)
            self._last_ends = ends.tobytes()
            self._last_index = positions_within(counts) + self.first_row, slots
        return self.take(*self._last_index)

    def episode_ends(self) -> np.ndarray:
        """For each slot, the row after its last finished episode."""
        started = np.maximum(self.cursor - self.steps_taken(None), self.first_row)
        return np.where(self.live, started, self.cursor)

    def discard_until(self, ends: np.ndarray) -> None:
        """Moves the history before `ends`, and all rows from there on, to the front."""
        is_everything = ends is self.cursor and not (self.first_row or self._writes_open_rows)
        if is_everything and (row := self._shared_cursor) is not None:
            for column in (self._ids, *map(self._columns.get, self._input_names)):
                _write(column, 0, _read(column, row))
            self.cursor, self._shared_cursor = np.zeros(len(ends), int), 0
            return
        shifts = ends - self.first_row
        self.cursor = self.cursor - shifts
        top = int(self.cursor.max())
        source: slice | tuple[np.ndarray, np.ndarray]
        if self._shared_cursor is not None and top == self.first_row:
            source = slice(self._shared_cursor - top, self._shared_cursor + 1)
        else:
            rows = np.minimum(np.arange(top + 1)[:, None] + shifts, self._length - 1)
            source = rows, np.arange(len(shifts))
        for column in (self._ids, *self._columns.values()):
            for leaf in (column,) if type(column) is np.ndarray else tree_leaves(column):
                leaf[: top + 1] = leaf[source]
        self._shared_cursor = top if top == self.cursor.min() else None

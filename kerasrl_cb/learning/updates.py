"""`Updates`: plans a batch's minibatches, and runs them in the program for their shape."""

from collections.abc import Callable, Hashable, Mapping
from typing import Literal

import keras
import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.data.minibatches import plan_minibatches, power_of_two_above
from kerasrl_cb.learning.experience import Minibatching
from kerasrl_cb.learning.gradients import UpdateGuard
from kerasrl_cb.learning.programs import EagerProgram, Observe, Program
from kerasrl_cb.learning.protocols import Columns, Objective, Stats
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.utils.overrides import is_stock
from kerasrl_cb.utils.trees import tree_items, tree_leaves

Jit = bool | Literal["auto"]
# A loss that ignores `mask` gets no padding, so each new batch size would compile again.
_MAX_EXACT_SIZES = 3


def _padded_size(count: int) -> int:
    """One of 8, 12, 16, 24, 32, 48, ..."""
    above = max(power_of_two_above(count), 8)
    return above * 3 // 4 if 8 < count <= above * 3 // 4 else above


def _signature(columns: Columns) -> Hashable:
    return tuple(
        (name, column.dtype, column.shape[1:])
        if type(column) is np.ndarray
        else (name, *((path, x.dtype, x.shape[1:]) for path, x in tree_items(column)))
        for name, column in columns.items()
    )


def _check_columns(policy: Objective, columns: Columns) -> None:
    observations, actions = policy.builder.observations, policy.builder.actions
    for name, layout in (("obs", observations), ("new_obs", observations), ("actions", actions)):
        if name != "obs" and name not in columns:
            continue
        wanted = [leaf.shape for leaf in layout.leaves]
        found = [x.shape[1:] for x in tree_leaves(columns[name])] if name in columns else None
        if found != wanted:
            raise ValueError(f"Column `{name}` must have rows of shape {wanted}, but has {found}.")
    for name in ("rewards", "advantages", "value_targets", "action_logp", "terminateds"):
        if name in columns and columns[name].ndim != 1:
            raise ValueError(
                f"Column `{name}` must have one number per row, not shape {columns[name].shape}."
            )


class Updates:
    """The compiled programs of one `step` function, for each shape of batch that it has met."""

    def __init__(
        self,
        policy: Objective,
        step: Callable[[Inputs], Stats],
        observe: Observe,
        guard: UpdateGuard,
        jit: Jit,
    ) -> None:
        self._policy, self._step, self._observe = policy, step, observe
        self._guard, self._jit = guard, jit
        self._exact_sizes: set[int] = set()
        self.programs: dict[Hashable, Program | EagerProgram] = {}

    def _changed_by_a_forward_pass(self) -> list[keras.Variable]:
        """Batch normalisation's statistics, and the like."""
        policy = self._policy
        frozen = (layer for layer in all_layers(policy) if not layer.trainable)
        still = {id(w) for layer in (*frozen, *policy.builder.normalizers) for w in layer.weights}
        return [
            w for layer in policy.layers for w in layer.non_trainable_weights if id(w) not in still
        ]

    def _update(self, columns: Columns) -> tuple[list[str], tf.Tensor, dict[str, tf.Tensor]]:
        policy, guard = self._policy, self._guard
        if "sequence_mask" in columns:
            columns = columns | {"mask": columns["mask"] * columns["sequence_mask"]}
        minibatch = policy.as_inputs(columns, training=True)
        moving = self._changed_by_a_forward_pass()
        everything = [*policy.weights, *policy.optimizer.variables]
        watched = moving if is_stock(policy.train_step) else everything
        before = {id(variable): tf.identity(variable.value) for variable in watched}
        skips_before = guard.skips.read_value()
        guard.applies_safely = False
        stats = self._step(minibatch)
        if not isinstance(stats, Mapping):
            raise TypeError(f"`train_step` must return a dict of stats, not {stats!r:.80}.")
        skipped = guard.skips.read_value() > skips_before
        for variable in moving if guard.applies_safely else watched:
            variable.assign(tf.where(skipped, before[id(variable)], variable.value))
        policy.after_update(minibatch)

        stats = {name: tf.cast(value, tf.float32) for name, value in stats.items()}
        if "loss" in stats:
            stats.setdefault("total_loss", stats.pop("loss"))
        stats["skipped_updates"] = tf.cast(skipped, tf.float32)
        per_row = {}
        if "td_error" in stats and stats["td_error"].shape.rank:
            per_row["td_error"] = tf.reshape(stats.pop("td_error"), [-1])
        scalars = [tf.reduce_mean(value) if value.shape.rank else value for value in stats.values()]
        return list(stats), tf.stack(scalars), per_row

    def _shapes(
        self, count: int, wanted: Minibatching, run: int
    ) -> tuple[int | None, int | None, int]:
        """Rows per update, rows per block, and the most updates per block; 0 for no plan."""
        policy, passes = self._policy, wanted.passes
        size = None if wanted.size is None else max(wanted.size // run, 1) * run
        if size is None or count <= size:
            if run > 1 or (policy.loss_ignores_padding and count != size):
                padded = _padded_size(-(-count // run)) * run
                size = min(size or padded, padded)
                return size, size, passes
            if len(self._exact_sizes) < _MAX_EXACT_SIZES:
                self._exact_sizes.add(count)
            exact = count if count in self._exact_sizes or count == size else None
            return exact, exact, passes if exact and passes > 1 else 0
        capacity = power_of_two_above(count)
        return size, capacity, passes * -(-capacity // size)

    def run(self, columns: Columns, count: int, wanted: Minibatching) -> Stats:
        """Means over the updates, but the sum of `skipped_updates`, and `td_error` per row."""
        policy = self._policy
        run = policy.builder.sequence_length
        size, capacity, max_updates = shapes = self._shapes(count, wanted, run)
        signature = _signature(columns)
        # A program that masks also serves a batch that happens to need no padding.
        is_padded = (
            count != capacity
            or bool(size and count % size)
            or (signature, shapes, True) in self.programs
        )
        program = self.programs.get((signature, shapes, is_padded))
        if program is None:
            _check_columns(policy, columns)
            common = (self._update, self._observe, columns)
            feeds = wanted.is_fed
            program = (
                EagerProgram(*common, feeds)
                if policy.run_eagerly
                else Program(*common, size, capacity, max_updates, is_padded, self._jit, feeds)
            )
            self.programs[signature, shapes, program.is_padded] = program
        plan = None
        if max_updates:
            assert size is not None
            plan = plan_minibatches(count, size, wanted.passes, wanted.shuffler, run)
        calls = 1 if max_updates else wanted.passes
        results = [program.run(columns, count, plan) for _ in range(calls)]
        updates = calls if plan is None else len(plan)
        sums, coefficients, tables = results.pop()
        for earlier in results:
            sums = {name: total + earlier.sums[name] for name, total in sums.items()}
        stats: Stats = {name: total / updates for name, total in sums.items()}
        stats |= coefficients
        stats["skipped_updates"] = sums["skipped_updates"]
        for name, table in tables.items():
            stats[name] = table[0] if plan is None else _by_row(table, plan, count)
        return stats


def _by_row(table: np.ndarray, plan: np.ndarray, count: int) -> np.ndarray:
    values = np.empty(count, np.float32)
    values[plan[plan >= 0]] = table[: len(plan)][plan >= 0]
    return values

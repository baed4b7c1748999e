"""The learner: plans a batch's minibatches, and runs them in the program for their shape."""

from collections.abc import Callable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.data.minibatches import plan_minibatches, power_of_two_above
from kerasrl_cb.learning.programs import Columns, EagerProgram, Program
from kerasrl_cb.utils.trees import tree_items

# A loss that ignores `mask` gets no padding, so each new batch size would compile again.
_MAX_EXACT_SIZES = 3


def _padded_size(count: int) -> int:
    """One of 8, 12, 16, 24, 32, 48, ..."""
    above = max(power_of_two_above(count), 8)
    return above * 3 // 4 if 8 < count <= above * 3 // 4 else above


def _signature(columns: Columns) -> tuple[Any, ...]:
    return tuple(
        (name, column.dtype, column.shape[1:])
        if type(column) is np.ndarray
        else (name, *((path, x.dtype, x.shape[1:]) for path, x in tree_items(column)))
        for name, column in columns.items()
    )


class Learner:
    def __init__(
        self, policy: Any, step: Callable[[Any], Mapping[str, Any]], shape: tuple[int | None, int]
    ) -> None:
        """`shape` is the rows per minibatch, or None for all, and the passes over a batch."""
        self._policy = policy
        self._step = step
        self._size, self._passes = shape
        self._run = policy.config["max_seq_len"] if policy.initial_memory() else 1
        self._exact_sizes: set[int] = set()
        self.programs: dict[Any, Program | EagerProgram] = {}

    def _changed_by_a_forward_pass(self) -> list[Any]:
        """Batch normalisation's statistics, and the like."""
        policy = self._policy
        frozen = (layer for layer in all_layers(policy) if not layer.trainable)
        still = {id(weight) for layer in (*frozen, *policy.normalizers) for weight in layer.weights}
        return [
            w for layer in policy.layers for w in layer.non_trainable_weights if id(w) not in still
        ]

    def _observe(self, columns: Columns, mask: tf.Tensor) -> dict[str, tf.Tensor]:
        self._policy.update_statistics(columns, mask)
        return self._policy.reported_coefficients()

    def _update(self, columns: Columns) -> tuple[list[str], tf.Tensor, dict[str, tf.Tensor]]:
        policy, guard = self._policy, self._policy.update_guard
        minibatch = policy.as_inputs(columns, training=True)
        moving = self._changed_by_a_forward_pass()
        everything = [*policy.weights, *policy.optimizer.variables]
        watched = everything if policy.is_customized("train_step") else moving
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

    def _shapes(self, count: int) -> tuple[int | None, int | None, int]:
        """Rows per update, rows per block, and the most updates per block; 0 for no plan."""
        policy, run = self._policy, self._run
        size = None if self._size is None else max(self._size // run, 1) * run
        if size is None or count <= size:
            if run > 1 or (policy.loss_ignores_padding and count != size):
                padded = _padded_size(-(-count // run)) * run
                size = min(size or padded, padded)
                return size, size, self._passes
            if len(self._exact_sizes) < _MAX_EXACT_SIZES:
                self._exact_sizes.add(count)
            exact = count if count in self._exact_sizes or count == size else None
            return exact, exact, self._passes if exact and self._passes > 1 else 0
        capacity = power_of_two_above(count)
        return size, capacity, self._passes * -(-capacity // size)

    def learn(self, columns: Columns, count: int) -> dict[str, Any]:
        """Means over the updates, but the sum of `skipped_updates`, and `td_error` per row."""
        policy = self._policy
        size, capacity, max_updates = shapes = self._shapes(count)
        signature = _signature(columns)
        # A program that masks also serves a batch that happens to need no padding.
        is_padded = (
            count != capacity
            or bool(size and count % size)
            or (signature, shapes, True) in self.programs
        )
        program = self.programs.get((signature, shapes, is_padded))
        if program is None:
            policy.check_columns(columns)
            common = (self._update, self._observe, columns)
            # An off-policy round may be one small update: too short for even a `tf.data` element.
            feeds = not policy.off_policy
            program = (
                EagerProgram(*common, feeds)
                if policy.run_eagerly
                else Program(
                    *common, size, capacity, max_updates, is_padded, policy.jit_choice, feeds
                )
            )
            self.programs[signature, shapes, program.is_padded] = program
        plan = None
        if max_updates:
            assert size is not None
            generator = None if policy.off_policy else policy.streams["minibatches"]
            plan = plan_minibatches(count, size, self._passes, generator, self._run)
        calls = 1 if max_updates else self._passes
        results = [program.run(columns, count, plan) for _ in range(calls)]
        updates = calls if plan is None else len(plan)
        sums, coefficients, tables = results.pop()
        for earlier in results:
            sums = {name: total + earlier.sums[name] for name, total in sums.items()}
        stats: dict[str, Any] = {name: total / updates for name, total in sums.items()}
        stats |= coefficients
        stats["skipped_updates"] = sums["skipped_updates"]
        for name, table in tables.items():
            stats[name] = table[0] if plan is None else _by_row(table, plan, count)
        return stats


def _by_row(table: np.ndarray, plan: np.ndarray, count: int) -> np.ndarray:
    values = np.empty(count, np.float32)
    values[plan[plan >= 0]] = table[: len(plan)][plan >= 0]
    return values

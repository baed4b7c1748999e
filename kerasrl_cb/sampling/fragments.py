"""`Fragment`: many steps of a `TensorEnv` and a policy's act function, as one XLA call."""

from collections.abc import Callable

import numpy as np
import tensorflow as tf

from kerasrl_cb.compute.graphs import NOT_FOR_XLA, convolved_products, operation_types
from kerasrl_cb.compute.runners import XLA_ERRORS, XlaRunner
from kerasrl_cb.data.minibatches import pad_rows
from kerasrl_cb.envs.tensor_dynamics import Dynamics, Position, where_rows
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map, tree_rows

Columns = dict[str, Tree]


class Fragment:
    """For up to `capacity` steps.

    Args:
        example: the policy's inputs for one step of all copies, in the dtypes that it takes.
        first_memory: by column, the recurrent state at an episode's start.

    Attributes:
        is_usable: whether XLA compiles this policy, and runs it faster than single steps would.
    """

    def __init__(
        self,
        act: Callable[[Columns], Columns],
        example: Columns,
        first_memory: Columns,
        dynamics: Dynamics,
        position: Position,
        capacity: int,
    ) -> None:
        self._act, self._example, self._first_memory = act, example, first_memory
        self.dynamics, self.capacity = dynamics, capacity
        count = len(position.steps)
        noise = (
            np.zeros((capacity, *example["noise"].shape), np.float32),
            np.zeros((capacity, 2, count, dynamics.noise_size), np.float32),
        )
        start = tuple(position), {name: example[name] for name in first_memory}
        self._runner = XlaRunner(self._loop, (start, noise, np.int32(0)))
        traced = self._runner.concrete
        self.is_usable = not (
            convolved_products(traced) or NOT_FOR_XLA & {*operation_types(traced)}
        )

    def _step(self, carried: Tree, action_noise: tf.Tensor, env_noise: tf.Tensor) -> Tree:
        position, memory = Position(*carried[0]), carried[1]
        observed = self.dynamics.observe(position.state)
        seen = tree_map(lambda x, like: tf.cast(x, like.dtype), observed, self._example["obs"])
        outputs = self._act({"obs": seen, "noise": action_noise, **memory})
        following, outcome = self.dynamics.advance(position, outputs["env_actions"], env_noise)
        remembered = {
            name: where_rows(following.steps == 0, first, outputs[name.replace("_in_", "_out_")])
            for name, first in self._first_memory.items()
        }
        row = {"obs": observed, "t": position.steps, **memory, **outputs, **outcome}
        return (tuple(following), remembered), row

    def _loop(self, given: Tree) -> Tree:
        start, noise, length = given
        # XLA removes this step, which only shows what a row holds.
        _, row = self._step(start, *(part[0] for part in noise))
        tables = [
            tf.TensorArray(x.dtype, self.capacity, element_shape=x.shape) for x in tree_leaves(row)
        ]

        def body(time: tf.Tensor, leaves: list[tf.Tensor], tables: list[tf.TensorArray]) -> Tree:
            carried, row = self._step(tree_like(start, leaves), *(part[time] for part in noise))
            written = [t.write(time, x) for t, x in zip(tables, tree_leaves(row), strict=True)]
            return time + 1, tree_leaves(carried), written

        _, leaves, tables = tf.while_loop(
            lambda time, *_: time < length, body, (0, tree_leaves(start), tables)
        )
        position, _ = tree_like(start, leaves)
        rows = tree_like(row, [table.stack() for table in tables])
        return position, self.dynamics.observe(position[0]), rows

    def run(
        self, position: Position, inputs: Columns, action_noise: np.ndarray, env_noise: np.ndarray
    ) -> tuple[Position, Tree, Columns] | None:
        """The next position, its observations, and rows of time × copies. None if XLA refuses."""
        start = tuple(position), {name: inputs[name] for name in self._first_memory}
        noise = pad_rows(action_noise, self.capacity), pad_rows(env_noise, self.capacity)
        length = len(env_noise)
        try:
            following, observed, rows = self._runner(
                tree_leaves((start, noise, np.array(length, np.int32)))
            )
        except XLA_ERRORS:
            self.is_usable = False
            return None
        return Position(*following), observed, tree_rows(rows, slice(length))

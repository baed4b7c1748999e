"""`Dynamics`: a `TensorEnv`'s methods, checked, and joined into steps that restart episodes."""

import contextlib
import functools
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import tensorflow as tf
from tensorflow.types.experimental import ConcreteFunction

from kerasrl_cb.compute.graphs import NOT_FOR_XLA, constants_differ, content_name, operation_types
from kerasrl_cb.compute.runners import XLA_ERRORS, XlaRunner
from kerasrl_cb.compute.tracing import trace
from kerasrl_cb.envs.attributes import attribute_checksum
from kerasrl_cb.envs.tensor_env import TensorEnv, revision_of
from kerasrl_cb.spaces.layout import Layout, Leaf
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.trees import Tree, tree_get, tree_leaves, tree_like, tree_map


class Position(NamedTuple):
    """Of every copy: the leaves of its state, and the steps that its episode has taken."""

    state: Sequence[Tree]
    steps: Tree


class _Trial(NamedTuple):
    method: Callable[[Tree], Tree]
    examples: Tree
    traced: ConcreteFunction


def where_rows(condition: tf.Tensor, chosen: tf.Tensor, other: tf.Tensor) -> tf.Tensor:
    return tf.where(tf.reshape(condition, [-1] + [1] * (len(other.shape) - 1)), chosen, other)


def _shaped(what: str, value: object, shape: tuple[int, ...]) -> tf.Tensor:
    tensor = tf.convert_to_tensor(value)
    if not tensor.shape.is_compatible_with(shape):
        raise ValueError(f"{what} must have shape {shape}, not {tensor.shape}.")
    return tf.ensure_shape(tensor, shape)


class Dynamics:
    """For a fixed number of copies, and the env's attributes as they are now."""

    def __init__(self, env: TensorEnv, count: int, observations: Layout, actions: Layout) -> None:
        self._env, self._count = env, count
        self._observations, self._actions = observations, actions
        self.noise_size = arguments.count("noise_size", env.noise_size)
        limit = env.max_episode_steps
        self._limit = arguments.optional(arguments.positive_count)("max_episode_steps", limit)
        noise = np.zeros((2, count, self.noise_size), np.float32)
        self._trials: dict[str, _Trial] = {}
        state = self._try("initial", self._initial, noise[0])
        self._try("observation", self.observe, state)
        self._try("transition", self._transition, state, actions.zeros(count), noise[0])
        self._step_example = (state, np.zeros(count, np.int32)), actions.zeros(count), noise
        self._begin = XlaRunner(self._begun, noise[0])
        self._revision, self._checksum = revision_of(env), attribute_checksum(env)

    @property
    def misses_assignment(self) -> bool:
        return self._revision != revision_of(self._env)

    def misses_any_change(self) -> bool:
        """Also one made in place, which takes too long to look for at every step."""
        return self._checksum != attribute_checksum(self._env)

    @functools.cached_property
    def content(self) -> Hashable:
        """Equal for two that compute the same, so that one's compiled code serves the other."""
        traces = [trial.traced for trial in self._trials.values()]
        captured = (tensor.ref() for traced in traces for tensor in traced.captured_inputs)
        return self._count, self.noise_size, self._limit, *map(content_name, traces), *captured

    @functools.cached_property
    def _step(self) -> XlaRunner:
        return XlaRunner(self._stepped, self._step_example)

    @contextlib.contextmanager
    def _naming(self, method: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:
            raise ValueError(f"`{type(self._env).__name__}.{method}` failed: {error}") from error

    def _try(self, name: str, method: Callable[..., Tree], *examples: Tree) -> tuple[Tree, ...]:
        """Traces one method alone. Gives zeros like its outputs."""

        def flat(*leaves: tf.Tensor) -> Tree:
            return tree_leaves(method(*tree_like(examples, leaves)))

        with self._naming(name):
            specs = [tf.TensorSpec(x.shape, x.dtype) for x in tree_leaves(examples)]
            traced = trace(flat, specs)
            used = set(operation_types(traced))
            if drawn := [op for op in used if "Random" in op and "Stateless" not in op]:
                raise ValueError(f"{min(drawn)} would not follow the seed. Draw from `noise`.")
            if refused := used & NOT_FOR_XLA:
                raise ValueError(f"XLA cannot compile {min(refused)}.")
            if changes := [op for op in used if op.startswith(("Assign", "ResourceScatter"))]:
                raise ValueError(f"{min(changes)} changes a variable. Keep that in the state.")
            # The first call may have filled a cache.
            attributes = attribute_checksum(self._env)
            if constants_differ(traced, trace(flat, specs)):
                raise ValueError(
                    "It differs from call to call, but is compiled once, so a draw from NumPy or a "
                    "Python counter would stay fixed. Use `noise` and the state."
                )
            if attributes != attribute_checksum(self._env):
                raise ValueError("It changes the env's attributes. Keep what changes in the state.")
            self._trials[name] = _Trial(lambda given: method(*given), examples, traced)
            return tuple(np.zeros(x.shape, x.dtype.as_numpy_dtype) for x in traced.outputs)

    def _initial(self, noise: tf.Tensor) -> tuple[tf.Tensor, ...]:
        state = self._env.initial(noise)
        self._structure = tf.nest.map_structure(lambda _: None, state)
        leaves = map(tf.convert_to_tensor, tf.nest.flatten(state))
        return tuple(
            _shaped("Each part of the state", x, (self._count, *x.shape[1:])) for x in leaves
        )

    def _nested(self, state: Sequence[tf.Tensor]) -> Tree:
        return tf.nest.pack_sequence_as(self._structure, list(state))

    def observe(self, state: Sequence[tf.Tensor]) -> Tree:
        observed, layout = self._env.observation(self._nested(state)), self._observations

        def part(leaf: Leaf) -> tf.Tensor:
            try:
                values = tree_get(observed, leaf.path)
            except KeyError, IndexError, TypeError:
                raise ValueError(f"{leaf.name} is missing; the space is {layout.space}.") from None
            return _shaped(leaf.name, values, (self._count, *leaf.shape))

        return tree_map(part, layout.tree)

    def _transition(self, state: Sequence[tf.Tensor], actions: Tree, noise: tf.Tensor) -> Tree:
        actions = tree_map(lambda leaf, x: tf.cast(x, leaf.dtype), self._actions.tree, actions)
        result = self._env.transition(self._nested(state), actions, noise)
        if not isinstance(result, tuple | list) or len(result) != 3:
            raise ValueError("It must return (state, rewards, terminated).")
        tf.nest.assert_same_structure(self._structure, result[0], check_types=False)
        after = tuple(
            _shaped("Each part of the state", tf.convert_to_tensor(new, old.dtype), old.shape)
            for old, new in zip(state, tf.nest.flatten(result[0]), strict=True)
        )
        rewards = tf.cast(_shaped("`rewards`", result[1], (self._count,)), tf.float64)
        return after, rewards, tf.cast(_shaped("`terminated`", result[2], (self._count,)), tf.bool)

    def advance(
        self, position: Position, actions: Tree, noise: tf.Tensor
    ) -> tuple[Position, dict[str, Tree]]:
        """Traced. Gives the rows' outcome; where an episode ends, the position is a new one's."""
        state, rewards, terminated = self._transition(position.state, actions, noise[0])
        steps = position.steps + 1
        truncated = steps >= self._limit if self._limit else tf.zeros_like(terminated)
        ended = terminated | truncated
        outcome = {"new_obs": self.observe(state), "rewards": rewards}
        state = tree_map(functools.partial(where_rows, ended), self._initial(noise[1]), state)
        following = Position(state, tf.where(ended, 0, steps))
        return following, outcome | {"terminateds": terminated, "truncateds": truncated}

    def _begun(self, noise: tf.Tensor) -> Tree:
        state = self._initial(noise)
        return (state, tf.zeros(self._count, tf.int32)), self.observe(state)

    def _stepped(self, given: Tree) -> Tree:
        position, outcome = self.advance(Position(*given[0]), *given[1:])
        return tuple(position), self.observe(position.state), outcome

    def begin(self, noise: np.ndarray) -> tuple[Position, Tree]:
        """The first position, and its observations."""
        position, observations = self._run(self._begin, noise)
        return Position(*position), observations

    def step(
        self, position: Position, actions: Tree, noise: np.ndarray
    ) -> tuple[Position, Tree, Tree]:
        """`advance` from Python, with the next position's observations in the middle."""
        following, observations, outcome = self._run(self._step, (tuple(position), actions, noise))
        return Position(*following), observations, outcome

    def _run(self, runner: XlaRunner, given: Tree) -> Tree:
        try:
            return runner(tree_leaves(given))
        except XLA_ERRORS:
            # Only compiling each method alone tells which is at fault.
            for name, (method, examples, _) in self._trials.items():
                with self._naming(name):
                    XlaRunner(method, examples)(tree_leaves(examples))
            raise

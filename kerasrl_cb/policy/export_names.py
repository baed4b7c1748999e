"""An export's inputs and outputs in a table's terms: a tensor per column, and labels."""

import numpy as np
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.spaces.layout import Layout, Leaf
from kerasrl_cb.spaces.named import Columns, Labels
from kerasrl_cb.utils.trees import Tree, tree_leaves, tree_like, tree_map


def with_text_keys(tree: Tree) -> Tree:
    """A SavedModel has no others, and a table's columns may be numbered."""
    if isinstance(tree, dict):
        return {str(key): with_text_keys(item) for key, item in tree.items()}
    return tuple(map(with_text_keys, tree)) if isinstance(tree, tuple) else tree


class OuterForm:
    """For any other policy, that is just its spaces.

    Args:
        has_text: whether the format does. If not, labels go by their numbers.

    Attributes:
        observations: as the export takes them.
    """

    def __init__(self, observations: Layout, actions: Layout, *, has_text: bool) -> None:
        self._actions, self._has_text = actions, has_text
        space = observations.space
        self._names = space.names if isinstance(space, Columns) else []
        columns = [(name, spaces.Box(-np.inf, np.inf, ())) for name in self._names]
        self.observations = Layout(spaces.Dict(columns), "observation") if columns else observations

    def _labels_of(self, leaf: Leaf) -> tf.Tensor | None:
        is_labelled = self._has_text and isinstance(leaf.space, Labels)
        return tf.constant(leaf.space.labels) if is_labelled else None

    def specs(self) -> Tree:
        def spec(leaf: Leaf) -> tf.TensorSpec:
            labels = self._labels_of(leaf)
            return tf.TensorSpec(
                (None, *leaf.shape), leaf.dtype if labels is None else labels.dtype
            )

        return with_text_keys(tree_map(spec, self.observations.tree))

    def outward(self, batch: Tree) -> Tree:
        """Of the policy's own observations, for a format without text."""
        if self._names:
            return dict(zip(self._names, batch.T, strict=True))
        return tree_map(lambda _, values: values, self.observations.tree, batch)

    def inward(self, given: Tree) -> Tree:
        def coded(leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
            if (labels := self._labels_of(leaf)) is None:
                return values
            matches = tf.equal(values[:, None], labels)
            unknown = tf.boolean_mask(values, ~tf.reduce_any(matches, axis=1))
            check = tf.Assert(
                tf.size(unknown) == 0, [f"{leaf.name} has a label never seen:", unknown]
            )
            with tf.control_dependencies([check]):
                return tf.argmax(matches, axis=1)

        given = tree_like(self.observations.tree, tree_leaves(given))
        if self._names:
            return tf.stack([given[name] for name in self._names], axis=1)
        return tree_map(coded, self.observations.tree, given)

    def actions(self, env_actions: Tree) -> Tree:
        def convert(leaf: Leaf, values: tf.Tensor) -> tf.Tensor:
            labels = self._labels_of(leaf)
            return tf.cast(values, leaf.dtype) if labels is None else tf.gather(labels, values)

        return tree_map(convert, self._actions.tree, env_actions)

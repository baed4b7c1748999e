"""`RandomPolicy`: a baseline, an opponent, and the smallest scripted policy."""

import keras
import numpy as np

from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.sampling.protocols import Actions
from kerasrl_cb.spaces.layout import MASK_KEY, Leaf
from kerasrl_cb.spaces.masks import flat_mask, mask_format
from kerasrl_cb.utils.trees import Path, Tree, tree_length, tree_like


@keras.saving.register_keras_serializable("kerasrl_cb")
class RandomPolicy(Policy):
    """Uniform among the allowed actions, and standard normal where a Box has no bounds."""

    def compute_actions(  # type: ignore[override]
        self,
        obs_batch: Tree,
        state_batches: object = None,
        explore: bool = True,
        *,
        action_mask: Tree = None,
        **_: object,
    ) -> Actions:
        inputs, layout = self._predictor.checked_inputs(obs_batch, action_mask), self.action_layout
        count = tree_length(inputs["obs"])
        allowed = inputs.get(MASK_KEY, np.ones((count, mask_format(layout).width), bool))
        if self.observation_layout.has_mask:
            allowed = allowed & flat_mask(inputs["obs"][MASK_KEY], layout)
        masks = {path: allowed[:, place] for path, place in mask_format(layout).places.items()}
        actions, log_probs = zip(
            *(self._draw(leaf, count, masks) for leaf in layout.leaves), strict=True
        )
        extra = {"action_logp": np.sum(log_probs, axis=0, dtype=np.float32)}
        return layout.clip(tree_like(layout.tree, actions)), [], extra

    def _draw(
        self, leaf: Leaf, count: int, masks: dict[Path, np.ndarray]
    ) -> tuple[np.ndarray, np.ndarray]:
        """Actions, and their log-probability in the terms that a learning policy would use."""
        shape, generator = (count, *leaf.shape), self.generator
        if leaf.is_categorical:
            own = np.split(masks[leaf.path], np.cumsum(leaf.choices)[:-1], axis=1)
            picks = [
                np.where(mask, generator.random(mask.shape), -1).argmax(axis=1) for mask in own
            ]
            options = np.maximum([mask.sum(axis=1) for mask in own], 1)
            return np.stack(picks, axis=1).reshape(shape) + leaf.low, -np.log(options).sum(axis=0)
        if not leaf.is_box:
            may_be_off, may_be_on = (masks[leaf.path][:, i::2].reshape(shape) for i in (0, 1))
            is_free = may_be_off & may_be_on
            bits = np.where(is_free, generator.integers(2, size=shape), may_be_on)
            return bits, -np.log(2.0) * is_free.reshape(count, leaf.size).sum(axis=1)
        center, radius = leaf.center_and_radius
        unit = np.where(
            leaf.bounded, generator.uniform(-1, 1, shape), generator.standard_normal(shape)
        )
        density = np.where(leaf.bounded, -np.log(2.0), -0.5 * (unit**2 + np.log(2 * np.pi)))
        if leaf.dtype.kind != "f":
            return np.round(center + (radius + 0.5) * unit), density.reshape(count, -1).sum(axis=1)
        return center + radius * unit, density.reshape(count, -1).sum(axis=1)

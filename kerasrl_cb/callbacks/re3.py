"""RE3: a reward for novel states, from a random encoder (Seo et al., 2021)."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from kerasrl_cb.callbacks.hooks import DefaultCallbacks
from kerasrl_cb.callbacks.protocols import PolicyView
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.networks.normalizers import merged_variance
from kerasrl_cb.spaces.layout import MASK_KEY, Layout
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.trees import Tree, tree_get

# Enough for a fast matrix product, and few enough for their distances to stay in the cache.
_ROWS_PER_CHUNK = 80


def nearest_distances(points: np.ndarray, k: int) -> np.ndarray:
    """Each point's distance to its k-th nearest other point, or the farthest if there are fewer."""
    points = np.asarray(points, float).reshape(len(points), -1)
    points = points - points.mean(axis=0)
    # A point's own distance of zero takes place 0 in the order.
    k = min(k, len(points) - 1)
    half_norms = 0.5 * np.einsum("ij,ij->i", points, points)
    distances = []
    for start in range(0, len(points), _ROWS_PER_CHUNK):
        rows = points[start : start + _ROWS_PER_CHUNK]
        scores = rows @ points.T
        np.subtract(half_norms, scores, out=scores)
        # Finding the value and then its place is faster than `argpartition`.
        neighbours = np.argmax(scores == np.partition(scores, k, axis=1)[:, [k]], axis=1)
        distances.append(np.linalg.norm(rows - points[neighbours], axis=1))
    return np.concatenate(distances)


def _features(layout: Layout, observations: Tree) -> np.ndarray:
    """Bounded values in [-1, 1], so that units do not decide what counts as novel."""
    parts = []
    for leaf in layout.leaves:
        values = tree_get(observations, leaf.path)
        if leaf.path[:1] == (MASK_KEY,):
            continue
        sample = leaf.to_sample(values).reshape(len(values), -1)
        if leaf.is_categorical:
            parts += [sample[:, [i]] == np.arange(size) for i, size in enumerate(leaf.choices)]
        else:
            parts.append(sample)
    return np.concatenate(parts, axis=1, dtype=np.float32)


class RE3UpdateCallbacks(DefaultCallbacks):
    """Adds β·log(1 + d / running std of d) to the rewards that the learner sees.

    d is the distance from an observation's embedding to the `k_nn`-th nearest other one in the
    train batch. Reported returns stay the env's own.

    Args:
        embeds_dim: the size of an embedding.
        k_nn: which neighbour to measure to.
        beta: the weight of the bonus.
        rho: with `beta_schedule="linear_decay"`, β shrinks by this share each epoch.
        beta_schedule: "constant" or "linear_decay".
        seed: fixes the encoder, which is the same on every worker.
    """

    def __init__(
        self,
        embeds_dim: int = 128,
        k_nn: int = 50,
        beta: float = 0.1,
        rho: float = 1e-4,
        beta_schedule: str = "constant",
        seed: int = 0,
    ) -> None:
        super().__init__()
        self.embeds_dim = arguments.positive_count("embeds_dim", embeds_dim)
        self.k_nn = arguments.positive_count("k_nn", k_nn)
        self.beta = arguments.non_negative("beta", beta)
        self.rho = arguments.fraction("rho", rho)
        self.beta_schedule = arguments.one_of("constant", "linear_decay")(
            "beta_schedule", beta_schedule
        )
        self.seed = arguments.count("seed", seed)
        self.iteration = 0
        # By policy name: the count, mean and variance of the distances so far.
        self._moments: dict[str, list[float]] = {}
        self._weights: dict[int, tuple[np.ndarray, np.ndarray]] = {}

    @property
    def current_beta(self) -> float:
        decays = self.beta_schedule == "linear_decay"
        return self.beta * (1.0 - self.rho) ** self.iteration if decays else self.beta

    def embed(self, layout: Layout, observations: Tree) -> np.ndarray:
        features = _features(layout, observations)
        size, width = features.shape[1], self.embeds_dim
        if size not in self._weights:
            normal = np.random.default_rng(self.seed).standard_normal
            first = normal((size + 1, width), np.float32) / np.float32(size**0.5)
            self._weights[size] = first, normal((width, width), np.float32) / np.float32(width**0.5)
        first, second = self._weights[size]
        return np.maximum(features @ first[1:] + first[0], 0.0) @ second

    def on_postprocess_trajectory(  # type: ignore[override]
        self,
        *,
        postprocessed_batch: SampleBatch,
        policies: Mapping[str, PolicyView],
        policy_id: str,
        **_: object,
    ) -> None:
        layout = policies[policy_id].observation_layout
        postprocessed_batch["obs_embeds"] = self.embed(layout, postprocessed_batch["obs"])

    def on_learn_on_batch(  # type: ignore[override]
        self, *, policy: PolicyView, train_batch: SampleBatch, result: dict[str, Any], **_: object
    ) -> None:
        if "obs_embeds" not in train_batch:
            train_batch["obs_embeds"] = self.embed(policy.observation_layout, train_batch["obs"])
        distances = nearest_distances(train_batch["obs_embeds"], self.k_nn)
        deviation = self._running_deviation(getattr(policy, "policy_id", ""), distances)
        bonus = self.current_beta * np.log1p(distances / (deviation if deviation > 1e-8 else 1.0))
        train_batch["rewards"] = (train_batch["rewards"] + bonus).astype(np.float32)
        result["intrinsic_reward"] = float(bonus.mean())

    def _running_deviation(self, policy_id: str, distances: np.ndarray) -> float:
        count, mean, variance = self._moments.get(policy_id, (0.0, 0.0, 0.0))
        share = len(distances) / (count + len(distances))
        gap = float(distances.mean()) - mean
        variance = merged_variance(variance, float(distances.var()), share, gap)
        self._moments[policy_id] = [count + len(distances), mean + share * gap, variance]
        return variance**0.5

    def on_train_result(self, **_: object) -> None:
        self.iteration += 1

    def get_state(self) -> dict[str, Any]:
        return {"iteration": self.iteration, "moments": dict(self._moments)}

    def set_state(self, state: Json) -> None:
        self.iteration, self._moments = state["iteration"], dict(state["moments"])

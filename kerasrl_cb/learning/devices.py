"""`Devices`: where a policy's weights live, and how a minibatch is shared among their copies."""

import contextlib
import itertools
from collections.abc import Callable, Iterable

import keras
import tensorflow as tf

from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.utils.trees import Tree, tree_map


def _current_strategy() -> tf.distribute.Strategy | None:
    return tf.distribute.get_strategy() if tf.distribute.has_strategy() else None


class Devices:
    """Those of the `MirroredStrategy` in whose scope the policy was made, or else one device."""

    def __init__(self, policy_name: str, can_split: bool) -> None:
        self.strategy = strategy = _current_strategy()
        if strategy and not isinstance(strategy, tf.distribute.MirroredStrategy):
            raise ValueError(
                f"A policy cannot be made under a {type(strategy).__name__}. Use "
                "`MirroredStrategy` for several devices, and `num_workers` for several machines."
            )
        if strategy and not can_split:
            raise ValueError(
                f"{policy_name} cannot learn on several devices, so make it outside the "
                "`MirroredStrategy`'s scope. An on-policy algorithm can, such as PPO, APPO or "
                "IMPALA, if it keeps the usual `train_step` and sets `loss_ignores_padding`."
            )

    def scope(self) -> contextlib.AbstractContextManager[object]:
        """Goes around whatever makes variables, which Keras does lazily."""
        if _current_strategy() not in (None, self.strategy):
            raise ValueError(
                "This policy was made outside the scope of this `tf.distribute` strategy. Make or "
                "load it inside the scope, or use it outside."
            )
        return self.strategy.scope() if self.strategy else contextlib.nullcontext()

    def check_holds(self, what: str, variables: Iterable[keras.Variable]) -> None:
        for variable in variables:
            if getattr(variable.value, "distribute_strategy", None) is not self.strategy:
                raise ValueError(
                    f"{what} must be made in the same `MirroredStrategy` scope as the policy, or "
                    f"both outside any. `{variable.path}` was not."
                )

    def mean_over_shards(self, function: Callable[[Inputs], Tree], rows: Inputs, run: int) -> Tree:
        """`function(rows)`, for a function that gives means over rows, or their gradients.

        Each device takes its share of the rows, in whole sequences of `run` rows.
        """
        if (strategy := self.strategy) is None:
            return function(rows)
        count, num_runs = strategy.num_replicas_in_sync, rows["mask"].shape[0] // run
        edges = [run * -(-num_runs * index // count) for index in range(count + 1)]
        spans, total = list(itertools.pairwise(edges)), tf.reduce_sum(rows["mask"])

        def weighted(span: range) -> Tree:
            share = tf.reduce_sum(rows["mask"][span.start : span.stop]) / total
            # A device with no real row counts for nothing, but must not divide by zero.
            shard = rows.sliced(slice(span.start, span.stop) if span else slice(run))
            shard["mask"] = tf.where(share > 0, shard["mask"], 1.0)
            return tf.nest.map_structure(
                lambda value: share * tf.cast(value, tf.float32), function(shard)
            )

        shards = strategy.experimental_distribute_values_from_function(
            lambda context: range(*spans[context.replica_id_in_sync_group])
        )
        parts = _run(strategy, weighted, shards)
        return tf.nest.map_structure(lambda part: strategy.reduce("sum", part, axis=None), parts)

    def apply(
        self,
        optimizer: keras.optimizers.Optimizer,
        gradients: list[tf.Tensor],
        variables: list[keras.Variable],
    ) -> None:
        """One step on every copy of the variables."""
        if (strategy := self.strategy) is None:
            optimizer.apply(gradients, variables)
            return
        # Keras clips on each device and then sums, so equal shares would be clipped too little.
        shares = strategy.experimental_distribute_values_from_function(
            lambda context: (
                tree_map(tf.zeros_like, tuple(gradients))
                if context.replica_id_in_sync_group
                else tuple(gradients)
            )
        )

        def step(share: tuple[tf.Tensor, ...]) -> None:
            # Summing over devices needs tensors that have one.
            optimizer.apply(list(map(tf.identity, share)), variables)

        _run(strategy, step, shares)


def _run(strategy: tf.distribute.Strategy, function: Callable[..., Tree], value: Tree) -> Tree:
    return strategy.run(tf.autograph.experimental.do_not_convert(function), (value,))

"""From a loss function to one optimizer step."""

from collections.abc import Callable, Mapping, Sequence

import keras
import tensorflow as tf

from kerasrl_cb.compute.copies import copies_of
from kerasrl_cb.compute.private_keras import all_layers, take_added_losses
from kerasrl_cb.learning.gradients import Gradients, Learning, scaled_gradients
from kerasrl_cb.learning.protocols import Objective, Stats
from kerasrl_cb.networks.inputs import Inputs
from kerasrl_cb.utils.overrides import is_stock

Loss = Callable[[Inputs], tuple[tf.Tensor, Stats]]
_ON_POLICY_LOSSES: set[object] = set()


def cloning_loss(policy: Objective, batch: Inputs) -> tuple[tf.Tensor, Stats]:
    """The negative log-likelihood of recorded actions."""
    return -batch.mean(policy.action_distribution(batch).log_prob(batch["actions"])), {}


def clones_recorded_data[Method: Callable[..., object]](compute_loss: Method) -> Method:
    """Marks a loss that needs the policy's own rows. On recorded ones, cloning takes its place."""
    _ON_POLICY_LOSSES.add(compute_loss)
    return compute_loss


def is_replaced_by_cloning(policy: Objective) -> bool:
    is_marked = getattr(policy.compute_loss, "__func__", None) in _ON_POLICY_LOSSES
    return is_marked and is_stock(policy.train_step)


def minimize(
    policy: Learning,
    loss_of: Loss,
    minibatch: Inputs,
    variables: Sequence[keras.Variable] | None = None,
    *,
    regularizes_unused: bool = True,
) -> Stats:
    """One step, on all the policy's devices."""
    weights = policy.trainable_variables if variables is None else variables

    def differentiate(rows: Inputs) -> tuple[tf.Tensor, Stats, dict[int, tf.Tensor]]:
        tape, loss, stats = _taped_loss(policy, loss_of, rows, regularizes_unused)
        return loss, stats, scaled_gradients(policy, tape, loss, weights)

    devices, run = policy.learner.devices, policy.builder.sequence_length
    loss, stats, found = devices.mean_over_shards(differentiate, minibatch, run)
    gradients = Gradients(policy, [(g, weights[place]) for place, g in found.items()], loss)
    gradients.apply()
    return {**stats, "total_loss": loss, "grad_gnorm": gradients.norm}


def _taped_loss(
    policy: Objective, loss_of: Loss, minibatch: Inputs, regularizes_unused: bool
) -> tuple[tf.GradientTape, tf.Tensor, Stats]:
    """As in Keras, the layers' regularisers and added losses join the loss."""
    layers = all_layers(policy)
    targets = {id(layer) for target in policy.builder.targets for layer in all_layers(target)}
    take_added_losses(layers)
    with tf.GradientTape() as tape:
        result = loss_of(minibatch)
        if not (isinstance(result, tuple) and len(result) == 2 and isinstance(result[1], Mapping)):
            raise TypeError("`compute_loss` must return (loss, a dict of stats).")
        loss, stats = tf.cast(result[0], tf.float32), result[1]
        if loss.shape.rank:
            loss = minibatch.mean(tf.reshape(loss, [-1]))
        used = set(map(id, tape.watched_variables()))
        extras = [extra for own in minibatch.layer_losses.values() for extra in own]
        extras += take_added_losses([layer for layer in layers if id(layer) not in targets])
        extras += [
            weight.regularizer(weight)
            for weight in policy.trainable_variables
            if weight.regularizer is not None
            and (regularizes_unused or not used.isdisjoint(map(id, copies_of(weight.value))))
        ]
        for extra in extras:
            loss += tf.reduce_sum(tf.cast(extra, tf.float32))
    return tape, loss, dict(stats)

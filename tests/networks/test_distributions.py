import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.networks.distributions import ActionDistribution
from kerasrl_cb.networks.inputs import encode_actions
from kerasrl_cb.spaces.layout import Layout


@pytest.mark.parametrize("sizes", [[3], [2, 2, 2], [3, 3, 2, 4, 4], [[2, 3], [3, 3]]])
def test_masked_choices_of_any_sizes_against_numpy(sizes):
    layout, generator = Layout(spaces.MultiDiscrete(sizes), "action"), np.random.default_rng(0)
    starts = np.cumsum([0, *layout.choices])
    logits, other_logits, noise = generator.random((3, 6, starts[-1]), np.float32)
    mask = generator.random(logits.shape) < 0.6
    mask[:, starts[1:] - 1] = True
    ours, other = (ActionDistribution(layout, tf.constant(x), mask) for x in (logits, other_logits))
    actions = ours.sample(tf.constant(noise)).numpy()
    assert actions.shape == (6, *np.shape(sizes))

    def probabilities(values):
        weights = np.exp(values) * mask
        return weights / np.add.reduceat(weights, starts[:-1], axis=1).repeat(layout.choices, 1)

    p, q = probabilities(logits), probabilities(other_logits)
    log_p, log_q = (np.log(np.where(mask, x, 1.0)) for x in (p, q))
    chosen = np.zeros(mask.shape, bool)
    np.put_along_axis(chosen, actions.reshape(6, -1) + starts[:-1], True, axis=1)
    assert mask[chosen].all()
    np.testing.assert_array_equal(encode_actions(layout, tf.constant(actions)), chosen)
    np.testing.assert_allclose(ours.log_prob(actions), (log_p * chosen).sum(1), atol=1e-5)
    np.testing.assert_allclose(ours.entropy(), -(p * log_p).sum(1), atol=1e-5)
    np.testing.assert_allclose(ours.kl(other), (p * (log_p - log_q)).sum(1), atol=1e-5)
    best = [part.argmax(axis=1) for part in np.split(p, starts[1:-1], axis=1)]
    np.testing.assert_array_equal(np.reshape(ours.mode(), (6, -1)), np.transpose(best))

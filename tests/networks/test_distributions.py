import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

from kerasrl_cb.networks.distributions import ActionDistribution
from kerasrl_cb.networks.exploration import (
    EpsilonGreedy,
    NoisyAction,
    SquashedGaussian,
    uniform_actions,
)
from kerasrl_cb.networks.inputs import encode_actions
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.trees import tree_map


@pytest.mark.parametrize("sizes", [[3], [2, 2, 2], [3, 3, 2, 4, 4], [[2, 3], [3, 3]]])
def test_masked_choices_of_any_sizes_against_numpy(sizes):
    layout, generator = Layout(spaces.MultiDiscrete(sizes), "action"), np.random.default_rng(0)
    starts = np.cumsum([0, *layout.tree.choices])
    logits, other_logits, noise = generator.random((3, 6, starts[-1]), np.float32)
    mask = generator.random(logits.shape) < 0.6
    mask[:, starts[1:] - 1] = True
    ours, other = (ActionDistribution(layout, tf.constant(x), mask) for x in (logits, other_logits))
    actions = ours.sample(tf.constant(noise)).numpy()
    assert actions.shape == (6, *np.shape(sizes))

    def probabilities(values):
        weights = np.exp(values) * mask
        return weights / np.add.reduceat(weights, starts[:-1], axis=1).repeat(
            layout.tree.choices, 1
        )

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


def of(space, *parameters):
    return ActionDistribution(Layout(space, "action"), tf.constant([parameters], tf.float32))


LOG = np.log
BOX = spaces.Box(-1, 1, (1,))
# Parameters, an action, the parameters of another distribution; log-probability, entropy and KL.
KNOWN = {
    "categorical": (spaces.Discrete(2), [0, LOG(3)], [1], [0, 0], (-0.287682, 0.562335, 0.130812)),
    "bernoulli": (
        spaces.MultiBinary(2),
        [LOG(3), 0],
        [[0, 1]],
        [0, LOG(3)],
        (-2.079442, 1.255482, 0.274653),
    ),
    "normal": (BOX, [1, LOG(2)], [[2.0]], [0, 0], (-1.737086, 2.112086, 1.306853)),
    "both": (
        spaces.Tuple([spaces.Discrete(2), BOX]),
        [0, LOG(3), 1, LOG(2)],
        ([1], [[2.0]]),
        [0, 0, 0, 0],
        (-2.024768, 2.674421, 1.437665),
    ),
}


@pytest.mark.parametrize("case", KNOWN)
def test_known_values(case):
    space, parameters, action, others, expected = KNOWN[case]
    ours, action = of(space, *parameters), tree_map(tf.constant, action)
    found = ours.log_prob(action), ours.entropy(), ours.kl(of(space, *others))
    np.testing.assert_allclose(np.ravel(found), expected, atol=1e-5)


def test_known_values_of_the_off_policy_distributions():
    layout, half = Layout(BOX, "action"), tf.constant([[0.5]])
    squashed = SquashedGaussian(layout, tf.constant([[0.0, 0.0]]))
    greedy = EpsilonGreedy(tf.constant([[1.0, 2, 3]] * 2), np.array([[1, 1, 0]] * 2, bool), 0.2)
    found = [
        squashed.log_prob(half),
        squashed.reparameterized(tf.atanh(half))[1],
        NoisyAction(layout, tf.zeros((1, 1)), 0.5).log_prob(half),
        uniform_actions(layout, half)[1],
        greedy.log_prob(tf.constant([0, 1])),
    ]
    expected = [-0.782125, -0.782125, -0.725791, LOG(0.5), LOG(0.1), LOG(0.9)]
    np.testing.assert_allclose(np.concatenate(found), expected, atol=1e-5)
    assert np.exp(squashed.log_prob(tf.constant([[1.5]]))) == 0


@pytest.mark.parametrize("case", KNOWN)
def test_samples_have_the_stated_entropy(case):
    space, parameters, *_, expected = KNOWN[case]
    many = ActionDistribution(
        Layout(space, "action"), tf.constant([parameters] * 40_000, tf.float32)
    )
    noise = np.random.default_rng(0).random((40_000, many.noise_size), np.float32)
    assert -np.mean(many.log_prob(many.sample(noise))) == pytest.approx(expected[1], abs=0.015)

"""Between epochs a policy holds the average of its weights, and training never sees it."""

import keras
import numpy as np
import pytest

import kerasrl_cb as rl
from tests.envs_with_known_answers import Counter, Match
from tests.support import fit, reloaded, same_weights, small_dqn, small_ppo

STEPS = 400


def make(steps=40, **settings):
    return small_ppo(weight_averaging_steps=steps, lr=0.01, **settings)


def flat(policy):
    return np.concatenate([variable.numpy().ravel() for variable in policy.trainable_variables])


def by_round(policy, *callbacks, **options):
    seen = []
    keep = {"on_train_batch_end": lambda *_: seen.append(flat(policy))}
    fit(policy, Match, keep, *callbacks, **{"steps_per_epoch": STEPS} | options)
    return np.array(seen)


def test_training_is_the_same_with_and_without_it():
    averaged, plain = make(), make(0)
    rounds = by_round(averaged, epochs=2)
    np.testing.assert_array_equal(rounds, by_round(plain, epochs=2))
    np.testing.assert_array_equal(flat(plain), rounds[-1])
    # Each round is 10 steps, so by now it moves the average a quarter of the way.
    shares = 0.25 * 0.75 ** np.arange(30)
    np.testing.assert_allclose(flat(averaged), shares @ rounds[:-31:-1], atol=2e-3)
    assert np.abs(flat(averaged) - rounds[-1]).max() > 4e-3


def test_a_young_policy_keeps_its_latest_weights():
    policy = make(STEPS)
    np.testing.assert_array_equal(by_round(policy)[-1], flat(policy))


def test_validation_sees_what_is_left_in_the_policy():
    policy, seen = make(), []
    by_round(policy, {"on_test_begin": lambda _: seen.append(flat(policy))}, validation_episodes=1)
    np.testing.assert_array_equal(seen[0], flat(policy))


@pytest.mark.parametrize("way", ["keras", "weights", "state", "checkpoint"])
def test_a_saved_policy_acts_by_the_average_and_goes_on_from_the_latest(way, tmp_path):
    policy = make()
    latest = by_round(policy, rl.callbacks.Checkpoint(tmp_path / "run"))[-1]
    other = make(observation_space=Match.observation_space, action_space=policy.action_space)
    if way == "keras":
        other = reloaded(policy, tmp_path)
    elif way == "weights":
        policy.save_weights(tmp_path / "a.weights.h5")
        other.load_weights(tmp_path / "a.weights.h5")
    elif way == "state":
        other.set_state(policy.get_state())
    else:
        with rl.Algorithm(other := make(), None) as algorithm:
            algorithm.restore(tmp_path / "run")
    assert same_weights(other, policy)
    first = []
    fit(other, Match, {"on_train_batch_begin": lambda *_: first.append(flat(other))})
    np.testing.assert_array_equal(first[0], latest)


@pytest.mark.parametrize("change", ["weights", "rate", "frozen"])
def test_after_a_change_training_goes_on_from_the_policy_as_it_is(change):
    policy, first = make(), []
    by_round(policy)
    if change == "weights":
        policy.policy_network.head.bias.assign([1.0, 2.0])
    elif change == "rate":
        policy.configure(lr=0.0)
    else:
        policy.policy_network.trainable = False
    before = flat(policy)
    fit(policy, Match, {"on_train_batch_begin": lambda *_: first.append(flat(policy))})
    np.testing.assert_array_equal(first[0], before)


def test_the_best_weights_come_back_as_they_were_validated():
    policy, seen = small_dqn(weight_averaging_steps=20), []
    stop = keras.callbacks.EarlyStopping("timesteps_total", mode="min", restore_best_weights=True)
    keep = {"on_epoch_end": lambda *_: seen.append(flat(policy))}
    fit(policy, Counter, keep, stop, epochs=3, steps_per_epoch=160)
    np.testing.assert_array_equal(flat(policy), seen[0])

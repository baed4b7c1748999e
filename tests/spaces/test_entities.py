"""`Sequence` observations."""

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.spaces.layout import Layout
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces
from tests.support import FORMATS, exported, fit, reloaded, sample, small_ppo

POINTS = spaces.Sequence(spaces.Box(5, 9, (2,)))
UNITS = spaces.Dict(kind=spaces.Discrete(3, start=1), at=SCALAR)


def outputs_for(policy, observations):
    return policy.compute_actions(observations, explore=False)[2]["action_dist_inputs"]


@pytest.mark.parametrize(
    ("stack", "value"),
    [
        (False, ({"kind": 3, "at": [0.5]}, {"kind": 1, "at": [2.0]})),
        (True, {"kind": np.array([3, 1]), "at": np.array([[0.5], [2.0]])}),
    ],
)
def test_entities_become_rows_and_a_mask(stack, value):
    space = spaces.Sequence(UNITS, stack=stack)
    layout = Layout(spaces.Dict(units=space), "observation", None, 3)
    empty = {"kind": np.zeros(0, int), "at": np.zeros((0, 1))} if stack else ()
    batch = layout.stack([{"units": value}, {"units": empty}])
    assert batch["units"]["mask"].tolist() == [[1, 1, 0], [0, 0, 0]]
    assert batch["units"]["rows"][0].tolist() == [[0.5, 0, 0, 1], [2, 1, 0, 0], [0, 0, 0, 0]]
    for again in (batch, {"units": (value, empty)}):
        np.testing.assert_array_equal(layout.batch(again)["units"]["rows"], batch["units"]["rows"])


TRAINED = small_ppo(max_entities=60, lr=0.05)


@given(st.integers(0, 8), st.integers(0, 99))
def test_order_and_padding_do_not_matter(count, seed):
    if not TRAINED.built:
        fit(TRAINED, lambda: AnySpaces(POINTS))
    random = np.random.default_rng(seed)
    points, rows, mask = (
        random.uniform(5, 9, (count, 2)),
        random.normal(size=(1, 60, 2)),
        np.zeros((1, 60)),
    )
    places = random.permutation(60)[:count]
    rows[0, places], mask[0, places] = points, 1
    expected = outputs_for(TRAINED, [points.tolist(), [*points, [5, 9]]])
    np.testing.assert_allclose(
        outputs_for(TRAINED, {"rows": rows, "mask": mask})[0], expected[0], atol=1e-5
    )
    assert not np.array_equal(*expected)


def test_statistics_leave_padding_out():
    fit(policy := small_ppo(max_entities=60), lambda: AnySpaces(POINTS), steps_per_epoch=100)
    (moments,) = policy.input_encoder.normalizers.values()
    np.testing.assert_allclose(moments.mean.numpy(), 7, atol=0.3)


def test_too_many_entities_and_bad_ones_are_errors():
    policy = small_ppo(max_entities=2, observation_space=POINTS, action_space=TWO)
    for bad, cause in [
        ([[5, 5]] * 3, "3 entities, and `max_entities` is 2"),
        ([[5, np.nan]], "NaN"),
        ([[5]], "shape"),
        (5, "not a sequence"),
    ]:
        with pytest.raises(ValueError, match=cause):
            policy.predict([bad])
    with pytest.raises(ValueError, match="max_entities"):
        fit(policy, lambda: AnySpaces(POINTS), steps_per_epoch=100)
    with pytest.raises(ValueError, match="action space"):
        rl.PPO(observation_space=SCALAR, action_space=POINTS)


def test_an_encoder_gets_the_rows_and_their_mask():
    inputs = {"rows": keras.Input((60, 2)), "mask": keras.Input((60,))}
    total = keras.ops.sum(inputs["rows"] * inputs["mask"][..., None], axis=1)
    policy = small_ppo(
        encoder=keras.Model(inputs, total), max_entities=60, normalize_observations=False
    )
    batch = sample(policy, gym.vector.SyncVectorEnv([lambda: AnySpaces(POINTS)] * 2))
    features = policy.policy_network.torso.run(policy.as_inputs(batch))
    np.testing.assert_allclose(features, batch["obs"]["rows"].sum(axis=1), rtol=1e-5)


@pytest.mark.parametrize("format", FORMATS)
def test_an_export_takes_the_padded_form(format, tmp_path):
    space = spaces.Dict(me=SCALAR, others=POINTS)
    policy = reloaded(
        small_ppo(observation_space=space, action_space=TWO, max_entities=2), tmp_path
    )
    given = {
        "me": np.ones((1, 1), np.float32),
        "others_mask": np.int8([[1, 0]]),
        "others_rows": np.float32([[[6, 7], [0, 0]]]),
    }
    served = exported(policy, tmp_path, format, outputs=["value"])(**given)["value"]
    expected = policy.predict([{"me": [1], "others": [[6, 7]]}], outputs=["value"])["value"]
    np.testing.assert_allclose(served, expected, atol=1e-5)

import json

import numpy as np
import pytest
from gymnasium import spaces
from hypothesis import given
from hypothesis import strategies as st

from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.serialization import space_from_json, space_to_json

shapes = st.lists(st.integers(1, 3), max_size=3).map(tuple)
leaves = st.one_of(
    st.builds(spaces.Discrete, st.integers(1, 5), start=st.integers(-3, 3)),
    st.builds(spaces.MultiBinary, st.integers(1, 4)),
    st.builds(spaces.MultiDiscrete, st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    st.builds(spaces.Box, st.just(0), st.just(9), shapes, st.sampled_from([np.uint8, np.int64])),
    st.builds(
        spaces.Box, st.sampled_from([-np.inf, -0.2]), st.just(np.inf), shapes, st.just(np.float64)
    ),
)
any_space = st.recursive(
    leaves,
    lambda inner: (
        st.lists(inner, min_size=1, max_size=3).map(spaces.Tuple)
        | st.dictionaries(st.sampled_from("zya"), inner, min_size=1).map(
            lambda d: spaces.Dict(list(d.items()))
        )
    ),
    max_leaves=5,
)


@given(any_space)
def test_a_space_survives_strict_json(space):
    assert space_from_json(json.loads(json.dumps(space_to_json(space), allow_nan=False))) == space


@given(any_space)
def test_values_survive_stacking(space):
    space.seed(0)
    layout, values = Layout(space, "action"), [space.sample() for _ in range(3)]
    for before, after in zip(values, layout.unstack(layout.stack(values)), strict=True):
        assert space.contains(after)
        np.testing.assert_equal(after, before)


@pytest.mark.parametrize(
    ("space", "value", "message"),
    [
        (spaces.Box(0, 1, (2,)), [0.0], r"shape \(1,\)"),
        (spaces.Box(0, 1, (2,)), [0.0, np.nan], "NaN"),
        (spaces.Box(0, 1, (2,), np.float64), [0.0, 1e300], "infinite"),
        (spaces.Box(0, 255, (2,), np.uint8), [0, 256], "outside"),
        (spaces.Box(0, 255, (2,), np.uint8), [0.5, 0.1], "fractions"),
        (spaces.Discrete(3, start=2), 1, "outside"),
        (spaces.Discrete(3), None, "not numeric"),
        (spaces.Dict(a=spaces.Discrete(2)), {"b": 0}, r"observation\['a'\] is missing"),
    ],
)
def test_a_value_that_does_not_fit_is_named(space, value, message):
    with pytest.raises(ValueError, match=message):
        Layout(space, "observation").stack([value])


def test_an_unsupported_leaf_is_named():
    with pytest.raises(ValueError, match=r"\['note'\] is Text"):
        Layout(spaces.Dict(note=spaces.Text(5)), "observation")

import numpy as np
import pytest
import tensorflow as tf
from hypothesis import given
from hypothesis import strategies as st

from kerasrl_cb.networks.normalizers import RunningMoments


def update(moments, rows, **options):
    """The last row is padding."""
    rows = np.float32([*rows, np.zeros_like(rows[0])])
    moments.update(tf.constant(rows), tf.constant([1.0] * (len(rows) - 1) + [0.0]), **options)


@given(st.lists(st.integers(1, 30), min_size=1, max_size=4))
def test_merged_moments_are_those_of_all_rows_even_near_1000(sizes):
    rows = np.float32(np.random.default_rng(0).normal(1000, 0.5, (sum(sizes), 2)))
    moments = RunningMoments((2,))
    for part in np.split(rows, np.cumsum(sizes)[:-1]):
        update(moments, part)
    np.testing.assert_allclose(moments.mean.numpy(), rows.astype(float).mean(axis=0), rtol=1e-6)
    np.testing.assert_allclose(moments.variance.numpy(), rows.astype(float).var(axis=0), atol=1e-3)


def test_drift_in_value_targets_is_not_counted_as_spread():
    moments = RunningMoments()
    for level in (0, -30, -60):
        update(moments, level + np.tile([-2.0, 2.0], 1024), follows_drift=True)
    assert (float(moments.mean), float(moments.deviation)) == pytest.approx((-60, 2), rel=0.01)


def test_chance_differences_between_rounds_barely_move_the_value_mean():
    moments = RunningMoments()
    for level in [0] * 50 + [1]:
        update(moments, level + np.tile([-10.0, 10.0], 1024), follows_drift=True)
    assert float(moments.mean) == pytest.approx(1 / 51, rel=1e-3)

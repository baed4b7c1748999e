"""A damaged file either gives what was written, or an error with its name."""

import numpy as np
import pytest

import kerasrl_cb as rl
from kerasrl_cb.utils.archive import read_archive, write_archive
from tests.envs_with_known_answers import Counter
from tests.support import SPACES


def damaged_versions(data, stride):
    yield from (data[:length] for length in range(0, len(data), 97))
    for position in range(0, len(data), stride):
        flipped = bytearray(data)
        flipped[position] ^= 1 << (position // stride % 8)
        yield bytes(flipped)


def count_refusals(path, read, stride):
    expected, refusals = read(), 0
    for data in damaged_versions(path.read_bytes(), stride):
        path.write_bytes(data)
        try:
            found = read()
        except ValueError as error:
            assert path.name in str(error) and "damaged" in str(error)
            refusals += 1
        else:
            np.testing.assert_equal(found, expected)
    return refusals


def test_a_recording(tmp_path):
    policy = rl.RandomPolicy(seed=0, **SPACES)
    policy.evaluate(Counter, num_episodes=2, callbacks=rl.callbacks.SampleRecorder(tmp_path))
    (path,) = tmp_path.iterdir()

    def read():
        return [dict(batch) for batch in rl.load_samples(tmp_path).recording.batches()]

    assert count_refusals(path, read, stride=11) > 100


def test_an_archive(tmp_path):
    path = tmp_path / "state.npz"
    write_archive(path, {"weights": np.arange(30.0), "pair": (1, "a")})
    assert count_refusals(path, lambda: read_archive(path), stride=1) > 500


def test_a_shape_that_shrank_does_not_hide_the_checksum(tmp_path):
    path = tmp_path / "state.npz"
    write_archive(path, np.zeros(30_000))
    path.write_bytes(path.read_bytes().replace(b"(30000,)", b"(10000,)"))
    with pytest.raises(ValueError, match="state.npz is truncated, damaged"):
        read_archive(path)

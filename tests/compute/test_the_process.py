"""Training leaves the process as it found it, and threads may share a policy."""

import gc
import os
import stat
import weakref
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kerasrl_cb as rl
from kerasrl_cb.compute import private_tensorflow
from tests.envs_with_known_answers import Counter, Match
from tests.support import SPACES, fit, run_python, small_ppo


def test_policies_train_in_threads_and_stderr_is_kept():
    def train(seed):
        fit(policy := small_ppo(seed=seed), Counter)
        return policy.get_weights()[-1]

    before = os.fstat(2)
    with ThreadPoolExecutor(3) as pool:
        together = list(pool.map(train, range(3)))
    assert os.path.samestat(before, os.fstat(2))
    np.testing.assert_array_equal(together, [train(seed) for seed in range(3)])


def test_one_policy_is_evaluated_from_three_threads():
    class Always(Match):
        def __init__(self, sign):
            super().__init__(continuous=True)
            self.fixed = sign

        def reset(self, **options):
            self.sign = self.fixed
            return np.float32([self.sign]), {}

    def score(sign):
        return policy.evaluate(lambda: Always(sign), num_episodes=2000)["episode_return_mean"]

    policy, signs = small_ppo(), [-3.0, 0.5, 2.0]
    expected = list(map(score, signs))
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(score, signs)) == expected


def test_dropped_policies_are_freed_and_share_what_xla_compiled():
    def train(seed):
        policy = rl.PPO(hidden_units=[5], rollout_fragment_length=10, seed=seed, lr=seed * 1e-3)
        fit(policy, Counter)
        return policy, set(private_tensorflow._registrations)

    first, compiled = train(1)
    second, also_compiled = train(2)
    assert compiled and also_compiled <= compiled
    references = list(map(weakref.ref, (first, second)))
    del first, second
    gc.collect()
    assert [reference() for reference in references] == [None, None]


def test_a_saved_files_folder_is_synced(tmp_path, monkeypatch):
    synced, fsync = [], os.fsync
    monkeypatch.setattr(os, "fsync", lambda file: (synced.append(os.fstat(file)), fsync(file)))
    small_ppo(**SPACES).save(tmp_path / "policy.keras")
    assert stat.S_ISREG(synced[0].st_mode) and os.path.samestat(synced[-1], tmp_path.stat())


def test_the_plain_route_runs_when_private_names_have_moved():
    program = """
import builtins, sys
import tensorflow

if sys.argv[1] == "moved":
    usual = builtins.__import__

    def without_private_names(name, scope=None, *rest, **options):
        is_ours = (scope or {}).get("__name__", "").startswith("kerasrl_cb")
        if is_ours and name.startswith(("tensorflow.python", "tensorflow.compiler")):
            raise ImportError(name)
        return usual(name, scope, *rest, **options)

    builtins.__import__ = without_private_names

import kerasrl_cb as rl

policy = rl.PPO(rollout_fragment_length=32, num_sgd_iter=2, seed=0)
print(policy.fit("CartPole-v1", steps_per_epoch=512, verbose=0).history["loss"][0])
"""
    plain, fast = (float(run_python("-c", program, case).stdout) for case in ("moved", "there"))
    assert plain == pytest.approx(fast, rel=1e-3)

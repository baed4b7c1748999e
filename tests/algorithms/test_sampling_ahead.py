"""V-trace, and APPO and IMPALA in one process."""

import _thread
import signal
import sqlite3
import threading
import time

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.data.returns import add_vtrace
from tests.envs_with_known_answers import AnySpaces, Counter, Lifetimes, Masked, Match
from tests.support import (
    TrainBatches,
    each_epoch,
    exported,
    fit,
    reloaded,
    same_weights,
    small_ppo,
    without_xla,
)


def small_appo(**settings):
    return small_ppo(rl.APPO, **settings)


def rows_with(ratios, **columns):
    return rl.SampleBatch(
        action_logp=np.log(ratios), behavior_logp=np.zeros(len(ratios)), **columns
    )


def test_vtrace_across_a_termination_a_time_limit_and_a_cut():
    rows = rows_with(
        [0.5, 2.0, 1.0, 0.25, 0.5],
        rewards=[1.0, 2.0, 3.0, 4.0, 5.0],
        vf_preds=[1.0, 4.0, 2.0, 2.0, 0.0],
        values_bootstrapped=[9.0, 9.0, 9.0, 12.0, 6.0],
        terminateds=[0, 1, 0, 0, 0],
        truncateds=[0, 0, 0, 1, 0],
    )
    add_vtrace(rows, 0.5, 1.0)
    # From each end: 2 - 4; ½ (1 + 2 - 1 - 1). ¼ (4 + 6 - 2); 3 + 1 - 2 + 1. ½ (5 + 3).
    assert rows["advantages"].tolist() == [0.5, -2, 3, 2, 4]
    assert rows["value_targets"].tolist() == [1.5, 2, 5, 4, 4]


@given(st.integers(1, 20), st.integers(0, 99))
def test_on_policy_it_gives_the_n_step_return(count, seed):
    rewards, values = np.random.default_rng(seed).normal(size=(2, count))
    rows = rows_with(
        np.ones(count),
        rewards=rewards,
        vf_preds=values,
        values_bootstrapped=np.full(count, 3.0),
        terminateds=np.zeros(count),
    )
    returns = [np.append(rewards[t:], 3.0) @ 0.9 ** np.arange(count - t + 1) for t in range(count)]
    np.testing.assert_allclose(add_vtrace(rows, 0.9, 1.0)["value_targets"], returns, atol=1e-5)


@pytest.mark.parametrize("lag", [0, 1, 3])
def test_rows_come_from_the_weights_of_exactly_that_many_rounds_ago(lag):
    policy, seen, biases = (
        small_appo(max_policy_lag=lag, lr=0.05, hidden_units=[], normalize_observations=False),
        TrainBatches(),
        [],
    )
    note = {
        "on_train_batch_begin": lambda *_: biases.append(
            policy.predict([[0.0]], outputs=["probabilities"])
        )
    }
    logs = fit(
        policy, lambda: Counter(1), note, seen.callback, epochs=2, steps_per_epoch=50
    ).history
    assert logs["policy_lag"][-1] == lag and logs["num_dropped_steps"] == [0, 0]
    for number in range(5, 10):
        rows = seen[number]
        for column, age in (("behavior_logp", lag), ("action_logp", 0)):
            chances = biases[number - age]["probabilities"][0]
            np.testing.assert_allclose(np.exp(rows[column]), chances[rows["actions"]], atol=1e-5)
    assert (seen.joined()["t"] == 0).all() and len({*seen.joined()["eps_id"]}) == 100


@pytest.mark.parametrize("cls", [rl.APPO, rl.IMPALA])
def test_it_learns_reproduces_and_is_exported(cls, tmp_path):
    runs = [without_xla(cls(rollout_fragment_length=32, lr=0.01, seed=0)) for _ in range(2)]
    for policy, hooks in zip(runs, (None, {"on_episode_end": lambda: None}), strict=True):
        fit(policy, Match, hooks, steps_per_epoch=1000)
    assert same_weights(*runs)
    serve = exported(reloaded(runs[0], tmp_path), tmp_path, "tf_saved_model")
    assert serve(observations=np.float32([[-1], [1]]))["actions"].tolist() == [0, 1]


def test_masks_memory_views_and_several_agents():
    settings = {
        "use_lstm": True,
        "view_requirements": {"past": rl.ViewRequirement("obs", "-1:0")},
        "lr": 0.0,
    }
    policy, seen = small_appo(normalize_observations=False, **settings), TrainBatches()
    fit(
        policy,
        lambda: Masked(in_info=True),
        seen.callback,
        steps_per_epoch=40,
        validation_episodes=1,
    )
    np.testing.assert_allclose(
        seen.joined()["action_logp"], seen.joined()["behavior_logp"], atol=1e-5
    )
    assert policy.action_runner.needs_info_mask
    for other, lag in ((small_appo, 1), (small_ppo, 0)):
        team = rl.MultiAgentPolicy({"a": small_appo(), "b": other()})
        logs = fit(team, Lifetimes, epochs=2).history
        assert logs["policy_lag"][-1] == lag and np.isfinite(logs["b/loss"]).all()


def test_a_hooks_edits_count():
    def edit(postprocessed_batch):
        postprocessed_batch["advantages"][:] = 7

    fit(
        small_appo(),
        AnySpaces,
        {"on_postprocess_trajectory": edit},
        (seen := TrainBatches()).callback,
    )
    assert (seen.joined()["advantages"] == 7).all()


def test_sampling_overlaps_the_updates_but_no_two_hooks_overlap():
    active, overlaps, sampled = [], [], threading.Event()

    def hook(*_, **__):
        active.append(1)
        time.sleep(0.001)
        overlaps.append(len(active) > 1)
        active.pop()

    class Waiting(rl.APPO):
        def learn_on_batch(self, batch):
            assert sampled.wait(30)
            return super().learn_on_batch(batch)

    hooks = dict.fromkeys(
        ("on_episode_step", "on_learn_on_batch", "on_train_batch_end", "on_train_result"), hook
    )
    signals = {"on_learn_on_batch": lambda: sampled.clear(), "on_sample_end": lambda: sampled.set()}
    fit(small_ppo(Waiting), Counter, hooks, signals, steps_per_epoch=40)
    assert len(overlaps) > 50 and not any(overlaps)


def test_an_env_stays_in_the_thread_that_made_it():
    class Logging(Counter):
        def __init__(self):
            super().__init__()
            self.database = sqlite3.connect(":memory:")

        def step(self, action):
            self.database.execute("select 1")
            return super().step(action)

        def close(self):
            self.database.close()

    assert fit(small_appo(), Logging, steps_per_epoch=40).history["policy_lag"][0] > 0


def test_the_sampling_copy_follows_a_policys_own_numbers():
    class Shaped(rl.APPO):
        bonus = 0.0

        def postprocess_trajectory(self, batch, others=None, episode=None):
            batch["bonus"] = np.full(batch.count, self.bonus)
            return super().postprocess_trajectory(batch, others, episode)

    policy, seen = small_ppo(Shaped), TrainBatches()
    policy.bonus = 5.0
    later = each_epoch(lambda *_: setattr(policy, "bonus", 7.0))
    fit(policy, Counter, seen.callback, later, epochs=2, steps_per_epoch=40)
    assert (seen[0]["bonus"][0], seen[-1]["bonus"][0]) == (5.0, 7.0)


def test_max_steps_and_checkpoints(tmp_path):
    for limit in (25, 47):
        env, policy = Counter(), small_appo(max_policy_lag=2)
        policy.fit(
            env,
            max_steps=limit,
            steps_per_epoch=20,
            callbacks=rl.callbacks.Checkpoint(tmp_path),
            verbose=0,
        )
        assert policy.timestep == limit
    assert env.total_steps == 22


@pytest.mark.parametrize("fault", ["env", "hook", "learner", "Ctrl-C"])
def test_any_end_leaves_no_thread_and_gives_the_first_cause(fault, request):
    # A shell's background job starts with SIGINT ignored.
    usual = signal.signal(signal.SIGINT, signal.default_int_handler)
    request.addfinalizer(lambda: signal.signal(signal.SIGINT, usual))

    def fail(*_):
        raise OSError(fault)

    class Faulty(Counter):
        def step(self, action):
            if self.total_steps == 15 and fault != "hook":
                {"env": fail, "learner": lambda: time.sleep(0.2), "Ctrl-C": _thread.interrupt_main}[
                    fault
                ]()
            return super().step(action)

    policy = small_ppo(type("Own", (rl.APPO,), {"after_learn": fail} if fault == "learner" else {}))
    hooks = {"on_episode_step": lambda env: fault == "hook" and env.steps_taken == 15 and fail()}
    with pytest.raises(
        KeyboardInterrupt if fault == "Ctrl-C" else OSError,
        match=None if fault == "Ctrl-C" else fault,
    ):
        fit(policy, Faulty, hooks, steps_per_epoch=1000)
    assert not [thread for thread in threading.enumerate() if "kerasrl_cb" in thread.name]
    assert policy.predict([[0.0]]).shape == (1,)

import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from kerasrl_cb.data.minibatches import plan_minibatches
from kerasrl_cb.data.returns import add_advantages, discounted_sums


def batch_of_five():
    return rl.SampleBatch(
        obs={"x": np.arange(5.0), "pair": (np.arange(5), np.ones((5, 2)))},
        eps_id=[7, 7, 3, 3, 7],
        dones=[False, False, False, True, True],
        infos=[{"n": n} for n in range(5)],
    )


def test_slices_rows_and_copies():
    batch = batch_of_five()
    assert batch.count == len(batch) == 5
    assert batch[1:3]["obs"]["x"].tolist() == [1, 2]
    assert [row["infos"]["n"] for row in batch.rows()] == [0, 1, 2, 3, 4]
    duplicate = batch.copy()
    duplicate["obs"]["x"][:], duplicate["infos"][0]["n"] = 9, 9
    assert (batch["obs"]["x"][0], batch["infos"][0]["n"]) == (0, 0)
    assert pickle.loads(pickle.dumps(batch))["eps_id"].tolist() == [7, 7, 3, 3, 7]
    assert batch["terminateds"].tolist() == batch["dones"].tolist()


def test_shuffling_keeps_rows_and_sequences_whole():
    batch = batch_of_five().shuffle(seed=0)
    assert batch["obs"]["x"].tolist() == [info["n"] for info in batch["infos"]] != [0, 1, 2, 3, 4]
    sequences = rl.SampleBatch(t=[0, 1, 2, 0, 1, 0], seq_lens=[3, 2, 1]).shuffle(seed=0)
    assert sequences["t"].tolist() == [t for n in sequences["seq_lens"] for t in range(n)]


def test_split_and_concat():
    parts = batch_of_five().split_by_episode()
    assert [part["obs"]["x"].tolist() for part in parts] == [[0, 1, 4], [2, 3]]
    parts[1]["bonus"] = [1.0, 2.0]
    assert rl.SampleBatch.concat_samples(parts)["bonus"].tolist() == [0, 0, 0, 1, 2]


def test_a_column_of_the_wrong_length_is_named():
    with pytest.raises(ValueError, match="`rewards` has 1 rows"):
        rl.SampleBatch(obs=[1, 2], rewards=[1])


def test_a_dataset_holds_every_row_once():
    parts = list(batch_of_five().as_dataset(2, shuffle=True, seed=0).as_numpy_iterator())
    assert [len(part["eps_id"]) for part in parts] == [2, 2, 1]
    assert sorted(np.concatenate([part["obs"]["x"] for part in parts])) == [0, 1, 2, 3, 4]


def test_only_the_default_policy_is_unwrapped():
    batch = batch_of_five()
    assert rl.MultiAgentBatch.wrap_as_needed({"default_policy": batch}, 5) is batch
    both = rl.MultiAgentBatch.wrap_as_needed({"a": batch, "b": batch[:2]}, 5)
    assert (both.env_steps(), both.agent_steps()) == (5, 7)
    with pytest.raises(ValueError, match="policy_id"):
        both.as_dataset(2)


def test_gae_by_hand():
    """Three trajectories: truncated, terminated, and cut. γ = 0.5 and λ = 0.5."""
    batch = rl.SampleBatch(
        rewards=[1.0, 2.0, 3.0, 4.0, 5.0],
        vf_preds=[2.0, 4.0, 6.0, 8.0, 2.0],
        values_bootstrapped=[99.0, 10.0, 99.0, 99.0, 4.0],
        terminateds=[False, False, False, True, False],
        truncateds=[False, True, False, False, False],
    )
    add_advantages(batch, 0.5, 0.5)
    # The errors are 1, 3; 1, -4; and 5.
    assert batch["advantages"].tolist() == [1.75, 3.0, 0.0, -4.0, 5.0]
    assert batch["value_targets"].tolist() == [3.75, 7.0, 6.0, 4.0, 7.0]


@given(st.lists(st.tuples(st.floats(-9, 9), st.booleans()), max_size=40), st.floats(0, 1))
def test_discounted_sums_follow_the_recurrence_and_ignore_other_trajectories(rows, discount):
    terms, ends = np.array([*rows, (1.0, True)]).T
    ends, expected = ends.astype(bool), terms.copy()
    for row in np.flatnonzero(~ends)[::-1]:
        expected[row] += discount * expected[row + 1]
    alone = discounted_sums(terms, discount, ends)
    np.testing.assert_allclose(alone, expected, atol=1e-9)
    among = discounted_sums(
        np.append(terms, [np.nan] * 70), discount, np.append(ends, [False] * 70)
    )
    np.testing.assert_array_equal(among[: len(alone)], alone)


def test_rllibs_compute_advantages_without_gae():
    batch = rl.SampleBatch(rewards=[1.0, 1.0], vf_preds=[1.0, 2.0])
    rl.compute_advantages(batch, last_r=4.0, gamma=0.5, lambda_=0.1, use_gae=False)
    assert batch["value_targets"].tolist() == [2.5, 3.0]


@given(st.integers(1, 200), st.integers(1, 9), st.integers(1, 3), st.integers(1, 5))
def test_each_pass_has_every_row_once_in_even_minibatches(count, width, passes, run):
    plan = plan_minibatches(count, width * run, passes, np.random.default_rng(0), run)
    for one_pass in plan.reshape(passes, -1):
        assert sorted(one_pass[one_pass >= 0]) == list(range(count))
    rows = np.maximum(plan, ~plan)
    assert rows.max() < count
    runs_per_update = (plan[:, ::run] >= 0).sum(axis=1)
    assert runs_per_update.max() - runs_per_update.min() <= 1 <= runs_per_update.min()
    assert (rows[:, ::run] % run == 0).all()


@pytest.mark.parametrize("shift", ["0:-3", "a", 1.5, [], "-99999999:0"])
def test_a_bad_shift_is_refused(shift):
    with pytest.raises(ValueError, match="shift"):
        rl.ViewRequirement("obs", shift)


def test_an_acting_policy_cannot_see_the_future():
    with pytest.raises(ValueError, match="used_for_compute_actions=False"):
        rl.PPO(view_requirements={"soon": rl.ViewRequirement("obs", 1)})

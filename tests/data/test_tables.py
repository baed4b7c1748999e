"""`load_table`, and a policy that keeps a table's names and labels."""

from decimal import Decimal
from types import SimpleNamespace

import numpy as np
import pandas as pd
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.utils.trees import tree_leaves
from tests.envs_with_known_answers import AnySpaces, Counter
from tests.support import exported, fit, reloaded, small_ppo, without_xla

CLEAN = pd.DataFrame(
    {
        "who": [2, 2, 2, 9, 10, 10],
        "day": [0, 1, 2, 0, 0, 1],
        "unit price": [1.0, 2.0, 3.0, 4.0, 5.0, 6.0],
        "member": [1, 1, 0, 0, 1, 0],
        "region": ["n", "s", "n", "=s", "n", "s"],
        "offer": ["none", "gift", "none", "gift", "gift", "none"],
        "spent": [0.0, 1.0, 0.0, 1.0, 1.0, 0.0],
        "left": [False, False, True, False, False, False],
        "chance": [0.5] * 6,
    }
)
ROLES = {
    "observations": ["unit price", "member", "region"],
    "actions": "offer",
    "rewards": "spent",
    "episodes": "who",
    "time": "day",
}


def load(frame=CLEAN, **roles):
    return rl.load_table(frame, **ROLES | roles)


def test_transitions():
    table = load(observations=["member", "unit price"], action_probs="chance")
    assert table["obs"][:, 1].tolist() == [1, 2, 3, 4, 5, 6]
    assert table["new_obs"][:, 1].tolist() == [2, 3, 3, 4, 6, 6]
    assert table["terminateds"].tolist() == [0, 0, 1, 1, 0, 1] and not table["truncateds"].any()
    assert table["actions"].tolist() == [1, 0, 1, 0, 0, 1] and table["t"].tolist() == [
        0,
        1,
        2,
        0,
        0,
        1,
    ]
    np.testing.assert_allclose(table["action_logp"], np.log(0.5))


def test_a_last_row_that_is_no_end_is_only_a_next_observation():
    table = load(terminateds="left")
    assert table["new_obs"]["unit price"].tolist() == [2, 3, 3, 6]
    assert (table["terminateds"].tolist(), table["truncateds"].tolist()) == (
        [0, 0, 1, 0],
        [0, 0, 0, 1],
    )


DATES = pd.Timestamp("2020-01-01") + pd.to_timedelta(CLEAN["day"] ** 2, "D")
FORMS = {
    "text ids": {"who": "c" + CLEAN["who"].astype(str)},
    "categorical ids": {"who": pd.Categorical(CLEAN["who"], [10, 9, 2, 1])},
    "dates": {"day": DATES},
    "zoned dates": {"day": DATES.dt.tz_localize("UTC")},
    "Python's dates": {"day": DATES.dt.date},
    "dates as text": {"day": DATES.astype(str)},
    "days as floats": {"day": CLEAN["day"].astype(float)},
    "named days": {"day": pd.Categorical.from_codes(CLEAN["day"], ["Sun", "Mon", "Fri"], True)},
    "decimals": {name: CLEAN[name].map(Decimal) for name in ("unit price", "spent")},
    "booleans": {"member": CLEAN["member"].astype(bool)},
    "objects": {name: CLEAN[name].astype(object) for name in CLEAN},
    "categories": {
        "region": pd.Categorical(CLEAN["region"], ["w", "s", "n", "=s"]),
        "offer": CLEAN["offer"].astype("category"),
    },
    "nullable": dict(CLEAN.convert_dtypes()),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_tables_rows(form):
    frame = CLEAN.assign(**FORMS[form]).sample(frac=1, random_state=0).iloc[:, ::-1]
    table, clean = load(frame, terminateds="left"), load(terminateds="left")
    assert repr(table.spaces) == repr(clean.spaces)
    for ours, theirs in zip(tree_leaves(table), tree_leaves(clean), strict=True):
        np.testing.assert_array_equal(ours, theirs, strict=True)


def test_levels_of_the_index_are_columns():
    table = load(CLEAN.set_index(["who", "day"]).iloc[::-1])
    for ours, theirs in zip(tree_leaves(table), tree_leaves(load()), strict=True):
        np.testing.assert_array_equal(ours, theirs)
    with pytest.raises(TypeError, match="ngroup"):
        load(episodes=["who", "region"])


def changed(column, row, value):
    frame = CLEAN.copy()
    frame[column] = [value if place == row else own for place, own in enumerate(CLEAN[column])]
    return frame.set_axis(list("abcdef"))


@pytest.mark.parametrize(
    ("frame", "roles", "message"),
    [
        (changed("unit price", 4, np.nan), {}, "'unit price' has no value in row 'e'"),
        (changed("region", 1, None), {}, "'region' has no value in row 'b'"),
        (changed("spent", 2, np.inf), {}, "'spent' is infinite in row 'c'"),
        (changed("spent", 2, "n/a"), {}, "'spent' has 'n/a'.* row 'c'"),
        (changed("offer", 3, 7), {}, "'offer' has 7 beside 'none' in row 'd'"),
        (changed("day", 2, 1), {}, "'day' repeats a time of its episode in row 'c'"),
        (changed("day", 2, 3), {}, "'day' skips a step of its episode in row 'c'"),
        (changed("day", 2, 3.0), {}, "'day' skips a step of its episode in row 'c'"),
        (CLEAN.assign(day="03/04/2020"), {}, "'day' has '03/04/2020'.*to_datetime.* row 0"),
        (CLEAN.assign(region=DATES.dt.date), {}, "'region' has .* neither text nor a number"),
        (changed("left", 0, True), {"terminateds": "left"}, "'left' ends .* row 'a'"),
        (
            changed("chance", 5, 0.0),
            {"action_probs": "chance"},
            "'chance' is not the prob.* row 'f'",
        ),
        (CLEAN, {"rewards": "spend"}, "no column 'spend'. Did you mean `spent`"),
        (CLEAN, {"observations": ["spent"]}, "'spent' is not known before"),
        (CLEAN.assign(day=CLEAN["day"].astype(str)), {}, "to_datetime"),
        (CLEAN[:0], {}, "no rows"),
    ],
)
def test_a_fault_names_its_column_and_row(frame, roles, message):
    with pytest.raises(ValueError, match=message):
        load(frame, **roles)


@pytest.fixture(scope="module")
def clone(tmp_path_factory):
    policy = rl.BC(lr=0.02, seed=0)
    policy.fit(load(), epochs=60, verbose=0)
    return reloaded(policy, tmp_path_factory.mktemp("clone"))


def test_predict_goes_by_names_and_answers_in_labels(clone):
    for given in (
        CLEAN.iloc[:, ::-1],
        CLEAN.convert_dtypes(),
        *map(CLEAN.to_dict, ("list", "records")),
    ):
        assert clone.predict(given).tolist() == CLEAN["offer"].tolist()
    found = clone.predict(CLEAN, outputs=["actions", "action_logp"])
    np.testing.assert_allclose(
        clone.compute_log_likelihoods(CLEAN["offer"], CLEAN), found["action_logp"], atol=1e-6
    )
    with pytest.raises(ValueError, match="'region' has 'e', which is not one of .* row 'c'"):
        clone.predict(changed("region", 2, "e"))
    with pytest.raises(ValueError, match="no column 'member'"):
        clone.predict(CLEAN.drop(columns="member"))


@pytest.mark.parametrize("observed", [["unit price", "member"], ["unit price", "region"]])
def test_every_way_of_acting_goes_by_names_and_answers_in_labels(observed):
    frame = CLEAN.assign(price=[10, 30, 10, 30, 30, 10])
    policy = rl.BC(lr=0.02, seed=0)
    policy.fit(load(frame, observations=observed, actions="price"), epochs=80, verbose=0)
    backwards, prices = frame[observed[::-1]], frame["price"].tolist()
    assert policy.compute_actions(backwards, explore=False)[0].tolist() == prices
    assert policy.predict_on_batch(backwards).tolist() == prices
    for rows in (backwards.to_dict("records"), [row for _, row in backwards.iterrows()]):
        actions = [policy.compute_single_action(r, explore=False, prev_action=30)[0] for r in rows]
        assert actions == prices
    with pytest.raises(TypeError, match="predict"):
        policy(backwards)
    with pytest.raises(TypeError, match="to a pandas DataFrame"):
        policy.predict(SimpleNamespace(columns=observed))


def test_another_table_is_read_in_the_policys_labels(clone):
    assert (
        clone.evaluate(
            load(
                CLEAN[[False, True, False, False, True, False]],
                observations=["region", "member", "unit price"],
            )
        )["loss"]
        < 0.1
    )
    with pytest.raises(ValueError, match="'region' has 'e'"):
        clone.evaluate(load(changed("region", 2, "e")))


def test_tables_are_joined_only_if_their_numbers_mean_the_same():
    first, second = rl.split_by_episode(load())
    joined = rl.SampleBatch.concat_samples([first, second])
    assert repr(joined.spaces) == repr(first.spaces) and joined.count == len(CLEAN)
    with pytest.raises(ValueError, match="pandas.concat"):
        load(CLEAN[:3]).concat(load(CLEAN[3:]))
    with pytest.raises(TypeError, match="concat_samples"):
        rl.BC().fit([first, second])


def test_a_state_or_a_table_with_another_meaning_is_refused(tmp_path):
    def trained(*observed):
        policy = without_xla(rl.BC(hidden_units=[4]))
        policy.fit(load(observations=observed, actions="unit price"), verbose=0)
        return policy

    policy, swapped = trained("day", "member"), trained("member", "day")
    with pytest.raises(ValueError, match=r"\['member', 'day'\].*built for .*\['day', 'member'\]"):
        policy.set_state(swapped.get_state())
    swapped.save_weights(path := tmp_path / "swapped.weights.h5")
    before = policy.get_weights()
    with pytest.raises(ValueError, match=r"\['member', 'day'\].*built for .*\['day', 'member'\]"):
        policy.load_weights(path)
    np.testing.assert_equal(list(policy.get_weights()), list(before))
    swapped.load_weights(path)
    doubled = CLEAN.assign(**{"unit price": 2 * CLEAN["unit price"]})
    with pytest.raises(ValueError, match="50% are outside"):
        policy.fit(load(doubled, observations=["day", "member"], actions="unit price"))


def test_a_saved_model_takes_and_gives_labels_and_other_formats_their_numbers(clone, tmp_path):
    numbers = {"unit_price": np.float32(CLEAN["unit price"]), "member": np.float32(CLEAN["member"])}
    serve = exported(clone, tmp_path, "tf_saved_model")
    assert (
        serve(region=tf.constant(CLEAN["region"].tolist()), **numbers)["actions"]
        .astype(str)
        .tolist()
        == CLEAN["offer"].tolist()
    )
    with pytest.raises(tf.errors.InvalidArgumentError, match="region.*never seen"):
        serve(region=tf.constant(["e"] * 6), **numbers)
    codes = exported(clone, tmp_path, "onnx")(region=load()["obs"]["region"].astype(int), **numbers)
    assert clone.action_space.labels[codes["actions"]].tolist() == CLEAN["offer"].tolist()


def test_numbers_as_labels_and_amounts_as_actions(tmp_path):
    frame = CLEAN.assign(price=[10, 30, 10, 30, 30, 10], dose=[5.0, 7.0, 5.0, 7.0, 7.0, 5.0])
    policy = rl.BC(lr=0.02, seed=0)
    policy.fit(
        load(frame, observations=["unit price", "member"], actions=["price", "dose"]),
        epochs=80,
        verbose=0,
    )
    actions = policy.predict(frame.iloc[:, ::-1])
    assert actions["price"].tolist() == frame["price"].tolist()
    np.testing.assert_allclose(actions["dose"], frame["dose"], atol=0.3)
    served = exported(policy, tmp_path, "litert")(
        unit_price=np.float32(frame["unit price"]), member=np.float32(frame["member"])
    )
    np.testing.assert_allclose(served["actions_dose"], actions["dose"], atol=1e-4)


def test_numbered_columns_and_bins_are_saved_and_exported(tmp_path):
    frame = pd.DataFrame({2: pd.cut(CLEAN["unit price"], [0, 3, 9]), 10: CLEAN["member"]})
    frame[[3, 4, 5, 6]] = CLEAN[["offer", "member", "spent", "who"]]
    policy = rl.BC(seed=0)
    policy.fit(rl.load_table(frame, [2, 10], [3, 4], 5, 6), verbose=0)
    expected = policy.predict(frame)
    reloaded(policy, tmp_path).export(tmp_path / "model")
    given = {"2": tf.constant(frame[2].astype(str).tolist()), "10": np.float32(frame[10])}
    served = tf.saved_model.load(str(tmp_path / "model")).serve(given)
    assert served["3"].numpy().astype(str).tolist() == expected[3].tolist()
    assert served["4"].numpy().tolist() == expected[4].tolist()


def test_a_policy_from_a_table_goes_on_in_an_env_only_if_its_actions_mean_the_same():
    frame = CLEAN.assign(plain=CLEAN["member"], tens=10 * CLEAN["member"])
    policies = {name: rl.IQL(hidden_units=[4]) for name in ("plain", "tens")}
    for name, policy in policies.items():
        policy.compile(jit_compile=False)
        policy.fit(load(frame, observations="unit price", actions=name), verbose=0)
    assert fit(policies["plain"], Counter).history["episode_return_mean"] == [5]
    with pytest.raises(ValueError, match="action space"):
        fit(policies["tens"], Counter)


def test_a_frame_serves_a_dict_with_its_keys():
    space = spaces.Dict({"member": spaces.Discrete(2), "unit price": spaces.Box(0, 9, (1,))})
    policy = small_ppo(observation_space=space, action_space=spaces.Box(-1, 1, (1,)))
    expected = policy.predict({name: CLEAN[name].to_numpy() for name in space})
    np.testing.assert_array_equal(policy.predict(CLEAN), expected)
    with pytest.raises(TypeError, match="load_table"):
        policy.fit(CLEAN)


def test_a_split_keeps_episodes_whole(tmp_path):
    first, second = rl.split_by_episode(load(), 0.34)
    assert first.spaces == load().spaces and first.count + second.count == 6
    assert len({*second["eps_id"]}) == 1 and {*first["eps_id"]}.isdisjoint(second["eps_id"])

    rl.RandomPolicy(seed=0).evaluate(AnySpaces, callbacks=rl.callbacks.SampleRecorder(tmp_path))
    ids = []
    for part in rl.split_by_episode(tmp_path):
        keep = {"on_learn_on_batch": lambda train_batch: ids.append(train_batch["eps_id"])}
        rl.BC().fit(part, callbacks=keep, verbose=0)
    assert list(map(len, ids)) == [48, 12] and {*ids[0]}.isdisjoint(ids[1])
    with pytest.raises(ValueError, match="eps_id"):
        rl.split_by_episode((np.zeros((4, 1)), np.zeros(4)))

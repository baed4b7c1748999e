"""What a policy thinks: `outputs` in `predict` and in exports, and log-likelihoods."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.utils.trees import tree_leaves
from tests.algorithms.test_losses import UNIT, linear, set_head, with_critics
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces, Constant, Lifetimes, Masked
from tests.support import FORMATS, SPACES, exported, fit, reloaded, small_dqn, small_ppo

X = np.float32([[0.5], [-1.0], [2.0]])
WIDE = spaces.Box(10, 30, (2,))
MIXED = spaces.Dict(
    move=spaces.Discrete(3, start=1),
    keys=spaces.MultiDiscrete([2, 3]),
    bits=spaces.MultiBinary(2),
    force=WIDE,
)


@pytest.mark.parametrize(
    ("cls", "space", "offered"),
    [
        (rl.PG, TWO, "actions, probabilities, action_logp"),
        (rl.BC, WIDE, "actions, action_logp"),
        (rl.PPO, TWO, "actions, probabilities, action_logp, value"),
        (rl.A2C, WIDE, "actions, action_logp, value"),
        (rl.DQN, TWO, "actions, probabilities, action_logp, q_values, value"),
        (rl.SAC, TWO, "actions, probabilities, action_logp, q_values, value"),
        (rl.SAC, WIDE, "actions, action_logp, q_values, value"),
        (rl.TD3, WIDE, "actions, action_logp, q_values, value"),
        (rl.RandomPolicy, TWO, "actions"),
    ],
)
def test_each_algorithm_offers_what_it_has_for_any_number_of_rows(cls, space, offered):
    policy, names = cls(observation_space=SCALAR, action_space=space), offered.split(", ")
    with pytest.raises(ValueError, match=f"no output 'values'. It offers: {offered}[.]"):
        policy.predict(X, outputs=["values"])
    whole = policy.predict(X, outputs=names)
    assert list(whole) == names and whole["actions"].dtype == space.dtype
    assert {len(x) for x in policy.predict(X[:0], outputs=names).values()} == {0}
    if cls is not rl.RandomPolicy:
        for name, values in policy.predict(X, batch_size=2, outputs=names).items():
            np.testing.assert_allclose(values, whole[name], rtol=1e-4, atol=1e-5)
        np.testing.assert_allclose(whole["actions"], policy.predict(X), rtol=1e-6)
        likelihoods = policy.compute_log_likelihoods(whole["actions"], X)
        np.testing.assert_allclose(whole["action_logp"], likelihoods, atol=1e-4)


def test_ppo_by_hand():
    policy = linear(rl.PPO, spaces.Discrete(2, start=5))
    set_head(policy.policy_network, [1.0, -1.0])
    set_head(policy.value_network, [3.0])
    found = policy.predict(X, outputs=("probabilities", "value", "actions"))
    first = 1 / (1 + np.exp(-2 * X[:, 0]))
    np.testing.assert_allclose(found["probabilities"], np.c_[first, 1 - first], rtol=1e-5)
    np.testing.assert_allclose(found["value"], 3 * X[:, 0])
    assert found["actions"].tolist() == [5, 6, 5]
    likelihoods = policy.compute_log_likelihoods([5, 5, 5], X.tolist())
    np.testing.assert_allclose(likelihoods, np.log(first), rtol=1e-5)


def test_a_continuous_critic_values_the_greedy_action():
    policy = with_critics(linear(rl.TD3, UNIT))
    set_head(policy.policy_network, [0.3])
    x, action = X[:, 0], np.tanh(0.3 * X[:, 0])
    expected = np.minimum(x + 2 * action, 0.5 * x - action)
    np.testing.assert_allclose(policy.predict(X, outputs="value")["value"], expected, atol=1e-6)


@pytest.mark.parametrize("settings", [{}, {"num_quantiles": 3}])
def test_q_values_are_in_the_envs_units(settings):
    policy = small_dqn(gamma=0.5, lr=0.01, target_network_update_freq=20, **settings)
    fit(policy, lambda: Constant(reward=1000.0), steps_per_epoch=2000)
    found = policy.predict([[1.0]], outputs=("q_values", "value"))
    np.testing.assert_allclose([*found["q_values"][0], *found["value"]], 2000, rtol=0.05)


@pytest.mark.parametrize("make", [small_ppo, small_dqn, functools.partial(small_dqn, rl.SAC)])
def test_a_forbidden_action_has_no_chance_and_the_lowest_value(make):
    fit(policy := make(), lambda: Masked(in_info=True))
    mask = np.array([[1, 1, 0, 0], [0, 1, 0, 1], [0, 0, 0, 1]], bool)
    chances = policy.predict(X, action_mask=mask, outputs=["probabilities"])["probabilities"]
    np.testing.assert_array_equal(chances > 0, mask)
    np.testing.assert_allclose(chances.sum(axis=1), 1, rtol=1e-5)
    likelihoods = policy.compute_log_likelihoods([0, 0, 3], X, action_mask=mask)
    np.testing.assert_allclose(likelihoods, [np.log(chances[0, 0]), -np.inf, 0], atol=1e-5)
    if policy.off_policy:
        q_values = policy.predict(X, action_mask=mask, outputs=["q_values"])["q_values"]
        np.testing.assert_array_equal(q_values > -1e29, mask)
    with pytest.raises(ValueError, match="action_mask"):
        policy.compute_log_likelihoods([0, 0, 3], X)


def test_nested_actions():
    policy = small_ppo(observation_space=SCALAR, action_space=MIXED, initial_log_std=-3)
    chances = policy.predict(X, outputs=["probabilities"])["probabilities"]
    assert {key: x.shape[1] for key, x in chances.items()} == {
        "move": 3,
        "keys": 5,
        "bits": 2,
        "force": 0,
    }
    np.testing.assert_allclose(chances["keys"].sum(axis=1), 2, rtol=1e-5)
    actions, _, extra = policy.compute_actions(X)
    likelihoods = policy.compute_log_likelihoods(actions, X)
    np.testing.assert_allclose(likelihoods, extra["action_logp"], atol=1e-3)


def test_bad_actions_are_refused():
    policy = small_ppo(**SPACES)
    with pytest.raises(ValueError, match="2 rows for 3"):
        policy.compute_log_likelihoods([0, 1], X)
    with pytest.raises(ValueError, match="outside its space"):
        policy.compute_log_likelihoods([0, 1, 2], X)
    with pytest.raises(TypeError, match="outputs"):
        policy.predict(X, outputs=[])


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize("case", ["memory", "quantiles", "continuous"])
def test_exports_give_what_predict_gives(case, format, tmp_path):
    views = {"last": rl.ViewRequirement("actions", -1)}
    policy, space = {
        "memory": (small_ppo(use_lstm=True, vf_share_layers=False, view_requirements=views), MIXED),
        "quantiles": (small_dqn(num_quantiles=3), TWO),
        "continuous": (small_dqn(rl.SAC), WIDE),
    }[case]
    fit(policy, lambda: AnySpaces(UNIT, space))
    names = {"memory": ["probabilities"], "quantiles": ["q_values", "probabilities"]}.get(case, [])
    names += ["action_logp", "value"]
    serve = exported(reloaded(policy, tmp_path), tmp_path, format, outputs=names)
    state = [np.zeros((3, *part.shape), np.float32) for part in policy.get_initial_state()]
    for _ in range(2):
        served = serve(observations=X, **{f"state_in_{i}": part for i, part in enumerate(state)})
        expected, state = policy.predict(X, state=state, outputs=names)
        ours = [served[key] for key in sorted(served) if not key.startswith("state_out")]
        for got, wanted in zip(ours, [x for x in tree_leaves(expected) if x.size], strict=True):
            np.testing.assert_allclose(got, wanted, rtol=1e-3, atol=1e-4)


def test_a_saved_models_endpoints_give_dicts(tmp_path):
    policy = small_ppo(observation_space=spaces.Dict(value=SCALAR), action_space=TWO)
    with pytest.raises(ValueError, match="It offers"):
        policy.export(tmp_path / "model", outputs=["q_values"])
    assert not list(tmp_path.iterdir())
    policy.export(tmp_path / "model", outputs=["actions", "action_logp", "value"])
    model = tf.saved_model.load(tmp_path / "model")
    drawn = model.sample({"value": X}, 3)
    likelihoods = policy.compute_log_likelihoods(drawn["actions"], {"value": X})
    np.testing.assert_allclose(drawn["action_logp"], likelihoods, atol=1e-5)
    assert set(model.signatures["serve"](value=X)) == {"actions", "action_logp", "value_"}


def test_likelihoods_with_memory_follow_the_state():
    fit(policy := small_ppo(use_lstm=True, lr=0.05), AnySpaces)
    _, state, _ = policy.compute_actions(X)
    actions, _, extra = policy.compute_actions(X, state)
    likelihoods = policy.compute_log_likelihoods(actions, X, state)
    np.testing.assert_allclose(likelihoods, extra["action_logp"], atol=1e-6)
    with pytest.raises(ValueError, match="state_batches"):
        policy.compute_log_likelihoods(actions, X)


def test_several_policies(tmp_path):
    fit(team := rl.MultiAgentPolicy({"a": small_ppo(), "b": small_dqn()}), Lifetimes)
    assert team.predict(X, policy_id="b", outputs=["q_values"])["q_values"].shape == (3, 2)
    assert team.compute_log_likelihoods([0, 1, 0], X, policy_id="a").shape == (3,)
    with pytest.raises(ValueError, match="'a'.*q_values"):
        team.export(tmp_path, outputs=["q_values"])
    team.export(tmp_path, outputs=["value"])
    assert set(tf.saved_model.load(tmp_path / "b").serve(X)) == {"value"}

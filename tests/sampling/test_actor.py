import keras
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.compute import runners
from kerasrl_cb.utils.trees import tree_map
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces, Counter
from tests.support import SPACES, sample, small_ppo

BOX = spaces.Box(-2, 3, (2,))
MIXED = spaces.Dict(move=BOX, keys=spaces.MultiBinary(2), pick=spaces.MultiDiscrete([2, 2, 3]))
needs_litert = pytest.mark.skipif(not runners.HAS_LITERT, reason="LiteRT has no wheel here")


def uses_litert(policy):
    compiled = policy.action_runner.functions.values()
    return any(runner for own in compiled for runner in own.lite_runners.values())


@needs_litert
@pytest.mark.parametrize(
    ("cls", "actions", "settings"),
    [(rl.PPO, MIXED, {"use_lstm": True}), (rl.DQN, TWO, {}), (rl.SAC, BOX, {}), (rl.TD3, BOX, {})],
)
def test_the_two_runners_agree(cls, actions, settings):
    observed = spaces.Dict(x=spaces.Box(-1, 1, (3,), np.float64), n=spaces.Discrete(3, start=1))
    extra = {"learning_starts": 0} if cls.off_policy else {}
    policy = cls(
        observation_space=observed,
        action_space=actions,
        hidden_units=[8],
        seed=0,
        **settings,
        **extra,
    )
    observed.seed(0)
    inputs = {"obs": policy.observation_layout.stack([observed.sample() for _ in range(5)])}
    inputs |= {
        f"state_in_{i}": np.full((5, len(s)), 0.3, np.float32)
        for i, s in enumerate(policy.action_runner.initial_memory())
    }
    actor, generator = policy.action_runner, np.random.default_rng(0)
    for _ in range(2):
        policy.set_weights([w + 0.2 * generator.random(w.shape) for w in policy.get_weights()])
        actor.begin_round()
        lite = actor.act(inputs, np.random.default_rng(1), explore=True, steady=False)
        graph = actor.act_now(inputs, np.random.default_rng(1))
        tree_map(lambda a, b: np.testing.assert_allclose(a, b, atol=2e-4, rtol=2e-4), lite, graph)
    assert uses_litert(policy)


@needs_litert
@pytest.mark.parametrize(("side", "is_small"), [(7, True), (200, False)])
def test_small_convolutions_act_in_litert(side, is_small):
    layers = [keras.layers.Conv2D(16, 3, activation="relu"), keras.layers.GlobalMaxPool2D()]
    policy = small_ppo(encoder=keras.Sequential(layers))
    for _ in range(2):
        batch = sample(policy, lambda: AnySpaces(spaces.Box(0, 1, (side, side, 3))))
        np.testing.assert_allclose(batch["vf_preds"], policy.value(batch["obs"]), atol=1e-5)
        policy.set_weights([1.5 * weight for weight in policy.get_weights()])
    assert uses_litert(policy) == is_small


class Untracked(keras.Layer):
    def __init__(self):
        super().__init__()
        self.holder = type("Holder", (), {"scale": tf.Variable(1.0)})

    def call(self, x):
        return x * self.holder.scale


@pytest.mark.parametrize(
    "layer",
    [
        Untracked,
        lambda: keras.layers.Lambda(lambda x: tf.math.bessel_i0e(x), output_shape=(1,)),
    ],
)
def test_tensorflow_acts_where_litert_cannot_or_would_freeze_a_variable(layer):
    encoder = keras.Sequential([keras.Input((1,)), layer()])
    policy = small_ppo(encoder=encoder, vf_share_layers=True)
    batch = sample(policy, Counter)
    np.testing.assert_allclose(batch["vf_preds"], policy.value(batch["obs"]), atol=1e-6)
    assert not uses_litert(policy)


def test_acting_works_without_litert(monkeypatch):
    with_litert = sample(small_ppo(), Counter)
    monkeypatch.setattr(runners, "HAS_LITERT", False)
    np.testing.assert_array_equal(sample(small_ppo(), Counter)["actions"], with_litert["actions"])


def test_predict_reads_the_live_weights():
    policy = small_ppo(**SPACES)
    sample(policy, Counter)
    for bias, action in (([9, 0], 0), ([0, 9], 1)):
        policy.policy_network.head.bias.assign(bias)
        assert policy.predict([[0.0]]).tolist() == [action]
        assert (sample(policy, Counter)["actions"] == action).all()


def test_a_scripted_policy_overrides_compute_actions_alone():
    class Parity(rl.Policy):
        def compute_actions(self, obs_batch, **_):
            return obs_batch[:, 0].astype(int) % 2, [], {}

    policy = Parity(observation_space=SCALAR, action_space=TWO, rollout_fragment_length=5)
    assert sample(policy, Counter)["env_actions"].tolist() == [0, 1, 0, 1, 0]
    assert policy.predict([[3.0]]).tolist() == [1]
    assert policy.compute_single_action([3.0])[0] == 1
    assert policy.fit(Counter, steps_per_epoch=5, verbose=0).history["episode_return_mean"] == [5]


@pytest.mark.parametrize("length", [2, 3, 12])
def test_the_actions_drawn_do_not_depend_on_the_fragment_length(length):
    def actions(length):
        policy = small_ppo(rollout_fragment_length=length)
        batch = sample(policy, lambda: AnySpaces(SCALAR, BOX), rounds=12 // length, num_envs=3)
        return batch["actions"][np.argsort(batch["env_id"], kind="stable")]

    np.testing.assert_array_equal(actions(length), actions(1))


@needs_litert
def test_policies_of_one_shape_share_a_conversion_but_not_their_weights(monkeypatch):
    conversions, convert = [], runners.litert_model
    monkeypatch.setattr(runners, "_lite_models", {})
    monkeypatch.setattr(runners, "litert_model", lambda *x: conversions.append(x) or convert(*x))
    for seed, activation, expected in [(0, "tanh", 1), (1, "tanh", 1), (1, "relu", 2)]:
        policy = small_ppo(seed=seed, activation=activation)
        rows = sample(policy, "CartPole-v1")
        assert len(conversions) == expected
        values = policy.compute_actions(rows["obs"])[2]["vf_preds"]
        np.testing.assert_allclose(rows["vf_preds"], values, atol=1e-5)
        assert uses_litert(policy)


@needs_litert
def test_functions_that_differ_in_a_captured_tensor_share_no_conversion():
    ones = np.ones((1, 1000), np.float32)
    for factor in (2.0, 3.0):
        table = tf.constant(factor * ones)
        runner = runners.LiteRunner(lambda x, table=table: {"y": x * table}, ones, [])
        np.testing.assert_array_equal(runner([ones])["y"], factor * ones)

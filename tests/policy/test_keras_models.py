"""A user's Keras model is treated as Keras would treat it."""

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.compute import portable
from tests.envs_with_known_answers import SCALAR, AnySpaces, Counter, Lifetimes
from tests.support import (
    FORMATS,
    SPACES,
    each_epoch,
    exported,
    fit,
    reloaded,
    same_weights,
    sample,
    small_dqn,
    small_ppo,
    without_xla,
)

layers = keras.layers


def two_layers():
    keras.utils.set_random_seed(0)
    return keras.Sequential([keras.Input((1,)), layers.Dense(3, "tanh"), layers.Dense(3, "tanh")])


@keras.saving.register_keras_serializable("tests")
class Based(keras.Layer):
    def __init__(self, **options):
        super().__init__(**options)
        self.base, self.top = layers.Dense(3, "tanh"), layers.Dense(3, "tanh")

    def build(self, shape):
        self.base.build(shape)
        self.top.build((None, 3))

    def call(self, inputs):
        return self.top(self.base(inputs))


def moved(layer, train):
    before = layer.get_weights()
    train()
    return not same_weights(layer, before)


def trains_on_alike(policy, folder, env=Counter):
    loaded = reloaded(policy, folder)
    for own in (policy, loaded):
        fit(own, env)
    return same_weights(policy, loaded)


def test_a_sequential_encoder_loads_beside_given_spaces(tmp_path):
    assert trains_on_alike(small_ppo(encoder=two_layers(), **SPACES), tmp_path)


def test_operations_in_a_functional_encoder(tmp_path):
    given = keras.Input((1,))
    hidden = layers.Dense(3)(given)
    encoder = keras.Model(given, keras.ops.tanh(hidden + layers.Dense(3)(hidden)) * 2.0)
    policy = small_ppo(encoder=encoder)
    assert moved(encoder, lambda: fit(policy, Counter)) and trains_on_alike(policy, tmp_path)
    observations = np.float32([[0], [3]])
    served = exported(policy, tmp_path, "tf_saved_model")(observations=observations)
    assert served["actions"].tolist() == policy.predict(observations).tolist()


@pytest.mark.parametrize("optimizer", [None, "rmsprop"])
def test_freezing_and_thawing_reach_every_copy_and_the_file(optimizer, tmp_path):
    policy = small_ppo(encoder=Based(), lr=0.01)
    policy.compile(optimizer, jit_compile=False)
    fit(policy, Counter)
    clone = policy.value_network.torso.encoder
    for is_trainable in (False, True):
        policy.config["encoder"].base.trainable = is_trainable
        assert reloaded(policy, tmp_path).config["encoder"].base.trainable == is_trainable
        assert moved(clone.base, lambda: fit(policy, Counter)) == is_trainable
        assert moved(clone.top, lambda: fit(policy, Counter))
        assert trains_on_alike(policy, tmp_path)


def test_a_part_frozen_before_building_is_frozen_in_the_clones():
    encoder = Based()
    encoder.base.trainable = False
    policy = small_ppo(encoder=encoder, **SPACES)
    assert not moved(policy.value_network.torso.encoder.base, lambda: fit(policy, Counter))


def test_a_freeze_in_a_callback_acts_in_that_fit():
    encoder, kept = two_layers(), []

    def freeze(epoch, logs):
        encoder.trainable = False
        kept.append(encoder.get_weights())

    fit(small_ppo(encoder=encoder), Counter, each_epoch(freeze), epochs=2)
    assert same_weights(*kept)


def test_freezing_the_actor_leaves_the_critic_to_learn():
    policy = small_ppo(encoder=two_layers(), **SPACES)
    policy.policy_network.trainable = False
    assert moved(policy.value_network.torso.encoder, lambda: fit(policy, Counter))


def test_a_frozen_policy_stays_frozen_and_thaws_without_its_target(tmp_path):
    policy = small_dqn()
    fit(policy, Counter)
    moments = policy.get_state()["optimizer_variables"]
    policy.trainable = False
    loaded = reloaded(policy, tmp_path)
    assert not loaded.trainable and not moved(loaded, lambda: fit(loaded, Counter))
    loaded.trainable = True
    assert same_weights(loaded.get_state()["optimizer_variables"], moments)
    assert moved(loaded.q_network, lambda: fit(loaded, Counter))
    assert not loaded.target_q_network.trainable


def test_a_team_with_a_frozen_opponent_and_a_shared_encoder(tmp_path):
    encoder = two_layers()
    team = rl.MultiAgentPolicy({key: small_ppo(encoder=encoder) for key in "ab"})
    team.add_policy("frozen", policy=small_ppo(**SPACES)).trainable = False
    fit(team, Lifetimes)
    loaded = reloaded(team, tmp_path)
    assert loaded.members[0].config["encoder"] is loaded.members[1].config["encoder"]
    assert loaded.policies_to_train == ["a", "b"] and trains_on_alike(team, tmp_path, Lifetimes)


@pytest.mark.parametrize("kind", ["fused", "adamw", "loss scale"])
def test_thawing_keeps_the_optimizer_and_the_other_weights_moments(kind):
    encoder = two_layers()
    encoder.layers[0].trainable = False
    policy = small_ppo(encoder=encoder, grad_clip=None)
    adamw = keras.optimizers.AdamW(0.01)
    choices = {"adamw": adamw, "loss scale": keras.optimizers.LossScaleOptimizer(adamw)}
    policy.compile(choices.get(kind), jit_compile=False)
    fit(policy, Counter)
    optimizer = policy.optimizer

    def moments():
        values = np.concatenate([np.ravel(variable.numpy()) for variable in optimizer.variables])
        return sorted(values[values != 0])

    before = moments()
    encoder.layers[0].trainable = True
    policy.learner.refresh()
    assert policy.optimizer is optimizer and moments() == before
    assert moved(encoder.layers[0], lambda: fit(policy, Counter))


def test_thawing_keeps_a_schedule_and_what_is_spared_from_decay(tmp_path):
    class Idle(rl.PPO):
        def compute_loss(self, batch):
            return 0.0 * super().compute_loss(batch)[0], {}

    encoder = two_layers()
    encoder.layers[0].bias.assign(np.ones(3))
    encoder.layers[0].trainable = False
    schedule = keras.optimizers.schedules.PolynomialDecay(1.0, 10, 0.0)
    optimizer = keras.optimizers.AdamW(schedule, weight_decay=0.1)
    optimizer.exclude_from_weight_decay(var_names=["bias"])
    policy = small_ppo(Idle, encoder=encoder)
    policy.compile(optimizer, jit_compile=False)
    fit(policy, Counter)
    encoder.layers[0].trainable = True
    with keras.saving.custom_object_scope({"Idle": Idle}):
        loaded = reloaded(policy, tmp_path)
    for own in (policy, loaded):
        layer = own.config["encoder"].layers[0]
        assert moved(layer, lambda own=own: fit(own, Counter)) and layer.bias.numpy().min() == 1
        assert float(own.optimizer.learning_rate) == pytest.approx(0.6)


def test_regularisers_and_added_losses_of_any_layer_join_the_loss():
    class Penalised(rl.Policy):
        def build_networks(self):
            self.head = layers.Dense(
                2,
                kernel_initializer="ones",
                kernel_regularizer=keras.regularizers.L2(100.0),
                activity_regularizer=lambda outputs: 0.0 * keras.ops.sum(outputs) + 40.0,
            )

        def action_distribution(self, inputs):
            return self.make_distribution(self.head(inputs.flat))

        def compute_loss(self, batch):
            return batch.mean(self.action_distribution(batch).entropy()), {}

    stats = without_xla(Penalised(**SPACES)).learn_on_batch({"obs": np.ones((4, 1))})
    assert stats["total_loss"] == pytest.approx(200 + 40 / 4 + np.log(2))


def test_a_users_loss_is_not_replaced_by_cloning():
    class Weighted(rl.PPO):
        def compute_loss(self, batch):
            log_probs = self.action_distribution(batch).log_prob(batch["actions"])
            return -batch.mean(batch["advantages"] * log_probs), {}

    data = {"obs": np.ones((8, 1)), "actions": np.arange(8) % 2}
    with pytest.raises(ValueError, match="own loss.*`advantages`.*rl.BC"):
        small_ppo(Weighted).fit(data, verbose=0)
    policy = small_ppo(Weighted, lr=0.1)
    policy.fit(data | {"advantages": np.arange(8) % 2 - 0.5}, verbose=0)
    assert policy.predict([[1.0]]) == [1]


def test_a_team_refuses_to_export_without_a_policy_that_has_networks(tmp_path):
    class Wrapping(rl.PPO):
        def compute_actions(self, *arguments, **options):
            return super().compute_actions(*arguments, **options)

    team = rl.MultiAgentPolicy({"a": rl.PPO(**SPACES), "b": Wrapping(**SPACES)})
    with pytest.raises(ValueError, match="'b'.*compute_actions"):
        team.export(tmp_path)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("activation", ["softplus", "mish"])
def test_acting_learning_and_the_export_agree_on_large_inputs(activation, tmp_path):
    env = AnySpaces(spaces.Box(900, 1100, (3,)), spaces.Discrete(4))
    policy = small_ppo(
        activation=activation, normalize_observations=False, rollout_fragment_length=50
    )
    batch = sample(policy, env)
    learned = policy.action_distribution(batch).log_prob(batch["actions"])
    np.testing.assert_allclose(batch["action_logp"], learned, atol=1e-3)
    served = exported(policy, tmp_path, "litert")(observations=batch["obs"])
    assert served["actions"].tolist() == policy.predict(batch["obs"]).tolist()


@pytest.mark.parametrize("format", FORMATS[1:])
@pytest.mark.parametrize("kind", ["gelu", "LSTM", "GRU"])
def test_layers_that_the_converters_lack(kind, format, tmp_path):
    keras.utils.set_random_seed(0)
    parts = (
        [layers.Flatten(), layers.Dense(4, kind)] if kind == "gelu" else [getattr(layers, kind)(4)]
    )
    encoder = keras.Sequential([keras.Input((3, 2)), *parts])
    policy = rl.PG(
        encoder=encoder, observation_space=spaces.Box(-1, 1, (3, 2)), action_space=SCALAR
    )
    observations = np.float32(np.random.default_rng(0).normal(size=(5, 3, 2)))
    served = exported(policy, tmp_path, format)(observations=observations)
    np.testing.assert_allclose(
        served["actions"], policy.predict(observations), rtol=1e-3, atol=1e-3
    )


def test_a_runner_that_differs_from_tensorflow_is_not_trusted(tmp_path, monkeypatch):
    # Past 88, LiteRT's own softplus saturates or overflows, depending on the CPU.
    monkeypatch.delitem(portable.FOR_LITERT, "Softplus")
    env = AnySpaces(spaces.Box(900, 1100, (3,)), spaces.Discrete(4))
    policy = small_ppo(activation="softplus", normalize_observations=False)
    batch = sample(policy, env)
    learned = policy.action_distribution(batch).log_prob(batch["actions"])
    np.testing.assert_allclose(batch["action_logp"], learned, atol=1e-3)
    falling = np.linspace([1.0] * 3, 0.5, 8).T
    policy.policy_network.torso.hidden[0].set_weights([falling, np.zeros(8)])
    # The right action is 1. Saturated units pick 3, and NaNs pick 0.
    policy.policy_network.head.set_weights([np.eye(8, 4)[:, [1, 0, 2, 3]], np.arange(4.0)])
    with pytest.raises(ValueError, match="would act differently in litert"):
        policy.export(tmp_path / "policy.tflite", "litert")
    assert not list(tmp_path.iterdir())

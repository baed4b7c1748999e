import keras
import numpy as np
import pytest
import tensorflow as tf
from kerasrl_cb.mixins import (
    EntropyCoeffSchedule,
    KLCoeffMixin,
    LearningRateSchedule,
    TargetNetworkMixin,
    ValueNetworkMixin,
    compute_gradients,
)

import kerasrl_cb as rl
from kerasrl_cb.learning.optimizers import FusedAdam
from tests.envs_with_known_answers import Constant, Counter
from tests.support import SPACES, fit, same_weights, sample, small_ppo, without_xla


class Minimal(rl.Policy):
    settings = {
        "rollout_fragment_length": 10,
        "hidden_units": [4],
        "bonus": rl.Setting(1.0, "A test's own."),
    }

    def build_networks(self):
        self.actor = self.make_network(self.distribution_size)
        self.copy_of_actor = self.make_network(self.distribution_size)

    def target_pairs(self):
        return [(self.actor, self.copy_of_actor)]

    def action_distribution(self, inputs):
        return self.make_distribution(self.actor(inputs), inputs)

    def compute_loss(self, batch):
        loss = -tf.reduce_mean(self.action_distribution(batch).log_prob(batch["actions"]))
        if loss > 1e9:
            loss = loss * 0.0
        return loss, {"kl": 1.0, "rows": tf.shape(batch["actions"])[0]}


@pytest.mark.parametrize(
    ("mixin", "settings", "key", "value"),
    [
        (LearningRateSchedule, {"lr_schedule": [[0, 1.0], [40, 0.0]]}, "cur_lr", 0.5),
        (
            EntropyCoeffSchedule,
            {"entropy_coeff": 1.0, "entropy_coeff_schedule": 80},
            "entropy_coeff",
            0.75,
        ),
        (KLCoeffMixin, {}, "cur_kl_coeff", 0.3),
        (ValueNetworkMixin, {}, "vf_explained_var", None),
        (TargetNetworkMixin, {"target_network_update_freq": 20}, "rows", 10),
    ],
)
def test_each_mixin_works_alone(mixin, settings, key, value):
    policy = type("Mine", (mixin, Minimal), {"target_pairs": Minimal.target_pairs})(**settings)
    logs = fit(without_xla(policy), Counter).history
    assert value is None or logs[key] == [pytest.approx(value)]
    assert key in logs
    assert same_weights(policy.actor, policy.copy_of_actor) == (mixin is TargetNetworkMixin)


def test_a_loss_that_ignores_the_mask_gets_no_padding():
    policy = Minimal(**SPACES)
    for count in (3, 5, 6, 7, 9):
        stats = policy.learn_on_batch(
            {"obs": np.zeros((count, 1)), "actions": np.zeros(count, int)}
        )
        assert stats["rows"] == count
    assert len(policy.learner.updates["learn"].programs) == 4


def test_a_schedule():
    schedule = rl.schedules.PiecewiseSchedule([(10, 1.0), (20, 3.0), (20, 5.0)])
    assert [schedule(t) for t in (0, 10, 15, 20, 99)] == [1, 1, 2, 5, 5]


def test_the_kl_coefficient():
    policy = rl.PPO(kl_target=0.01, **SPACES)
    assert [policy.update_kl(kl) for kl in (0.021, 0.02, 0.005, np.nan, 0.004)] == pytest.approx(
        [0.3, 0.3, 0.3, 0.3, 0.15]
    )
    state = policy.get_state()
    assert np.isfinite([policy.update_kl(1.0) for _ in range(1000)]).all()
    policy.set_state(state)
    assert policy.kl_coeff_val == state.pop("current_kl_coeff")
    policy.set_state(state)
    assert policy.kl_coeff_val == 0.2
    assert rl.PPO(kl_coeff=0).update_kl(0.0) == 0


@pytest.mark.parametrize(
    ("terminates", "reward", "value"), [(False, 1, 10), (True, 1, 2.63), (False, 100, 1000)]
)
def test_a_time_limit_bootstraps_and_a_real_end_does_not(terminates, reward, value):
    policy = rl.PPO(gamma=0.9, use_gae=False, rollout_fragment_length=40, seed=0)
    fit(policy, lambda: Constant(terminates, reward), steps_per_epoch=40 * 4 * 30, num_envs=4)
    assert policy.value([[1.0]])[0] == pytest.approx(value, rel=0.05)
    assert policy._value(obs=[[1.0]]) == policy._value(obs=[1.0]) == policy.value([[1.0]])[0]


def test_the_bootstrap_is_the_value_of_the_true_last_observation():
    policy = small_ppo(gamma=0.5, rollout_fragment_length=7)
    batch = sample(policy, Counter)
    after = policy.value([[5.0], [2.0]])
    np.testing.assert_allclose(batch["value_targets"][[4, 6]], 1 + 0.5 * after, atol=1e-5)
    by_hand = rl.SampleBatch(
        {name: batch[name] for name in ("obs", "new_obs", "rewards", "terminateds", "truncateds")}
    )
    np.testing.assert_allclose(
        policy.postprocess_trajectory(by_hand)["advantages"], batch["advantages"], atol=1e-5
    )


def test_pg_never_learns_from_a_cut_episode():
    batch = sample(rl.PG(gamma=1.0, rollout_fragment_length=3), lambda: Counter(7))
    assert batch["advantages"].tolist() == [7, 6, 5, 4, 3, 2, 1]


@pytest.mark.parametrize("num_envs", [1, 5])
def test_the_target_period_is_in_env_steps(num_envs):
    policy = without_xla(
        rl.DQN(
            hidden_units=[4],
            learning_starts=0,
            target_network_update_freq=40,
            rollout_fragment_length=4,
            n_step=1,
            lr_schedule=None,
        )
    )
    copied = []
    note = {
        "on_train_batch_end": lambda *_: (
            same_weights(policy.q_network, policy.target_q_network)
            and copied.append(policy.timestep)
        )
    }
    fit(policy, Counter, note, num_envs=num_envs, steps_per_epoch=100)
    assert copied == [40, 80]


def test_polyak_averaging_counts_every_period_that_has_passed():
    policy = without_xla(
        rl.DQN(
            hidden_units=[],
            lr=0.0,
            lr_schedule=None,
            learning_starts=0,
            tau=0.5,
            target_network_update_freq=2,
            gradient_steps=3,
            n_step=1,
            **SPACES,
        )
    )
    policy.q_func_vars[1].assign([16.0] * 3)
    fit(policy, Counter, steps_per_epoch=4)
    np.testing.assert_allclose(policy.target_q_func_vars[1].numpy(), 12.0, rtol=1e-5)
    policy.update_target(0.25)
    np.testing.assert_allclose(policy.target_q_func_vars[1].numpy(), 13.0, rtol=1e-5)


def test_gradients_are_clipped_by_their_global_norm():
    policy = small_ppo(grad_clip=1.0, **SPACES)
    first, second = policy.value_network.head.bias, policy.policy_network.head.bias
    with tf.GradientTape() as tape:
        loss = 3.0 * first[0] + 4.0 * second[0]
    assert [g.numpy().tolist() for g, _ in compute_gradients(policy, tape, loss)] == [
        pytest.approx([0.8, 0]),
        pytest.approx([0.6]),
    ]


@pytest.mark.parametrize("with_bias", [False, True])
def test_large_and_small_gradients_are_clipped_together(with_bias):
    policy = rl.PPO(hidden_units=[100, 100], grad_clip=1.0, **SPACES)
    policy.compile(keras.optimizers.SGD(1.0))
    layer = policy.policy_network.torso.hidden[1]
    before = layer.kernel.numpy()
    with tf.GradientTape() as tape:
        loss = 4.0 * layer.kernel[0, 0] + (3.0 * layer.bias[0] if with_bias else 0.0)
    compute_gradients(policy, tape, loss).apply()
    steps = [before[0, 0] - layer.kernel.numpy()[0, 0], -layer.bias.numpy()[0]]
    assert steps == pytest.approx([0.8, 0.6] if with_bias else [1.0, 0.0], abs=1e-6)


def test_a_users_own_train_step_is_undone_when_its_gradient_is_not_finite():
    class Own(rl.PPO):
        def train_step(self, minibatch):
            with tf.GradientTape() as tape:
                loss, stats = self.compute_loss(minibatch)
            self.optimizer.apply_gradients(compute_gradients(self, tape, loss))
            return {"loss": loss, **stats}

    policy = small_ppo(Own, normalize_observations=False)
    batch = sample(policy, Counter)
    assert policy.learn_on_batch(batch)["skipped_updates"] == 0
    before = policy.get_weights()
    batch["value_targets"][3] = np.inf
    assert policy.learn_on_batch(batch)["skipped_updates"] == 1
    assert (
        same_weights(policy.policy_network, before[-8:-4]) and int(policy.optimizer.iterations) == 1
    )


def test_fused_adam_takes_the_steps_of_keras_adam():
    generator, results = np.random.default_rng(0), []
    gradients = [
        [np.float32(generator.normal(size=s)) for s in ((3,), (2, 2), (100, 100))] for _ in range(4)
    ]
    for optimizer in (FusedAdam(0.1), keras.optimizers.Adam(0.1)):
        variables = [keras.Variable(np.ones_like(g)) for g in gradients[0]]
        optimizer.build(variables)
        for step, given in enumerate(gradients):
            optimizer.apply(list(map(tf.constant, given))[step % 2 :], variables[step % 2 :])
        results.append([v.numpy() for v in variables])
    for fused, plain in zip(*results, strict=True):
        np.testing.assert_allclose(fused, plain, atol=1e-5)


@pytest.mark.parametrize(
    ("cls", "settings", "message"),
    [
        (rl.PPO, {"gama": 0.9}, "Did you mean `gamma`"),
        (rl.PPO, {"learning_rate": 0.1}, "Did you mean `lr`"),
        (rl.PPO, {"gamma": 1.5}, "gamma.*<= 1"),
        (rl.PPO, {"lr": np.nan}, "`lr` must be"),
        (rl.PPO, {"minibatch_size": 0.5}, "whole number"),
        (rl.PPO, {"use_gae": "no"}, "True or False"),
        (rl.PPO, {"activation": "rellu"}, "activation"),
        (rl.PPO, {"lr_schedule": [(5, 1), (1, 0)]}, "must not fall"),
        (rl.PG, {"batch_mode": "truncate_episodes"}, "A2C and PPO"),
        (rl.DQN, {"clip_param": 0.1}, "no setting `clip_param`.*PPO"),
    ],
)
def test_a_bad_setting_is_named(cls, settings, message):
    with pytest.raises((TypeError, ValueError), match=message):
        cls(**settings)


def test_settings_as_people_write_them():
    loose = rl.PPO(
        hidden_units=np.array([8, 8]),
        gamma=np.float64(1),
        minibatch_size=1e2,
        seed=np.int64(1),
        activation="ReLU",
    )
    clean = rl.PPO(hidden_units=(8, 8), gamma=1.0, minibatch_size=100, seed=1, activation="relu")
    assert repr(loose.config) == repr(clean.config)


@pytest.mark.parametrize("in_league", [False, True])
def test_a_finished_schedule_holds_after_the_weights_are_rewound(in_league):
    dqn = rl.DQN(epsilon_schedule=[(0, 1.0), (10, 0.25)], **SPACES)
    model = rl.MultiAgentPolicy({"agent0": dqn}) if in_league else dqn
    first = model.get_weights()
    dqn.on_global_var_update({"timestep": 20})
    model.set_weights(first)
    assert float(dqn.epsilon) == 0.25


def test_a_traced_step_can_copy_to_the_target_and_so_can_python_afterwards():
    class AlwaysCopying(rl.DQN):
        def train_step(self, minibatch):
            stats = super().train_step(minibatch)
            self.update_target()
            return stats

    policy = AlwaysCopying(hidden_units=[4], learning_starts=0, target_network_update_freq=10**6)
    fit(policy, Counter)
    assert same_weights(policy.q_network, policy.target_q_network)
    policy.q_func_vars[1].assign([7.0] * 4)
    policy.update_target()
    assert policy.target_q_func_vars[1].numpy().tolist() == [7.0] * 4


def test_many_policies_copy_their_targets_without_a_warning(caplog):
    for _ in range(6):
        rl.DQN(hidden_units=[], **SPACES).update_target()
    assert "retracing" not in caplog.text

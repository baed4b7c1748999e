"""`policy.config` is what training uses."""

import keras
import numpy as np
import pytest

import kerasrl_cb as rl
from tests.envs_with_known_answers import Constant, Counter, Lifetimes
from tests.support import (
    SPACES,
    TrainBatches,
    each_epoch,
    fit,
    reloaded,
    same_weights,
    small_dqn,
    small_ppo,
    without_xla,
)


def in_use(policy):
    history = fit(policy, Counter).history
    return history["cur_lr"][-1], history["entropy_coeff"][-1]


def transfer(route, source, target, tmp_path):
    if route == "load_weights":
        source.save_weights(tmp_path / "source.weights.h5")
        target.load_weights(tmp_path / "source.weights.h5")
    elif route == "set_state":
        target.set_state(source.get_state())
    else:
        weights = source.get_weights()
        target.set_weights(list(weights) if route == "plain list" else weights)


@pytest.mark.parametrize("route", ["load_weights", "set_state", "set_weights", "plain list"])
def test_loading_keeps_the_policys_own_settings(route, tmp_path):
    source, target = small_ppo(**SPACES), small_ppo(lr=1e-5, entropy_coeff=0.05, **SPACES)
    source.update_kl(1.0)
    transfer(route, source, target, tmp_path)
    assert target.kl_coeff_val == 0.3
    assert in_use(target) == pytest.approx((1e-5, 0.05))
    without_penalty = small_ppo(kl_coeff=0, **SPACES)
    transfer(route, source, without_penalty, tmp_path)
    assert without_penalty.kl_coeff_val == 0


@pytest.mark.parametrize("route", ["load_weights", "set_state"])
def test_a_lowered_rate_comes_back_under_the_same_setting(route, tmp_path):
    source, target = small_ppo(**SPACES), small_ppo(**SPACES)
    source.optimizer.learning_rate = 1e-6
    transfer(route, source, target, tmp_path)
    assert float(target.cur_lr) == pytest.approx(1e-6)


@pytest.mark.parametrize("name", ["entropy_coeff", "kl_coeff", "gamma", "lr", "config"])
def test_assigning_a_setting_points_to_configure(name):
    with pytest.raises(AttributeError, match="configure"):
        setattr(small_ppo(), name, 0.5)


def test_writing_to_a_config_points_to_configure():
    with rl.Algorithm(small_ppo(), Counter) as algorithm:
        for config in (algorithm.config, algorithm.get_policy().config):
            with pytest.raises(TypeError, match="configure"):
                config["lr"] = 0.5
        algorithm.get_policy().configure(lr=0.5)
        assert algorithm.config["lr"] == 0.5


def test_a_change_in_a_callback_acts_from_the_next_round_and_is_saved(tmp_path):
    policy, batches = small_ppo(lambda_=1.0), TrainBatches()
    changes = {"lr": 0.0, "entropy_coeff": 0.5, "gamma": 0.0, "rollout_fragment_length": 20}
    kept = []

    def change(epoch, logs):
        kept.append(policy.configure(**changes).policy_network.get_weights())

    history = fit(policy, Counter, batches.callback, each_epoch(change), epochs=2).history
    assert history["entropy_coeff"] == [0.0, 0.5] and same_weights(*kept)
    assert [batch.count for batch in batches] == [10, 10, 20]
    np.testing.assert_allclose(batches[-1]["value_targets"], 1.0, atol=1e-5)
    assert int(policy.optimizer.iterations) == 3
    policy.save(tmp_path / "policy.keras")
    loaded = keras.models.load_model(tmp_path / "policy.keras")
    assert dict(loaded.config) == dict(policy.config) and loaded.config.given == policy.config.given


@pytest.mark.parametrize(
    "change",
    [
        {"clip_param": 1e-4},
        {"grad_clip": 1e-9},
        {"vf_loss_coeff": 0.0},
        {"num_sgd_iter": 1},
        {"minibatch_size": 4},
        {"max_seq_len": 2},
    ],
    ids=str,
)
def test_compiled_code_follows_as_if_the_policy_had_been_made_so(change):
    common = {"num_sgd_iter": 3, "lr": 0.01, "use_lstm": "max_seq_len" in change}
    changed, made = small_ppo(**common, **SPACES), small_ppo(**common | change, **SPACES)
    start = changed.get_state()
    fit(changed, Counter)
    changed.configure(**change).set_state(start)
    for policy in (changed, made):
        fit(policy, Counter)
    assert same_weights(changed, made)


def test_a_coefficient_changes_without_a_new_trace():
    policy = small_ppo()
    fit(policy, Counter)
    updates = policy.learner.updates["learn"]
    fit(policy.configure(lr=1e-3, entropy_coeff=0.1, gamma=0.9, kl_coeff=1.0), Counter)
    assert policy.learner.updates["learn"] is updates


@pytest.mark.parametrize(
    ("bad", "message"),
    [
        ({"hidden_units": [3]}, "`hidden_units` cannot change"),
        ({"use_lstm": True}, "`use_lstm` cannot change"),
        ({"gamma": 2}, "`gamma` must be"),
        ({"learning_rate": 1}, "Did you mean `lr`"),
        ({"lr": 0.1}, "lr_schedule=None"),
    ],
)
def test_all_or_none_is_applied(bad, message):
    policy = small_ppo(lr_schedule=[(0, 1e-3)], **SPACES)
    with pytest.raises((TypeError, ValueError), match=message):
        policy.configure(entropy_coeff=0.5, **bad)
    assert policy.config["entropy_coeff"] == float(policy.entropy_coeff) == 0


def test_anything_may_change_before_the_policy_is_built():
    changed = rl.PPO().configure(hidden_units=[3], seed=4, **SPACES)
    assert same_weights(changed, rl.PPO(hidden_units=[3], seed=4, **SPACES))
    assert changed.configure(hidden_units=(3,), **SPACES) is changed


def test_a_setting_that_a_subclass_has_built_in_is_refused():
    class Custom(rl.PPO):
        settings = {"width": 3, "copied": 1, "free": 1}

        def __init__(self, **settings):
            super().__init__(**settings)
            self.copied = self.config["copied"]

        def build_networks(self):
            super().build_networks()
            self.encoder = self.make_network(self.config["width"])

    policy = Custom(**SPACES)
    for name in ("width", "copied"):
        with pytest.raises(ValueError, match=f"`{name}` cannot change"):
            policy.configure(**{name: 5})
    assert policy.configure(free=5).config["free"] == 5


def test_replay_keeps_its_rows_under_new_settings():
    policy = small_dqn(prioritized_replay=True)
    fit(policy, Constant)
    policy.configure(gamma=0.5, n_step=2, replay_capacity=15)
    rows = policy.replay_buffer.sample(200)
    assert len(policy.replay_buffer) == 15 and set(rows["rewards"]) == {1.0, 1.5}
    assert set(policy.configure(gamma=0.25).replay_buffer.sample(200)["rewards"]) == {1.0, 1.25}
    with pytest.raises(ValueError, match="replay_capacity"):
        policy.configure(replay_capacity=10**13)
    fit(policy, Constant)
    assert policy.replay_buffer.capacity == 15


def test_an_optimizers_rate_becomes_the_setting():
    policy = small_ppo()
    policy.compile(keras.optimizers.SGD(0.02))
    assert policy.config["lr"] == 0.02
    with pytest.raises(AttributeError, match="compile"):
        policy.optimizer = keras.optimizers.SGD(0.5)
    policy.compile(keras.optimizers.SGD(keras.optimizers.schedules.CosineDecay(0.1, 10)))
    with pytest.raises(ValueError, match="schedule of its own"):
        policy.configure(lr=0.5)


@pytest.mark.parametrize("length", [1, 2, 6, 10])
def test_the_ratio_of_updates_to_steps_holds_for_any_round(length):
    policy = small_dqn(rollout_fragment_length=length, n_step=1)
    fit(policy, Counter, steps_per_epoch=60)
    assert int(policy.optimizer.iterations) == 15


def test_schedules_follow_recorded_rows():
    policy = without_xla(rl.BC(lr_schedule=[(0, 1.0), (40, 0.0)], seed=0))
    history = policy.fit((np.ones((10, 1)), np.arange(10) % 2), epochs=3, verbose=0)
    assert history.history["cur_lr"] == [0.75, 0.5, 0.25] and policy.timestep == 0


def test_keras_global_seed_reaches_an_unseeded_policy():
    def run(seed):
        keras.utils.set_random_seed(seed)
        fit(policy := small_ppo(seed=None), "CartPole-v1")
        return policy

    assert same_weights(run(1), run(1)) and not same_weights(run(1), run(2))


def test_averaged_weights_end_in_the_model_under_either_loop():
    policies = small_ppo(), small_ppo()
    for policy in policies:
        policy.compile(keras.optimizers.SGD(0.1, use_ema=True, ema_momentum=0.5), jit_compile=False)
    fit(policies[0], Counter, keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
    swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)
    with rl.Algorithm(policies[1], Counter, callbacks=swap, num_envs=1, steps_per_epoch=20) as run:
        run.train()
    for ours, theirs in zip(*(policy.get_weights() for policy in policies), strict=True):
        np.testing.assert_allclose(ours, theirs, atol=1e-6)


def test_evaluate_gives_a_list_when_asked():
    assert small_ppo().evaluate(Counter, num_episodes=1, return_dict=False)[:4] == [5, 5, 5, 5]


def test_a_team_leaves_its_optimizers_names_and_shows_each_rate():
    team = rl.MultiAgentPolicy({"a": small_ppo(), "b": small_ppo()})
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: 0.5)
    fit(team, Lifetimes, halve)
    assert [(p.optimizer.name, float(p.cur_lr)) for p in team.members] == [("adam", 0.5)] * 2


@pytest.mark.parametrize("dtype", ["float64", "bfloat16", "float16"])
def test_other_precisions_are_refused_at_once(dtype):
    with pytest.raises(ValueError, match=f"`dtype` must be.*{dtype}"):
        rl.PPO(dtype=dtype)


def test_a_loaded_policy_with_a_schedule_joins_a_run(tmp_path):
    fit(veteran := small_ppo(lr_schedule=[(0, 1e-3), (100, 0.0)]), Counter)
    team = rl.MultiAgentPolicy({"a": small_ppo(), "b": small_ppo()})
    with rl.Algorithm(team, Lifetimes, num_envs=1, steps_per_epoch=10) as run:
        run.train()
        added = run.add_policy("c", reloaded(veteran, tmp_path))
        run.train()
    assert float(added.cur_lr) == pytest.approx(7e-4)

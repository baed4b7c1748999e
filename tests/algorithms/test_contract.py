"""Every algorithm keeps the same promises."""

import functools
import json

import keras
import numpy as np
import onnxruntime
import pytest

import kerasrl_cb as rl
from kerasrl_cb.compute.converters import litert_interpreter
from kerasrl_cb.compute.runners import HAS_LITERT
from tests.envs_with_known_answers import Match
from tests.support import TrainBatches, fit, run_python, same_weights, without_xla

ON_POLICY = {"rollout_fragment_length": 32}
OFF_POLICY = {
    "learning_starts": 64,
    "rollout_fragment_length": 16,
    "gradient_steps": 8,
    "train_batch_size": 32,
}
CASES = {
    "PG": (rl.PG, False, ON_POLICY),
    "A2C": (rl.A2C, False, ON_POLICY),
    "PPO": (rl.PPO, False, ON_POLICY | {"minibatch_size": 32, "num_sgd_iter": 2}),
    "PPO continuous": (rl.PPO, True, ON_POLICY | {"minibatch_size": 32, "num_sgd_iter": 4}),
    "DQN": (rl.DQN, False, OFF_POLICY | {"target_network_update_freq": 50}),
    "SAC": (rl.SAC, True, OFF_POLICY),
    "SAC discrete": (rl.SAC, False, OFF_POLICY),
    "TD3": (rl.TD3, True, OFF_POLICY),
}
OBSERVATIONS = np.float32([[999], [1001], [1000.5]])
each_case = pytest.mark.parametrize("case", CASES)


def make(case):
    cls, continuous, settings = CASES[case]
    settings = settings | {"normalize_observations": True, "normalize_rewards": True}
    return cls(hidden_units=[32], lr=0.01, seed=0, **settings), functools.partial(
        Match, continuous, 1000.0
    )


@functools.cache
def trained(case):
    policy, env = make(case)
    seen = TrainBatches()
    fit(policy, env, seen.callback, steps_per_epoch=2400, num_envs=2)
    return policy, env, seen[-1]


@each_case
def test_it_learns_a_known_answer_from_observations_near_1000(case):
    policy, env, _ = trained(case)
    before = policy.get_weights()
    assert policy.evaluate(env)["episode_return_mean"] > 0.75
    assert same_weights(policy, before)


@each_case
def test_a_seed_reproduces_with_or_without_hooks(case):
    fired = set()
    names = {
        "on_episode_end",
        "on_postprocess_trajectory",
        "on_sample_end",
        "on_learn_on_batch",
        "on_train_result",
        "on_epoch_end",
    }
    runs = []
    for hooks in (None, {name: lambda *_, name=name, **__: fired.add(name) for name in names}):
        policy, env = make(case)
        fit(without_xla(policy), env, hooks, steps_per_epoch=128, num_envs=2)
        runs.append(policy)
    assert same_weights(*runs)
    assert fired == names


@each_case
def test_eager_and_compiled_runs_agree(case):
    policy, env, batch = trained(case)
    state = policy.get_state()
    eager, _ = make(case)
    eager.compile(run_eagerly=True)
    eager.set_state(state)
    stats = [own.learn_on_batch(batch.copy()) for own in (policy, eager)]
    assert stats[0]["total_loss"] == pytest.approx(stats[1]["total_loss"], abs=1e-3)
    for compiled, stepped in zip(policy.get_weights(), eager.get_weights(), strict=True):
        np.testing.assert_allclose(compiled, stepped, atol=2e-3)
    assert all(program.uses_xla for program in policy.learner.updates["learn"].programs.values())
    policy.set_state(state)
    assert eager.evaluate(env, num_episodes=2)["episode_return_mean"] > 0.5


@each_case
def test_a_loaded_policy_makes_the_same_next_update(case, tmp_path):
    policy, _, batch = trained(case)
    state = policy.get_state()
    policy.save(tmp_path / "policy.keras")
    loaded = keras.models.load_model(tmp_path / "policy.keras")
    assert dict(loaded.config) == dict(policy.config) and loaded.timestep == policy.timestep
    for own in (policy, loaded):
        own.on_global_var_update({"timestep": own.timestep + 64})
        own.learn_on_batch(batch.copy())
    assert same_weights(policy, loaded) and not same_weights(policy, state["weights"])
    policy.set_state(state)


def test_every_policy_loads_in_a_new_process(tmp_path):
    for case in CASES:
        trained(case)[0].save(tmp_path / f"{case}.keras")
    program = f"""
import json, pathlib, keras, kerasrl_cb
print(json.dumps({{
    path.stem: keras.models.load_model(path).predict({OBSERVATIONS.tolist()}).tolist()
    for path in pathlib.Path().iterdir()
}}))
"""
    results = json.loads(run_python("-c", program, cwd=tmp_path).stdout)
    assert results == {case: trained(case)[0].predict(OBSERVATIONS).tolist() for case in CASES}


@each_case
def test_litert_and_onnx_give_the_policys_actions(case, tmp_path):
    policy = trained(case)[0]
    expected = policy.predict(OBSERVATIONS)
    policy.export(tmp_path / "policy.onnx", format="onnx")
    session = onnxruntime.InferenceSession(tmp_path / "policy.onnx")
    np.testing.assert_allclose(
        session.run(["actions"], {"observations": OBSERVATIONS})[0], expected, atol=2e-3
    )
    if HAS_LITERT:
        policy.export(tmp_path / "policy.tflite", format="litert")
        runner = litert_interpreter(
            (tmp_path / "policy.tflite").read_bytes()
        ).get_signature_runner()
        np.testing.assert_allclose(
            runner(observations=OBSERVATIONS)["actions"], expected, atol=2e-3
        )


def test_exports_act_alike_where_only_tensorflow_can_be_imported(tmp_path):
    for case in CASES:
        trained(case)[0].export(tmp_path / case)
    program = f"""
import json, pathlib, sys
sys.modules.update(kerasrl_cb=None, gymnasium=None)
import tensorflow as tf
observations = tf.constant({OBSERVATIONS.tolist()})
models = {{path.name: tf.saved_model.load(path) for path in pathlib.Path().iterdir()}}
print(json.dumps({{
    name: [x.numpy().tolist() for x in (
        model.serve(observations),
        model.signatures["serving_default"](observations=observations)["actions"],
        model.sample(observations, 1),
        model.sample(observations, [1, 0]),
    )]
    for name, model in models.items()
}}))
"""
    results = json.loads(run_python("-c", program, cwd=tmp_path).stdout)
    for case in CASES:
        policy, (served, signed, sampled, again) = trained(case)[0], results[case]
        np.testing.assert_allclose([served, signed], [policy.predict(OBSERVATIONS)] * 2, atol=1e-4)
        assert sampled == again
        assert all(
            policy.action_space.contains(np.array(a, policy.action_space.dtype)) for a in sampled
        )


@each_case
def test_a_non_finite_gradient_skips_the_whole_update(case):
    policy, _, batch = trained(case)
    state, batch = policy.get_state(), batch.copy()
    for name in batch.keys() & {"obs", "rewards", "advantages", "value_targets"}:
        batch[name][:] = np.nan
    stats = policy.learn_on_batch(batch)
    assert stats["skipped_updates"] >= 1 and np.isnan(stats["learner_stats"]["total_loss"])
    assert same_weights(policy, state["weights"])
    assert same_weights(
        [v.numpy() for v in policy.optimizer.variables], state["optimizer_variables"]
    )
    policy.set_state(state)


@each_case
def test_one_nan_in_any_column_that_the_loss_reads_skips_an_update(case):
    policy, _, batch = trained(case)
    state = policy.get_state()
    read = ["rewards", "new_obs"] if policy.off_policy else ["advantages"]
    read += ["action_logp", "value_targets"] if isinstance(policy, rl.PPO) else []
    skips = {}
    for name in ("obs", *read):
        spoilt = batch.copy()
        spoilt[name][0] = np.nan
        spoilt["terminateds"][0] = False
        skips[name] = policy.learn_on_batch(spoilt)["skipped_updates"]
        policy.set_state(state)
    assert all(skips.values()), skips


@pytest.mark.parametrize(("case", "name"), [("PPO", "mask"), ("SAC", "noise"), ("TD3", "noise")])
def test_a_column_that_training_would_replace_is_refused(case, name):
    policy, _, batch = trained(case)
    before, batch = policy.get_weights(), batch.copy()
    batch[name] = np.ones(batch.count)
    with pytest.raises(ValueError, match=f"`{name}`.*Rename"):
        policy.learn_on_batch(batch)
    assert same_weights(policy, before)


@pytest.mark.parametrize("jit", [True, False])
def test_an_uneven_batch_is_learned_as_when_run_eagerly(jit):
    policy, _, batch = trained("PPO")
    compiled, eager = (make("PPO")[0] for _ in range(2))
    compiled.compile(jit_compile=jit)
    eager.compile(run_eagerly=True)
    for own in (compiled, eager):
        own.set_state(policy.get_state())
        for count in (64, 41, 55):
            own.learn_on_batch(batch[:count].copy())
    assert len(compiled.learner.updates["learn"].programs) == (2 if jit else 1)
    for ours, stepped in zip(compiled.get_weights(), eager.get_weights(), strict=True):
        np.testing.assert_allclose(ours, stepped, atol=2e-3)

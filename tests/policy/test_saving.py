import json
import multiprocessing
import os
import random
import resource
import signal
import time
import zipfile
from pathlib import Path

import keras
import numpy as np
import pytest
import tensorflow as tf

import kerasrl_cb as rl
from tests.envs_with_known_answers import Counter, Lifetimes
from tests.support import SPACES, fit, run_python, same_weights, small_ppo

FIXTURES = Path(__file__).parents[1] / "saved"


@keras.saving.register_keras_serializable("tests")
class Doubling(keras.Layer):
    def call(self, inputs):
        return 2 * inputs


@keras.saving.register_keras_serializable("tests")
class Patient(rl.PPO):
    def __init__(self, nickname, **settings):
        super().__init__(gamma=0.999, **settings)
        self.nickname = nickname


def test_subclasses_encoders_and_several_policies_load_in_a_new_process(tmp_path):
    encoder = keras.Sequential([keras.Input((1,)), Doubling(), keras.layers.Dense(3)])
    views = {"last": rl.ViewRequirement("rewards", -1, used_for_compute_actions=False)}
    policies = {
        "../a": Patient("pat", encoder=encoder, rollout_fragment_length=8, view_requirements=views),
        "b": rl.RandomPolicy(),
    }
    model = rl.MultiAgentPolicy(
        policies, policy_mapping_fn=lambda agent_id: {"a": "../a", "b": "b"}[agent_id], seed=0
    )
    fit(model, Lifetimes, steps_per_epoch=8)
    model.save(tmp_path / "model.keras")
    program = f"""
import keras, pytest
from tests.policy.test_saving import Lifetimes
model = keras.models.load_model({str(tmp_path / "model.keras")!r})
with pytest.raises(ValueError, match="set_policy_mapping_fn"):
    model.evaluate(Lifetimes)
model.set_policy_mapping_fn(lambda: "b")
policy = model.get_policy("../a")
print(policy.nickname, policy.config["gamma"], model.timestep)
print(model.evaluate(Lifetimes)["episode_len_mean"], policy.value([[3.0]])[0])
"""
    assert run_python("-c", program).stdout.split() == [
        "pat",
        "0.999",
        "8",
        "4.0",
        str(policies["../a"].value([[3.0]])[0]),
    ]
    model.export(tmp_path / "served")
    assert [path.name for path in (tmp_path / "served").iterdir()] == ["%2E.%2Fa"]


def test_a_users_optimizer_comes_back(tmp_path):
    policy = small_ppo()
    policy.compile(keras.optimizers.RMSprop(0.02), jit_compile=False)
    fit(policy, Counter)
    policy.save(tmp_path / "policy.keras")
    loaded = keras.models.load_model(tmp_path / "policy.keras")
    assert isinstance(loaded.optimizer, keras.optimizers.RMSprop) and loaded.learner.jit is False
    assert same_weights(*(own.get_state()["optimizer_variables"] for own in (policy, loaded)))


def test_a_truncated_newer_or_mismatched_file_changes_nothing(tmp_path, monkeypatch):
    other = small_ppo(hidden_units=[3], **SPACES)
    other.on_global_var_update({"timestep": 7})
    other.update_kl(1.0)
    other.save(tmp_path / "other.keras")
    (tmp_path / "cut.keras").write_bytes((tmp_path / "other.keras").read_bytes()[:900])
    with monkeypatch.context() as patch:
        for module in ("persistence", "trainable"):
            patch.setattr(f"kerasrl_cb.policy.{module}.FORMAT_VERSION", 99)
        small_ppo(seed=1, **SPACES).save(tmp_path / "newer.keras")
    policy = small_ppo(**SPACES)
    before = policy.get_weights()
    for name, message in (
        ("other", "does not match"),
        ("cut", "truncated"),
        ("newer", "version 99"),
    ):
        with pytest.raises(ValueError, match=f"(?i){message}"):
            policy.load_weights(tmp_path / f"{name}.keras")
        assert same_weights(policy, before) and policy.timestep == 0
    with pytest.raises((TypeError, ValueError), match="version 99"):
        keras.models.load_model(tmp_path / "newer.keras")


@pytest.mark.parametrize("folder", sorted(FIXTURES.iterdir()), ids=lambda path: path.name)
def test_files_of_every_format_version_still_open(folder):
    expected = json.loads((folder / "expected.json").read_text())
    model = keras.models.load_model(folder / "policies.keras")
    restored = rl.MultiAgentPolicy.from_config(model.get_config())
    with rl.Algorithm(restored, None) as algorithm:
        algorithm.restore(folder)
    for own in (model, restored):
        for policy_id, parameters in expected.items():
            policy = own.get_policy(policy_id)
            extra = policy.compute_single_action([1.0], explore=False)[2]
            np.testing.assert_allclose(extra["action_dist_inputs"], parameters, atol=1e-5)
            assert int(policy.optimizer.iterations) > 0
            assert (policy.timestep > 0) == (policy_id != "BC")
    assert len(restored.get_policy("DQN").replay_buffer) > 0
    assert len(list(rl.load_samples(folder / "samples"))) > 0
    with zipfile.ZipFile(folder / "policies.keras") as archive:
        assert sorted(archive.namelist()) == ["config.json", "metadata.json", "model.weights.h5"]


def writers(folder):
    """`mark` gives the weights and the timestep one number, so that a mixed-up file would show."""
    policy = small_ppo(**SPACES)
    algorithm = rl.Algorithm(policy, Counter)

    def mark(number):
        policy.on_global_var_update({"timestep": number})
        policy.value_network.head.bias.assign([float(number)])

    writes = [
        lambda: policy.save(folder / "policy.keras"),
        lambda: policy.export(folder / "served"),
        lambda: algorithm.save(folder / "run"),
    ]
    return mark, writes


def assert_all_whole(folder, reader):
    policy = reader.model
    for load in (
        lambda: policy.load_weights(folder / "policy.keras"),
        lambda: reader.restore(folder / "run"),
    ):
        load()
        assert policy.value([[0.0]])[0] == pytest.approx(policy.timestep, abs=1e-3)
    assert tf.saved_model.load(folder / "served").serve([[0.0]]).shape == (1,)
    assert (folder / "served" / "notes.txt").read_text() == "mine"


def write_on_request(folder, connection):
    mark, writes = writers(folder)
    while True:
        kind, number = connection.recv()
        mark(number)
        connection.send("writing")
        writes[kind]()
        connection.send("written")


def test_a_write_that_fails_as_on_a_full_disk(tmp_path):
    mark, writes = writers(tmp_path)
    for write in writes:
        write()
    (tmp_path / "served" / "notes.txt").write_text("mine")
    mark(1)
    limits, handler = (
        resource.getrlimit(resource.RLIMIT_FSIZE),
        signal.signal(signal.SIGXFSZ, signal.SIG_IGN),
    )
    resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
    try:
        for write in writes:
            with pytest.raises((OSError, tf.errors.OpError)):
                write()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    reader = rl.Algorithm(small_ppo(**SPACES), Counter)
    assert_all_whole(tmp_path, reader)
    assert reader.model.timestep == 0 and not list(tmp_path.rglob(".partial-*"))


def test_sigkill_at_twenty_random_moments(tmp_path):
    durations = []
    for write in writers(tmp_path)[1]:
        started = time.perf_counter()
        write()
        durations.append(time.perf_counter() - started)
    (tmp_path / "served" / "notes.txt").write_text("mine")
    # Children fork from a server that has imported TensorFlow but not run it, and so start at once.
    context = multiprocessing.get_context("forkserver")
    context.set_forkserver_preload(["kerasrl_cb", "pytest"])
    reader, moments = rl.Algorithm(small_ppo(**SPACES), Counter), random.Random(0)
    for number in range(1, 21):
        ours, theirs = context.Pipe()
        child = context.Process(target=write_on_request, args=(tmp_path, theirs))
        child.start()
        theirs.close()
        ours.send((number % 3, number))
        assert ours.recv() == "writing"
        time.sleep(moments.uniform(0, 1.3) * durations[number % 3])
        os.kill(child.pid, signal.SIGKILL)
        child.join()
        assert_all_whole(tmp_path, reader)

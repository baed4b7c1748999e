"""Helpers that many tests share."""

import os
import subprocess
import sys
from pathlib import Path

import keras
import numpy as np
import onnxruntime
import tensorflow as tf

import kerasrl_cb as rl
from kerasrl_cb.compute.converters import litert_interpreter
from tests.envs_with_known_answers import SCALAR, TWO

ROOT = Path(__file__).parents[1]
FORMATS = ["tf_saved_model", "litert", "onnx"]
SPACES = {"observation_space": SCALAR, "action_space": TWO}


def small_ppo(cls=rl.PPO, **settings):
    defaults = {"hidden_units": [8], "rollout_fragment_length": 10, "num_sgd_iter": 1, "seed": 0}
    return without_xla(cls(**defaults | settings))


def small_dqn(cls=rl.DQN, **settings):
    defaults = {"hidden_units": [8], "learning_starts": 0, "train_batch_size": 8, "seed": 0}
    defaults |= {"replay_capacity": 500, "n_step": 1, "rollout_fragment_length": 4}
    return without_xla(cls(**defaults | settings))


def reloaded(model, folder):
    model.save(folder / "model.keras")
    return keras.models.load_model(folder / "model.keras")


def exported(policy, folder, format, **options):
    """The export's `serve` signature, as a function of named arrays."""
    path = folder / f"exported-{format}"
    policy.export(path, format, **options)
    if format == "litert":
        return litert_interpreter(path.read_bytes()).get_signature_runner()
    if format == "onnx":
        session = onnxruntime.InferenceSession(path)
        names = [output.name for output in session.get_outputs()]
        return lambda **inputs: dict(zip(names, session.run(names, inputs), strict=True))
    model = tf.saved_model.load(str(path))
    return lambda **inputs: {k: v.numpy() for k, v in model.signatures["serve"](**inputs).items()}


def without_xla(policy):
    """Most tests are not about XLA, which takes a second to compile."""
    policy.compile(jit_compile=False)
    return policy


def fit(policy, env, *callbacks, epochs=1, steps_per_epoch=20, **options):
    options = {"verbose": 0, "num_envs": None if hasattr(env, "num_envs") else 1} | options
    return policy.fit(
        env, epochs=epochs, steps_per_epoch=steps_per_epoch, callbacks=callbacks, **options
    )


def sample(policy, env, rounds=1, **options):
    """Fragments that are not learned from."""
    options = {"num_envs": None if hasattr(env, "num_envs") else 1} | options
    with rl.Algorithm(policy, env, **options) as algorithm:
        batches = [algorithm.workers.local_worker().sample() for _ in range(rounds)]
    return type(batches[0]).concat_samples(batches)


class TrainBatches(list):
    """A callback that keeps every train batch."""

    def __init__(self):
        self.callback = {"on_learn_on_batch": lambda train_batch: self.append(train_batch)}

    def joined(self):
        return rl.SampleBatch.concat_samples(self)


def each_epoch(function):
    return keras.callbacks.LambdaCallback(on_epoch_end=function)


def adds(key, values):
    """A callback that puts `values[i]` in epoch i's result, unless that is None."""
    remaining = iter(values)

    def add(result):
        if (value := next(remaining)) is not None:
            result[key] = value

    return {"on_train_result": add}


def same_weights(first, second):
    first, second = (x if isinstance(x, list) else x.get_weights() for x in (first, second))
    return len(first) == len(second) and all(map(np.array_equal, first, second, strict=True))


def run_python(*arguments, timeout=240, cwd=ROOT):
    command = [sys.executable, *map(str, arguments)]
    environment = os.environ | {"PYTHONPATH": str(ROOT)}
    done = subprocess.run(
        command, cwd=cwd, env=environment, capture_output=True, text=True, timeout=timeout
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done

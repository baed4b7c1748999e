"""After anything that users do, in any order, a policy loads and its copies act alike."""

import keras
import numpy as np
import pytest

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces
from tests.support import TrainBatches, exported, fit, reloaded, same_weights, small_dqn, small_ppo

OBSERVATIONS = np.float32(np.linspace(-9000, 9000, 16)[:, None])
STEPS = "fit freeze thaw configure compile reload load_weights set_state checkpoint".split()  # noqa: SIM905


class User:
    def __init__(self, kind, folder, generator):
        self.kind, self.folder, self.generator = kind, folder, generator
        self.actions = SCALAR if kind is rl.SAC else TWO
        self.optimizer, self.is_frozen, self.runs = None, False, 0
        self.policy = self.new()

    def new(self, **settings):
        keras.utils.set_random_seed(0)
        dense = [keras.layers.Dense(3, "tanh") for _ in range(2)]
        settings |= {"encoder": keras.Sequential([keras.Input((1,)), *dense])}
        settings |= {"observation_space": SCALAR, "action_space": self.actions}
        make = small_ppo if self.kind is rl.PPO else small_dqn
        policy = make(self.kind, normalize_observations=True, **settings)
        policy.compile(self.optimizer, jit_compile=False)
        return policy

    def train(self, policy, *callbacks, epochs=1):
        env = AnySpaces(SCALAR, self.actions)
        return fit(policy, env, *callbacks, epochs=epochs, steps_per_epoch=4).history

    def fit(self):
        self.train(self.policy)

    def freeze(self, is_frozen=True):
        self.is_frozen = is_frozen
        self.policy.config["encoder"].layers[0].trainable = not is_frozen

    def thaw(self):
        self.freeze(False)

    def configure(self):
        self.policy.configure(lr=self.generator.uniform(0, 0.1), gamma=self.generator.random())

    def compile(self):
        self.optimizer = str(self.generator.choice(["adamw", "rmsprop", "sgd"]))
        self.policy.compile(self.optimizer, jit_compile=False)

    def reload(self):
        self.policy = reloaded(self.policy, self.folder)

    def move(self, transfer):
        source, self.policy, self.is_frozen = self.policy, self.new(lr=0.05), False
        transfer(source)
        assert same_weights(source, self.policy) and self.policy.timestep == source.timestep
        assert int(self.policy.optimizer.iterations) == int(source.optimizer.iterations)

    def load_weights(self):
        self.policy.save_weights(path := self.folder / "policy.weights.h5")
        self.move(lambda source: self.policy.load_weights(path))

    def set_state(self):
        self.move(lambda source: self.policy.set_state(source.get_state()))

    def checkpoint(self):
        self.runs += 1
        folder, source = self.folder / f"run-{self.runs}", self.policy
        self.train(source, rl.callbacks.Checkpoint(folder))
        self.policy = self.new()
        self.freeze(self.is_frozen)
        self.train(self.policy, rl.callbacks.Checkpoint(folder))
        assert same_weights(source, self.policy)
        assert all(self.policy.config[name] == source.config[name] for name in ("lr", "gamma"))


@pytest.mark.parametrize("seed", range(2))
@pytest.mark.parametrize("kind", [rl.PPO, rl.DQN, rl.SAC])
def test_any_order(kind, seed, tmp_path):
    generator = np.random.default_rng([seed, len(kind.settings)])
    user = User(kind, tmp_path, generator)
    for step in generator.permutation([*STEPS, "fit", "freeze"]):
        getattr(user, step)()

    policy, loaded = user.policy, reloaded(user.policy, tmp_path)
    assert same_weights(*(own.get_state()["optimizer_variables"] for own in (policy, loaded)))
    served = exported(loaded, tmp_path, "tf_saved_model")(observations=OBSERVATIONS)["actions"]
    for actions in (served, loaded.predict(OBSERVATIONS)):
        np.testing.assert_allclose(actions, policy.predict(OBSERVATIONS), rtol=1e-4, atol=0.1)
    for own in (policy, loaded):
        layer, batches = own.config["encoder"].layers[0], TrainBatches()
        before = layer.get_weights()
        assert user.train(own, batches.callback)["cur_lr"] == [pytest.approx(policy.config["lr"])]
        assert same_weights(layer, before) == user.is_frozen
        if "discounts" in batches[0]:
            np.testing.assert_allclose(batches[0]["discounts"], policy.config["gamma"], rtol=1e-6)

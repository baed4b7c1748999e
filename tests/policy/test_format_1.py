"""Files that version 0.1.0 wrote from policies with frozen parts, shared parts or odd images.

Each was trained on `Counter` with `small_ppo` or `small_dqn`, an encoder of two Dense layers where
it has one, and what its name says. `expected.json` has its outputs and its optimizer's step count.
"""

import json
import shutil
from pathlib import Path

import keras
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.callbacks import Checkpoint
from tests.envs_with_known_answers import TWO, AnySpaces, Counter, Lifetimes
from tests.support import SPACES, fit, small_dqn, small_ppo

FOLDER = Path(__file__).parents[1] / "saved" / "version-1" / "unusual"
EXPECTED = json.loads((FOLDER / "expected.json").read_text())
BOARD = spaces.Box(0, 255, (5, 8, 6), np.uint8)


def check(policy, name):
    space = policy.observation_space
    observation = np.arange(np.prod(space.shape)).reshape(space.shape) + 1
    outputs = policy.compute_single_action(observation, explore=False)[2]["action_dist_inputs"]
    np.testing.assert_allclose(outputs, EXPECTED[name]["outputs"], atol=1e-5)
    assert int(policy.optimizer.iterations) == EXPECTED[name]["iterations"]
    moments = sum(np.abs(variable.numpy()).sum() for variable in policy.optimizer.variables[2:])
    assert moments == pytest.approx(EXPECTED[name]["moments"], rel=1e-5)


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("frozen", [False, False]),
        ("frozen-with-adam", [False, True]),
        ("thawed", [True, True]),
        ("frozen-after-training", [False, False]),
    ],
)
def test_a_frozen_encoder_loads_with_its_moments(name, flags):
    policy = keras.models.load_model(FOLDER / f"{name}.keras")
    check(policy, name)
    fit(policy, Counter)
    for encoder in policy.builder.encoders:
        assert [layer.trainable for layer in encoder.layers] == flags


def test_a_frozen_opponent_is_still_frozen_and_an_encoder_still_shared():
    team = keras.models.load_model(FOLDER / "team.keras")
    check(team.get_policy("b"), "team")
    assert team.members[0].config["encoder"] is team.members[1].config["encoder"]
    assert team.policies_to_train == ["a", "b"]
    fit(team, Lifetimes)


def test_images_are_read_as_they_were(tmp_path):
    check(keras.models.load_model(FOLDER / "board.keras"), "board")
    both = {"observation_space": BOARD, "action_space": TWO, "hidden_units": [2]}
    both["normalize_all_inputs"] = False
    with pytest.raises(ValueError, match="channels_first=True"):
        small_ppo(**both).load_weights(FOLDER / "board.keras")
    (policy := small_ppo(channels_first=True, **both)).load_weights(FOLDER / "board.keras")
    check(policy, "board")
    shutil.copy(FOLDER / "board.npz", tmp_path / "checkpoint-00000001.npz")
    fit(policy := small_ppo(hidden_units=[2]), AnySpaces(BOARD), Checkpoint(tmp_path))
    check(policy, "board")


def test_weights_leave_the_scripts_settings_in_force():
    policy = small_dqn(lr=1e-5, normalize_rewards=False, **SPACES)
    policy.load_weights(FOLDER / "dqn.weights.h5")
    check(policy, "dqn")
    assert float(policy.cur_lr) == pytest.approx(1e-5)


def test_a_checkpoint_resumes_under_the_defaults_that_it_was_trained_with(tmp_path, monkeypatch):
    monkeypatch.setitem(rl.DQN.settings, "lr", 0.5)
    monkeypatch.setitem(rl.DQN.settings, "n_step", 5)
    monkeypatch.setitem(rl.DQN.settings, "activation", "tanh")
    shutil.copy(FOLDER / "dqn.npz", tmp_path / "checkpoint-00000001.npz")
    fit(policy := small_dqn(), Counter, Checkpoint(tmp_path))
    check(policy, "dqn")
    history = fit(policy, Counter, Checkpoint(tmp_path), epochs=2).history
    assert history["cur_lr"] == pytest.approx([5e-4] * 2) and len(policy.replay_buffer) == 40


def test_a_recordings_masks_still_allow_its_actions():
    """Of `Dict(verb=Discrete(2), object=Discrete(3))`, only verb 1 and object 0 were allowed."""
    row = next(iter(rl.load_samples(FOLDER / "masked")))
    assert row["action_mask"].numpy().tolist() == [0, 1, 1, 0, 0]
    assert (row["actions"]["verb"], row["actions"]["object"]) == (1, 0)


def test_weights_from_older_defaults_name_the_settings_to_give():
    with pytest.raises(ValueError, match="Make the policy with normalize_rewards=False, and"):
        small_dqn(**SPACES).load_weights(FOLDER / "dqn.weights.h5")
    with pytest.raises(ValueError, match="normalize_rewards=False, layer_norm=False"):
        rl.DQN(**SPACES).load_weights(FOLDER / "dqn.weights.h5")

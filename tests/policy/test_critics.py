"""A critic of its own: its network, privileged keys and the global state."""

import keras
import numpy as np
import pytest

import kerasrl_cb as rl
from tests.envs_with_known_answers import Counter, Lifetimes, Secret, SharedState
from tests.support import (
    FORMATS,
    SPACES,
    TrainBatches,
    exported,
    fit,
    reloaded,
    small_dqn,
    small_ppo,
)

X = np.float32([[0.0], [0.0]])
SECRETS = np.float32([[-1.0], [1.0]])
PAST = {"past": rl.ViewRequirement("obs", "-1:0")}


@pytest.mark.parametrize("cls", [rl.PPO, rl.SAC])
def test_the_critic_learns_from_what_the_actor_never_sees(cls):
    policy = (small_ppo if cls is rl.PPO else small_dqn)(cls, privileged_keys=["secret"], lr=0.02)
    fit(policy, Secret, steps_per_epoch=800)
    found = policy.predict({"x": X, "secret": SECRETS}, outputs=("value", "probabilities"))
    np.testing.assert_allclose(found["value"], [-1, 1], atol=0.25)
    alone = policy.predict({"x": X}, outputs=["probabilities"])["probabilities"]
    np.testing.assert_array_equal([found["probabilities"], alone], [alone[::-1]] * 2)
    with pytest.raises(ValueError, match="secret.* is missing"):
        policy.predict({"x": X}, outputs=["value"])
    assert "vf_preds" not in policy.compute_single_action({"x": X[0]})[2]


@pytest.mark.parametrize("format", FORMATS)
def test_no_privileged_value_reaches_an_action_or_an_export(format, tmp_path):
    policy = small_ppo(privileged_keys="secret", use_lstm=True, view_requirements=PAST, lr=0.05)
    fit(policy, Secret, steps_per_epoch=50)
    serve = exported(reloaded(policy, tmp_path), tmp_path, format, outputs=["probabilities"])
    state = "initial"
    served = [np.zeros((2, *shape), np.float32) for shape in [(64,), (64,), (1,), (1, 1)]]
    for step in range(3):
        given = {"x": X + step, "secret": 100 * SECRETS}
        found, state = policy.predict(given, state=state, outputs=["probabilities"])
        answer = serve(x=X + step, **{f"state_in_{i}": part for i, part in enumerate(served)})
        served = [answer[f"state_out_{i}"] for i in range(4)]
        np.testing.assert_array_equal(*found["probabilities"])
        np.testing.assert_allclose(answer["probabilities"], found["probabilities"], atol=1e-5)
    with pytest.raises(ValueError, match="privileged_keys"):
        policy.export(tmp_path / "value", outputs=["value"])


def test_critics_get_their_own_widths_and_encoder(tmp_path):
    assert [
        x.units for x in small_ppo(critic_hidden_units=[3, 2], **SPACES).value_network.torso.hidden
    ] == [3, 2]
    encoder = keras.Sequential([keras.Input((1,)), keras.layers.Dense(5)])
    policy = reloaded(small_dqn(rl.SAC, critic_encoder=encoder, **SPACES), tmp_path)
    policy.config["critic_encoder"].trainable = False
    fit(policy, Counter)
    assert policy.policy_network.torso.encoder is None
    for critic in policy.critics:
        np.testing.assert_array_equal(
            critic.torso.encoder.get_weights()[0], encoder.get_weights()[0]
        )


def test_a_centralised_critic_values_the_global_state(tmp_path):
    policy, seen = (
        small_ppo(centralized_critic=True, lr=0.02, rollout_fragment_length=7),
        TrainBatches(),
    )
    fit(policy, SharedState, seen.callback, steps_per_epoch=1500, num_envs=2, validation_episodes=1)
    rows = seen.joined()
    np.testing.assert_array_equal(rows["global_state"], np.c_[1000 + rows["rewards"], rows["t"]])
    np.testing.assert_array_equal(rows["new_global_state"][:, 1], rows["t"] + 1)
    loaded = reloaded(policy, tmp_path)
    values = loaded.value(X, global_state=np.float32([[999, 0], [1001, 0]]))
    np.testing.assert_allclose(values, [-3.94, 3.94], atol=0.8)
    assert "episode_return_mean" in loaded.evaluate(Lifetimes)
    served = exported(loaded, tmp_path, "onnx")(observations=X)["actions"]
    np.testing.assert_array_equal(served, policy.predict(X))
    with pytest.raises(ValueError, match="no output 'value'"):
        policy.predict(X, outputs=["value"])


@pytest.mark.parametrize(
    ("settings", "env", "cause"),
    [
        ({"privileged_keys": ["secrets"]}, Secret, "'secrets'"),
        ({"privileged_keys": ["x"]}, Counter, "Dict observation"),
        ({"privileged_keys": ["x", "secret"]}, Secret, "nothing .* is left"),
        ({"privileged_keys": ["secret"], "vf_share_layers": True}, Secret, "vf_share_layers"),
        (
            {"privileged_keys": ["secret"], "encoder": keras.layers.Identity()},
            Secret,
            "critic_encoder",
        ),
        ({"centralized_critic": True}, Counter, "state()"),
        ({"centralized_critic": True, **SPACES}, Lifetimes, "state()"),
        ({"normalize_observations": ["y"]}, Secret, "'y'"),
    ],
)
def test_refusals(settings, env, cause):
    with pytest.raises(ValueError, match=cause):
        fit(small_ppo(**settings), env)


def test_only_the_named_keys_are_normalised(tmp_path):
    fit(policy := small_ppo(normalize_observations=["secret"]), lambda: Secret(offset=50.0))
    encoded = reloaded(policy, tmp_path).as_inputs({"obs": {"x": X + 50, "secret": X + 50}}).encoded
    assert encoded["x"][0, 0] == 50 and abs(encoded["secret"][0, 0]) < 1

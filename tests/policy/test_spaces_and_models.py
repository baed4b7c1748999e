import keras
import numpy as np
import onnxruntime
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.compute.converters import litert_interpreter
from kerasrl_cb.compute.runners import HAS_LITERT
from kerasrl_cb.utils.trees import tree_leaves, tree_map
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces, Counter, Masked, Recall
from tests.support import SPACES, TrainBatches, fit, same_weights, sample, small_ppo, without_xla

NESTED = spaces.Dict(
    [
        ("z", spaces.Box(-1, 1, (), np.float64)),
        (
            "a",
            spaces.Tuple([spaces.MultiDiscrete([2, 3], start=[1, -1]), spaces.MultiBinary([2, 2])]),
        ),
    ]
)
PAIRS = {
    "shifted": (spaces.Discrete(4, start=2), spaces.Discrete(3, start=-1)),
    "nested": (NESTED, NESTED),
    "narrow": (spaces.Box(-1, 1, (2, 3), np.float64), spaces.Box(-0.2, 0.2, (2,), np.float64)),
    "integers": (spaces.Box(0, 9, (2,), np.int8), spaces.Box(0, 1000, (1,), np.int32)),
    "channels first": (spaces.Box(0, 255, (2, 36, 40), np.uint8), TWO),
    "image and vector": (spaces.Dict(rgb=spaces.Box(0, 255, (36, 36, 3), np.uint8), x=SCALAR), TWO),
}


def small_off_policy(cls, **settings):
    return without_xla(
        cls(hidden_units=[8], learning_starts=8, train_batch_size=8, seed=0, **settings)
    )


@pytest.mark.parametrize("name", PAIRS)
def test_any_space_trains_and_exports(name, tmp_path):
    policy = small_ppo(lr=0.01)
    assert np.isfinite(fit(policy, lambda: AnySpaces(*PAIRS[name])).history["loss"][0])
    observations = policy.observation_layout.stack([PAIRS[name][0].sample() for _ in range(3)])
    expected = policy.predict(observations)
    assert all(map(policy.action_space.contains, policy.action_layout.unstack(expected)))

    policy.export(tmp_path / "model")
    model = tf.saved_model.load(tmp_path / "model")
    results = [tree_leaves(model.serve(observations))]
    names = [spec.name for spec in model.signatures["serve"].function_type.flat_inputs]
    inputs = dict(zip(sorted(names), tree_leaves(observations), strict=True))
    outputs = sorted(model.signatures["serve"].structured_outputs)
    assert name != "nested" or (sorted(names), outputs) == (
        ["a_0", "a_1", "z"],
        ["actions_a_0", "actions_a_1", "actions_z"],
    )
    policy.export(tmp_path / "model.onnx", format="onnx")
    results.append(onnxruntime.InferenceSession(tmp_path / "model.onnx").run(outputs, inputs))
    if HAS_LITERT:
        policy.export(tmp_path / "model.tflite", format="litert")
        runner = litert_interpreter((tmp_path / "model.tflite").read_bytes()).get_signature_runner()
        results.append(tree_leaves(runner(**inputs)))
    for result in results:
        for got, wanted in zip(result, tree_leaves(expected), strict=True):
            assert np.asarray(got).dtype == wanted.dtype
            np.testing.assert_allclose(got, wanted, atol=1e-4)


@pytest.mark.parametrize("cls", [rl.PPO, rl.SAC, rl.TD3])
@pytest.mark.parametrize(("low", "high"), [(-0.2, 0.2), (0, 1000)])
def test_box_actions_fill_their_range(cls, low, high):
    env = AnySpaces(SCALAR, spaces.Box(low, high, (1,)))
    batch = sample(cls(rollout_fragment_length=300, hidden_units=[4], seed=0), env)
    np.testing.assert_array_equal(batch["env_actions"], env.actions)
    np.testing.assert_allclose(
        batch["env_actions"],
        low + (batch["actions"].clip(-1, 1) + 1) / 2 * (high - low),
        atol=1e-6 * high,
    )
    assert np.ptp(env.actions) > 0.95 * (high - low)
    if cls is rl.PPO:
        mean, log_std = batch["action_dist_inputs"].T
        density = (
            -0.5 * ((batch["actions"][:, 0] - mean) / np.exp(log_std)) ** 2
            - log_std
            - 0.5 * np.log(2 * np.pi)
        )
        np.testing.assert_allclose(batch["action_logp"], density, atol=1e-5)
        assert batch["actions"].std() == pytest.approx(np.exp(-0.5), rel=0.15)


def test_samples_follow_their_probabilities():
    policy = small_ppo(
        observation_space=SCALAR,
        action_space=spaces.Tuple([spaces.Discrete(3), spaces.MultiBinary(1)]),
    )
    policy.policy_network.head.bias.assign(np.log([0.1, 0.2, 0.7, 0.25]))
    (choices, bits), _, extra = policy.compute_actions(np.zeros((8000, 1)))
    np.testing.assert_allclose(
        [*np.bincount(choices) / 8000, bits.mean()], [0.1, 0.2, 0.7, 0.2], atol=0.02
    )
    chances = np.array([0.1, 0.2, 0.7])[choices] * np.where(bits[:, 0], 0.2, 0.8)
    np.testing.assert_allclose(extra["action_logp"], np.log(chances), atol=1e-5)


@pytest.mark.parametrize(
    ("cls", "space", "message"),
    [
        (rl.SAC, spaces.Box(0, np.inf, (1,)), "infinite bound.*PPO"),
        (rl.TD3, spaces.Box(-np.inf, 1, (1,)), "infinite bound.*PPO"),
        (rl.TD3, TWO, "DQN"),
        (rl.SAC, NESTED, "PPO"),
        (rl.DQN, SCALAR, "SAC"),
    ],
)
def test_a_space_that_an_algorithm_cannot_serve(cls, space, message):
    with pytest.raises(ValueError, match=message):
        cls(observation_space=SCALAR, action_space=space)


@pytest.mark.parametrize("in_info", [False, True])
@pytest.mark.parametrize("cls", [rl.PPO, rl.DQN, rl.SAC])
def test_masks_hold_everywhere(cls, in_info, tmp_path):
    policy = small_off_policy(cls) if cls.off_policy else small_ppo()
    logs = fit(policy, lambda: Masked(in_info), validation_episodes=3, steps_per_epoch=40).history
    assert abs(logs["loss"][0]) < 100 and logs.get("entropy", [0])[0] <= np.log(2) + 1e-5
    policy.export(tmp_path)
    serve, x, masks = (
        tf.saved_model.load(tmp_path).serve,
        np.zeros((4, 1), np.float32),
        np.eye(4, dtype=np.int8),
    )
    given, options = (
        (x, {"action_mask": masks}) if in_info else ({"x": x, "action_mask": masks}, {})
    )
    for actions in (
        policy.predict(given, **options),
        policy.compute_actions(given, **options)[0],
        serve(given, **options),
    ):
        assert np.array(actions).tolist() == [0, 1, 2, 3]
    if in_info:
        with pytest.raises(ValueError, match="action_mask="):
            policy.predict(x)
        with pytest.raises(ValueError, match="row 1 allows no action"):
            policy.predict(x[:2], action_mask=[[1, 0, 0, 0], [0, 0, 0, 0]])


def test_what_an_encoder_receives():
    received = []

    class Spy(keras.Layer):
        def call(self, inputs):
            received.append(inputs)
            return inputs["obs"]["n"]

    space = spaces.Dict(
        n=spaces.Discrete(3, start=2),
        image=spaces.Box(0, 255, (1, 2, 3), np.uint8),
        action_mask=spaces.MultiBinary(2),
    )
    views = {"prev_actions": rl.ViewRequirement("actions", -1)}
    policy = rl.PG(
        observation_space=space, action_space=TWO, encoder=Spy(), view_requirements=views
    )
    policy.compile(run_eagerly=True)
    observation = {"n": 4, "image": np.full((1, 2, 3), 51), "action_mask": [0, 1]}
    _, state, _ = policy.compute_single_action(observation)
    policy.compute_single_action(observation, state)
    inputs = tree_map(np.asarray, received[-1])
    assert sorted(inputs["obs"]) == ["image", "n"] and inputs["obs"]["n"].tolist() == [[0, 0, 1]]
    np.testing.assert_allclose(inputs["obs"]["image"], np.full((1, 2, 3, 1), 0.2), rtol=1e-6)
    assert inputs["prev_actions"].tolist() == [[0, 1]]


def noisy_encoder():
    layers = keras.layers
    dense = layers.Dense(
        8, kernel_regularizer=keras.regularizers.L2(100.0), kernel_initializer="ones"
    )
    return keras.Sequential(
        [keras.Input((1,)), dense, layers.BatchNormalization(momentum=0.5), layers.Dropout(0.5)]
    )


def test_layers_that_act_differently_in_training():
    policy = small_off_policy(
        rl.DQN,
        encoder=noisy_encoder(),
        target_network_update_freq=10**6,
        rollout_fragment_length=4,
        normalize_rewards=False,
    )
    seen = TrainBatches()
    assert fit(policy, Counter, seen.callback).history["loss"][0] > 700
    online, target = (network.torso.encoder.layers[1] for network in policy.target_pairs()[0])
    assert online.moving_mean.numpy().all() and not target.moving_mean.numpy().any()
    policy.update_target()
    assert same_weights(online, target)
    first, second = (
        policy.compute_actions(np.ones((4, 1)))[2]["action_dist_inputs"] for _ in range(2)
    )
    np.testing.assert_array_equal(first, second)

    before, batch = policy.get_weights(), seen[-1].copy()
    batch["obs"][0] = np.nan
    assert policy.learn_on_batch(batch)["skipped_updates"] == 1 and same_weights(policy, before)


def test_an_adapted_normalization_layer_reaches_clones_and_restored_policies():
    def make(data):
        normalization = keras.layers.Normalization()
        normalization.adapt(np.float32(data))
        encoder = keras.Sequential([keras.Input((1,)), normalization])
        return small_off_policy(rl.DQN, encoder=encoder, **SPACES)

    policy, other = make([[90], [110]]), make([[0], [1]])
    inputs = policy.as_inputs({"obs": np.float32([[120]])})
    np.testing.assert_array_equal(policy.q_network(inputs), policy.target_q_network(inputs))
    other.compute_actions([[120]])
    other.set_weights(policy.get_weights())
    values = [own.compute_actions([[120]])[2]["action_dist_inputs"] for own in (policy, other)]
    np.testing.assert_array_equal(*values)


def test_an_untrained_sac_snapshot_acts_by_its_weights_and_not_at_random():
    snapshot = rl.SAC(hidden_units=[4], observation_space=SCALAR, action_space=SCALAR)
    snapshot.policy_network.head.set_weights([np.zeros((4, 2)), np.array([9.0, -9.0])])
    model = rl.MultiAgentPolicy({"agent0": snapshot}, policies_to_train=[])
    assert sample(model, lambda: AnySpaces(SCALAR, SCALAR), 5)["agent0"]["actions"].min() > 0.9


def test_frozen_layers_stay_frozen_and_thawed_ones_learn():
    encoder = keras.Sequential([keras.Input((1,)), keras.layers.Dense(4)])
    policy = small_ppo(encoder=encoder, **SPACES)
    for trainable in (False, True):
        encoder.trainable, before = trainable, encoder.get_weights()
        fit(policy, Counter)
        assert same_weights(encoder, before) != trainable


def test_the_atari_network_is_never_in_an_xla_loop_on_a_cpu():
    for choice in ("auto", True):
        policy = small_ppo(minibatch_size=5)
        policy.compile(jit_compile=choice)
        fit(policy, lambda: AnySpaces(spaces.Box(0, 255, (36, 36), np.uint8)), steps_per_epoch=10)
        (program,) = policy.learner.updates["learn"].programs.values()
        assert program.uses_xla == bool(tf.config.list_logical_devices("GPU"))


@pytest.mark.parametrize("precision", ["mixed_bfloat16", "mixed_float16"])
def test_mixed_precision(precision, tmp_path):
    keras.config.set_dtype_policy(precision)
    try:
        policy = small_ppo(**SPACES)
    finally:
        keras.config.set_dtype_policy("float32")
    before = policy.policy_network.get_weights()
    fit(policy, Counter, steps_per_epoch=100)
    assert not same_weights(policy.policy_network, before)
    assert {weight.dtype for weight in policy.weights} == {"float32"}
    policy.save(tmp_path / "policy.keras")
    assert (
        keras.models.load_model(tmp_path / "policy.keras").policy_network.head.compute_dtype
        == precision[6:]
    )


MEMORIES = {
    "lstm": {"use_lstm": True, "lstm_cell_size": 8, "max_seq_len": 5, "vf_share_layers": False},
    "views": {
        "view_requirements": {
            "frames": rl.ViewRequirement("obs", "-3:0"),
            "prev_actions": rl.ViewRequirement("actions", [-2, -1]),
            "prev_rewards": rl.ViewRequirement("rewards", [-2, -1]),
        }
    },
}


@pytest.mark.parametrize("kind", MEMORIES)
def test_memory_solves_what_needs_it(kind):
    policy = rl.PPO(
        hidden_units=[16],
        lr=0.01,
        rollout_fragment_length=30,
        num_sgd_iter=4,
        seed=0,
        **MEMORIES[kind],
    )
    fit(policy, Recall, num_envs=8, steps_per_epoch=5000)
    assert policy.evaluate(Recall, num_episodes=30)["episode_return_mean"] == 1
    with pytest.raises(ValueError, match="has memory"):
        policy.predict([[1.0]])


def test_the_learner_unrolls_the_states_that_the_actor_had():
    policy = small_ppo(
        lr=0.0,
        normalize_observations=False,
        minibatch_size=10,
        rollout_fragment_length=13,
        **SPACES,
        **MEMORIES["lstm"],
    )
    policy.policy_network.head.kernel.assign(policy.policy_network.head.kernel * 300)
    seen = TrainBatches()
    logs = fit(policy, lambda: Counter(7), seen.callback, num_envs=3, steps_per_epoch=70).history
    assert abs(logs["kl"][0]) < 1e-6 and seen[1]["action_dist_inputs"].std() > 0.05
    assert seen[1]["seq_lens"].tolist() == [1, 5, 2, 5] * 3
    np.testing.assert_array_equal(seen[1]["state_in_0"][0], seen[0]["state_out_0"][12])


@pytest.mark.parametrize("kind", MEMORIES)
def test_every_runtime_follows_a_whole_episode_as_the_collector_did(kind, tmp_path):
    observed, actions = spaces.Dict(x=SCALAR, n=spaces.Discrete(3)), spaces.Box(-1, 1, (2,))
    policy = small_ppo(
        observation_space=observed,
        action_space=actions,
        normalize_observations=True,
        **MEMORIES[kind],
    )
    fit(policy, lambda: AnySpaces(observed, actions))
    policy.policy_network.head.kernel.assign(policy.policy_network.head.kernel * 30)
    episodes = []
    policy.evaluate(
        lambda: AnySpaces(observed, actions),
        num_episodes=1,
        callbacks={"on_episode_end": lambda episode: episodes.append(episode)},
    )
    policy.export(tmp_path / "model")
    policy.export(tmp_path / "model.onnx", format="onnx")
    model, session = (
        tf.saved_model.load(tmp_path / "model"),
        onnxruntime.InferenceSession(tmp_path / "model.onnx"),
    )
    names = [output.name for output in session.get_outputs()]
    flat_runners = [lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))]
    if HAS_LITERT:
        policy.export(tmp_path / "model.tflite", format="litert")
        lite = litert_interpreter((tmp_path / "model.tflite").read_bytes()).get_signature_runner()
        flat_runners.append(lambda inputs: lite(**inputs))

    own, served = policy.get_initial_state(), model.initial_state(1)
    flat_states = [
        tree_map(np.asarray, model.signatures["initial_state"](batch_size=1)) for _ in flat_runners
    ]
    assert kind != "lstm" or (len(own), len(served)) == (4, 2)
    episode = episodes[0]
    for observation, taken, reward in zip(
        episode.get_observations(),
        episode.get_actions(),
        [9.0, *episode.get_rewards()],
        strict=False,
    ):
        batch = tree_map(lambda x: np.array([x]), observation)
        extra = {"prev_reward": np.float32([reward])} if kind == "views" else {}
        action, own, _ = policy.compute_single_action(
            observation, own, explore=False, prev_reward=reward
        )
        exported, served = model.serve(batch, served, **extra)
        results = [action, exported[0]]
        for run, state in zip(flat_runners, flat_states, strict=True):
            outputs = run(batch | state | extra)
            state.update({name: outputs[name.replace("_in_", "_out_")] for name in state})
            results.append(outputs["actions"][0])
        np.testing.assert_allclose(results, [taken] * len(results), atol=1e-4)


def test_replay_learners_get_the_next_steps_views():
    seen, views = TrainBatches(), {"frames": rl.ViewRequirement("obs", "-1:0")}
    fit(small_off_policy(rl.DQN, view_requirements=views, n_step=2), Counter, seen.callback)
    np.testing.assert_array_equal(
        seen.joined()["new_frames"][..., 0], seen.joined()["new_obs"] + [-1, 0]
    )


@pytest.mark.filterwarnings("error:When providing `inputs` as a dict")
def test_an_encoder_of_named_inputs_is_cloned_and_loaded_without_a_warning(tmp_path):
    inputs = {"stock": keras.Input((1,), name="stock"), "day": keras.Input((7,), name="day")}
    features = keras.layers.Dense(4)(keras.layers.Concatenate()(list(inputs.values())))
    observed = spaces.Dict(stock=spaces.Box(0, 9, (1,)), day=spaces.Discrete(7))
    policy = rl.PPO(
        encoder=keras.Model(inputs, features), observation_space=observed, action_space=TWO
    )
    policy.save(tmp_path / "policy.keras")
    loaded, one = keras.models.load_model(tmp_path / "policy.keras"), {"stock": [3], "day": 2}
    assert loaded.value([one]) == policy.value([one])
    with pytest.raises(ValueError, match="a single value.*use `compute_single_action`"):
        loaded.predict(one)

import keras
import minari
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from minari.data_collector import EpisodeBuffer

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, AnySpaces, Counter, Lifetimes, Match
from tests.support import SPACES, TrainBatches, fit, same_weights, small_ppo, without_xla

SIGNS = np.random.default_rng(0).choice([-1.0, 1.0], (300, 1))
CHOICES = (SIGNS[:, 0] > 0).astype(int)


def small_bc(**settings):
    return without_xla(rl.BC(hidden_units=[8], lr=0.03, seed=0, **settings))


@pytest.fixture(scope="module")
def random_play(tmp_path_factory):
    folder = tmp_path_factory.mktemp("random_play")
    rl.RandomPolicy(seed=0).evaluate(
        Match, num_episodes=2000, callbacks=rl.callbacks.SampleRecorder(folder)
    )
    return folder


def test_a_recording_holds_what_the_env_received(tmp_path):
    actions = spaces.Dict({"a/b": spaces.Box(10, 20, (2,)), "n": spaces.Discrete(3, start=5)})
    env, seen = AnySpaces(spaces.Tuple([SCALAR, spaces.Discrete(2)]), actions), TrainBatches()
    recorder = rl.callbacks.SampleRecorder(tmp_path)
    fit(small_ppo(), env, recorder, seen.callback, epochs=2, validation_episodes=1)
    assert len(list(tmp_path.iterdir())) == 2
    (rows,) = rl.load_samples(str(tmp_path), batch_size=100).as_numpy_iterator()
    np.testing.assert_array_equal(rows["actions"]["a/b"], [action["a/b"] for action in env.actions])
    np.testing.assert_array_equal(rows["obs"][0], seen.joined()["obs"][0])
    assert next(iter(rl.load_samples(tmp_path)))["actions"]["n"] == env.actions[0]["n"]


def test_several_policies_get_folders_whatever_their_names(tmp_path):
    model = rl.MultiAgentPolicy({"../up": rl.RandomPolicy()}, policy_mapping_fn=lambda: "../up")
    model.evaluate(
        Lifetimes, num_episodes=1, callbacks=rl.callbacks.SampleRecorder(tmp_path / "in")
    )
    assert [path.name for path in tmp_path.iterdir()] == ["in"]
    assert len(list(rl.load_samples(tmp_path / "in", policy_id="../up"))) == 8
    with pytest.raises(FileNotFoundError, match="policy_id"):
        rl.load_samples(tmp_path / "in")


@pytest.mark.parametrize(
    "data",
    [
        lambda: [SIGNS, CHOICES],
        lambda: [(SIGNS.tolist(), CHOICES.tolist())],
        lambda: [{"obs": SIGNS, "actions": CHOICES}],
        lambda: [tf.data.Dataset.from_tensor_slices((SIGNS, CHOICES))],
        lambda: [tf.data.Dataset.from_tensor_slices((SIGNS, CHOICES)).batch(32)],
    ],
)
def test_cloning_from_plain_data(data):
    policy = small_bc()
    logs = policy.fit(*data(), epochs=4, validation_data=(SIGNS, CHOICES), verbose=0).history
    assert logs["val_loss"][-1] < 0.1 < logs["loss"][0]
    assert (int(policy.optimizer.iterations), policy.timestep) == (4 * 5, 0)
    assert policy.evaluate(Match)["episode_return_mean"] == 1


def test_a_continuous_clone_from_bare_arrays_stays_within_the_envs_bounds():
    policy = small_bc()
    policy.fit((SIGNS, 3 * SIGNS), epochs=15, verbose=0)
    assert policy.evaluate(lambda: Match(continuous=True))["episode_return_mean"] == 0


def test_a_clone_saves_and_exports(tmp_path):
    observations = np.linspace(-1, 1, 64, dtype=np.float32)[:, None]
    actions = (observations[:, 0] > 0).astype(int)
    policy = without_xla(rl.BC(hidden_units=[8], lr=0.05, seed=0))
    policy.fit(observations, actions, epochs=30, verbose=0)
    policy.save(tmp_path / "clone.keras")
    policy.export(tmp_path / "clone")
    ends = observations[[0, 20, -20, -1]]
    assert keras.models.load_model(tmp_path / "clone.keras").predict(ends).tolist() == [0, 0, 1, 1]
    assert tf.saved_model.load(tmp_path / "clone").serve(ends).numpy().tolist() == [0, 0, 1, 1]


def test_ppo_is_pre_trained_and_goes_on_in_an_env():
    policy = small_ppo(lr=0.03, **SPACES)
    critic = policy.value_network.get_weights()
    policy.fit((SIGNS, CHOICES), epochs=5, verbose=0)
    assert same_weights(policy.value_network, critic)
    assert fit(policy, Match).history["episode_return_mean"][0] > 0.9


def test_dqn_learns_from_random_play(random_play):
    policy = without_xla(rl.DQN(hidden_units=[16], lr=0.01, seed=0))
    policy.fit(rl.load_samples(random_play).shuffle(100), epochs=2, verbose=0)
    assert policy.evaluate(Match)["episode_return_mean"] == 1


def test_importance_sampling_by_hand():
    """The policy picks action 1 with chance 0.8; the behaviour was a fair coin; γ = 0.5."""
    policy = small_ppo(gamma=0.5, **SPACES)
    policy.policy_network.head.set_weights([np.zeros((8, 2)), np.log([0.2, 0.8])])
    data = {
        "obs": np.zeros((4, 1)),
        "actions": [1, 1, 0, 1],
        "rewards": [1.0, 2.0, 5.0, 100.0],
        "dones": [False, True, True, False],
        "action_logp": np.log([0.5] * 4),
    }
    fired = []
    hooks = {
        "on_evaluate_offline_start": lambda: fired.append("start"),
        "on_evaluate_offline_end": lambda evaluation_metrics: fired.append(
            evaluation_metrics["loss"]
        ),
    }
    logs = policy.evaluate(data, callbacks=hooks)
    # Weights 2.56 and 0.4, returns 2 and 5; the unfinished episode is left out.
    assert logs["importance_sampling"] == pytest.approx((2.56 * 2 + 0.4 * 5) / 2)
    assert logs["weighted_importance_sampling"] == pytest.approx((2.56 * 2 + 0.4 * 5) / 2.96)
    assert fired == ["start", pytest.approx(-np.log([0.8, 0.8, 0.2, 0.8]).mean())]


def test_estimates_find_a_known_value(random_play):
    policy = small_bc(**SPACES)
    policy.fit((SIGNS, CHOICES), epochs=8, verbose=0)
    logs = policy.evaluate(random_play)
    assert logs["behavior_return"] == pytest.approx(0.5, abs=0.05)
    assert logs["importance_sampling"] == pytest.approx(1.0, abs=0.1)
    assert logs["weighted_importance_sampling"] == pytest.approx(1.0, abs=0.02)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_minari_dataset(tmp_path, monkeypatch):
    monkeypatch.setenv("MINARI_DATASETS_PATH", str(tmp_path))
    episodes = [
        EpisodeBuffer(
            observations=np.float32([sign, [0]]),
            actions=np.array([choice]),
            rewards=[1.0],
            terminations=[True],
            truncations=[False],
            infos={},
        )
        for sign, choice in zip(SIGNS[:20], CHOICES[:20], strict=True)
    ]
    dataset = minari.create_dataset_from_buffers("match-v0", episodes, **SPACES)
    policy = small_bc()
    policy.fit(dataset, epochs=10, verbose=0)
    assert policy.observation_space == SCALAR
    assert policy.evaluate(Match)["episode_return_mean"] == 1


@pytest.mark.parametrize(
    ("cls", "data", "message"),
    [
        (rl.BC, {"obs": SIGNS}, "no column `actions`"),
        (rl.DQN, (SIGNS, CHOICES), "no column `new_obs`"),
        (rl.BC, (np.zeros((300, 2)), CHOICES), r"`obs`.*shape \(2,\)"),
        (rl.BC, (SIGNS, CHOICES + 1), "`actions`.*outside"),
        (rl.BC, (SIGNS, CHOICES[1:]), "299 rows"),
        (rl.BC, (SIGNS[:0], CHOICES[:0]), "no rows"),
        (rl.BC, Counter, "recorded data"),
    ],
)
def test_bad_data_is_named(cls, data, message):
    with pytest.raises(ValueError, match=message):
        cls(**SPACES).fit(data, verbose=0)


def test_an_endless_dataset_needs_steps_per_epoch():
    endless = tf.data.Dataset.from_tensor_slices((SIGNS, CHOICES)).batch(300).repeat()
    policy = small_bc(**SPACES)
    with pytest.raises(ValueError, match="steps_per_epoch"):
        policy.fit(endless)
    policy.fit(endless, steps_per_epoch=128, epochs=2, verbose=0)
    assert 4 <= int(policy.optimizer.iterations) <= 8

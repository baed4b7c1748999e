"""What the defaults promise: any units, the network that was asked for, and a bounded step."""

import functools

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

import kerasrl_cb as rl
from kerasrl_cb.networks.network import NormalizedDense
from tests.envs_with_known_answers import SCALAR, TWO, AnySpaces, Counter, Match
from tests.support import SPACES, TrainBatches, fit, reloaded, small_dqn, small_ppo, without_xla

PAST_REWARD = {"view_requirements": {"paid": rl.ViewRequirement("rewards", -1)}}


def in_units(continuous, gain, offset, reward_scale):
    env = gym.make("Pendulum-v1" if continuous else "CartPole-v1")
    space = spaces.Box(-np.inf, np.inf, env.observation_space.shape)
    env = gym.wrappers.TransformObservation(env, lambda x: gain * x + offset, space)
    return gym.wrappers.TransformReward(env, lambda reward: reward_scale * reward)


@pytest.mark.parametrize(
    ("cls", "settings"),
    [
        (rl.PG, {}),
        (rl.A2C, {}),
        (rl.PPO, {"num_sgd_iter": 1}),
        (rl.DQN, {"prioritized_replay": True}),
        (rl.DQN, {"num_quantiles": 5}),
        (rl.SAC, {}),
        (rl.TD3, {}),
    ],
)
def test_the_first_updates_are_the_same_in_any_units(cls, settings):
    """The first rows are drawn before any statistics exist, so all runs are given the same."""
    continuous = cls in (rl.SAC, rl.TD3)
    settings = settings | ({"learning_starts": 0} if cls.off_policy else {})
    plain, seen = without_xla(cls(seed=0, **settings)), TrainBatches()
    env = functools.partial(in_units, continuous, 1.0, 0.0, 1.0)
    fit(plain, env, seen.callback, steps_per_epoch=64)
    batch, results = seen[-1], []
    for gain, offset, scale in [(1.0, 0.0, 1.0), (100.0, 1000.0, 1e3), (0.01, 0.0, 1e-6)]:
        both = {"observation_space": env().observation_space, "action_space": plain.action_space}
        policy, own = without_xla(cls(seed=0, **both, **settings)), batch.copy()
        for name in own.keys() & {"obs", "new_obs"}:
            own[name] = gain * own[name] + offset
        for name in own.keys() & {"rewards", "advantages", "value_targets", "vf_preds"}:
            own[name] = scale * own[name]
        stats = policy.learn_on_batch(own)
        results.append([stats["total_loss"], stats.get("mean_q", 0.0) / scale])
    np.testing.assert_allclose(results[1:], [results[0]] * 2, rtol=0.01, atol=1e-3)


@pytest.mark.parametrize("scale", [1e-6, 1e4])
@pytest.mark.parametrize("cls", [rl.PPO, rl.DQN, rl.SAC])
def test_defaults_learn_in_odd_units_and_report_in_them(cls, scale):
    def env():
        return gym.wrappers.TransformReward(Match(cls is rl.SAC, 1000.0), lambda r: scale * r)

    policy = cls(seed=0)
    steps = {rl.PPO: 8000, rl.DQN: 2000, rl.SAC: 1800}[cls]
    logs = policy.fit(env, epochs=2, steps_per_epoch=steps // 2, verbose=0).history
    assert policy.evaluate(env)["episode_return_mean"] / scale > 0.8
    assert cls is rl.PPO or 0 < logs["mean_q"][-1] / scale < 1.5


def test_viewed_rewards_and_small_images_are_rescaled_unless_that_is_turned_off():
    grid = spaces.Box(0, 255, (3, 3, 2), np.uint8)

    def env():
        coded = gym.wrappers.TransformObservation(AnySpaces(grid), lambda x: x % 3, grid)
        return gym.wrappers.TransformReward(coded, lambda reward: 1e4 * reward)

    sizes = []
    for is_on in (True, False):
        policy, seen = small_ppo(normalize_all_inputs=is_on, **PAST_REWARD), TrainBatches()
        fit(policy, env, seen.callback, steps_per_epoch=100)
        encoded = policy.as_inputs(seen.joined()).encoded
        sizes.append([np.sqrt(np.mean(np.square(encoded[name]))) for name in ("obs", "paid")])
    np.testing.assert_allclose(sizes[0], 1, atol=0.05)
    assert sizes[1][0] < 0.01 and sizes[1][1] > 1000


@pytest.mark.parametrize("cls", [rl.DQN, rl.SAC])
def test_whoever_gives_hidden_units_gets_plain_layers(cls, tmp_path):
    def is_normalized(policy):
        network = policy.q_network if cls is rl.DQN else policy.policy_network
        return isinstance(network.torso.hidden[0], NormalizedDense)

    assert is_normalized(cls(**SPACES))
    assert not is_normalized(cls(hidden_units=[4], **SPACES))
    assert not is_normalized(cls().configure(hidden_units=[4], **SPACES))
    assert is_normalized(reloaded(cls(hidden_units=[4], layer_norm=True, **SPACES), tmp_path))


@pytest.mark.parametrize(("cls", "rate"), [(rl.PPO, 3e-4), (rl.DQN, 5e-4)])
def test_other_networks_get_a_lower_rate_unless_one_is_chosen(cls, rate):
    class Own(cls):
        settings = {"lr": 0.25}

    pictures = SPACES | {"observation_space": spaces.Box(0, 255, (36, 36, 1), np.uint8)}
    for policy in (cls(hidden_units=[4]), cls(**pictures)):
        assert policy.config["lr"] == rate == pytest.approx(float(policy.cur_lr))
    for policy in (cls(lr=0.25, **pictures), Own(hidden_units=[4]), Own(**pictures)):
        assert policy.config["lr"] == 0.25 == float(policy.cur_lr)


@pytest.mark.parametrize(("cls", "steps"), [(rl.DQN, 4), (rl.SAC, 1), (rl.TD3, 1)])
def test_gradient_steps_count_per_short_round_unless_its_length_is_given(cls, steps):
    for policy in (cls(gradient_steps=2), cls().configure(gradient_steps=2)):
        assert policy.config["rollout_fragment_length"] == steps
    policy = cls(rollout_fragment_length=32).configure(gradient_steps=2)
    assert policy.config["rollout_fragment_length"] == 32


@pytest.mark.parametrize(("size", "log_std"), [(1, -0.5), (6, -1.0), (17, -1.3)])
def test_ppo_starts_with_less_noise_the_more_actions_there_are(size, log_std):
    policy = rl.PPO(observation_space=SCALAR, action_space=spaces.Box(-1, 1, (size,)))
    np.testing.assert_allclose(policy.log_std.numpy(), [log_std] * size, rtol=1e-6)


def test_ppo_brakes_a_rate_that_is_too_high_and_keeps_the_setting(tmp_path):
    def run(**settings):
        policy = small_ppo(
            lr=0.1,
            kl_target=0.002,
            num_sgd_iter=4,
            kl_coeff=0,
            rollout_fragment_length=64,
            **settings,
        )
        env = functools.partial(AnySpaces, SCALAR, SCALAR)
        return policy, fit(policy, env, epochs=3, steps_per_epoch=640).history

    (policy, braked), (_, free) = run(), run(adaptive_lr=False)
    assert braked["kl"][-1] < 0.008 < free["kl"][-1] and "lr_share" not in free
    assert braked["cur_lr"] == pytest.approx([0.1] * 3) and braked["lr_share"][-1] < 0.5
    assert reloaded(policy, tmp_path).run_state.rate_share == policy.run_state.rate_share < 0.5


def test_recorded_rows_are_single_steps_unless_n_step_is_given():
    steps = np.arange(40, dtype=np.float32)[:, None]
    data = {
        "obs": steps,
        "new_obs": steps + 1,
        "actions": np.arange(40) % 2,
        "rewards": np.ones(40),
    }
    data |= {"terminateds": steps[:, 0] == 39, "eps_id": np.zeros(40, int), "t": np.arange(40)}
    longest = []
    for policy in (without_xla(rl.DQN(seed=0)), small_dqn(n_step=3)):
        fit(policy, data, (seen := TrainBatches()).callback, steps_per_epoch=None, num_envs=None)
        longest.append((seen.joined()["new_obs"] - seen.joined()["obs"]).max())
    assert longest == [1, 3]


def test_replay_does_not_join_shuffled_rows():
    steps = np.random.default_rng(0).permutation(50).astype(np.float32)[:, None]
    replay = rl.ReplayBuffer(50, n_step=3, gamma=1.0)
    replay.add(
        {"obs": steps, "new_obs": steps + 1, "rewards": np.ones(50), "dones": np.zeros(50, bool)}
    )
    drawn = replay.sample(200)
    np.testing.assert_array_equal((drawn["new_obs"] - drawn["obs"])[:, 0], drawn["rewards"])


def test_weights_that_defaults_would_misread_name_the_settings(tmp_path):
    fit(trained := small_dqn(hidden_units=[128, 128]), Counter)
    trained.save_weights(tmp_path / "plain.weights.h5")
    policy = rl.DQN(observation_space=SCALAR, action_space=TWO)
    with pytest.raises(ValueError, match="layer_norm=False"):
        policy.load_weights(tmp_path / "plain.weights.h5")
    with pytest.raises(ValueError, match="layer_norm=False"):
        policy.set_state(trained.get_state())


@pytest.mark.parametrize(
    ("size", "given", "warm_up", "last_held"),
    [
        (3, {}, 1000, 7999),
        (6, {}, 6000, 1333),
        (17, {}, 10_000, 799),
        (6, {"learning_starts": 9}, 9, 1333),
    ],
)
def test_many_actions_lengthen_the_warm_up_and_shorten_held_noise(size, given, warm_up, last_held):
    box = gym.spaces.Box(-1, 1, (size,))
    policy = rl.SAC(observation_space=box, action_space=box, **given)

    def at(timestep):
        policy.on_global_var_update({"timestep": timestep})
        return policy.learner.experience

    assert at(warm_up - 1).is_warming_up and not at(warm_up).is_warming_up
    assert at(last_held).held_noise_share > 0 == at(last_held + 2).held_noise_share

import itertools
import pickle
from collections import defaultdict
from dataclasses import dataclass
from types import SimpleNamespace

import gymnasium as gym
import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces
from gymnasium.utils.env_checker import check_env
from kerasrl_cb.tensor_envs import Acrobot, CartPole, MountainCar, Pendulum

import kerasrl_cb as rl
from examples.inventory import Inventory
from kerasrl_cb.envs.attributes import attribute_checksum
from kerasrl_cb.envs.tensor_dynamics import Dynamics
from tests.support import TrainBatches, fit, same_weights, small_dqn, small_ppo

WATCHING = {"on_episode_step": lambda episode: None}


@pytest.mark.parametrize(
    ("ours", "name"),
    [
        (CartPole, "CartPole-v1"),
        (Pendulum, "Pendulum-v1"),
        (Acrobot, "Acrobot-v1"),
        (MountainCar, "MountainCar-v0"),
    ],
)
def test_a_built_in_env_steps_as_gymnasiums(ours, name):
    ours, wrapped, generator = ours(), gym.make(name), np.random.default_rng(0)
    theirs = wrapped.unwrapped
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert ours.max_episode_steps == wrapped.spec.max_episode_steps
    theirs.action_space.seed(0)
    starts, steps = [], []
    reach = {"MountainCar-v0": [1.2, 0.07], "CartPole-v1": [2.5, 2, 0.25, 2]}.get(name, np.pi)
    for seed in range(1000):
        theirs.reset(seed=seed)
        starts.append(np.array(theirs.state))
        state = (generator.uniform(-1, 1, len(starts[0])) * reach).astype("float32")
        theirs.state, action = state.astype(float), theirs.action_space.sample()
        steps.append((state, action, *theirs.step(action)[:3]))
    states, actions, observed, rewards, terminated = map(np.array, zip(*steps, strict=True))
    noise = tf.constant(generator.random((1000, ours.noise_size), np.float32))
    after, our_rewards, our_ends = ours.transition(tf.constant(states), tf.constant(actions), noise)
    np.testing.assert_allclose(ours.observation(after), observed, atol=1e-4)
    np.testing.assert_allclose(our_rewards, rewards, atol=1e-4)
    assert our_ends.numpy().tolist() == terminated.tolist()
    for edge in (np.min, np.max):
        gap = np.abs(edge(ours.initial(noise), axis=0) - edge(starts, axis=0))
        assert (gap <= 0.02 * np.ptp(starts, axis=0)).all()


class ShortPole(CartPole):
    max_episode_steps = 14


class ShortPendulum(Pendulum):
    max_episode_steps = 7


def with_xla(policy):
    policy.compile()
    return policy


def rows_and_results(policy, env, *callbacks):
    with rl.Algorithm(with_xla(policy), env, num_envs=3, callbacks=callbacks) as algorithm:
        worker = algorithm.workers.local_worker()
        rows = rl.SampleBatch.concat_samples([worker.sample() for _ in range(4)])
        episodes = [(own.total_reward, own.length) for own in worker.metrics_store.new_episodes]
        return rows, episodes, worker._sampler._is_compiled


@pytest.mark.parametrize(
    ("make", "env", "is_compiled"),
    [
        (lambda: small_ppo(held_noise=0), ShortPole(), True),
        (lambda: small_ppo(held_noise=0, use_lstm=True, lstm_cell_size=4), ShortPendulum(), True),
        (lambda: small_ppo(rl.PQN), Inventory(), True),
        (lambda: small_ppo(held_noise=0, batch_mode="complete_episodes"), ShortPole(), True),
        (lambda: small_dqn(rollout_fragment_length=1), ShortPole(), True),
        (lambda: small_dqn(rl.SAC, learning_starts=99, held_noise=0), ShortPendulum(), True),
        (lambda: small_ppo(held_noise=0.5), ShortPendulum(), True),
        (
            lambda: small_ppo(
                held_noise=0, view_requirements={"before": rl.ViewRequirement("obs", shift=-1)}
            ),
            ShortPole(),
            False,
        ),
    ],
    ids=["PPO", "LSTM", "masks", "whole episodes", "DQN", "SAC", "held noise", "views"],
)
def test_a_compiled_fragment_has_the_rows_of_single_steps(make, env, is_compiled):
    rows, episodes, was_compiled = rows_and_results(make(), env)
    expected, expected_episodes, _ = rows_and_results(make(), env, WATCHING)
    assert was_compiled == is_compiled
    np.testing.assert_allclose(episodes, expected_episodes, rtol=1e-4)
    assert rows.keys() == expected.keys()
    assert rows["eps_id"].tolist() == expected["eps_id"].tolist()
    assert rows["infos"].tolist() == [{}] * rows.count
    for name in rows.keys() - {"infos", "values_bootstrapped", "seq_lens"}:
        for ours, theirs in zip(*map(tf.nest.flatten, (rows[name], expected[name])), strict=True):
            assert ours.dtype == theirs.dtype, name
            np.testing.assert_allclose(ours * 1.0, theirs * 1.0, 1e-3, 1e-4, err_msg=name)


def test_a_seed_reproduces_a_run_with_validation_and_a_last_short_round():
    policies = [with_xla(small_ppo(rl.APPO, held_noise=0)) for _ in range(2)]
    options = {"num_envs": 4, "steps_per_epoch": 80, "epochs": 3, "max_steps": 100}
    logs = [fit(p, ShortPole, validation_episodes=3, **options).history for p in policies]
    assert same_weights(*policies)
    assert logs[0]["val_episode_return_mean"] == logs[1]["val_episode_return_mean"]
    assert policies[0].timestep == 100


def test_seeded_episodes_are_those_of_the_gymnasium_form_for_any_number_of_copies():
    policy = small_ppo()
    fit(policy, Pendulum())
    envs = [(ShortPendulum(), 2), (ShortPendulum(), 5), (ShortPendulum().as_gymnasium(), 1)]
    scores = [
        policy.evaluate(env, num_episodes=5, seed=3, num_envs=count, verbose=0)
        for env, count in envs
    ]
    returns = [own["episode_return_mean"] for own in scores]
    assert returns == pytest.approx([returns[0]] * 3, rel=1e-4)


def test_a_compiled_evaluation_has_the_episodes_of_single_steps(monkeypatch):
    def scores(*callbacks):
        policy = with_xla(small_ppo(use_lstm=True, lstm_cell_size=4))
        trials = [
            {"num_episodes": 250, "num_envs": 3},
            {"num_episodes": 2, "num_envs": 3, "seed": 4},
            {"num_episodes": 7, "num_envs": 3, "seed": 4, "explore": True},
        ]
        common = {"per_episode": True, "callbacks": callbacks, "verbose": 0}
        return [policy.evaluate(ShortPole(), **common, **trial) for trial in trials]

    expected = scores(WATCHING)
    monkeypatch.delattr(Dynamics, "step")
    for ours, theirs in zip(scores(), expected, strict=True):
        assert ours["episode_lengths"] == theirs["episode_lengths"]
        assert ours["episode_returns"] == theirs["episode_returns"]
    assert [len(own["episode_lengths"]) for own in expected] == [250, 2, 7]
    assert len(set(expected[2]["episode_lengths"])) > 1


def test_an_endless_evaluation_is_refused():
    env = Pendulum()
    env.max_episode_steps = None
    with pytest.raises(RuntimeError, match="has run for 100,000 steps"):
        with_xla(small_ppo()).evaluate(env, num_episodes=1, verbose=0)


def test_held_noise_repeats_in_a_compiled_fragment():
    def repeats(share):
        rows = rows_and_results(small_ppo(held_noise=share), ShortPendulum())[0]
        means, log_deviations = rows["action_dist_inputs"].T
        draws = (rows["actions"][:, 0] - means) / np.exp(log_deviations)
        return np.mean(np.abs(np.diff(draws)) < 1e-4)

    assert repeats(1) > 0.3 and repeats(0) == 0


@pytest.mark.filterwarnings("ignore::UserWarning")
@pytest.mark.parametrize("kind", [CartPole, Inventory])
def test_the_gymnasium_form_passes_gymnasiums_checks(kind):
    check_env(pickle.loads(pickle.dumps(kind().as_gymnasium())), skip_render_check=True)


def test_several_policies_can_share_out_its_episodes():
    policy = rl.MultiAgentPolicy({"only": small_ppo()}, policy_mapping_fn=lambda *_, **__: "only")
    assert fit(policy, ShortPole(), num_envs=2).history["timesteps_total"] == [20]


class Paid(rl.TensorEnv):
    observation_space, action_space = spaces.Box(0, 1, (1,)), spaces.Discrete(2, start=5)
    max_episode_steps, noise_size = 3, 1
    wage = 1.0

    def initial(self, noise):
        return {"parts": [noise]}

    def observation(self, state):
        return state["parts"][0]

    def transition(self, state, actions, noise):
        return state, self.wage * tf.ones_like(noise[:, 0]), actions < 5


def test_an_attribute_that_is_assigned_in_a_run_takes_effect():
    env, batches = Paid(), TrainBatches()
    raises = {"on_train_result": lambda result: setattr(env, "wage", 2.0)}
    policy = with_xla(small_ppo(held_noise=0))
    fit(policy, env, batches.callback, raises, epochs=2, steps_per_epoch=10)
    assert [set(batch["rewards"]) for batch in batches] == [{1.0}, {2.0}]
    assert not batches.joined()["terminateds"].any()


def test_a_later_fit_keeps_the_compiled_fragment_only_if_the_env_computes_the_same():
    policy, fragments = with_xla(small_ppo()), []

    def rewards(wage):
        class Hourly(Paid):
            def transition(self, state, actions, noise):
                return state, wage * tf.ones_like(noise[:, 0]), actions < 5

        fit(policy, Hourly(), (batches := TrainBatches()).callback)
        fragments.extend(policy.action_runner._fragments.values())
        return set(batches.joined()["rewards"])

    wages = 1.0, 1.0, 2.0, tf.Variable(3.0), tf.Variable(4.0)
    assert list(map(rewards, wages)) == [{1}, {1}, {2}, {3}, {4}]
    assert fragments[0] is fragments[1]


@dataclass
class Contract:
    bonus: dict[str, np.ndarray]


class Tipped(Paid):
    def __init__(self):
        self.contract, self.traces = Contract({"tip": np.zeros(1, np.float32)}), itertools.count()

    def transition(self, state, actions, noise):
        next(self.traces)
        state, rewards, terminated = super().transition(state, actions, noise)
        return state, rewards + self.contract.bonus["tip"], terminated


def test_a_change_in_place_reaches_the_next_round_and_validation():
    env, batches = Tipped(), TrainBatches()
    policy, settings = with_xla(small_ppo(held_noise=0)), {"steps_per_epoch": 10, "verbose": 0}
    with rl.Algorithm(policy, env, callbacks=batches.callback, **settings) as algorithm:
        algorithm.train()
        assert algorithm.evaluate(1)["episode_return_mean"] == 3
        env.contract.bonus["tip"][0] = 2
        assert algorithm.evaluate(1)["episode_return_mean"] == 9
        algorithm.train()
        traces = next(env.traces)
        algorithm.train()
    assert [set(batch["rewards"]) for batch in batches] == [{1.0}, {3.0}, {3.0}]
    assert next(env.traces) == traces + 1


def test_the_checksum_follows_plain_data_and_nothing_else():
    class Market(Paid):
        prices = [1.0, (2.0, [np.float32(3)])]

    env = Market()
    env.rates, env.live = defaultdict(list), tf.Variable(0.0)
    env.loop = SimpleNamespace(open=lambda: None)
    env.loop.itself = env.loop
    seen = [attribute_checksum(env)]
    env.live.assign(1)
    assert attribute_checksum(env) == seen[0]
    for change in (
        lambda: env.prices[1][1].__setitem__(0, np.float32(4)),
        lambda: env.rates["north"].append(0.5),
        lambda: setattr(env.loop, "size", 2),
        lambda: setattr(Market, "wage", 5.0),
    ):
        change()
        seen.append(attribute_checksum(env))
    assert len(set(seen)) == 5


def test_a_method_that_keeps_things_in_attributes_is_refused():
    class Forgetful(Paid):
        def observation(self, state):
            self.latest = state
            return super().observation(state)

    with pytest.raises(ValueError, match=r"Forgetful\.observation.*changes the env's attributes"):
        fit(small_ppo(), Forgetful())


DRAWS = np.random.default_rng(0)


def uncompilable(state, actions, noise):
    return state, tf.strings.to_number(tf.as_string(noise[:, 0])), actions < 0


@pytest.mark.parametrize(
    ("method", "replacement", "message"),
    [
        ("initial", lambda noise: noise[0], r"Paid\.initial.*must have shape \(2,\)"),
        ("initial", lambda noise: {"parts": [tf.random.uniform((2, 1))]}, "initial.*from `noise`"),
        ("initial", lambda noise: {"parts": [noise + DRAWS.random()]}, "initial.*from NumPy"),
        ("initial", lambda noise: {"parts": [noise * np.nan]}, "from `initial`.*NaN"),
        ("observation", lambda state: state["parts"][0][:, 0], r"observation.*shape \(2, 1\)"),
        ("transition", lambda s, a, noise: (s, noise, a < 0), r"transition.*`rewards` must have"),
        ("transition", lambda s, a, noise: (s, noise[:, 0]), "transition.*must return"),
        ("transition", lambda s, a, n: (s, n[:, 0] if a[0] else 0, a), r"Paid\.transition` failed"),
        ("transition", lambda s, a, n: (s, n[:, 0] * np.nan, a < 0), "`transition`.*reward is NaN"),
        (
            "transition",
            lambda s, a, noise: ({"parts": [noise * np.nan]}, noise[:, 0], a < 0),
            "from `transition`.*NaN",
        ),
        ("transition", uncompilable, r"Paid\.transition` failed"),
    ],
)
def test_a_mistake_names_its_method_before_a_weight_changes(method, replacement, message):
    env, policy = Paid(), with_xla(small_ppo(held_noise=0))
    setattr(env, method, replacement)
    with pytest.raises(ValueError, match=message):
        fit(policy, env, num_envs=2)
    assert not policy.optimizer.iterations.numpy()


def test_a_mask_that_allows_nothing_is_refused():
    class Overfull(Inventory):
        def transition(self, stock, actions, noise):
            return stock + 50, stock, stock < 0

    with pytest.raises(ValueError, match="`action_mask` allows nothing"):
        fit(with_xla(small_ppo(rl.PQN)), Overfull())

import gc
import tracemalloc

import gymnasium as gym
import keras
import numpy as np
import pytest
from gymnasium import spaces
from mpe2 import simple_adversary_v3, simple_spread_v4
from pettingzoo.classic import tictactoe_v3

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, TWO, Counter, Lifetimes, Masked
from tests.support import TrainBatches, fit, same_weights, sample, small_ppo, without_xla


def random_policy(length=10, **settings):
    return rl.RandomPolicy(rollout_fragment_length=length, seed=0, **settings)


def rows_of(batch, agent):
    return batch.select(batch["agent_id"] == agent)


def test_the_loser_of_tic_tac_toe_gets_its_reward_on_a_terminal_row():
    batch = sample(small_ppo(rollout_fragment_length=4), tictactoe_v3.env, rounds=30, num_envs=2)
    assert batch["obs"]["action_mask"][np.arange(batch.count), batch["actions"]].all()
    outcomes = []
    for episode in batch.split_by_episode():
        if episode["terminateds"].sum() == 2:
            players = [rows_of(episode, player) for player in ("player_1", "player_2")]
            assert all(p["terminateds"][-1] and not p["rewards"][:-1].any() for p in players)
            outcomes.append(tuple(p["rewards"][-1] for p in players))
    assert {(1, -1), (-1, 1)} <= set(outcomes) <= {(1, -1), (-1, 1), (0, 0)}


@pytest.mark.parametrize("four_values", [False, True])
@pytest.mark.parametrize("fragment", [2, 3, 4])
def test_agents_join_die_and_wait(fragment, four_values):
    plan = {"stillborn": (2, 2, 1), "brief": (0, 4, 1), "slow": (0, 12, 3), "late": (5, 9, 2)}
    config = {"agents": plan, "four_values": four_values}
    batch = sample(
        small_ppo(rollout_fragment_length=fragment), Lifetimes, 12 // fragment, env_config=config
    )
    assert "stillborn" not in batch["agent_id"]
    for agent in ("brief", "slow", "late"):
        (first, last, period), rows = plan[agent], rows_of(batch, agent)
        assert rows["obs"][:, 0].tolist() == list(range(first, last, period))
        np.testing.assert_array_equal(rows["new_obs"], rows["obs"] + period)
        assert (rows["rewards"] == period).all()
        assert np.flatnonzero(rows["terminateds"]).tolist() == [rows.count - 1]


def test_fresh_agent_ids_keep_memory_flat():
    with rl.Algorithm(
        random_policy(100),
        Lifetimes,
        env_config={"fresh_ids": True, "agents": {"a": (0, 1, 1), "b": (0, 1, 1)}},
        steps_per_epoch=800,
    ) as run:
        tracemalloc.start()
        sizes = []
        for _ in range(3):
            run.train()
            gc.collect()
            sizes.append(tracemalloc.get_traced_memory()[0])
        tracemalloc.stop()
    assert sizes[2] - sizes[1] < 30_000


def test_one_to_three_hundred_agents_need_few_traces():
    policy = small_ppo(rollout_fragment_length=25, minibatch_size=256)
    plan = {f"a{n}": (n // 3, 100, 1) for n in range(2, 302)}
    fit(policy, lambda: Lifetimes(plan), steps_per_epoch=100)
    assert sum(len(c.lite_runners) for c in policy.action_runner.functions.values()) <= 10
    assert len(policy.learner.updates["learn"].programs) <= 4


def test_inference_is_one_call_per_policy_per_step():
    sizes = []

    class Spy(rl.RandomPolicy):
        def compute_actions(self, obs_batch, **options):
            sizes.append(len(obs_batch))
            return super().compute_actions(obs_batch, **options)

    sample(Spy(rollout_fragment_length=4), simple_spread_v4.parallel_env, num_envs=2)
    assert sizes == [6] * 4


def test_the_mapping_is_asked_once_and_may_change_between_episodes():
    asked = []

    def mapping(agent_id, episode):
        asked.append((episode.episode_id, agent_id))
        return "even" if episode.episode_id % 2 == 0 else "odd"

    model = rl.MultiAgentPolicy(
        {"even": random_policy(), "odd": random_policy()}, policy_mapping_fn=mapping
    )
    batch = sample(model, Lifetimes, rounds=8)
    assert len(asked) == len(set(asked)) == 40
    assert (batch["even"]["eps_id"] % 2 == 0).all() and (batch["odd"]["eps_id"] % 2 == 1).all()
    assert (batch.env_steps(), batch.agent_steps()) == (80, 160)


class Forgetful(Lifetimes):
    def step(self, actions):
        observations, rewards, dones, *rest = super().step(actions)
        if dones["__all__"]:
            del observations["a"], observations["b"], dones["b"]
        return observations, rewards, dones, *rest


def test_an_unmarked_agent_without_a_last_observation():
    with pytest.raises(
        ValueError, match=r"Episode \d+.*'b'.*'default_policy'.*no_done_at_end=True"
    ):
        sample(random_policy(), Forgetful)
    batch = sample(random_policy(4), Forgetful, no_done_at_end=True)
    assert rows_of(batch, "a")["terminateds"][-1] and rows_of(batch, "b")["truncateds"][-1]


def test_a_dict_env_may_be_a_gymnasium_env_with_spaces_by_agent():
    class ByAgent(gym.Env):
        observation_space = spaces.Dict(a=SCALAR, b=SCALAR)
        action_space = spaces.Dict(a=TWO, b=spaces.Discrete(5))

        def reset(self, *, seed=None, options=None):
            return {"a": [0.0], "b": [0.0]}, {}

        def step(self, actions):
            return {"a": [1.0], "b": [1.0]}, {"a": 1}, {"__all__": False}, {"__all__": True}, {}

    model = rl.MultiAgentPolicy({"a": random_policy(), "b": random_policy()})
    assert sample(model, ByAgent)["b"]["truncateds"].all()
    assert model.get_policy("b").action_space.n == 5
    with pytest.raises(ValueError, match="Agent 'b'.*action space"):
        sample(random_policy(), ByAgent)


def test_ppo_and_dqn_train_side_by_side_and_a_frozen_policy_stays():
    dqn = without_xla(
        rl.DQN(hidden_units=[8], learning_starts=10, gradient_steps=1, rollout_fragment_length=5)
    )
    policies = {"ppo": small_ppo(), "dqn": dqn, "frozen": small_ppo()}
    roles = {"adversary_0": "ppo", "agent_0": "dqn", "agent_1": "frozen"}
    model = rl.MultiAgentPolicy(policies, policy_mapping_fn=roles, policies_to_train=["ppo", "dqn"])
    before = {}
    note = {
        "on_create_policy": lambda policy_id, policy: before.update(
            {policy_id: policy.get_weights()}
        )
    }
    halve = keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate / 2)
    logs = fit(model, simple_adversary_v3.parallel_env, note, halve, steps_per_epoch=30).history
    assert [same_weights(policies[k], before[k]) for k in policies] == [False, False, True]
    assert policies["ppo"].observation_space.shape != dqn.observation_space.shape
    assert logs["loss"][0] == pytest.approx(logs["ppo/loss"][0] + logs["dqn/loss"][0])
    assert logs["learning_rate_ppo"][0] == pytest.approx(1.5e-4)
    assert "frozen/episode_return_mean" in logs and "frozen/loss" not in logs
    assert int(dqn.optimizer.iterations) == 6


def test_postprocessing_sees_the_others_and_its_columns_reach_the_loss():
    class Centralised(rl.PPO):
        def postprocess_trajectory(self, batch, other_agent_batches=None, episode=None):
            ((_, other),) = other_agent_batches.values()
            assert "advantages" not in other
            batch["their_obs"] = other["obs"] + 100
            return super().postprocess_trajectory(batch, other_agent_batches, episode)

        def compute_loss(self, batch):
            loss, stats = super().compute_loss(batch)
            return loss, stats | {"gap": batch.mean((batch["their_obs"] - batch["obs"])[:, 0])}

    assert fit(small_ppo(Centralised), Lifetimes).history["gap"] == [pytest.approx(100)]


def test_a_policy_and_a_mapping_added_in_mid_run():
    model = rl.MultiAgentPolicy({"main": small_ppo(gamma=0.5)}, policy_mapping_fn=lambda: "main")
    created = []

    def grow(algorithm):
        if algorithm.iteration == 1:
            roles = {"a": "main", "b": "past"}
            past = algorithm.add_policy(
                "past", rl.PPO, policy_mapping_fn=roles, policies_to_train=["main"]
            )
            past.set_weights(algorithm.get_policy("main").get_weights())

    callbacks = {
        "on_train_result": grow,
        "on_create_policy": lambda policy_id: created.append(policy_id),
    }
    logs = fit(model, Lifetimes, callbacks, epochs=2).history
    assert created == ["main", "past"]
    assert model.get_policy("past").config["gamma"] == 0.5
    np.testing.assert_array_equal(logs["past/episode_return_mean"], [np.nan, 4])
    with pytest.raises(ValueError, match="already a policy"):
        model.add_policy("past", rl.PPO)


def test_memory_with_several_agents_and_masks():
    seen = TrainBatches()
    policy = small_ppo(
        use_lstm=True, lstm_cell_size=4, max_seq_len=2, lr=0.0, normalize_observations=False
    )
    logs = fit(policy, tictactoe_v3.env, seen.callback, num_envs=2, steps_per_epoch=60).history
    batch = seen.joined()
    assert not batch["state_in_0"][batch["t"] == 0].any()
    assert batch["state_in_0"][batch["t"] > 1].any(axis=1).all()
    assert logs["kl"][0] < 1e-6


def test_a_lone_agent_can_be_mapped():
    model = rl.MultiAgentPolicy({"only": random_policy()}, policy_mapping_fn=lambda aid: "only")
    assert model.evaluate(Counter, num_episodes=2)["only/episode_return_mean"] == 5


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "'a' is mapped to 'a'"),
        ({"policy_mapping_fn": {"a": "p"}}, "no entry for agent 'b'"),
        ({"policy_mapping_fn": {"a": "q"}}, "not one of the policies"),
        ({"policies_to_train": ["q"]}, "policies_to_train"),
    ],
)
def test_a_bad_mapping_is_named(options, message):
    with pytest.raises(ValueError, match=message):
        sample(rl.MultiAgentPolicy({"p": random_policy()}, **options), Lifetimes)


def test_an_agent_with_nan_is_named():
    class Spoilt(Lifetimes):
        def observe(self):
            return super().observe() | ({"b": [np.nan]} if self.t == 2 else {})

    with pytest.raises(ValueError, match=r"Spoilt.*agent 'b'.*step 2.*NaN"):
        sample(random_policy(), Spoilt)


def test_an_empty_mask_for_an_agent_that_must_act_is_named():
    class Stuck(Masked):
        def step(self, action):
            observation, reward, *_, info = super().step(action)
            return observation, reward, False, False, info

    with pytest.raises(ValueError, match="Stuck.*`action_mask` allows nothing"):
        sample(random_policy(), Stuck)

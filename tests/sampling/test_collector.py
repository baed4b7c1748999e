import functools

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import kerasrl_cb as rl
from tests.envs_with_known_answers import Counter
from tests.support import SPACES, TrainBatches, fit, sample, small_ppo

shifts = st.integers(-4, 3) | st.lists(st.integers(-4, 3), min_size=1, max_size=3)
lives = st.lists(
    st.tuples(st.integers(0, 10), st.integers(0, 8), st.integers(1, 3)), min_size=1, max_size=6
)


def step(collector, agent, t, done=False, episode=1, policy_id="p", **values):
    values = {"actions": 1, "rewards": 1.0, "new_obs": [t + 1.0], **values}
    collector.add_action_reward_next_obs(episode, agent, 0, policy_id, done, values)


def reference_view(history, source, shift, t):
    """`history` is one agent's episode so far, as plain lists."""
    if isinstance(shift, list):
        return [reference_view(history, source, one, t) for one in shift]
    values = history[source]
    if t + shift < 0:
        return values[0] if source == "obs" else 0
    return values[t + shift] if t + shift < len(values) else 0


@given(lives, shifts, shifts, st.integers(1, 7))
def test_the_collector_agrees_with_plain_lists(lives, obs_shift, reward_shift, fragment):
    views = {
        "seen": rl.ViewRequirement("obs", obs_shift, used_for_compute_actions=False),
        "paid": rl.ViewRequirement("rewards", reward_shift, used_for_compute_actions=False),
        "stack": rl.ViewRequirement("obs", "-2:0"),
    }
    policy = rl.RandomPolicy(view_requirements=views, **SPACES)
    collector = rl.SampleCollector({"p": policy}, num_agents=1, num_timesteps=1)
    histories, live, expected = {}, [], []
    for now in range(40):
        for agent, (first, length, period) in enumerate(lives):
            if now == first and length:
                histories[agent] = {"obs": [100.0 * agent + 1], "rewards": []}
                collector.add_init_obs(1, agent, 0, "p", histories[agent]["obs"][-1:])
                live.append(agent)
            elif agent in live and (now - first) % period == 0:
                history = histories[agent]
                history["obs"].append(history["obs"][-1] + 1)
                history["rewards"].append(float(now))
                done = len(history["rewards"]) == length
                step(collector, agent, 0, done, new_obs=history["obs"][-1:], rewards=now)
                expected.append((agent, len(history["rewards"]) - 1, done))
                live.remove(agent)
                live += [] if done else [agent]
        inputs = collector.get_inference_input_dict("p")
        assert list(inputs["agent_id"]) == live
        for row in inputs.rows():
            wanted = reference_view(histories[row["agent_id"]], "obs", [-2, -1, 0], row["t"])
            assert row["stack"][:, 0].tolist() == wanted
        if now % fragment == 0 or now == 39:
            batches = collector.get_multi_agent_batch_and_reset().policy_batches
            rows = list(batches["p"].rows()) if batches else []
            assert sorted((r["agent_id"], r["t"], r["dones"]) for r in rows) == sorted(expected)
            expected = []
            for row in rows:
                view = functools.partial(reference_view, histories[row["agent_id"]], t=row["t"])
                assert (row["obs"][0], row["new_obs"][0]) == (view("obs", 0), view("obs", 1))
                assert row["seen"][..., 0].tolist() == view("obs", obs_shift)
                assert row["paid"].tolist() == view("rewards", reward_shift)


def test_counts_and_checks():
    collector = rl.SampleCollector({"p": rl.RandomPolicy(**SPACES)})
    for agent in "ab":
        collector.add_init_obs(1, agent, 0, "p", [0.0])
    for t in range(3):
        step(collector, "a", t, done=t == 2, bonus=[1, 0.5, 2][t])
        step(collector, "b", t)
    assert (collector.total_env_steps(), collector.total_agent_steps()) == (3, 6)
    with pytest.raises(ValueError, match=r"Episode 1.*'b'.*'p'.*no_done_at_end"):
        collector.check_missing_dones(1)
    with pytest.raises(ValueError, match="add_init_obs"):
        step(collector, "a", 3)
    with pytest.raises(ValueError, match="rewards"):
        step(collector, "b", 3, rewards=None)
    assert collector.has_non_postprocessed_data()
    collector.postprocess_trajectories_so_far(1)
    assert not collector.has_non_postprocessed_data()
    batch = collector.get_multi_agent_batch_and_reset()
    assert batch["p"]["bonus"].tolist() == [1, 0.5, 2, 0, 0, 0]
    assert (batch.env_steps(), collector.total_env_steps()) == (3, 0)


@pytest.mark.parametrize("time_major", [False, True])
def test_a_users_own_loop_with_memory(time_major):
    policy = small_ppo(use_lstm=True, lstm_cell_size=4, max_seq_len=3, gamma=0.5, **SPACES)
    collector = rl.SampleCollector({"p": policy}, time_major=time_major)
    collector.add_init_obs(1, "a", 0, "p", [0.0])
    for t in range(5):
        actions, state, extra = policy.compute_actions_from_input_dict(
            collector.get_inference_input_dict("p")
        )
        extra |= {"actions": actions, "state_out_0": state[0], "state_out_1": state[1]}
        step(collector, "a", t, **{name: column[0] for name, column in extra.items()})
    value_after = policy.value([[5.0]], state_in_0=state[0], state_in_1=state[1])[0]
    (batch,) = collector.as_dataset(2).as_numpy_iterator()
    arrange = np.transpose if time_major else np.asarray
    assert batch["seq_lens"].tolist() == [3, 2]
    assert arrange(batch["mask"]).tolist() == [[1, 1, 1], [1, 1, 0]]
    assert arrange(batch["value_targets"])[1, 1] == pytest.approx(1 + 0.5 * value_after)
    assert batch["state_in_0"].any(axis=1).tolist() == [False, True]


def test_views_cross_fragments_but_not_episodes():
    views = {
        "frames": rl.ViewRequirement("obs", "-2:0"),
        "prev_rewards": rl.ViewRequirement("rewards", -1),
    }
    batch = sample(small_ppo(view_requirements=views, rollout_fragment_length=3), Counter, rounds=4)
    np.testing.assert_array_equal(
        batch["frames"][..., 0], np.maximum(batch["t"][:, None] + [-2, -1, 0], 0)
    )
    np.testing.assert_array_equal(batch["prev_rewards"], batch["t"] > 0)


def test_a_kept_batch_is_never_overwritten():
    seen, copies = TrainBatches(), []
    keep = {"on_learn_on_batch": lambda train_batch: copies.append(train_batch["obs"].copy())}
    fit(small_ppo(), "CartPole-v1", seen.callback, keep, steps_per_epoch=40)
    np.testing.assert_array_equal([batch["obs"] for batch in seen], copies)


@pytest.mark.parametrize("vector", [False, True])
@pytest.mark.parametrize("watched", [False, True])
def test_complete_episodes(vector, watched):
    from gymnasium.vector import SyncVectorEnv

    def make(config):
        return Counter(7 + 6 * config.vector_index)

    env = SyncVectorEnv([lambda: Counter(7), lambda: Counter(13)]) if vector else make
    seen = TrainBatches()
    watcher = {"on_postprocess_trajectory": lambda: None} if watched else None
    fit(
        small_ppo(batch_mode="complete_episodes"),
        env,
        seen.callback,
        watcher,
        num_envs=2,
        steps_per_epoch=80,
    )
    episodes = [episode for batch in seen for episode in batch.split_by_episode()]
    assert {tuple(episode["t"]) for episode in episodes} == {tuple(range(7)), tuple(range(13))}


@pytest.mark.parametrize(
    ("cls", "name"),
    [(rl.PPO, "mask"), (rl.PPO, "noise"), (rl.DQN, "weights"), (rl.DQN, "discounts")],
)
def test_a_view_cannot_take_the_name_of_a_column_that_training_adds(cls, name):
    policy = cls(view_requirements={name: rl.ViewRequirement("rewards", -1)})
    with pytest.raises(ValueError, match=f"`{name}`.*Rename"):
        fit(policy, Counter)


def test_one_agents_inference_input_is_never_overwritten():
    collector = rl.SampleCollector({"p": rl.RandomPolicy(**SPACES)})
    collector.add_init_obs(1, "a", 0, "p", [0.0])
    first = collector.get_inference_input_dict("p")
    step(collector, "a", 0)
    collector.get_multi_agent_batch_and_reset()
    assert (first["obs"].tolist(), first["t"].tolist()) == ([[0.0]], [0])

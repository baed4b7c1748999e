"""Under each stock wrapper, agents see and earn what they do in PettingZoo's own loops."""

import inspect
from collections import defaultdict

import numpy as np
import pytest
from gymnasium import spaces
from pettingzoo import AECEnv, ParallelEnv
from pettingzoo.classic import tictactoe_v3
from pettingzoo.utils import parallel_to_aec, wrappers

import kerasrl_cb as rl
from tests.support import fit, small_ppo

PICTURE = spaces.Box(0, 255, (2, 2, 3), np.float32)
ARGUMENTS = {
    "mode": "R",
    "delay": 1,
    "dtype": np.float64,
    "num_frames": 2,
    "stack_size": 2,
    "memory": 2,
    "num_episodes": 3,
    "shape": (12,),
    "scale": 0.5,
    "repeat_action_probability": 0.5,
    "min_reward": 0,
    "max_reward": 2,
    "min_obs": 0,
    "max_obs": 1,
    "no_op_action": np.zeros(1, np.float32),
}
# These need rendering or masks, and have tests of their own below or nothing to do with steps.
OTHERS = ("RecordVideo", "CaptureStdout", "TerminateIllegal")
WRAPPERS = [
    kind
    for name, kind in inspect.getmembers(wrappers, inspect.isclass)
    if not name.startswith(OTHERS)
]


class Duel(ParallelEnv):
    """Agent "a" dies at step 3, and "b" is cut off at step 5."""

    metadata, render_mode, possible_agents = {"name": "duel"}, None, ["a_0", "b_0"]

    def observation_space(self, agent):
        return PICTURE

    def action_space(self, agent, space=spaces.Box(-1, 1, (1,))):  # noqa: B008
        return space

    def observe(self):
        return {
            a: np.full(PICTURE.shape, 10 * self.t + (a == "a_0"), np.float32) for a in self.agents
        }

    def reset(self, seed=None, options=None):
        self.t, self.agents = 0, ["a_0", "b_0"]
        return self.observe(), {agent: {} for agent in self.agents}

    def step(self, actions):
        self.t += 1
        observations, agents = self.observe(), self.agents
        rewards = {agent: self.t + float(actions[agent][0]) for agent in agents}
        terminated = {agent: agent == "a_0" and self.t == 3 for agent in agents}
        truncated = dict.fromkeys(agents, self.t == 5)
        self.agents = [agent for agent in agents if not (terminated[agent] or truncated[agent])]
        return observations, rewards, terminated, truncated, {agent: {} for agent in agents}


def flat(observation):
    return np.ravel(
        observation["observation"] if isinstance(observation, dict) else observation
    ).tolist()


def our_episode(env):
    """By agent, each move's observation, action and reward; the episode's return; its seed."""
    rows, seeds, reset = defaultdict(list), [], env.reset

    def noting(seed=None, options=None):
        seeds.append(seed)
        return reset(seed=seed, options=options)

    def keep(agent_id, postprocessed_batch):
        for row in postprocessed_batch.rows():
            rows[agent_id].append((flat(row["obs"]), row["env_actions"], row["rewards"]))

    env.reset = noting
    policy = rl.RandomPolicy(batch_mode="complete_episodes", rollout_fragment_length=1, seed=0)
    history = fit(policy, env, {"on_postprocess_trajectory": keep}, steps_per_epoch=1).history
    return rows, history["episode_return_mean"][0], seeds[0]


def replay_turns(env, seed, moves):
    env.reset(seed=seed)
    rows, total, is_alive = defaultdict(list), 0.0, {}
    for agent in env.agent_iter():
        observation, reward, terminated, truncated, _ = env.last()
        total += reward
        if is_alive.get(agent):
            rows[agent][-1][2] = reward
        is_alive[agent] = not (terminated or truncated)
        if is_alive[agent]:
            rows[agent].append([flat(observation), moves[agent][len(rows[agent])][1], 0])
        env.step(rows[agent][-1][1] if is_alive[agent] else None)
    return rows, total


def replay_steps(env, seed, moves):
    observations, _ = env.reset(seed=seed)
    rows, total = defaultdict(list), 0.0
    while env.agents:
        actions = {agent: moves[agent][len(rows[agent])][1] for agent in env.agents}
        seen = {agent: flat(observations[agent]) for agent in actions}
        observations, rewards, *_ = env.step(actions)
        total += sum(rewards.values())
        for agent, action in actions.items():
            rows[agent].append([seen[agent], action, rewards[agent]])
    return rows, total


def check(make):
    ours, our_total, seed = our_episode(make())
    env = make()
    theirs, total = (replay_turns if isinstance(env, AECEnv) else replay_steps)(env, seed, ours)
    assert our_total == pytest.approx(total) and ours.keys() == theirs.keys()
    for agent, rows in ours.items():
        assert [row[0] for row in rows] == [row[0] for row in theirs[agent]]
        assert [row[2] for row in rows] == pytest.approx([row[2] for row in theirs[agent]])


@pytest.mark.parametrize("kind", WRAPPERS, ids=lambda kind: kind.__name__)
def test_stock_wrapper(kind):
    options = {k: ARGUMENTS[k] for k in inspect.signature(kind).parameters if k in ARGUMENTS}
    check(lambda: kind(parallel_to_aec(Duel()) if issubclass(kind, AECEnv) else Duel(), **options))


def test_several_games_in_one_episode():
    check(lambda: wrappers.MultiEpisodeEnv(tictactoe_v3.env(), 3))


@pytest.mark.parametrize("blank", ["rewards", "_cumulative_rewards"])
def test_an_env_that_keeps_its_rewards_in_one_place_only(blank):
    env = parallel_to_aec(Duel()).env
    step = env.step

    def forgetful(action):
        step(action)
        setattr(env, blank, dict.fromkeys(getattr(env, blank), 0))

    env.step = forgetful
    assert our_episode(env)[1] == pytest.approx(our_episode(parallel_to_aec(Duel()))[1])


def test_envs_without_possible_agents_and_with_revivals_train():
    class Unlisted(Duel):
        @property
        def possible_agents(self):
            raise AttributeError

    for env, length in ((Unlisted, 5), (lambda: wrappers.MultiEpisodeParallelEnv(Duel(), 2), 10)):
        history = fit(small_ppo(), env).history
        assert history["episode_len_mean"] == [length] and history["skipped_updates"] == [0]

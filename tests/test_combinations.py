"""Each feature for harder problems, with each of the rest: it works, or is refused by name."""

import functools

import numpy as np
import pytest
import tensorflow as tf
from gymnasium import spaces

import kerasrl_cb as rl
from tests.envs_with_known_answers import SCALAR, AnySpaces
from tests.support import fit, reloaded, same_weights, small_dqn, small_ppo

GOALS = {"achieved_goal": SCALAR, "desired_goal": SCALAR}
# By feature: the policy, and what the env's observation has.
FEATURES = {
    "hindsight": (functools.partial(small_dqn, hindsight=True), GOALS),
    "memory": (
        functools.partial(small_dqn, rl.SAC, use_lstm=True, lstm_cell_size=4, max_seq_len=4),
        GOALS,
    ),
    "privileged": (
        functools.partial(
            small_dqn,
            rl.SAC,
            privileged_keys=["desired_goal"],
            use_lstm=True,
            max_seq_len=4,
            num_quantiles=2,
        ),
        GOALS,
    ),
    "centralized": (functools.partial(small_ppo, centralized_critic=True, use_lstm=True), GOALS),
    "entities": (functools.partial(small_dqn, max_entities=60), {"all": spaces.Sequence(SCALAR)}),
}
PAST = {"view_requirements": {"past": rl.ViewRequirement("obs", "-1:0")}}
LAST_ACTION = {"view_requirements": {"last": rl.ViewRequirement("actions", -1)}}
REFUSED = {("hindsight", "frames"): "hindsight", ("entities", "frames"): "Sequence"}


class Team:
    """Two agents, each with a mask that forbids the first of three actions."""

    action_space = spaces.Discrete(3)

    def __init__(self, parts):
        self.observation_space = spaces.Dict(parts)
        self.own = {agent: AnySpaces(self.observation_space, self.action_space) for agent in "ab"}
        self.infos = {agent: {"action_mask": np.int8([0, 1, 1])} for agent in "ab"}

    def reset(self, *, seed=None):
        return {agent: env.reset(seed=seed)[0] for agent, env in self.own.items()}, self.infos

    def step(self, actions):
        assert all(actions.values())
        steps = {agent: env.step(actions[agent]) for agent, env in self.own.items()}
        observations, ends = (
            {agent: step[0] for agent, step in steps.items()},
            {"__all__": steps["a"][3]},
        )
        return observations, dict.fromkeys(steps, -1.0), {"__all__": False}, ends, self.infos

    def state(self):
        return np.float32([self.own["a"].t])

    def compute_reward(self, achieved_goal, desired_goal, info):
        return (achieved_goal == desired_goal)[..., 0] - 1.0


def team_of(feature, **settings):
    make, parts = FEATURES[feature]
    policies = {"a": make(**settings), "b": make(**settings)}
    return rl.MultiAgentPolicy(policies), lambda: Team(parts)


@pytest.mark.parametrize("view", ["frames", "last action"])
@pytest.mark.parametrize("feature", FEATURES)
def test_with_masks_views_agents_checkpoints_saving_and_export(feature, view, tmp_path):
    settings = PAST if view == "frames" else LAST_ACTION
    model, env = team_of(feature, **settings)
    if cause := REFUSED.get((feature, view)):
        with pytest.raises(ValueError, match=cause):
            fit(model, env)
        return
    logs = fit(model, env, rl.callbacks.Checkpoint(tmp_path / "run"), validation_episodes=1).history
    assert np.isfinite(logs["loss"]).all() and logs["a/skipped_updates"] == [0]
    resumed = team_of(feature, **settings)[0]
    fit(resumed, env, rl.callbacks.Checkpoint(tmp_path / "run"))
    assert same_weights(resumed, model)
    fit(resumed, env, rl.callbacks.Checkpoint(tmp_path / "run"), epochs=2)

    policy = reloaded(resumed, tmp_path).get_policy("a")
    policy.export(tmp_path / "served", outputs=["probabilities"])
    served, mask = tf.saved_model.load(tmp_path / "served"), np.float32([[0, 1, 1]])
    observations = policy.builder.visible.stack([env().reset(seed=0)[0]["a"]])
    state, served_state = "initial", served.initial_state(1)
    for _ in range(2):
        expected, state = resumed.predict(
            observations, policy_id="a", state=state, action_mask=mask, outputs=["probabilities"]
        )
        found, served_state = served.serve(observations, served_state, mask)
        np.testing.assert_allclose(found["probabilities"], expected["probabilities"], atol=1e-5)

"""Fitted Q evaluation on logs whose policies' values are known."""

import numpy as np
import pandas as pd
import pytest

import kerasrl_cb as rl
from kerasrl_cb.utils.trees import tree_length
from tests.support import SPACES, small_ppo


class Always(rl.Policy):
    settings = {"choice": 0}

    def compute_actions(self, obs_batch, **options):
        return np.full(tree_length(obs_batch), self.config["choice"]), [], {}


def three_days(chance_of_a_gift):
    """A gift earns 300, and nothing earns 100, give or take 50."""
    random, count = np.random.default_rng(0), 900
    gifts = random.random(count) < chance_of_a_gift
    frame = pd.DataFrame(
        {
            "who": np.arange(count) // 3,
            "day": pd.Categorical(1 + np.arange(count) % 3),
            "offer": np.where(gifts, "gift", "none"),
        }
    )
    frame["spent"] = 100 + 200 * gifts + random.normal(0, 50, count)
    return rl.load_table(frame, ["day"], "offer", "spent", "who")


def test_the_interval_holds_the_true_value():
    found = rl.fitted_q_evaluation(Always(choice=0, gamma=0.5), three_days(0.3))
    assert found["value"] == pytest.approx(1.75 * 300, rel=0.03) and found["stray_share"] == 0
    assert 450 < found["low"] < 1.75 * 300 < found["high"] < 600


def test_a_policy_that_the_log_cannot_judge_gets_no_number():
    with pytest.warns(UserWarning, match="never tried"):
        found = rl.fitted_q_evaluation(Always(choice=0), three_days(0.004))
    assert np.isnan(found["value"]) and found["stray_share"] == 1
    assert (found["low"], found["high"]) == (-np.inf, np.inf)


def test_what_it_cannot_serve_is_refused():
    rows = {"obs": np.zeros((4, 1)), "actions": np.zeros(4, int), "rewards": np.ones(4)}
    endless = rows | {
        "new_obs": rows["obs"],
        "terminateds": np.zeros(4, bool),
        "t": np.zeros(4, int),
    }
    for policy, data, cause in [
        (small_ppo(use_lstm=True, **SPACES), endless, "use_lstm"),
        (small_ppo(**SPACES), rows, "needs transitions"),
        (small_ppo(gamma=1.0, **SPACES), endless, "gamma=1"),
    ]:
        with pytest.raises(ValueError, match=cause):
            rl.fitted_q_evaluation(policy, data)


def corridor(shuffled):
    """Five steps, of which step t pays t + 1 for action 1, and nothing for action 0."""
    random, times = np.random.default_rng(0), np.arange(1500) % 5
    actions = (random.random(len(times)) < 0.7).astype(int)
    rows = {
        "obs": np.float32(times)[:, None],
        "new_obs": np.float32(times + 1)[:, None],
        "actions": actions,
        "rewards": np.float32(actions * (times + 1)),
        "terminateds": times == 4,
        "t": times,
    }
    order = random.permutation(len(times)) if shuffled else slice(None)
    return {name: column[order] for name, column in rows.items()}


@pytest.mark.parametrize("shuffled", [False, True])
def test_rewards_are_added_up_only_while_the_log_does_as_the_policy_would(shuffled):
    found = rl.fitted_q_evaluation(Always(choice=1, gamma=0.9), corridor(shuffled))
    assert found["value"] == pytest.approx(sum(0.9**t * (t + 1) for t in range(5)), rel=0.02)

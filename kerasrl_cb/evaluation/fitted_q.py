"""Fitted Q evaluation (Le et al., 2019), with an interval that widens where the data is silent."""

import math
import warnings
from typing import Any

import numpy as np

from kerasrl_cb.algorithms.bc import BC
from kerasrl_cb.data.frames import as_labels, from_labels
from kerasrl_cb.data.offline import RecordedData
from kerasrl_cb.data.sample_batch import SampleBatch, follow_on, numbered_runs
from kerasrl_cb.evaluation.q_ensemble import MEMBERS, QEnsemble
from kerasrl_cb.policy.policy import Policy
from kerasrl_cb.spaces.named import without_names
from kerasrl_cb.training.recorded_masks import next_masks
from kerasrl_cb.training.recorded_rows import in_policy_terms, lone_policy, open_data
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.trees import Tree, tree_map, tree_rows

MAX_ROWS = 2_000_000
_KEPT = ("obs", "new_obs", "actions", "rewards", "terminateds", "truncateds")
_ROWS_PER_ROUND, _BATCH = 8192, 256
_CLONING_UPDATES, _LEAST_UPDATES, _MOST_UPDATES, _UPDATES_PER_STEP = 2000, 2000, 100_000, 240
_LONGEST_TARGET = 10
# Student's t for 95%, with the members' 4 degrees of freedom.
_T = 2.776
# A discrete action is stray if its chance in the data is below this share of an even one.
_RARE = 0.04
_MOST_STRAYING = 0.5


def _all_rows(policy: Policy, recorded: RecordedData) -> SampleBatch:
    """With the actions as the env got them."""
    windows, count = [], 0
    for window in recorded.windows(None):
        if (count := count + window.count) > MAX_ROWS:
            raise ValueError(
                f"`fitted_q_evaluation` takes up to {MAX_ROWS:,} rows. Take a part of the data "
                "with `rl.split_by_episode`."
            )
        windows.append(in_policy_terms(policy, window))
    rows = SampleBatch.concat_samples(windows)
    rows["actions"] = rows.pop("env_actions")
    try:
        rows.update({name: rows[name] for name in _KEPT})
    except KeyError as error:
        raise ValueError(f"`fitted_q_evaluation` needs transitions. {error.args[0]}") from None
    if "action_mask" in rows and "new_action_mask" not in rows:
        rows["new_action_mask"] = next_masks(rows)
    return rows


def _greedy(policy: Policy, observations: Tree, masks: np.ndarray | None) -> Tree:
    named = as_labels(policy.observation_layout, observations)
    return from_labels(policy.action_layout, policy.predict(named, action_mask=masks))


def _repeated(rows: SampleBatch) -> SampleBatch:
    """A round has at most one pass, and short rounds are mostly overhead."""
    return SampleBatch.concat_samples([rows] * -(-_ROWS_PER_ROUND // rows.count))


class _Habits:
    """A clone of the recorded actions, which says how usual any action is."""

    def __init__(self, rows: SampleBatch, settings: dict[str, Any]) -> None:
        steps = _CLONING_UPDATES * _BATCH
        self._clone = BC(minibatch_size=_BATCH, lr_schedule=[(0, 5e-3), (steps, 0)], **settings)
        self._clone.fit(
            _repeated(SampleBatch(obs=rows["obs"], actions=rows["actions"])),
            steps_per_epoch=steps,
            verbose=0,
        )
        leaves = self._clone.action_layout.leaves
        if any(leaf.is_box for leaf in leaves):
            self._least = np.quantile(self._log_probs(rows["obs"], rows["actions"]), 0.01) - 1
        else:
            options = (math.prod(f.choices) if f.is_categorical else 2**f.size for f in leaves)
            self._least = math.log(_RARE) - sum(map(math.log, options))

    def _log_probs(self, observations: Tree, actions: Tree) -> np.ndarray:
        return self._clone.compute_log_likelihoods(actions, observations)

    def are_stray(self, observations: Tree, actions: Tree) -> np.ndarray:
        return self._log_probs(observations, actions) < self._least


def _steps_that_count(rows: SampleBatch, times: np.ndarray, gamma: float) -> float:
    """The most that rewards of 1 could add up to."""
    if rows["truncateds"].any() or not rows["terminateds"].any():
        if gamma == 1:
            raise ValueError("With `gamma=1`, every episode of the data must reach its real end.")
        return 1 / (1 - gamma)
    return float(np.sum(gamma ** np.arange(times.max() + 1)))


def _transitions(policy: Policy, rows: SampleBatch, habits: _Habits) -> SampleBatch:
    """With the policy's next action, wherever there is a next step."""
    layout, going_on = policy.action_layout, np.flatnonzero(~rows["terminateds"])
    later, masks = tree_rows(rows["new_obs"], going_on), rows.get("new_action_mask")
    if masks is not None:
        masks = (masks | ~masks.any(axis=1, keepdims=True))[going_on]
    chosen = _greedy(policy, later, masks)
    choices, is_stray = layout.sample_zeros(rows.count), np.zeros(rows.count, bool)
    tree_map(lambda own, x: own.__setitem__(going_on, x), choices, layout.to_sample(chosen))
    is_stray[going_on] = habits.are_stray(later, chosen)
    transitions = SampleBatch(
        {n: rows[n] for n in _KEPT}, new_choice=choices, new_is_stray=is_stray
    )
    transitions.update(_stretches(rows, layout.to_sample(rows["actions"]), choices, is_stray))
    return transitions


def _stretches(
    rows: SampleBatch, taken: Tree, choices: Tree, is_stray: np.ndarray
) -> dict[str, np.ndarray]:
    """As episodes, the stretches in which the data does just what the policy would.

    A target may add up their real rewards (Precup et al., 2000), and so leans less on the critic.
    """
    is_cut = rows.trajectory_ends() | is_stray
    is_cut[:-1] |= ~follow_on((rows["obs"], taken), (rows["new_obs"], choices))
    ids, times = numbered_runs(is_cut)
    return {"eps_id": ids, "t": times, "truncateds": is_cut & ~rows["terminateds"]}


def _fitted(transitions: SampleBatch, horizon: float, settings: dict[str, Any]) -> QEnsemble:
    steps = _BATCH * int(np.clip(_UPDATES_PER_STEP * horizon, _LEAST_UPDATES, _MOST_UPDATES))
    transitions = _repeated(transitions)
    ensemble = QEnsemble(
        n_step=_LONGEST_TARGET,
        value_scale=max(horizon / 10, 1.0),
        lr_schedule=[(steps // 2, 2e-3), (steps, 0)],
        replay_capacity=transitions.count,
        **settings,
    )
    # Replay holds every row from the first update on.
    ensemble.replay_buffer.add(in_policy_terms(ensemble, transitions))
    ensemble.fit(transitions, steps_per_epoch=steps, verbose=0)
    return ensemble


def fitted_q_evaluation(
    policy: Policy, data: object, *, gamma: float | None = None, seed: int = 0
) -> dict[str, float]:
    """Estimates the greedy policy's discounted return from the data's first states.

    Args:
        data: transitions in any form that `fit` takes, best not those that trained the policy.
        gamma: by default the policy's.

    Returns:
        `value`, with the interval from `low` to `high`. `stray_share` is the share of the data's
        states in which the policy takes an action that the data has all but never tried there, and
        `stray_chance` the discounted chance that an episode comes to one. Above a half, `value` is
        NaN.
    """
    lone_policy(policy)
    recorded = open_data(policy, data, needs_networks=False)
    if policy.get_initial_state():
        raise ValueError("`fitted_q_evaluation` does not serve a policy with `use_lstm` or views.")
    gamma = arguments.fraction("gamma", policy.config["gamma"] if gamma is None else gamma)
    rows, layout = _all_rows(policy, recorded), policy.action_layout
    ids, times = numbered_runs(rows.trajectory_ends())
    ids, times = rows.get("eps_id", ids), rows.get("t", times)
    if (firsts := np.flatnonzero(times == 0)).size < 2:
        raise ValueError("`fitted_q_evaluation` needs the first rows of at least two episodes.")
    horizon = _steps_that_count(rows, times, gamma)

    settings = {name: policy.config[name] for name in ("max_entities", "channels_first")}
    spaces = (without_names(own.space) for own in (policy.observation_layout, layout))
    settings |= dict(zip(("observation_space", "action_space"), spaces, strict=True), seed=seed)
    habits = _Habits(rows, settings)
    choices = _greedy(policy, rows["obs"], rows.get("action_mask"))
    is_stray = habits.are_stray(rows["obs"], choices)
    episodes = np.unique(ids, return_inverse=True)[1]
    # Each member weighs the episodes at random: the Bayesian bootstrap (Rubin, 1981).
    weights = np.random.default_rng(seed).standard_exponential(
        (episodes.max() + 1, MEMBERS), np.float32
    )
    transitions = _transitions(policy, rows, habits)
    transitions["member_weights"] = weights[episodes]
    ensemble = _fitted(transitions, horizon, settings | {"gamma": gamma})

    q, strays = ensemble.estimates(*tree_rows((rows["obs"], layout.to_sample(choices)), firsts))
    values = np.average(q, axis=1, weights=weights[episodes[firsts]].T)
    chance = float(np.where(is_stray[firsts], 1.0, strays).mean())
    extremes = np.array([rows["rewards"].min(), rows["rewards"].max()], float)
    figures = _interval(values, chance, np.concatenate([extremes, horizon * extremes]))
    return figures | {"stray_share": float(is_stray.mean()), "stray_chance": chance}


def _interval(values: np.ndarray, stray_chance: float, possible: np.ndarray) -> dict[str, float]:
    """After a stray action, anything from the worst to the best `possible` return may follow."""
    value = float(values.mean())
    margin = _T * float(values.std(ddof=1)) * math.sqrt(1 + 1 / len(values))
    low = value - margin - stray_chance * max(value - float(possible.min()), 0.0)
    high = value + margin + stray_chance * max(float(possible.max()) - value, 0.0)
    if stray_chance > _MOST_STRAYING:
        warnings.warn(
            f"The estimate is NaN: with a chance of {stray_chance:.0%}, the policy comes to an "
            "action that the data has all but never tried.",
            stacklevel=3,
        )
        return {"value": math.nan, "low": -math.inf, "high": math.inf}
    return {"value": value, "low": low, "high": high}

"""From measurements to RLlib's result dict, and from that to Keras's flat logs."""

import math
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from kerasrl_cb.callbacks.metrics import EpisodeSummary, MetricsStore, reduce_numbers
from kerasrl_cb.utils.archive import Json

Logs = dict[str, float]
# RLlib's nested figures, to which hooks may add anything.
Result = dict[str, Any]
_KINDS = ("mean", "min", "max")
# Each Keras log key, with the older name under which the result also has it.
_EPISODE_KEYS = {f"episode_return_{kind}": f"episode_reward_{kind}" for kind in _KINDS} | {
    "episode_len_mean": "episode_len_mean"
}
_HEADLINE = {*_EPISODE_KEYS, *_EPISODE_KEYS.values()}
_NOT_LOGGED = {
    *_HEADLINE,
    *(f"policy_reward_{kind}" for kind in _KINDS),
    *(
        "custom_metrics",
        "hist_stats",
        "episode_media",
        "env_runners",
        "evaluation",
        "info",
        "timers",
    ),
    *("training_iteration", "agent_timesteps_total", "episodes_this_iter", "episodes_total"),
    *("time_this_iter_s", "time_total_s", "num_faulty_episodes", "num_healthy_workers"),
}


def headline_figures(episodes: Sequence[EpisodeSummary]) -> Logs:
    returns = [episode.total_reward for episode in episodes]
    figures = {f"episode_return_{kind}": reduce_numbers(kind, returns) for kind in _KINDS}
    return figures | {"episode_len_mean": reduce_numbers("mean", [e.length for e in episodes])}


def _spread_and_success(episodes: Sequence[EpisodeSummary]) -> Logs:
    """Many envs mention success only when there is some, so silence counts as failure."""
    returns = [episode.total_reward for episode in episodes]
    figures = {"episode_return_std": float(np.std(returns)) if returns else math.nan}
    if any(episode.success is not None for episode in episodes):
        figures["success_rate"] = reduce_numbers("mean", [e.success or 0.0 for e in episodes])
    return figures


def episode_figures(store: MetricsStore) -> Result:
    """The part of a result that training and evaluation share."""
    episodes = store.episodes()
    headline = headline_figures(episodes)
    histograms: dict[str, list[Any]] = {
        "episode_reward": [episode.total_reward for episode in episodes],
        "episode_lengths": [episode.length for episode in episodes],
    }
    by_policy: dict[str, list[float]] = {}
    media: dict[str, list[Any]] = {}
    for episode in episodes:
        for policy_id, rewards in episode.policy_rewards.items():
            by_policy.setdefault(policy_id, []).extend(rewards)
        for name, values in episode.hist_data.items():
            histograms.setdefault(name, []).extend(values)
        for name, item in episode.media.items():
            media.setdefault(name, []).append(item)
    logged = store.nested()
    return {
        **logged,
        **{old_name: headline[name] for name, old_name in _EPISODE_KEYS.items()},
        **{
            f"policy_reward_{kind}": {k: reduce_numbers(kind, v) for k, v in by_policy.items()}
            for kind in _KINDS
        },
        "episodes_this_iter": len(store.new_episodes),
        "num_faulty_episodes": store.num_faulty_episodes,
        "custom_metrics": store.custom_metrics(),
        "hist_stats": histograms | {f"policy_{k}_reward": v for k, v in by_policy.items()},
        "episode_media": media,
        "env_runners": {
            **_spread_and_success(episodes),
            **logged.get("env_runners", {}),
            **headline,
            "num_episodes": len(store.new_episodes),
        },
    }


def mean_of_rounds(rounds: Sequence[Json]) -> Result:
    """Means of numbers, but the sum of skips, and the latest of coefficients and of the rest."""
    merged: Result = {}
    for name in {name: None for stats in rounds for name in stats}:
        values = [stats[name] for stats in rounds if name in stats]
        if name == "skipped_updates":
            merged[name] = sum(values)
        elif str(name).startswith("cur_") or name == "entropy_coeff" or _number(values[-1]) is None:
            merged[name] = values[-1]
        else:
            merged[name] = sum(map(float, values)) / len(values)
    return merged


def _number(value: Any) -> float | None:
    if isinstance(value, int | float):
        return float(value)
    if getattr(value, "shape", None) == () and np.asarray(value).dtype.kind in "biuf":
        return float(value)
    return None


def _numbers_in(tree: Mapping[Any, Any], prefix: str = "") -> Iterator[tuple[str, float]]:
    for key, value in tree.items():
        if isinstance(value, Mapping):
            yield from _numbers_in(value, f"{prefix}{key}/")
        elif (number := _number(value)) is not None:
            yield f"{prefix}{key}", number


def learner_logs(stats_by_policy: Mapping[str, Json], prefixed: bool) -> Logs:
    """With several policies, `loss` is the sum of theirs, so that `TerminateOnNaN` sees any NaN."""
    logs: Logs = {}
    for policy_id, stats in stats_by_policy.items():
        prefix = f"{policy_id}/" if prefixed else ""
        logs.update(_numbers_in(stats, prefix))
        if "total_loss" in stats:
            logs["loss"] = logs.get("loss", 0.0) + stats["total_loss"]
            logs[f"{prefix}loss"] = stats["total_loss"]
    return logs


def logs_of(result: Json, unedited: Mapping[str, float], prefixed: bool) -> Logs:
    """`unedited` is `result["env_runners"]` from before the hooks, which may change either name."""
    runners = result.get("env_runners", {})
    logs: Logs = {}
    for name, old_name in _EPISODE_KEYS.items():
        if name in unedited:
            values = [source.get(key) for source in (result, runners) for key in (name, old_name)]
            edited = [v for v in values if v is not None and v == v and v != unedited[name]]
            logs[name] = float(edited[0] if edited else unedited[name])
    for kind in _KINDS if prefixed else ():
        for policy_id, value in result.get(f"policy_reward_{kind}", {}).items():
            logs[f"{policy_id}/episode_return_{kind}"] = value

    learners = result.get("info", {}).get("learner", {})
    logs |= learner_logs({k: v["learner_stats"] for k, v in learners.items()}, prefixed)
    logs.update(_numbers_in({k: v for k, v in result.items() if k not in _NOT_LOGGED}))
    logged = {k: v for k, v in runners.items() if k not in _HEADLINE and k != "num_episodes"}
    sources = [("custom_metrics", result.get("custom_metrics", {})), ("env_runners", logged)]
    for policy_id, learner in learners.items():
        own = learner["custom_metrics"]
        sources.append(("learner", {policy_id: own} if prefixed else own))
    for origin, tree in sources:
        for name, value in _numbers_in(tree):
            logs[f"{origin}/{name}" if name in logs else name] = value
    return logs

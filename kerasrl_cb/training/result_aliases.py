"""RLlib's further keys in a result. They are added for whoever reads it, and never logged."""

import contextlib
from collections.abc import Iterator, Mapping

from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.training.results import Result
from kerasrl_cb.utils.aliases import RENAMED_SETTINGS

# A dict, a key that was added to it, and the value.
Added = list[tuple[Result, str, object]]
_KINDS = ("mean", "min", "max")
_ALSO_UNDER_RUNNERS = (
    *("hist_stats", "custom_metrics", "episode_media", "episodes_this_iter", "num_faulty_episodes"),
    *(f"{name}_reward_{kind}" for name in ("episode", "policy") for kind in _KINDS),
)


def _add(target: Result, values: Mapping[str, object]) -> Added:
    new = {key: value for key, value in values.items() if key not in target}
    target.update(new)
    return [(target, key, value) for key, value in new.items()]


def _plain(value: object) -> object:
    """So that a result can still be written as JSON."""
    if isinstance(value, list | tuple):
        return list(map(_plain, value))
    if isinstance(value, dict):
        return {str(key): _plain(item) for key, item in value.items()}
    return value if isinstance(value, str | int | float | None) else type(value).__name__


def add_aliases(result: Result, steps: int | None = None, config: RunConfig | None = None) -> Added:
    """To an epoch's result, given its `steps` and `config`, or else to an evaluation's."""
    added, lengths = [], result.get("hist_stats", {}).get("episode_lengths", [])
    steps = sum(lengths) if steps is None else steps
    lifetime = {}
    if config is not None:
        lifetime = {
            "num_env_steps_sampled_lifetime": result["timesteps_total"],
            "num_agent_steps_sampled_lifetime": result["agent_timesteps_total"],
            "num_episodes_lifetime": result["episodes_total"],
        }
        settings = {name: _plain(value) for name, value in config.items()}
        settings |= {
            old: settings[new]
            for old, new in RENAMED_SETTINGS.items()
            if new in settings and old not in settings
        }
        learners = result["info"]["learner"]
        top = {
            "config": settings,
            "learners": {key: own["learner_stats"] for key, own in learners.items()},
            # RLlib counts these over the lifetime here, and over the epoch under `env_runners`.
            "num_env_steps_sampled": result["timesteps_total"],
            "num_agent_steps_sampled": result["agent_timesteps_total"],
            "num_env_steps_sampled_this_iter": steps,
        }
        added += _add(result, top | lifetime)
    if "hist_stats" in result:
        runners = result["env_runners"]
        shared = {key: result[key] for key in _ALSO_UNDER_RUNNERS}
        shared |= {
            f"episode_len_{f.__name__}": f(lengths, default=float("nan")) for f in (min, max)
        }
        shared |= {
            "module_episode_returns_mean": result["policy_reward_mean"],
            "num_env_steps_sampled": steps,
        }
        added += _add(runners, shared | lifetime)
        added += _add(result, {"sampler_results": runners, "timesteps_this_iter": steps})
    return added + (add_aliases(result["evaluation"]) if "evaluation" in result else [])


@contextlib.contextmanager
def hiding(added: Added) -> Iterator[None]:
    """While logs are made. What a hook has put under such a key is its own, and stays."""
    hidden = [entry for entry in added if entry[0].get(entry[1], added) is entry[2]]
    for target, key, _ in hidden:
        del target[key]
    yield
    for target, key, value in hidden:
        target[key] = value

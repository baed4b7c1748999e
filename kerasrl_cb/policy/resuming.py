"""One policy's part of a checkpoint: its state, its experience, and the settings that it had."""

from typing import TYPE_CHECKING

from kerasrl_cb.learning.coefficients import rate_variables, shortest_decimal
from kerasrl_cb.learning.experience import Commit
from kerasrl_cb.learning.slots import copy_optimizer
from kerasrl_cb.networks.freezing import Flags, Trainability
from kerasrl_cb.policy import construction, format_1
from kerasrl_cb.policy.descriptions import describe, settings_to_resume_with
from kerasrl_cb.utils.archive import Json

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy


def outline(policy: "Policy") -> dict[str, object]:
    """What a script decides about a policy."""
    policy.learner.refresh()
    return {"settings": describe(policy), "flags": list(Trainability(policy).read())}


def get_run_state(policy: "Policy") -> dict[str, object]:
    return {
        "policy": policy.get_state(),
        **outline(policy),
        **policy.learner.experience.get_state(),
    }


def stage_run_state(policy: "Policy", state: Json, first: Json, rate_has_adapted: bool) -> Commit:
    """`first` is the policy's `outline` from when the run began."""
    saved = state["policy"]["algorithm"] if "policy" in state else "MultiAgentPolicy"
    if saved != type(policy).__name__:
        raise ValueError(f"The checkpoint is of a {saved}, but this is a {type(policy).__name__}.")
    if "settings" not in state:
        state = _from_format_1(policy, state, rate_has_adapted)
    unknown = format_1.later_settings(type(policy), state["policy"]["format_version"])
    latest = {k: v for k, v in unknown.items() if k not in policy.config.given} | state["settings"]
    settings = settings_to_resume_with(policy, latest, first.get("settings", {}))
    # What was frozen in mid-run comes back, unless the script now freezes otherwise.
    is_as_before = not policy.built or outline(policy)["flags"] == first.get("flags")
    flags = Flags(*state["flags"]) if "flags" in state and is_as_before else None
    if not settings:
        return _stage(policy, state, flags)

    # The state is tried on a stand-in, so that a mismatch leaves the policy's settings alone.
    recipe = construction.recipe_of(policy)
    stand_in = construction.make(
        type(policy), recipe._replace(settings={**recipe.settings, **settings})
    )
    stand_in.persistence.take_optimizer(copy_optimizer(policy.optimizer))
    _stage(stand_in, state, None)

    def commit() -> None:
        policy.persistence.take_settings(settings)
        _stage(policy, state, flags)()

    return commit


def _stage(policy: "Policy", state: Json, flags: Flags | None) -> Commit:
    commit_policy = policy.persistence.stage_state(state["policy"])
    commit_experience = policy.learner.experience.stage_state(state, policy.config.snapshot())

    def commit() -> None:
        commit_policy()
        commit_experience()
        if flags:
            Trainability(policy).write(flags)
            policy.builder.keep_freezing()

    return commit


def _from_format_1(policy: "Policy", state: Json, rate_has_adapted: bool) -> Json:
    """It names no settings. Those that the script gives are trusted; the rest were defaults."""
    config, saved = policy.config, state["policy"]
    settings = {k: v for k, v in format_1.defaults(policy).items() if k not in config.given}
    rates = set(map(id, rate_variables(policy.optimizer)))
    pairs = zip(policy.optimizer.variables, saved["optimizer_variables"], strict=False)
    rate = next((value for variable, value in pairs if id(variable) in rates), None)
    written_under = policy.learner.coefficients.settings() | {
        name: settings[name] for name in ("lr", "kl_coeff") if name in settings
    }
    if (
        rate is not None
        and not rate.shape
        and not rate_has_adapted
        and not config.get("lr_schedule")
    ):
        written_under["lr"] = shortest_decimal(rate)
        if "lr" in settings:
            settings["lr"] = written_under["lr"]
    return {
        **state,
        "settings": settings,
        "policy": {**saved, "coefficient_settings": written_under},
    }

"""What a checkpoint says of a policy's settings, and whether a script's policy is that one."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import gymnasium as gym
import keras

from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.learning.slots import with_inner
from kerasrl_cb.policy import format_1
from kerasrl_cb.policy.construction import recipe_of
from kerasrl_cb.policy.settings import (
    checked_settings,
    declared_settings,
    settings_from_json,
    settings_to_json,
)
from kerasrl_cb.spaces.named import Columns, Labels, mean_the_same
from kerasrl_cb.spaces.serialization import space_from_json, space_to_json
from kerasrl_cb.utils.archive import is_saveable

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy

# By name, values as a checkpoint can hold them. Anything else is text that starts with this mark.
Description = Mapping[str, Any]
_OPAQUE = "<"
_VIEWS = "view_requirements"
_OPTIMIZER_OPTIONS = ("weight_decay", "momentum", "beta_1", "beta_2", "use_ema", "global_clipnorm")


def _outline(model: keras.Layer) -> str:
    """The shapes of the weights are checked apart, so this says what they cannot."""
    kinds = (
        type(layer).__name__ + f" {getattr(vars(layer).get('activation'), '__name__', '')}".rstrip()
        for layer in all_layers(model)
        if not isinstance(layer, keras.layers.InputLayer | keras.Function | keras.Sequential)
    )
    return ", ".join(kinds)


def _described(value: object) -> object:
    if isinstance(value, keras.Layer):
        return f"{_OPAQUE}{_outline(value)}>"
    if is_saveable(value):
        return value
    return f"{_OPAQUE}{getattr(value, '__name__', type(value).__name__)}>"


def describe(policy: "Policy") -> dict[str, object]:
    """The spaces are left out, since the policy checks those itself."""
    recipe = recipe_of(policy)
    values = {**recipe.own_arguments, **recipe.settings}
    del values["observation_space"], values["action_space"]
    values |= settings_to_json({_VIEWS: values[_VIEWS]})
    values["optimizer"] = [
        (
            type(part).__name__,
            {k: _described(v) for k in _OPTIMIZER_OPTIONS if (v := vars(part).get(k))},
        )
        for part in with_inner(policy.optimizer)
    ]
    return {name: _described(value) for name, value in values.items()}


def shaping_settings(policy: "Policy") -> dict[str, str]:
    """As text, to be saved beside the weights."""
    values = policy.builder.shaping_settings
    return {name: repr(_described(value)) for name, value in values.items()}


def check_defaults_fit(policy: "Policy", saved: Mapping[str, str] | None) -> None:
    """Refuses weights that mean something else under a default, even if their shapes fit.

    Args:
        saved: their `shaping_settings`. Formats 1 and 2 hold none, and had format 1's defaults.
    """
    own, declared = shaping_settings(policy), declared_settings(type(policy))
    chosen = policy.config.given | policy.config.changes.keys()
    if saved is None:
        saved = {name: repr(value) for name, value in format_1.defaults(policy).items()}
        chosen |= {name for name in own if own[name] != repr(declared[name].default)}
    needed = [
        f"{name}={saved[name]}"
        for name, value in own.items()
        if name not in chosen and saved.get(name, value) != value
    ]
    if needed:
        raise ValueError(
            f"These weights were trained with other settings than {type(policy).__name__}'s "
            f"defaults. Make the policy with {', '.join(needed)}, and any that it was given then."
        )


def _named_leaves(policy: "Policy") -> dict[str, gym.Space]:
    layouts = (policy.builder.observations, policy.builder.actions) if policy.built else ()
    leaves = (leaf for layout in layouts for leaf in layout.leaves)
    return {leaf.name: leaf.space for leaf in leaves if isinstance(leaf.space, Columns | Labels)}


def named_spaces(policy: "Policy") -> dict[str, object]:
    """A table's column names and labels, to be saved beside the weights."""
    return {name: space_to_json(space) for name, space in _named_leaves(policy).items()}


def check_names_fit(policy: "Policy", saved: Mapping[str, Any]) -> None:
    """Refuses the weights for one table in the policy of another. An env's spaces have no names."""
    ours, theirs = _named_leaves(policy), {k: space_from_json(v) for k, v in saved.items()}
    if not (ours and theirs):
        return
    if list(ours) != list(theirs) or not all(
        map(mean_the_same, ours.values(), theirs.values(), strict=True)
    ):
        raise ValueError(
            f"These weights are for {theirs}, but the policy is built for {ours}. Build it from a "
            "table with the same columns and labels, in the same order."
        )


def refuse_differences(differences: list[str], remedy: str = "") -> None:
    if differences:
        raise ValueError(
            f"The settings do not match the checkpoint's: {'; '.join(differences)}. Give a new "
            f"run a folder of its own.{remedy}"
        )


def settings_to_resume_with(
    policy: "Policy", latest: Description, first: Description
) -> dict[str, object]:
    """The checkpoint's settings that differ from the policy's, if the script allows them.

    A script may give what its run began with, or what `configure` has made of that since.
    """
    config, taken, differences = policy.config, {}, []
    for name, own in describe(policy).items():
        if name not in latest or repr(own) == repr(saved := latest[name]):
            continue
        can_be_set = name in config and not (isinstance(saved, str) and saved.startswith(_OPAQUE))
        if can_be_set and (name not in config.given or repr(own) == repr(first.get(name))):
            taken[name] = settings_from_json({name: saved})[name] if name == _VIEWS else saved
        else:
            differences.append(f"`{name}` is {own!r:.200} here, and {saved!r:.200} there")
    refuse_differences(differences, " To change this one, resume it and then call `configure`.")
    return checked_settings(type(policy), taken)

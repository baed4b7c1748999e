"""The settings that every policy has, and how given ones are checked."""

import numbers
from collections.abc import Mapping
from typing import Any, cast

import gymnasium as gym
import keras
import numpy as np

from kerasrl_cb.data.views import ViewRequirement, check_views
from kerasrl_cb.learning.experience import LONGEST_STRETCH, Experience, FreshRows
from kerasrl_cb.learning.hindsight import Hindsight
from kerasrl_cb.learning.lagged import LaggedRows
from kerasrl_cb.learning.replayed import Replayed
from kerasrl_cb.learning.schedules import share_or_points
from kerasrl_cb.sampling.held_noise import LONGEST_HOLD
from kerasrl_cb.spaces.entities import DEFAULT_MAX_ENTITIES
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.serialization import space_from_json, space_to_json
from kerasrl_cb.utils.aliases import RENAMED_SETTINGS
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.arguments import (
    boolean,
    count,
    fraction,
    non_negative,
    one_of,
    optional,
    positive,
    positive_count,
    suggestion,
)
from kerasrl_cb.utils.config import Config, Setting

# Other libraries' names for our settings, for the error message only.
_KNOWN_AS = {
    **RENAMED_SETTINGS,
    "learning_rate": "lr",
    "gae_lambda": "lambda_",
    "batch_size": "minibatch_size",
    "n_epochs": "num_sgd_iter",
    "n_steps": "rollout_fragment_length",
    "train_batch_size": "rollout_fragment_length",
    "buffer_size": "replay_capacity",
}
# A sequence's rows are much alike, so an update needs more of them.
_ROWS_OF_SEQUENCES = 256


def _space(name: str, space: object) -> gym.Space:
    return Layout(cast(gym.Space, space), name.removesuffix("_space")).space


def _widths(name: str, widths: object) -> tuple[int, ...]:
    if not isinstance(widths, list | tuple | np.ndarray | numbers.Number):
        raise TypeError(f"`{name}` must be a list of layer widths. Received: {widths!r}")
    return tuple(positive_count(name, width) for width in np.atleast_1d(np.array(widths, object)))


def _activation(name: str, activation: object) -> object:
    activation = activation.lower() if isinstance(activation, str) else activation
    try:
        keras.activations.get(activation)
    except TypeError, ValueError:
        raise ValueError(
            f'`{name}` must be a Keras activation, such as "relu". Received: {activation!r}'
        ) from None
    return activation


def _encoder(name: str, encoder: object) -> keras.Layer:
    if not isinstance(encoder, keras.Layer):
        raise TypeError(f"`{name}` must be a Keras model or layer. Received: {encoder!r}")
    return encoder


def _keys(name: str, keys: object) -> tuple[object, ...]:
    keys = [keys] if isinstance(keys, str) else keys
    if not isinstance(keys, list | tuple | set):
        raise TypeError(f"`{name}` must be a list of a Dict observation's keys. Received: {keys!r}")
    return tuple(sorted(set(keys), key=str))


def _flag_or_keys(name: str, value: object) -> object:
    return (_keys if isinstance(value, str | list | tuple | set) else boolean)(name, value)


COMMON_SETTINGS = {
    "observation_space": Setting(
        None, "With both spaces, the policy builds at once.", optional(_space), fixed=True
    ),
    "action_space": Setting(
        None, "By default, both are those of the first env.", optional(_space), fixed=True
    ),
    "hidden_units": Setting(
        (64, 64), "Widths of the default network's hidden layers.", _widths, fixed=True
    ),
    "activation": Setting("tanh", "Activation of those layers.", _activation, fixed=True),
    "layer_norm": Setting(
        False, "Scale those layers' outputs to a mean square of 1.", boolean, fixed=True
    ),
    "encoder": Setting(
        None,
        "A Keras model from observations to features, in place of the default network.",
        optional(_encoder),
        fixed=True,
    ),
    "channels_first": Setting(
        None,
        "Whether a uint8 image whose first side is its shortest has its channels there. None says "
        "so for 1 channel, for 3 or 4 of a square or of 16×16 and up, and for any from 36×36.",
        optional(boolean),
        fixed=True,
    ),
    "gamma": Setting(0.99, "Discount per step.", fraction),
    "lr": Setting(
        3e-4, "Learning rate. `compile` with an optimizer sets it to that one's.", non_negative
    ),
    "grad_clip": Setting(
        None, "Largest global norm of a gradient; None for no limit.", optional(positive)
    ),
    "max_entities": Setting(
        DEFAULT_MAX_ENTITIES,
        "The most items in a `Sequence` observation.",
        positive_count,
        fixed=True,
    ),
    "normalize_observations": Setting(
        False,
        "Standardise Boxes other than images by running statistics: all, or under these keys.",
        _flag_or_keys,
        fixed=True,
    ),
    "normalize_rewards": Setting(
        False,
        "Have the critic learn in units of the returns' (off-policy: rewards') running scale.",
        boolean,
        fixed=True,
    ),
    "normalize_all_inputs": Setting(
        True,
        "Also rescale rewards that a view feeds the network. With `normalize_observations` and no "
        "`encoder`, also standardise images that are too small to convolve.",
        boolean,
        fixed=True,
    ),
    "held_noise": Setting(
        0.0,
        "Share of training episodes in which a draw of exploration noise lasts up to "
        f"{LONGEST_HOLD} steps, or (timestep, share) points. A default's points are for "
        f"`gamma=0.99`, and stretch with 1 / (1 - `gamma`), up to {LONGEST_STRETCH} times. "
        "With replay, they shrink as the default `learning_starts` grows.",
        share_or_points,
    ),
    "weight_averaging_steps": Setting(
        0,
        "End each epoch with the weights' average over about this many steps; 0 for the latest.",
        count,
    ),
    "rollout_fragment_length": Setting(256, "Steps per env per round.", positive_count),
    "batch_mode": Setting(
        "truncate_episodes",
        '"complete_episodes" plays each round on to the ends of its episodes.',
        one_of("truncate_episodes", "complete_episodes"),
    ),
    "view_requirements": Setting(
        None, "`ViewRequirement`s by column name.", check_views, fixed=True
    ),
    "seed": Setting(
        None, "Seeds the weights, the envs and every draw.", optional(count), fixed=True
    ),
}

NORMALIZED_RELU = {
    "activation": "relu",
    "layer_norm": COMMON_SETTINGS["layer_norm"].with_default(True, for_other_networks=False),
}
MEMORY_SETTINGS = {
    "use_lstm": Setting(False, "Put an LSTM before the heads.", boolean, fixed=True),
    "lstm_cell_size": Setting(64, "Its units.", positive_count, fixed=True),
    "max_seq_len": Setting(
        16,
        "The most steps that a gradient flows back through. In replay, a quarter are burn-in.",
        positive_count,
    ),
}
CRITIC_SETTINGS = {
    "critic_encoder": Setting(
        None, "An `encoder` for the critics alone.", optional(_encoder), fixed=True
    ),
    "critic_hidden_units": Setting(
        None, "`hidden_units` for the critics alone.", optional(_widths), fixed=True
    ),
    "privileged_keys": Setting(
        (), "Keys of a Dict observation that only critics see.", _keys, fixed=True
    ),
}
MINIBATCH_SETTINGS = {
    "minibatch_size": Setting(64, "Rows per update.", positive_count),
    "num_sgd_iter": Setting(1, "Passes over each round's rows.", positive_count),
}


def experience_kind(cls: type, has_hindsight: bool = False) -> type[Experience]:
    if not getattr(cls, "off_policy", False):
        return LaggedRows if getattr(cls, "samples_ahead", False) else FreshRows
    return Hindsight if has_hindsight else Replayed


def declared_settings(cls: type) -> dict[str, Setting]:
    tables = [COMMON_SETTINGS, experience_kind(cls).settings]
    declared: dict[str, Setting] = {}
    for table in [*tables, *(vars(base).get("settings", {}) for base in reversed(cls.__mro__))]:
        for name, entry in table.items():
            if not isinstance(entry, Setting):
                entry = declared.get(name, Setting(entry)).with_default(entry)
            declared[name] = entry
    return declared


def _algorithms() -> list[type]:
    registered = keras.saving.get_custom_objects().items()
    return [
        cls
        for name, cls in registered
        if name.startswith("kerasrl_cb>") and hasattr(cls, "settings")
    ]


def checked_settings(cls: type, given: Mapping[str, object]) -> dict[str, object]:
    declared = declared_settings(cls)
    for name in given.keys() - declared.keys():
        advice = suggestion(_KNOWN_AS[name] if _KNOWN_AS.get(name) in declared else name, declared)
        if owners := [a.__name__ for a in _algorithms() if name in declared_settings(a)]:
            advice = f"It belongs to {', '.join(owners)}. {advice}"
        raise TypeError(f"{cls.__name__} has no setting `{name}`. {advice}")
    return {name: declared[name].check(name, value) for name, value in given.items()}


def defaults_for_other_networks(cls: type) -> dict[str, object]:
    """Whoever describes a network gets just that one, at a rate that most networks can bear."""
    declared = declared_settings(cls).items()
    return {n: s.for_other_networks for n, s in declared if s.for_other_networks is not None}


def implied_settings(cls: type, given: Mapping[str, object]) -> dict[str, object]:
    """Defaults that would change what a given setting means, and so give way to it."""
    implied: dict[str, object] = {}
    if "hidden_units" in given or given.get("encoder") is not None:
        implied |= defaults_for_other_networks(cls)
    if given.get("gradient_steps") and (steps := getattr(cls, "steps_per_update", None)):
        implied["rollout_fragment_length"] = steps
    if given.get("hindsight"):
        # The steps that followed were taken for another goal.
        implied["n_step"] = 1
    if given.get("use_lstm") and experience_kind(cls) is Replayed:
        implied["train_batch_size"] = _ROWS_OF_SEQUENCES
    return implied


def checked_config(cls: type, given: Mapping[str, object]) -> Config:
    defaults = {name: setting.default for name, setting in declared_settings(cls).items()}
    values = defaults | implied_settings(cls, given) | dict(given)
    return Config(checked_settings(cls, values), given)


def encoders_in(settings: Mapping[str, object]) -> dict[str, Any]:
    """By setting, those that were given."""
    return {n: settings[n] for n in ("encoder", "critic_encoder") if settings.get(n) is not None}


def is_same(first: object, second: object) -> bool:
    """For settings' values, which a user's class may declare as arrays."""
    if isinstance(first, np.ndarray) or isinstance(second, np.ndarray):
        return np.array_equal(np.asarray(first), np.asarray(second))
    return first is second or bool(first == second)


def settings_to_json(config: Mapping[str, Any]) -> dict[str, Any]:
    def convert(name: str, value: Any) -> Any:
        if name == "view_requirements":
            return [[key, view.get_config()] for key, view in value.items()]
        if name in ("observation_space", "action_space") and value is not None:
            return space_to_json(value)
        return keras.saving.serialize_keras_object(value)

    return {name: convert(name, value) for name, value in config.items()}


def settings_from_json(data: Json) -> dict[str, Any]:
    def convert(name: str, value: Any) -> Any:
        if name == "view_requirements":
            return {key: ViewRequirement(**view) for key, view in value}
        if name in ("observation_space", "action_space") and value is not None:
            return space_from_json(value)
        return value if isinstance(value, str) else keras.saving.deserialize_keras_object(value)

    return {name: convert(name, value) for name, value in data.items()}

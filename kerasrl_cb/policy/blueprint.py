"""How a policy is made again in another process, which may not know its classes."""

import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

import keras

from kerasrl_cb.compute.private_keras import all_layers
from kerasrl_cb.policy import construction
from kerasrl_cb.policy.settings import encoders_in

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy


def _rebuild(
    cls: type["Policy"], recipe: construction.Recipe, classes: Mapping[str, type], run_eagerly: bool
) -> "Policy":
    # These come from the driver's own memory, not from a file, so they may hold code.
    encoders = {
        name: keras.saving.deserialize_keras_object(serialized, classes, safe_mode=False)
        for name, serialized in encoders_in(recipe.settings).items()
    }
    policy = construction.make(cls, recipe._replace(settings={**recipe.settings, **encoders}))
    policy.run_eagerly = run_eagerly
    return policy


def blueprint_of(policy: "Policy") -> Callable[[], "Policy"]:
    recipe = construction.recipe_of(policy)
    classes: dict[str, type] = {}
    for name, encoder in encoders_in(recipe.settings).items():
        serialized = keras.saving.serialize_keras_object(encoder)
        recipe = recipe._replace(settings={**recipe.settings, name: serialized})
        for cls in {type(layer) for layer in all_layers(encoder)}:
            if not cls.__module__.startswith("keras."):
                classes |= dict.fromkeys((cls.__name__, keras.saving.get_registered_name(cls)), cls)
    return functools.partial(_rebuild, type(policy), recipe, classes, policy.run_eagerly)

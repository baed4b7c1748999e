"""What happens around a policy's constructor, so that it can be made again from saved settings."""

import contextvars
import functools
import inspect
from collections.abc import Callable, Collection, Mapping
from typing import TYPE_CHECKING, Any, NamedTuple

import keras

from kerasrl_cb.compute.private_keras import return_to_before_init
from kerasrl_cb.compute.private_tensorflow import with_autograph
from kerasrl_cb.policy.settings import checked_config
from kerasrl_cb.utils.arguments import signature_of
from kerasrl_cb.utils.config import Config

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy

KERAS_ARGUMENTS = ("name", "dtype", "trainable")
_TRACED_METHODS = ("action_distribution", "compute_loss", "train_step", "value_loss")
_PRECISIONS = ("float32", "mixed_float16", "mixed_bfloat16")
_ARGUMENTS, _DEPTH = "_constructor_arguments", "_constructor_depth"


class Recipe(NamedTuple):
    """All that makes a policy of some class.

    Attributes:
        settings: every setting, and any of Keras's arguments.
        given: the settings that the user chose.
        own_arguments: what a subclass's constructor takes besides settings.
    """

    settings: Mapping[str, object]
    given: Collection[str]
    own_arguments: Mapping[str, object]


# A subclass's constructor may fix some settings and hide others, so a recipe goes around it.
_recipe: contextvars.ContextVar[Recipe | None] = contextvars.ContextVar("recipe", default=None)


def prepare_subclass(cls: type) -> None:
    if cls.__module__.startswith("kerasrl_cb."):
        return
    for name in _TRACED_METHODS:
        if inspect.isfunction(method := vars(cls).get(name)):
            setattr(cls, name, with_autograph(method))
    if inspect.isfunction(constructor := vars(cls).get("__init__")):
        cls.__init__ = _noting_its_end(constructor)  # type: ignore[misc]


def _noting_its_end(constructor: Callable[..., None]) -> Callable[..., None]:
    """Until a user's constructor ends, the settings that it reads count as built in."""

    @functools.wraps(constructor)
    def wrapped(self: "Policy", *args: object, **kwargs: object) -> None:
        attributes = vars(self)
        attributes[_DEPTH] = attributes.get(_DEPTH, 0) + 1
        try:
            constructor(self, *args, **kwargs)
        finally:
            attributes[_DEPTH] -= 1
        self.config.is_being_built_in = is_in_users_constructor(self)

    # Keras reads the parameters in a way that `wraps` does not satisfy.
    wrapped.__signature__ = signature_of(constructor)  # type: ignore[attr-defined]
    return wrapped


def is_in_users_constructor(policy: "Policy") -> bool:
    return bool(vars(policy).get(_DEPTH))


def note_arguments(
    policy: "Policy", args: tuple[object, ...], kwargs: Mapping[str, object]
) -> None:
    signature = signature_of(type(policy).__init__)
    try:
        given = signature.bind(policy, *args, **kwargs).arguments
    except TypeError:
        # The constructor itself is about to say what is wrong.
        given = {}
    parameters = list(signature.parameters.values())[1:]
    named = [p.name for p in parameters if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)]
    # Keras would search a dict for layers to save.
    vars(policy)[_ARGUMENTS] = Config({name: given[name] for name in named if name in given})


def split_arguments(cls: type, arguments: Mapping[str, object]) -> tuple[Config, dict[str, object]]:
    """A policy's checked settings, and Keras's arguments."""
    recipe = _recipe.get()
    # A policy that this one makes in turn is a new one.
    _recipe.set(None)
    settings = {**arguments, **(recipe.settings if recipe else {})}
    for_keras = {name: settings.pop(name) for name in KERAS_ARGUMENTS if name in settings}
    config = checked_config(cls, settings)
    if recipe:
        config.given = set(recipe.given)
    return config, for_keras


def check_precision(precision: keras.DTypePolicy) -> None:
    if precision.name not in _PRECISIONS:
        raise ValueError(
            f"A policy's `dtype` must be one of {_PRECISIONS}, but it, or Keras's global dtype "
            f"policy, is {precision.name!r}."
        )


def recipe_of(policy: "Policy") -> Recipe:
    settings = policy.config.snapshot() | {"dtype": policy.dtype_policy.name}
    arguments = vars(policy)[_ARGUMENTS].snapshot()
    own = {k: v for k, v in arguments.items() if k not in settings and k not in KERAS_ARGUMENTS}
    return Recipe(settings, sorted(policy.config.given), own)


def _follow(recipe: Recipe, cls: type["Policy"], constructor: Callable[..., object]) -> Any:
    named = signature_of(cls.__init__).parameters
    settings = {name: value for name, value in recipe.settings.items() if name in named}
    token = _recipe.set(recipe)
    try:
        return constructor(**recipe.own_arguments, **settings)
    finally:
        _recipe.reset(token)


def make[Member: "Policy"](cls: type[Member], recipe: Recipe) -> Member:
    """A policy with exactly these settings, whatever its constructor would pass on."""
    return _follow(recipe, cls, cls)


def make_again(policy: "Policy", recipe: Recipe) -> None:
    """Starts the same object afresh, since the user and the run hold references to it."""
    cls, earlier = type(policy), dict(vars(policy))
    with policy.learner.devices.scope():
        return_to_before_init(policy)
        vars(policy)[_ARGUMENTS] = earlier[_ARGUMENTS]
        _follow(recipe, cls, functools.partial(cls.__init__, policy))
    if "history" in earlier:
        policy.history = earlier["history"]

"""The hooks, each declared once with the arguments that it is offered."""

import functools
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasrl_cb.utils.arguments import accepted_keywords, required_parameters, suggestion

HOOK_ARGUMENTS: dict[str, tuple[str, ...]] = {}
KERAS_HOOKS = tuple(name for name in vars(keras.callbacks.Callback) if name.startswith("on_"))
# These run where the envs are, on copies of the callbacks when that is a remote worker.
WORKER_HOOKS = (
    "on_sub_environment_created",
    "on_environment_created",
    "on_episode_created",
    "on_episode_start",
    "on_episode_step",
    "on_postprocess_trajectory",
    "on_episode_end",
    "on_sample_end",
)
RENAMED_HOOKS = {"on_postprocess_traj": "on_postprocess_trajectory"}

_EPISODE = "worker base_env policies episode env_index env_runner env rl_module"
_EPISODE_INFO = {"env": "base_env", "policy": "policies", "episode": "episode"}
# RLlib's oldest callbacks took one `info` dict: its keys, and the argument behind each.
_INFO_KEYS = {
    "on_episode_start": _EPISODE_INFO,
    "on_episode_step": {"env": "base_env", "episode": "episode"},
    "on_episode_end": _EPISODE_INFO,
    "on_postprocess_trajectory": {
        "episode": "episode",
        "agent_id": "agent_id",
        "post_batch": "postprocessed_batch",
        "all_pre_batches": "original_batches",
    },
    "on_sample_end": {"worker": "worker", "samples": "samples"},
    "on_train_result": {"trainer": "algorithm", "result": "result"},
}

Listener = Callable[[dict[str, Any]], Any]


def _info_listener(name: str, function: Callable[..., object]) -> Listener:
    def listen(arguments: dict[str, Any]) -> None:
        info: dict[str, Any] = {
            key: arguments.get(source) for key, source in _INFO_KEYS[name].items()
        }
        if info.get("all_pre_batches"):
            info["pre_batch"] = info["all_pre_batches"][info["agent_id"]]
        function(info)

    return listen


def make_listener(
    name: str, function: Callable[..., object], owner: str, *, may_take_info: bool = False
) -> Listener:
    """Works out, once, which of a hook's arguments `function` wants."""
    offered = HOOK_ARGUMENTS[name]
    required = required_parameters(function)
    unknown = [parameter for parameter in required if parameter not in offered]
    if may_take_info and name in _INFO_KEYS and len(required) == len(unknown) == 1:
        return _info_listener(name, function)
    if unknown:
        raise TypeError(
            f"`{name}` of {owner} requires `{unknown[0]}`, which that hook is not given. "
            f"{suggestion(unknown[0], offered)}"
        )
    wanted = accepted_keywords(function, offered)
    if len(wanted) == len(offered):
        return lambda arguments: function(**arguments)
    return lambda arguments: function(**{key: arguments.get(key) for key in wanted})


def unknown_hook(name: object, owner: str) -> ValueError:
    known = ["on_algorithm_init"] if name == "on_trainer_init" else [*HOOK_ARGUMENTS, *KERAS_HOOKS]
    advice = suggestion(name, known)
    return ValueError(f"{owner} has `{name}`, which is not a hook. {advice}")


def as_list(items: object) -> list[Any]:
    return [] if items is None else list(items) if isinstance(items, list | tuple) else [items]


def function_name(function: object) -> str:
    return getattr(function, "__qualname__", type(function).__name__)


def _hook(arguments: str) -> Callable[[Callable[..., None]], Callable[..., None]]:
    def declare(method: Callable[..., None]) -> Callable[..., None]:
        name = method.__name__
        HOOK_ARGUMENTS[name] = (*arguments.split(), "metrics_logger")

        @functools.wraps(method)
        def default(self: "DefaultCallbacks", *_: object, **given: object) -> None:
            self.forward_hook(name, given)

        default.__doc__ = f"{method.__doc__}\n\nArguments: {', '.join(HOOK_ARGUMENTS[name])}."
        return default

    return declare


class DefaultCallbacks(keras.callbacks.Callback):
    """A Keras callback that also has RLlib's hooks. A hook gets the arguments that it names.

    >>> class PoleAngle(DefaultCallbacks):
    ...     def on_episode_end(self, *, episode, **kwargs):
    ...         episode.custom_metrics["final_angle"] = abs(episode.last_observation_for()[2])
    """

    IS_CALLBACK_CONTAINER = False
    # Class-level defaults serve subclasses that never call `super().__init__()`.
    legacy_callbacks: Mapping[str, Any] = {}
    params: Any = None
    _keras_params: Any = None
    _policy: Any = None

    def __init__(self, legacy_callbacks_dict: Mapping[str, object] | None = None) -> None:
        self.legacy_callbacks = dict(legacy_callbacks_dict or {})

    def set_model(self, model: object) -> None:
        self._policy = model

    def set_params(self, params: object) -> None:
        # A callback written for RLlib may keep values of its own in `params` or `model`.
        if self.params is self._keras_params:
            self.params = self._keras_params = params

    @property
    def model(self) -> Any:
        """The policy being trained. Set `self.model.stop_training` to end the run."""
        return vars(self).get("_own_model", self._policy)

    @model.setter
    def model(self, value: object) -> None:
        self._own_model = value

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_policy"}

    def forward_hook(self, name: str, arguments: dict[str, Any]) -> None:
        """What a hook does when it is not overridden."""
        for key, functions in self.legacy_callbacks.items():
            for function in as_list(functions) if RENAMED_HOOKS.get(key, key) == name else ():
                make_listener(name, function, function_name(function), may_take_info=True)(
                    arguments
                )

    @_hook("worker sub_environment env_context")
    def on_sub_environment_created(self, **kwargs: Any) -> None:
        """One copy of the env has been made."""

    @_hook("env_runner env env_context")
    def on_environment_created(self, **kwargs: Any) -> None:
        """All of a worker's copies have been made."""

    @_hook("policy_id policy")
    def on_create_policy(self, **kwargs: Any) -> None:
        """A policy has joined the run."""

    @_hook("algorithm")
    def on_algorithm_init(self, **kwargs: Any) -> None:
        """The run is set up."""

    @_hook(_EPISODE)
    def on_episode_created(self, **kwargs: Any) -> None:
        """An episode exists, and its env is about to be reset."""

    @_hook(_EPISODE)
    def on_episode_start(self, **kwargs: Any) -> None:
        """The first observation is known."""

    @_hook(_EPISODE)
    def on_episode_step(self, **kwargs: Any) -> None:
        """The env has stepped, perhaps for the last time."""

    @_hook("worker episode agent_id policy_id policies postprocessed_batch original_batches")
    def on_postprocess_trajectory(self, **kwargs: Any) -> None:
        """One agent's rows are ready, at an episode's end or a fragment's cut. Edits count."""

    @_hook(_EPISODE + " prev_episode_chunks")
    def on_episode_end(self, **kwargs: Any) -> None:
        """The episode is over, its env not yet reset. If the env raised, `episode` is the error."""

    @_hook("worker env_runner samples")
    def on_sample_end(self, **kwargs: Any) -> None:
        """A worker has sampled its fragment. Edits count."""

    @_hook("policy train_batch result")
    def on_learn_on_batch(self, **kwargs: Any) -> None:
        """A policy is about to learn. Edits count, and `result` takes custom metrics."""

    @_hook("algorithm")
    def on_evaluate_start(self, **kwargs: Any) -> None:
        """Evaluation in an env begins."""

    @_hook("algorithm evaluation_metrics")
    def on_evaluate_end(self, **kwargs: Any) -> None:
        """Evaluation in an env is over. Edits count."""

    @_hook("algorithm")
    def on_evaluate_offline_start(self, **kwargs: Any) -> None:
        """Evaluation on recorded data begins."""

    @_hook("algorithm evaluation_metrics")
    def on_evaluate_offline_end(self, **kwargs: Any) -> None:
        """Evaluation on recorded data is over. Edits count."""

    @_hook("algorithm trainer result")
    def on_train_result(self, **kwargs: Any) -> None:
        """An epoch is over. Numbers added to `result` reach the Keras logs."""

    @_hook("algorithm")
    def on_checkpoint_loaded(self, **kwargs: Any) -> None:
        """The run has been restored from a checkpoint."""

    @_hook("algorithm worker_set worker_ids is_evaluation")
    def on_workers_recreated(self, **kwargs: Any) -> None:
        """Failed remote workers have been replaced."""

    @_hook("algorithm env_runner_group env_runner_indices is_evaluation")
    def on_env_runners_recreated(self, **kwargs: Any) -> None:
        """Today's RLlib name for `on_workers_recreated`; both fire."""

    @_hook("algorithm offline_eval_runner_group offline_eval_runner_indices")
    def on_offline_eval_runners_recreated(self, **kwargs: Any) -> None:
        """Remote workers failed while evaluating recorded data, and have been replaced."""


def defines(callback: object, name: str) -> bool:
    """Whether `callback` has its own code for a hook of either kind."""
    method = getattr(callback, name, None)
    inherited = getattr(DefaultCallbacks, name)
    return callable(method) and getattr(method, "__func__", None) is not inherited

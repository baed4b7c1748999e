"""`Policy`: a Keras model that acts and learns."""

import contextvars
import inspect
from collections.abc import Callable, Mapping
from types import MappingProxyType
from typing import Any, Self

import keras
import numpy as np

from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.policies.acting import Acting
from kerasrl_cb.policies.building import Building
from kerasrl_cb.policies.export import export_policy
from kerasrl_cb.policies.gradients import UpdateGuard
from kerasrl_cb.policies.learning import Learning
from kerasrl_cb.policies.optimizers import FusedAdam
from kerasrl_cb.policies.replicas import policy_blueprint
from kerasrl_cb.policies.settings import (
    Config,
    checked_config,
    declared_settings,
    settings_from_json,
    settings_to_json,
)
from kerasrl_cb.policies.trainable import Trainable
from kerasrl_cb.spaces.serialization import space_from_json, space_to_json
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import FORMAT_VERSION, check_format_version
from kerasrl_cb.utils.files import PathLike
from kerasrl_cb.utils.private_api import with_autograph

_KERAS_ARGUMENTS = ("name", "dtype", "trainable")
_TRACED_METHODS = ("action_distribution", "compute_loss", "train_step", "value_loss")
# A subclass's constructor may fix some settings and hide others, so saved ones go around it.
_saved_settings: contextvars.ContextVar[dict[str, Any] | None] = contextvars.ContextVar(
    "saved_settings", default=None
)


class Policy(Acting, Learning, Building, Trainable):
    """The base of all algorithms. Settings are keywords, and can be read from `policy.config`.

    A subclass lists mixins before `Policy`, declares any `settings` of its own, and defines
    `build_networks`, `action_distribution` and `compute_loss`. A scripted one overrides
    `compute_actions` alone.

    Attributes:
        off_policy: whether it learns from replay, whose settings it then has.
        loss_ignores_padding: whether the loss averages with `batch.mean`. Batches of changing
            size are then padded, and share one compiled program.
        default_num_envs: copies of the env, when `fit` is not told.
        steps_per_update: off-policy, the env steps per update when `gradient_steps` is None.
    """

    settings: dict[str, Any] = {}
    off_policy = False
    loss_ignores_padding = False
    steps_per_update = 4
    learns_from_rewards = True
    has_critic = False
    noise_size = 0
    policy_id = DEFAULT_POLICY_ID
    _num_states = _torsos_made = 0

    def __init_subclass__(cls, **kwargs: Any) -> None:
        super().__init_subclass__(**kwargs)
        for name in () if cls.__module__.startswith("kerasrl_cb.") else _TRACED_METHODS:
            if inspect.isfunction(method := vars(cls).get(name)):
                setattr(cls, name, with_autograph(method))

    def __new__(cls, *args: Any, **kwargs: Any) -> Self:
        policy = super().__new__(cls, *args, **kwargs)
        signature = inspect.signature(cls.__init__)
        try:
            given = signature.bind(policy, *args, **kwargs).arguments
        except TypeError:
            given = {}
        named = [
            n
            for n, p in signature.parameters.items()
            if p.kind in (p.POSITIONAL_OR_KEYWORD, p.KEYWORD_ONLY)
        ]
        own = {name: given[name] for name in named[1:] if name in given}
        vars(policy)["_constructor_arguments"] = Config(own)
        return policy

    def __init__(self, **settings: Any) -> None:
        settings |= _saved_settings.get() or {}
        _saved_settings.set(None)
        keras_arguments = {
            name: settings.pop(name) for name in _KERAS_ARGUMENTS if name in settings
        }
        config = checked_config(type(self), settings)
        super().__init__(config["seed"], **keras_arguments)
        self.config = config
        self.update_guard = UpdateGuard()
        self.add_mixin_weights()
        self.compile()
        if config["observation_space"] is not None and config["action_space"] is not None:
            self.adapt_to(config["observation_space"], config["action_space"], "The policy")

    def add_mixin_weights(self) -> None:
        """Mixins make their variables here, each calling `super()` first."""

    def add_scalar(self, name: str, value: float, trainable: bool = False) -> keras.Variable:
        """A float32 weight. Compiled code reads it anew at each call, and it is saved."""
        initializer = keras.initializers.Constant(value)
        return self.add_weight(
            (), initializer, "float32", trainable=trainable, autocast=False, name=name
        )

    def compile(
        self,
        optimizer: Any = None,
        *,
        run_eagerly: bool = False,
        jit_compile: Any = "auto",
        **options: Any,
    ) -> None:
        """Optional.

        Args:
            optimizer: a Keras optimizer, or its name to use it at `lr`. None keeps the current one.
            run_eagerly: acts and learns without tracing, for a debugger.
            jit_compile: "auto" uses XLA wherever it is faster, on a CPU too.
        """
        if unused := [k for k, v in options.items() if v is not None and k != "auto_scale_loss"]:
            raise TypeError(
                f"A policy's `compile` takes no `{unused[0]}`: the algorithm supplies the loss."
            )
        jit_choice = arguments.one_of("auto", True, False)("jit_compile", jit_compile)
        if isinstance(optimizer, str):
            optimizer = keras.optimizers.get(
                {"class_name": optimizer, "config": {"learning_rate": self.config["lr"]}}
            )
        optimizer = (
            optimizer
            or getattr(self, "optimizer", None)
            or FusedAdam(self.config["lr"], name="adam")
        )
        self.check_optimizer(optimizer)
        super().compile(
            optimizer, run_eagerly=run_eagerly, jit_compile=jit_choice is True, **options
        )
        self.jit_choice = jit_choice
        self._runtime.compiled.clear()
        if self.built and self.can_learn:
            self._fit_optimizer_to_weights()

    def check_optimizer(self, optimizer: keras.optimizers.Optimizer) -> None:
        """Mixins raise here if they cannot work with it."""

    def _fit_optimizer_to_weights(self) -> None:
        trainable, known = self.trainable_variables, self._runtime.optimized
        is_same = known is not None and known[0] is self.optimizer
        if is_same and known[1] != [id(variable) for variable in trainable]:
            # Layers were frozen or thawed. An optimizer cannot be built twice.
            self.optimizer = type(self.optimizer).from_config(self.optimizer.get_config())
            self._runtime.compiled.clear()
        if not self.optimizer.built:
            self.optimizer.build(trainable)
        self._runtime.optimized = self.optimizer, [id(variable) for variable in trainable]

    def get_compile_config(self) -> dict[str, Any]:
        optimizer = keras.saving.serialize_keras_object(self.optimizer)
        return {
            "optimizer": optimizer,
            "run_eagerly": self.run_eagerly,
            "jit_compile": self.jit_choice,
        }

    def compile_from_config(self, config: Mapping[str, Any]) -> None:
        optimizer = keras.saving.deserialize_keras_object(config["optimizer"])
        self.compile(
            optimizer, run_eagerly=config["run_eagerly"], jit_compile=config["jit_compile"]
        )

    def is_customized(self, method: str) -> bool:
        stock = (
            getattr(Acting, method, None)
            or getattr(Learning, method, None)
            or getattr(Building, method)
        )
        return getattr(getattr(self, method), "__func__", None) is not stock

    @property
    def can_learn(self) -> bool:
        """False for a scripted policy."""
        return self.is_customized("action_distribution") or not self.is_customized(
            "compute_actions"
        )

    @property
    def default_num_envs(self) -> int:
        return 1 if self.off_policy else 8

    # To the training loop, a lone policy is a map of one.

    @property
    def policy_map(self) -> Mapping[str, Any]:
        # Keras's loader would follow a dict back to this model for ever.
        return MappingProxyType({DEFAULT_POLICY_ID: self})

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Self:
        return self.policy_map[policy_id]

    def trained_policies(self) -> dict[str, Any]:
        return {DEFAULT_POLICY_ID: self} if self._runtime.is_trained else {}

    def policy_id_for(self, agent_id: Any, episode: Any, worker: Any) -> str:
        return DEFAULT_POLICY_ID

    def set_policy_mapping_fn(self, policy_mapping_fn: Any) -> None:
        raise TypeError("A lone policy plays every agent. Use a `MultiAgentPolicy` to map them.")

    def set_policies_to_train(self, policies_to_train: Any) -> None:
        raise TypeError("A lone policy is always trained. Use a `MultiAgentPolicy` to choose.")

    def adapt_to_agents(self, spaces: Mapping[Any, Any], source: str, worker: Any) -> None:
        for agent_id, pair in spaces.items():
            self.adapt_to(
                *pair, f"Agent {agent_id!r} of {source}" if len(spaces) > 1 else f"The env {source}"
            )
        if not self.built:
            raise ValueError(f"{source} declares no spaces. Give them to it, or to the policy.")

    def blueprint(self) -> Callable[[], Any]:
        return policy_blueprint(self)

    def prepare_run(self, samples: bool) -> None:
        """Takes up changes made since the last run, such as frozen layers or `run_eagerly`."""
        runtime = self._runtime
        if self.built and self.can_learn:
            self._fit_optimizer_to_weights()
        if runtime.compiled_for != (now := (id(self.optimizer), self.run_eagerly)):
            if runtime.compiled_for is not None:
                runtime.compiled.clear()
            runtime.compiled_for = now
        runtime.is_trained = self.can_learn and self.trainable

    def on_global_var_update(self, global_vars: Mapping[str, Any]) -> None:
        """Sets `timestep`, and with it every schedule: `{"timestep": t}`."""
        self._runtime.counters["timestep"] = int(global_vars["timestep"])

    def update_schedules(self) -> None:
        self.on_global_var_update({"timestep": self.timestep})

    def advance(self, env_steps: int, agent_steps: int) -> None:
        counters = self._runtime.counters
        counters["agent_steps"] += agent_steps
        self.on_global_var_update({"timestep": counters["timestep"] + env_steps})

    @property
    def own_arguments(self) -> Mapping[str, Any]:
        """What a subclass's constructor was given, besides settings."""
        given = self._constructor_arguments
        return Config(
            {k: v for k, v in given.items() if k not in (*self.config, *_KERAS_ARGUMENTS)}
        )

    def get_config(self) -> dict[str, Any]:
        own = self.own_arguments
        return {
            "format_version": FORMAT_VERSION,
            "name": self.name,
            "dtype": self.dtype_policy.name,
            **{name: keras.saving.serialize_keras_object(value) for name, value in own.items()},
            **settings_to_json(self.config),
        }

    @classmethod
    def from_config(cls, config: Mapping[str, Any], custom_objects: Any = None) -> Self:
        config = dict(config)
        check_format_version(config.pop("format_version", FORMAT_VERSION), "The saved policy")
        names = config.keys() & {*declared_settings(cls), *_KERAS_ARGUMENTS}
        with keras.saving.custom_object_scope(custom_objects or {}):
            settings = settings_from_json({name: config.pop(name) for name in names})
            own = {
                k: v if isinstance(v, str) else keras.saving.deserialize_keras_object(v)
                for k, v in config.items()
            }
        return cls.with_settings(settings, own)

    @classmethod
    def with_settings(cls, settings: dict[str, Any], own_arguments: Mapping[str, Any]) -> Self:
        """A policy with exactly these settings, whatever its constructor would pass on."""
        named = inspect.signature(cls.__init__).parameters
        token = _saved_settings.set(settings)
        try:
            return cls(
                **own_arguments,
                **{name: value for name, value in settings.items() if name in named},
            )
        finally:
            _saved_settings.reset(token)

    def get_build_config(self) -> dict[str, Any] | None:
        if not self.built:
            return None
        return {"spaces": [space_to_json(self.observation_space), space_to_json(self.action_space)]}

    def build_from_config(self, config: Mapping[str, Any] | None) -> None:
        if config:
            self.adapt_to(*map(space_from_json, config["spaces"]), "The saved policy")

    def get_state(self) -> dict[str, Any]:
        """Weights, optimizer state, counters and random streams, as arrays and plain values."""
        self.require_built()
        return {
            "format_version": FORMAT_VERSION,
            "algorithm": type(self).__name__,
            "build_config": self.get_build_config(),
            "weights": self.get_weights(),
            "layer_seeds": [variable.numpy() for variable in self._layer_seeds()],
            "optimizer_variables": [variable.numpy() for variable in self.optimizer.variables],
            "runtime": self._runtime.get_state(),
            "global_timestep": self.timestep,
        }

    def _layer_seeds(self) -> list[keras.Variable]:
        weights = {id(weight) for weight in self.weights}
        return [variable for variable in self.variables if id(variable) not in weights]

    def stage_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        """Checks a state, and returns the function that applies it."""
        check_format_version(state.get("format_version", FORMAT_VERSION), "The state")
        self.build_from_config(state.get("build_config"))
        self.require_built()
        groups = {"weights": self.weights, "layer_seeds": self._layer_seeds()}
        groups["optimizer_variables"] = self.optimizer.variables
        pairs = []
        for name, variables in groups.items():
            if name != "weights" and name not in state:
                continue
            if [np.shape(value) for value in state[name]] != [tuple(v.shape) for v in variables]:
                raise ValueError(
                    f"The saved {name.replace('_', ' ')} of a {state.get('algorithm', 'policy')} do not "
                    f"match this {type(self).__name__}'s. Make it with the same settings, encoder and optimizer."
                )
            pairs += zip(variables, state[name], strict=True)

        def apply() -> None:
            for variable, value in pairs:
                variable.assign(value)
            if "runtime" in state:
                self._runtime.set_state(state["runtime"])
            self.counters["timestep"] = int(state.get("global_timestep", self.timestep))

        return apply

    def get_run_state(self) -> dict[str, Any]:
        replay = self.replay_buffer.get_state() if self.off_policy else None
        return {"policy": self.get_state(), "replay": replay}

    def stage_run_state(self, state: Mapping[str, Any]) -> Callable[[], None]:
        saved = state["policy"]["algorithm"] if "policy" in state else "MultiAgentPolicy"
        if saved != type(self).__name__:
            raise ValueError(
                f"The checkpoint is of a {saved}, but this is a {type(self).__name__}."
            )
        apply_policy = self.stage_state(state["policy"])
        replay = self.new_replay_buffer() if self.off_policy else None
        if replay is not None:
            replay.set_state(state["replay"])

        def apply() -> None:
            apply_policy()
            self._runtime.replay = replay

        return apply

    def export(
        self, filepath: PathLike, format: str = "tf_saved_model", verbose: Any = None
    ) -> None:
        """Writes the policy from raw observations to env-ready actions, without its critic.

        Args:
            filepath: a folder for a SavedModel, or else a file.
            format: "tf_saved_model", "litert" or "onnx".
        """
        export_policy(self, filepath, format)

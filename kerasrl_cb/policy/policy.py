"""`Policy`: a Keras model that acts and learns."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

import keras

from kerasrl_cb.compute.private_tensorflow import with_autograph, write_variable
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.learning.gradients import UpdateGuard
from kerasrl_cb.learning.optimizers import FusedAdam
from kerasrl_cb.policy.acting import Acting
from kerasrl_cb.policy.building import Building
from kerasrl_cb.policy.export import export_policy
from kerasrl_cb.policy.learning import Learning
from kerasrl_cb.policy.map_of_one import MapOfOne
from kerasrl_cb.policy.persistence import KERAS_ARGUMENTS, Persistence, take_saved_settings
from kerasrl_cb.policy.settings import checked_config
from kerasrl_cb.policy.trainable import Trainable
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike

_TRACED_METHODS = ("action_distribution", "compute_loss", "train_step", "value_loss")


class Policy(Acting, Learning, Building, Persistence, MapOfOne, Trainable):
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
    optimizer: Any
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

    def __init__(self, **settings: Any) -> None:
        settings |= take_saved_settings()
        keras_arguments = {name: settings.pop(name) for name in KERAS_ARGUMENTS if name in settings}
        config = checked_config(type(self), settings)
        super().__init__(config["seed"], **keras_arguments)
        self.config = config
        self._runtime.is_trained = self.can_learn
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

    def follow_schedule(self, variable: keras.Variable, schedule: Callable[[int], float]) -> None:
        """Gives `variable` the schedule's value at `timestep`."""
        value, written = schedule(self.timestep), self._runtime.scheduled
        # Most of a run is past the last point, and a write costs a twentieth of a DQN round.
        if written.get(variable.name) != value:
            write_variable(variable, value)
            written[variable.name] = value

    def update_schedules(self) -> None:
        self._runtime.scheduled.clear()
        self.on_global_var_update({"timestep": self.timestep})

    def advance(self, env_steps: int, agent_steps: int) -> None:
        counters = self._runtime.counters
        counters["agent_steps"] += agent_steps
        self.on_global_var_update({"timestep": counters["timestep"] + env_steps})

    def export(
        self, filepath: PathLike, format: str = "tf_saved_model", verbose: Any = None
    ) -> None:
        """Writes the policy from raw observations to env-ready actions, without its critic.

        Args:
            filepath: a folder for a SavedModel, or else a file.
            format: "tf_saved_model", "litert" or "onnx".
        """
        export_policy(self, filepath, format)

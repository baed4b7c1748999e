"""`Policy`: a Keras model that acts and learns."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, Self

import gymnasium as gym
import keras
import numpy as np
import tensorflow as tf
from numpy.typing import ArrayLike

from kerasrl_cb.data.replay import ReplayBuffer
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID, SampleBatch
from kerasrl_cb.learning.experience import Experience
from kerasrl_cb.learning.learner import Learner
from kerasrl_cb.learning.optimizers import FusedAdam
from kerasrl_cb.learning.protocols import Stats
from kerasrl_cb.learning.replayed import Replayed
from kerasrl_cb.learning.updates import Jit
from kerasrl_cb.networks.builder import NetworkBuilder
from kerasrl_cb.policy import construction
from kerasrl_cb.policy.configurer import Configurer
from kerasrl_cb.policy.definition import PolicyDefinition
from kerasrl_cb.policy.export import export_policy
from kerasrl_cb.policy.persistence import PolicyPersistence
from kerasrl_cb.policy.predictor import Predictor, State
from kerasrl_cb.policy.rosters import LoneRoster
from kerasrl_cb.policy.settings import experience_kind
from kerasrl_cb.policy.trainable import Trainable
from kerasrl_cb.sampling.actor import Actor
from kerasrl_cb.sampling.protocols import Actions
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.derived import Derived
from kerasrl_cb.utils.files import PathLike
from kerasrl_cb.utils.overrides import is_stock, stock
from kerasrl_cb.utils.trees import Tree


class Policy(Trainable, PolicyDefinition):
    """The base of all algorithms. Settings are keywords, and can be read from `policy.config`.

    A subclass lists mixins before `Policy`, declares any `settings` of its own, and defines
    `build_networks`, `action_distribution` and `compute_loss`. A scripted one overrides
    `compute_actions` alone.

    Attributes:
        config: the settings in use. `configure` changes them.
        settings: a class's own `Setting`s by name, and its changes to inherited defaults.
        off_policy: whether it learns from replay, whose settings it then has.
        loss_ignores_padding: whether the loss averages with `batch.mean`. Batches of changing
            size are then padded, and share one compiled program.
        steps_per_update: off-policy, the env steps per update when `gradient_steps` is None.
        input_encoder: the layer that normalises and encodes observations.
        reward_moments: with `normalize_rewards`, the layer that holds their running scale.
        builder: holds the spaces, and makes the networks.
        action_runner: the actor, which holds the traced act functions.
        learner: holds the compiled updates, the coefficients, and what is learned from.
        run_state: holds the clocks and the random streams.
        roster: says which policy plays which agent.
        persistence: gives and takes all that is saved.
    """

    roster: LoneRoster
    persistence: PolicyPersistence

    def __new__(cls, *args: object, **kwargs: object) -> Self:
        policy = super().__new__(cls, *args, **kwargs)
        construction.note_arguments(policy, args, kwargs)
        return policy

    def __init_subclass__(cls, **kwargs: object) -> None:
        super().__init_subclass__(**kwargs)
        construction.prepare_subclass(cls)

    def __init__(self, **settings: object) -> None:
        config, keras_arguments = construction.split_arguments(type(self), settings)
        super().__init__(config["seed"], **keras_arguments)
        construction.check_precision(self.dtype_policy)
        self.config, self._derived = config, Derived()
        experience = self._new_experience()
        self.builder = NetworkBuilder(config, self.run_state, experience.hidden_gain, self._build)
        self.action_runner = Actor(self, self._derived, self._has_critic, self._read_values)
        can_learn = is_stock(self.compute_actions) or not is_stock(self.action_distribution)
        self.learner = Learner(self, experience, self._derived, can_learn)
        self.learner.needs_recorded_data = self._needs_recorded_data
        self.roster = LoneRoster(self)
        self._predictor = Predictor(self, self._derived)
        configurer = Configurer(self, self._derived, self._check_spaces)
        self.persistence = PolicyPersistence(self, configurer, self._derived)
        self.optimizer = FusedAdam(config["lr"], name="adam")
        self._add_coefficients()
        self._configurer = configurer
        self.compile()
        observed, acted = self.builder.spaces
        if observed is not None and acted is not None and not self.builder.awaits_state:
            self.builder.adapt_to(observed, acted, "The policy")
        config.is_being_built_in = construction.is_in_users_constructor(self)

    if not TYPE_CHECKING:

        def __setattr__(self, name: str, value: object) -> None:
            if "_configurer" in vars(self):
                self._configurer.check_assignment(name)
            super().__setattr__(name, value)

        def __getattr__(self, name: str) -> object:
            # RLlib's second names, which stay out of autocomplete.
            if name == "model":
                return self
            if name == "global_timestep":
                return self.timestep
            if name == "view_requirements":
                return self.config[name]
            return object.__getattribute__(self, name)

    def _new_experience(self) -> Experience:
        return experience_kind(type(self), self.config.snapshot().get("hindsight", False))(self)

    def _build(self, observations: Layout, actions: Layout) -> None:
        with self.learner.devices.scope():
            self._make_weights(observations, actions)
        self.learner.devices.check_holds("An `encoder`", self.weights)
        self.built = True
        self.persistence.apply_saved_freezing()
        self.learner.refresh()

    def _make_weights(self, observations: Layout, actions: Layout) -> None:
        builder = self.builder
        with self.config.building_in(False):
            self._check_spaces(observations, actions)
            if type(experience := self._new_experience()) is not type(self.learner.experience):
                self.learner.experience = experience
            self.learner.experience.check_fits(observations)
        builder.observations, builder.actions = observations, actions
        if self.learner.can_learn:
            builder.make_normalizers()
            if builder.sees_pictures:
                self._configurer.take_defaults_for_pictures()
            self.input_encoder = builder.input_encoder
            if builder.reward_moments is not None:
                self.reward_moments = builder.reward_moments
            with builder.making_layers(self.dtype_policy):
                with self.config.building_in():
                    self.build_networks()
                    self._complete_networks()
                # This call also builds any layer of a user's that is still lazy.
                example = self.as_inputs(builder.example_columns())
                builder.noise_size = self.action_distribution(example).noise_size

    def configure(self, **settings: object) -> Self:
        """Changes settings from the next round on, also in a callback, and returns the policy.

        It checks all, and then applies all or none. Replay, the optimizer's moments and the
        counters are kept. A setting that the networks were built from is refused.

        ```python
        policy.configure(lr=1e-5, entropy_coeff=0.01).fit("CartPole-v1")
        ```
        """
        self._configurer.configure(settings)
        return self

    def compile(
        self,
        optimizer: keras.optimizers.Optimizer | str | None = None,
        *,
        run_eagerly: bool = False,
        jit_compile: Jit = "auto",
        **options: object,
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
        jit = arguments.one_of("auto", True, False)("jit_compile", jit_compile)
        current, rate, devices = self.optimizer, self.config["lr"], self.learner.devices
        if jit is True and devices.strategy:
            raise ValueError("XLA compiles for one device. Leave `jit_compile` out on several.")
        brings_rate = optimizer not in (None, current) and not isinstance(optimizer, str)
        if isinstance(optimizer, str):
            description = {"class_name": optimizer, "config": {"learning_rate": rate}}
            with devices.scope():
                optimizer = keras.optimizers.get(description)
        chosen: keras.optimizers.Optimizer = optimizer or current
        self._configurer.check_optimizer(chosen)
        devices.check_holds("The optimizer", chosen.variables)
        with devices.scope(), self._configurer.replacing_optimizer():
            super().compile(chosen, run_eagerly=run_eagerly, jit_compile=jit is True, **options)
        if brings_rate:
            self._configurer.take_rate_from_optimizer()
        self.learner.jit = jit
        self.learner.coefficients.follow_schedules(always=True)
        self._derived.clear()
        self.learner.refresh()

    @property
    def observation_space(self) -> gym.Space | None:
        """None until it is given, or the policy is built."""
        return self.builder.spaces[0]

    @property
    def action_space(self) -> gym.Space | None:
        """None until it is given, or the policy is built."""
        return self.builder.spaces[1]

    @property
    def replay_buffer(self) -> ReplayBuffer:
        """An off-policy algorithm's replay. It lasts from one `fit` to the next."""
        if not isinstance(self.learner.experience, Replayed):
            raise AttributeError(f"{type(self).__name__} is on-policy, and has no replay.")
        return self.learner.experience.buffer

    @property
    def generator(self) -> np.random.Generator:
        """What `compute_actions` should draw from, so that a seeded run reproduces."""
        return self._predictor.generator

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> "Policy":
        """Itself, so that one callback serves a lone policy and several."""
        return self.roster.policies[policy_id]

    def on_global_var_update(self, global_vars: Mapping[str, Any]) -> None:
        """Sets `timestep`, and with it every schedule: `{"timestep": t}`."""
        self.run_state.clocks.timestep = int(global_vars["timestep"])
        self.learner.coefficients.follow_schedules()

    def learn_on_batch(self, batch: SampleBatch) -> Stats:
        """Learns from postprocessed rows, and returns the mean stats of the updates.

        An on-policy algorithm makes its passes over shuffled minibatches. An off-policy one makes
        one update per `train_batch_size` rows, and also returns each row's `td_error`.
        """
        batch = batch if isinstance(batch, SampleBatch) else SampleBatch(batch)
        stats = self.learner.learn(batch)
        self._finish_batch(batch, stats)
        self.after_learn(stats)
        return stats

    def get_initial_state(self) -> list[np.ndarray]:
        """The `state` for an episode's first step: an LSTM's, and the past that views show."""
        state = self._predictor.serving(True).initial_state if self.learner.can_learn else []
        return [part.copy() for part in state]

    @stock
    def compute_actions(
        self,
        obs_batch: Tree,
        state_batches: State | None = None,
        explore: bool = True,
        *,
        action_mask: Tree = None,
        prev_action_batch: Tree = None,
        prev_reward_batch: ArrayLike | None = None,
        **views: Tree,
    ) -> Actions:
        """Actions for a batch, ready for `env.step`, from the live weights.

        Returns:
            `(actions, state_out, extra)`. Pass `state_out` back in at the next step. `extra` has
            `action_logp`, `action_dist_inputs`, a critic's `vf_preds`, and `sampled_actions`:
            the actions before they were shifted, scaled or clipped for the env.
        """
        return self._predictor.compute_actions(
            obs_batch,
            state_batches,
            explore,
            action_mask,
            prev_action_batch,
            prev_reward_batch,
            views,
        )

    def compute_actions_from_input_dict(
        self, input_dict: Mapping[str, Tree], explore: bool = True
    ) -> Actions:
        """Like `compute_actions`, for what `SampleCollector.get_inference_input_dict` gives."""
        return self._predictor.from_input_dict(input_dict, explore)

    def compute_single_action(
        self,
        obs: Tree,
        state: State | None = None,
        explore: bool = True,
        *,
        action_mask: Tree = None,
        prev_action: Tree = None,
        prev_reward: float | None = None,
    ) -> Actions:
        """`compute_actions` for one observation.

        ```python
        state = policy.get_initial_state()
        action, state, _ = policy.compute_single_action(observation, state, explore=False)
        ```
        """
        return self._predictor.single_action(
            obs, state, explore, action_mask, prev_action, prev_reward
        )

    def predict(
        self,
        observations: Tree,
        batch_size: int | None = None,
        verbose: object = 0,
        *,
        callbacks: object = None,
        action_mask: Tree = None,
        state: State | str | None = None,
        prev_reward: ArrayLike | None = None,
        outputs: Sequence[str] | None = None,
    ) -> Tree:
        """Greedy actions for a batch of observations, ready for `env.step`.

        With `state`, which a policy with memory requires, it returns `(actions, state)`. Start an
        episode from `state="initial"`.

        With `outputs`, a dict of those takes the actions' place: any of "actions",
        "probabilities", "action_logp", "q_values" and "value" that the algorithm has.
        """
        return self._predictor.predict(
            observations, action_mask, state, prev_reward, batch_size, callbacks, verbose, outputs
        )

    predict_on_batch = predict

    def compute_log_likelihoods(
        self,
        actions: Tree,
        obs_batch: Tree,
        state_batches: State | str | None = None,
        prev_action_batch: Tree = None,
        prev_reward_batch: ArrayLike | None = None,
        *,
        action_mask: Tree = None,
    ) -> np.ndarray:
        """The log-probabilities with which exploring takes these actions, as the env takes them.

        Like `action_logp`, a density is over a Box scaled to ±1. A forbidden action has -inf.
        """
        return self._predictor.log_likelihoods(
            actions, obs_batch, state_batches, action_mask, prev_action_batch, prev_reward_batch
        )

    def __call__(
        self, observations: Tree, training: object = None, *, action_mask: tf.Tensor | None = None
    ) -> Tree:
        """Greedy actions as tensors, for a policy without memory."""
        return self._predictor.greedy_tensors(observations, action_mask)

    def export(
        self,
        filepath: PathLike,
        format: str = "tf_saved_model",
        verbose: object = None,
        *,
        outputs: Sequence[str] | None = None,
    ) -> None:
        """Writes the policy from raw observations to env-ready actions.

        Args:
            filepath: a folder for a SavedModel, or else a file.
            format: "tf_saved_model", "litert" or "onnx".
            outputs: as in `predict`. Critics are left out unless a value is among them.
        """
        export_policy(self, filepath, format, outputs)

    @classmethod
    def from_config(cls, config: Json, custom_objects: Json | None = None) -> Self:
        return PolicyPersistence.from_config(cls, config, custom_objects)

    def get_build_config(self) -> dict[str, object] | None:
        return self.persistence.get_spaces()

    def build_from_config(self, config: Json | None) -> None:
        self.persistence.set_spaces(config)

    def get_compile_config(self) -> dict[str, object]:
        return self.persistence.get_compile_config()

    def compile_from_config(self, config: Json) -> None:
        self.persistence.compile_from_config(config)

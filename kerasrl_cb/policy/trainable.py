"""What a `Policy` and a `MultiAgentPolicy` share: `fit`, `evaluate`, and safe saving."""

import contextlib
import dataclasses
import json
import zipfile
from collections.abc import Callable, Iterator, Mapping, MutableMapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, cast

import keras
import numpy as np

from kerasrl_cb.compute.private_keras import draw_in_place_of
from kerasrl_cb.data.offline import is_recorded_data
from kerasrl_cb.policy.summary import diagram, summary_lines
from kerasrl_cb.training.algorithm import Algorithm
from kerasrl_cb.training.settings import RunSettings
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.archive import FORMAT_VERSION, Json, check_format_version
from kerasrl_cb.utils.config import Config
from kerasrl_cb.utils.files import PathLike, replacing
from kerasrl_cb.utils.run_state import RunState

if TYPE_CHECKING:
    from kerasrl_cb.policy.multi_agent_persistence import TeamPersistence
    from kerasrl_cb.policy.persistence import PolicyPersistence
    from kerasrl_cb.policy.policy import Policy
    from kerasrl_cb.policy.rosters import LoneRoster, TeamRoster

_STATE_KEY = "kerasrl_cb_state"


class _Weights(list[np.ndarray]):
    """Weights that remember, for each policy, the settings behind their coefficients."""

    coefficient_settings: Sequence[Json] = ()

    def __reduce__(self) -> tuple[type, tuple[list[np.ndarray]]]:
        return list, (list(self),)


class Trainable(keras.Model):
    """A model that a run can train."""

    config: Config
    roster: "LoneRoster | TeamRoster"
    persistence: "PolicyPersistence | TeamPersistence"

    def __init__(self, seed: int | None, **keras_arguments: object) -> None:
        if keras.backend.backend() != "tensorflow":
            raise RuntimeError(
                "kerasrl_cb needs Keras's TensorFlow backend. Set KERAS_BACKEND=tensorflow."
            )
        super().__init__(**keras_arguments)
        self.run_state = RunState(seed)
        self.stop_training = False

    @property
    def timestep(self) -> int:
        """Env steps over the policy's lifetime."""
        return self.run_state.clocks.timestep

    def fit(
        self,
        env: object,
        actions: object = None,
        *,
        epochs: int | None = None,
        max_steps: int | None = None,
        steps_per_epoch: int | None = None,
        callbacks: object = None,
        num_envs: int | None = None,
        env_config: Mapping[str, object] | None = None,
        validation_episodes: int = 0,
        validation_env: object = None,
        validation_data: object = None,
        validation_freq: int | Sequence[int] = 1,
        validation_seed: int | None = None,
        validation_explore: bool = False,
        initial_epoch: int = 0,
        num_workers: int = 0,
        worker_timeout_s: float = RunSettings.worker_timeout_s,
        restart_failed_envs: bool = False,
        no_done_at_end: bool = False,
        verbose: int | str = "auto",
        **unknown: object,
    ) -> keras.callbacks.History:
        """Trains in an env or on recorded data. Calling it again goes on where it stopped.

        ```python
        history = rl.PPO(seed=0).fit("CartPole-v1", epochs=10, validation_episodes=10)
        ```

        Args:
            env: a Gymnasium id, `Env` or `VectorEnv`; a PettingZoo or RLlib-style env; or a class
                or function that makes one. Or recorded data: a dataset, a dict of columns, a pair
                `(observations, actions)`, a recorder's folder as a `Path`, or a Minari dataset.
            actions: for cloning, with the observations as `env`.
            epochs: the number of the last epoch, as in Keras; 1 unless there is `max_steps`.
            max_steps: ends the run when `timestep` reaches this, at most one step of all envs late.
            steps_per_epoch: env steps, rounded up to whole rounds; 10,000 by default. On recorded
                data it counts rows, and the default is one pass.
            callbacks: Keras and RLlib-style callbacks, in any mix.
            num_envs: copies of the env per worker; by default the algorithm's choice.
            env_config: keywords for the id or function, or the contents of its `EnvContext`.
            validation_episodes: greedy episodes to play after an epoch, in separate envs.
            validation_env: where to play them; by default, copies of `env`.
            validation_data: recorded data to evaluate on after an epoch.
            validation_freq: validate every so many epochs, or after those in a list.
            validation_seed: plays the same episodes at each validation, as `evaluate`'s `seed`.
            validation_explore: validates with sampled actions.
            initial_epoch: the number of epochs already done.
            num_workers: Ray actors that sample; 0 stays in this process.
            worker_timeout_s: how long a worker may take over a task before it is replaced.
            restart_failed_envs: make an env again when it raises, and go on.
            no_done_at_end: count agents left unmarked at an episode's end as truncated.
            verbose: 0 for silence, 1 for a progress bar, 2 for a line per epoch.
        """
        epochs = 1 if epochs is None and max_steps is None else epochs
        given = locals()
        settings = {field.name: given[field.name] for field in dataclasses.fields(RunSettings)}
        if env is None:
            raise TypeError("`fit` needs an env or recorded data. Received: None")
        source = _with_actions(env, actions)
        # `Algorithm` refuses an unknown keyword, and suggests the nearest.
        with Algorithm(self, source, callbacks=callbacks, **settings, **unknown) as algorithm:
            algorithm.begin()
            while not algorithm.is_finished and not self.stop_training:
                algorithm.run_epoch(with_aliases="on_train_result" in algorithm.hooks)
        return algorithm.history

    def evaluate(
        self,
        env: object,
        actions: object = None,
        *,
        num_episodes: int = 10,
        explore: bool = False,
        seed: int | None = None,
        per_episode: bool = False,
        callbacks: object = None,
        return_dict: bool = True,
        **settings: object,
    ) -> Any:
        """Plays whole episodes, divided evenly among the envs, or scores recorded data.

        Nothing that training depends on changes. `settings` are `fit`'s: `num_envs`,
        `env_config`, `num_workers` and so on.

        Args:
            seed: resets episode i with `seed + i`, however many envs or workers there are, so that
                two policies meet the same episodes. It also fixes the draws of `explore=True`.
            per_episode: adds the lists `episode_returns` and `episode_lengths`; with a `seed`, in
                the order of the episodes.

        Returns:
            Flat floats. From an env: `episode_return_mean`, `_std`, `_min` and `_max`,
            `episode_len_mean`, any `success_rate`, and custom metrics. From data: `loss` and, if it
            has `action_logp`, the estimates `importance_sampling` and
            `weighted_importance_sampling`, with their `effective_sample_size`. With
            `return_dict=False`, the values alone, in a list.
        """
        source = _with_actions(env, actions)
        per_episode = arguments.boolean("per_episode", per_episode)
        if is_recorded_data(source):
            if per_episode or seed is not None:
                raise ValueError("`seed` and `per_episode` are for an env, not for recorded data.")
            settings["validation_data"] = source
        else:
            count = arguments.positive_count("num_episodes", num_episodes)
            settings |= {"validation_env": source, "validation_episodes": count}
            settings["validation_seed"] = arguments.optional(arguments.count)("seed", seed)
        settings["validation_explore"] = arguments.boolean("explore", explore)
        with Algorithm(self, None, callbacks=callbacks, **settings) as algorithm:
            logs = algorithm.evaluation_logs(per_episode)
        return logs if return_dict else list(logs.values())

    def summary(
        self,
        line_length: object = None,
        positions: object = None,
        print_fn: Callable[[str], object] | None = None,
        *_: object,
        **keras_options: object,
    ) -> None:
        """Prints each network's layers and shapes, and which weights act or only train.

        `keras.utils.plot_model(policy, show_shapes=True)` draws the same.
        """
        self._require_built()
        for prefix, policy in _by_prefix(self).items():
            for line in summary_lines(policy, prefix + type(policy).__name__):
                (print_fn or print)(line)

    def save(self, filepath: PathLike, overwrite: bool = True, **options: object) -> None:
        """Writes a `.keras` file. If that fails or is killed, an earlier file stays as it was."""
        if Path(filepath).suffix != ".keras":
            raise ValueError(
                f"`save` writes a `.keras` file, but got {str(filepath)!r}. For a SavedModel use "
                "`export`, and for weights alone `save_weights`."
            )
        self._write(super().save, filepath, overwrite, options)

    def save_weights(self, filepath: PathLike, overwrite: bool = True, **options: object) -> None:
        """Writes a `.weights.h5` file, with the optimizer's state and the counters."""
        self._write(super().save_weights, filepath, overwrite, options)

    @staticmethod
    def _write(
        write: Callable[..., None], filepath: PathLike, overwrite: bool, options: dict[str, object]
    ) -> None:
        # Keras uploads a remote file in one piece; shards and folders are not one file.
        if (
            "://" in str(filepath)
            or options.get("max_shard_size")
            or options.get("zipped") is False
        ):
            write(filepath, overwrite=overwrite, **options)
            return
        if not overwrite and Path(filepath).exists():
            raise FileExistsError(f"{filepath} exists. Pass overwrite=True to replace it.")
        with replacing(filepath) as draft:
            write(str(draft), **options)

    def load_weights(
        self, filepath: PathLike, skip_mismatch: bool = False, **options: object
    ) -> None:
        """Loads weights, optimizer state and counters. If that fails, nothing changes.

        The policy keeps its own settings. A rate or KL weight that has adapted comes back only
        if the file was written under the same setting.
        """
        self._require_built()
        before = self.get_state()
        try:
            with self._loading():
                super().load_weights(str(filepath), skip_mismatch=skip_mismatch, **options)
        except BaseException as error:
            self.set_state(before)
            if not isinstance(error, ValueError | zipfile.BadZipFile):
                raise
            raise ValueError(
                f"{filepath} is truncated, or does not match this policy's settings and encoder. "
                f"The policy is as it was. The cause: {error}"
            ) from error

    def get_weights(self) -> list[np.ndarray]:
        weights = _Weights(super().get_weights())
        policies = self.roster.policies.values()
        weights.coefficient_settings = [p.learner.coefficients.settings() for p in policies]
        return weights

    def set_weights(self, weights: Sequence[np.ndarray]) -> None:
        with self._loading(getattr(weights, "coefficient_settings", ())):
            super().set_weights(weights)

    @contextlib.contextmanager
    def _loading(self, coefficient_settings: Sequence[Json] = ()) -> Iterator[None]:
        known = iter(coefficient_settings)
        with contextlib.ExitStack() as stack:
            for policy in self.roster.policies.values():
                stack.enter_context(policy.persistence.loading(next(known, None)))
            yield

    def _require_built(self) -> None:
        if not self.built:
            next(iter(self.roster.policies.values())).builder.require_built()

    def get_config(self) -> dict[str, object]:
        return self.persistence.get_config()

    def save_own_variables(self, store: MutableMapping[str, np.ndarray]) -> None:
        super().save_own_variables(store)
        state = {"format_version": FORMAT_VERSION, **self.run_state.get_state()}
        state |= self.persistence.get_facts()
        for name in [name for name, value in state.items() if isinstance(value, np.ndarray)]:
            store[f"{_STATE_KEY}_{name}"] = cast(np.ndarray, state.pop(name))
        store[_STATE_KEY] = np.frombuffer(json.dumps(state).encode(), np.uint8)

    def load_own_variables(self, store: Mapping[str, np.ndarray]) -> None:
        names = list(store.keys())
        if _STATE_KEY not in names:
            raise ValueError("These weights were not saved by a kerasrl_cb policy of this kind.")
        state = json.loads(np.asarray(store[_STATE_KEY]).tobytes())
        check_format_version(state["format_version"], "The file")
        ours = [name for name in names if name.startswith(_STATE_KEY)]
        state |= {n.removeprefix(f"{_STATE_KEY}_"): store[n] for n in ours if n != _STATE_KEY}
        self.persistence.check_facts(state)
        super().load_own_variables({name: store[name] for name in names if name not in ours})
        self.run_state.set_state(state)
        self.persistence.take_facts(state)

    def get_state(self) -> dict[str, Any]:
        """Weights, optimizer state, counters and random streams, as arrays and plain values."""
        return self.persistence.get_state()

    def set_state(self, state: Json) -> None:
        """Takes up what `get_state` gave, as `load_weights` does. A misfit changes nothing."""
        self.persistence.stage_state(state)()


def _by_prefix(model: Trainable) -> "dict[str, Policy]":
    roster = model.roster
    return {f"{key}: " * roster.maps_agents: policy for key, policy in roster.policies.items()}


draw_in_place_of(Trainable, lambda model: diagram(_by_prefix(model)))


def _with_actions(env: object, actions: object) -> object:
    if actions is None:
        return env
    if isinstance(env, str) or callable(env) or hasattr(env, "step"):
        raise TypeError("After an env, all arguments are keywords, such as `epochs=10`.")
    return env, actions

"""`Algorithm`: the one training loop, which `fit` also runs."""

import contextlib
import math
import time
from collections.abc import Iterator
from pathlib import Path
from typing import Self

import keras

from kerasrl_cb.callbacks.binding import Hooks, flatten_callbacks
from kerasrl_cb.callbacks.checkpoint import (
    in_firing_order,
)
from kerasrl_cb.callbacks.hooks import HOOK_ARGUMENTS
from kerasrl_cb.callbacks.keras_bridge import KerasHooks, release_resources
from kerasrl_cb.callbacks.metrics_logger import MetricsLogger
from kerasrl_cb.callbacks.progress import Progress
from kerasrl_cb.callbacks.tensorboard import write_episode_summaries
from kerasrl_cb.compute import private_keras
from kerasrl_cb.data.offline import is_recorded_data
from kerasrl_cb.envs.opening import is_instance
from kerasrl_cb.learning.coefficients import RATE
from kerasrl_cb.remote.ahead import AheadWorkerSet
from kerasrl_cb.remote.thread import ThreadWorkerSet
from kerasrl_cb.remote.workers import RayWorkerSet
from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.sampling.worker_set import WorkerSet
from kerasrl_cb.training import results
from kerasrl_cb.training.algorithm_aliases import AlgorithmAliases
from kerasrl_cb.training.checkpoints import Checkpoints
from kerasrl_cb.training.goals import GoalSupply
from kerasrl_cb.training.offline import DataRounds
from kerasrl_cb.training.protocols import TrainedModel
from kerasrl_cb.training.result_aliases import add_aliases, hiding
from kerasrl_cb.training.rounds import EnvRounds, Rounds, may_sample_ahead
from kerasrl_cb.training.settings import DEFAULT_STEPS_PER_EPOCH, RunSettings
from kerasrl_cb.training.validation import Validation
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike


class Algorithm(AlgorithmAliases):
    """Trains a policy one epoch at a time, as RLlib does. It takes the arguments of `Policy.fit`.

    ```python
    with rl.Algorithm(rl.PPO(), "CartPole-v1") as algorithm:
        while not algorithm.train()["episode_reward_mean"] > 400:
            pass
    ```

    An error, Ctrl-C included, stops the algorithm and closes what it opened. The policy stays
    usable.
    """

    def __init__(
        self, policy: TrainedModel, env: object, *, callbacks: object = None, **settings: object
    ) -> None:
        self.model = policy
        self.settings = RunSettings.from_keywords(settings)
        self.trains = env is not None
        self.epoch = self.settings.initial_epoch
        self.metrics = MetricsLogger()
        given = flatten_callbacks(callbacks)
        histories = (c for c in given if isinstance(c, keras.callbacks.History))
        self.history = next(histories, keras.callbacks.History())
        self.callbacks = in_firing_order(given, self.history)
        self.hooks = Hooks(self.callbacks)
        self._params: dict[str, object] = {
            "epochs": self.settings.epochs or 0,
            "verbose": self.settings.verbose,
            "steps": 1,
        }
        self._has_begun = self._is_stopped = False
        self.resources = contextlib.ExitStack()
        with self._closing_on_error():
            self.resources.callback(release_resources, self.callbacks)
            self._open(env)
            self.checkpoints = Checkpoints(self)
            for policy_id, member in list(policy.roster.policies.items()):
                self.fire("on_create_policy", policy_id=policy_id, policy=member)
            self.fire("on_algorithm_init")

    def _open(self, env: object) -> None:
        model, settings = self.model, self.settings
        data, env = (env, None) if is_recorded_data(env) else (None, env)
        if data is not None and settings.max_steps is not None:
            raise ValueError("`max_steps` counts env steps. On recorded data, pass `epochs`.")
        model.roster.check_complete()
        for policy in model.roster.policies.values():
            policy.learner.refresh()
        trained = model.roster.trained().values()
        self.keras_hooks = KerasHooks(self.callbacks, model, self._params)
        if self.trains and any(p.learner.coefficients.is_scheduled(RATE) for p in trained):
            self.keras_hooks.check_rate_is_free()
        num_envs = max(p.default_num_envs for p in trained or model.roster.policies.values())
        steps = settings.steps_per_epoch or DEFAULT_STEPS_PER_EPOCH
        in_force = {
            "env": env,
            "num_envs": settings.num_envs
            or getattr(env, "num_envs", 1 if is_instance(env) else num_envs),
        }
        self.config = RunConfig(model, vars(settings) | in_force)
        shows_batches = "on_sample_end" in self.hooks or "on_learn_on_batch" in self.hooks
        options = settings.worker_options(env, num_envs, shows_batches)
        workers = (model, options, self.callbacks, self.config, self.metrics.store)
        runs_ahead = env is not None and may_sample_ahead(model)
        if settings.num_workers:
            kind = AheadWorkerSet if runs_ahead else RayWorkerSet
            self.workers: WorkerSet = kind(*workers, settings.worker_timeout_s, self._on_recreated)
        else:
            self.workers = (ThreadWorkerSet if runs_ahead else WorkerSet)(*workers)
        self.resources.callback(self.workers.stop)

        shared = (model, self.hooks, self.metrics)
        self._rounds: Rounds
        if data is not None:
            self._rounds = DataRounds(*shared, data, settings.steps_per_epoch)
        else:
            goals = GoalSupply(model, self.env_runner, self.resources)
            self._rounds = EnvRounds(*shared, self.workers, goals, steps, settings.max_steps)
            self.config["steps_per_epoch"] = steps
            if self.trains:
                goals.refresh()
        self._validation = Validation(self, env)
        self.config["validation_episodes"] = self._validation.num_episodes
        self._params["validates"] = self._validation.is_configured
        has_bar = any(isinstance(c, keras.callbacks.ProgbarLogger) for c in self.callbacks)
        self._progress = Progress(
            0 if has_bar else settings.verbose, lambda: bool(self.metrics.store.new_episodes)
        )
        self.resources.callback(self._progress.close)
        if self.trains:
            steps = self._rounds.steps_per_epoch or 0
            self._params["steps"] = -(-steps // self._rounds.steps_per_round) or None
            self._params["epochs"] = self._last_epoch() or 0
            self.keras_hooks.set_params(self._params)

    def _last_epoch(self) -> int | None:
        """As far as it can be foreseen: with `max_steps`, rounds may be uneven."""
        rounds, epochs = self._rounds, self.settings.epochs
        if self.settings.max_steps is None:
            return epochs
        steps = (
            math.ceil((rounds.steps_per_epoch or 1) / rounds.steps_per_round)
            * rounds.steps_per_round
        )
        last = self.epoch + math.ceil(max(rounds.steps_left, 0) / steps)
        return last if epochs is None else min(last, epochs)

    @property
    def is_finished(self) -> bool:
        """Whether the run has reached its `epochs` or its `max_steps`."""
        epochs = self.settings.epochs
        return self._rounds.steps_left <= 0 or (epochs is not None and self.epoch >= epochs)

    @contextlib.contextmanager
    def _closing_on_error(self) -> Iterator[None]:
        if self._is_stopped:
            raise RuntimeError("This Algorithm has stopped. Make a new one with the same policy.")
        try:
            yield
        except BaseException:
            self._abort()
            raise

    def _abort(self) -> None:
        if not self._is_stopped:
            self._is_stopped = True
            with self.resources:
                if hasattr(self, "keras_hooks"):
                    self.keras_hooks.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._abort() if error_type else self.stop()

    def fire(self, name: str, **given: object) -> None:
        given |= {"algorithm": self, "trainer": self, "metrics_logger": self.metrics}
        self.hooks.fire(name, {key: given[key] for key in HOOK_ARGUMENTS[name]})

    def _on_recreated(self, indices: list[int], task: str) -> None:
        if task == "offline":
            groups = {
                "offline_eval_runner_group": self.workers,
                "offline_eval_runner_indices": indices,
            }
            self.fire("on_offline_eval_runners_recreated", **groups)
            return
        kind = {"is_evaluation": task == "evaluation"}
        self.fire("on_workers_recreated", worker_set=self.workers, worker_ids=indices, **kind)
        self.fire(
            "on_env_runners_recreated",
            env_runner_group=self.workers,
            env_runner_indices=indices,
            **kind,
        )

    def begin(self) -> None:
        """Fires `on_train_begin`, where callbacks may resume a run. The first `train` calls it."""
        if self._has_begun:
            return
        with self._closing_on_error():
            self._has_begun = True
            self.model.stop_training = False
            self.model.history = self.history
            self.keras_hooks.fire("on_train_begin", {})
            if (epoch := private_keras.take_restored_epoch(self.model)) is not None:
                self.go_on_from(epoch)
            for policy in self.model.roster.trained().values():
                policy.learner.coefficients.follow_schedules(always=True)
            self._logs: results.Logs = {}

    def train(self) -> results.Result:
        """Runs one epoch, with validation if it is due, and returns the result dict."""
        return self.run_epoch(with_aliases=True)

    def run_epoch(self, *, with_aliases: bool) -> results.Result:
        self.begin()
        if self._rounds.steps_left <= 0:
            raise RuntimeError("The policy has reached `max_steps`. Loop until `is_finished`.")
        with self._closing_on_error():
            epoch, started = self.epoch, time.perf_counter()
            self.model.stop_training = False
            self.keras_hooks.fire("on_epoch_begin", epoch, {})
            steps = self._run_rounds()
            result = self._result(steps, time.perf_counter() - started)
            validation_logs: results.Logs = {}
            if self._validation.is_configured and self.settings.validates_after(epoch + 1):
                result["evaluation"], validation_logs = self._validation.run()
            self.epoch += 1
            self._logs = self._report(result, validation_logs, steps if with_aliases else None)
            self._progress.end_epoch(steps, self._logs)
            for callback in self.callbacks:
                if isinstance(callback, keras.callbacks.TensorBoard):
                    write_episode_summaries(callback, result, epoch)
            self.keras_hooks.fire("on_epoch_end", epoch, self._logs)
            self.metrics.store.end_epoch()
        return result

    def _run_rounds(self) -> int:
        rounds, keras_hooks = self._rounds, self.keras_hooks
        rounds.begin_epoch()
        planned = rounds.steps_per_epoch and int(min(rounds.steps_per_epoch, rounds.steps_left))
        self._progress.begin_epoch(self.epoch, self._last_epoch(), planned)
        steps = number = 0
        while not rounds.is_epoch_over(steps) and not self.model.stop_training:
            keras_hooks.fire("on_train_batch_begin", number, {})
            steps += rounds.run()
            if "on_train_batch_end" in keras_hooks:
                keras_hooks.fire("on_train_batch_end", number, self._round_logs())
            self._progress.update(steps, self._round_logs)
            number += 1
        rounds.end_epoch()
        return steps

    def _round_logs(self) -> results.Logs:
        logs = results.learner_logs(self._rounds.latest_stats, self.model.roster.maps_agents)
        return (
            logs
            | self._rounds.recent_figures()
            | {"timesteps_total": float(self.model.run_state.clocks.timestep)}
        )

    def _result(self, steps: int, seconds: float) -> results.Result:
        store, clocks = self.metrics.store, self.model.run_state.clocks
        clocks.iterations = max(clocks.iterations, self.epoch) + 1
        clocks.episodes += len(store.new_episodes)
        clocks.seconds += seconds
        return self._rounds.epoch_figures() | {
            "training_iteration": clocks.iterations,
            "timesteps_total": clocks.timestep,
            "agent_timesteps_total": clocks.agent_steps,
            "episodes_total": clocks.episodes,
            "steps_per_second": steps / seconds,
            "time_this_iter_s": seconds,
            "time_total_s": clocks.seconds,
            "timers": dict(self._rounds.seconds),
            "num_healthy_workers": self.workers.num_healthy_workers(),
            "info": {"learner": self._rounds.learner_results()},
        }

    def _report(
        self, result: results.Result, validation_logs: results.Logs, steps: int | None
    ) -> results.Logs:
        """Fires `on_train_result`, and makes the logs from the result as the hooks left it.

        Given the epoch's `steps`, the result also gets RLlib's further keys.
        """
        unedited = dict(result.get("env_runners", {}))
        evaluation = result.get("evaluation", {})
        prefixed = self.model.roster.maps_agents
        unedited_evaluation = {k: v for k, v in validation_logs.items() if k in evaluation}
        added = [] if steps is None else add_aliases(result, steps, self.config)
        with self.metrics.store.copying_into(result):
            self.fire("on_train_result", result=result)
        with hiding(added):
            if validation_logs:
                validation_logs |= results.logs_of(
                    result.get("evaluation", {}), unedited_evaluation, prefixed
                )
            logs = results.logs_of(result, unedited, prefixed)
        return logs | {f"val_{name}": value for name, value in validation_logs.items()}

    def evaluate(
        self, num_episodes: int | None = None, explore: bool | None = None
    ) -> results.Result:
        """Validates now. The result has RLlib's nested keys and Keras's flat ones."""
        num_episodes = arguments.optional(arguments.positive_count)("num_episodes", num_episodes)
        explore = arguments.optional(arguments.boolean)("explore", explore)
        with self._closing_on_error():
            figures, logs = self._validation.run(num_episodes, explore)
        add_aliases(figures)
        return figures | logs

    def evaluation_logs(self, per_episode: bool) -> results.Result:
        with self._closing_on_error():
            logs: results.Result = self._validation.run()[1]
        if per_episode:
            logs["episode_returns"] = [e.total_reward for e in self._validation.episodes]
            logs["episode_lengths"] = [e.length for e in self._validation.episodes]
        return logs

    def stop(self) -> None:
        """Fires `on_train_end`, and closes the envs, files and workers that this run opened."""
        if self._is_stopped:
            return
        with self._closing_on_error():
            if self._has_begun:
                self._leave_averages_in_model()
                self.keras_hooks.fire("on_train_end", self._logs)
        self._is_stopped = True
        self.resources.close()

    def _leave_averages_in_model(self) -> None:
        """As Keras does, for an optimizer with `use_ema`."""
        self.keras_hooks.swap_averages_out()
        for policy in self.model.roster.trained().values():
            if policy.built and int(policy.optimizer.iterations.numpy()):
                policy.learner.refresh()
                policy.optimizer.finalize_variable_values(policy.trainable_variables)

    def save(self, directory: PathLike, keep: int | None = 1) -> str:
        """Writes a checkpoint of the whole run, and keeps the folder's latest `keep`."""
        keep = arguments.optional(arguments.positive_count)("keep", keep)
        return str(self.checkpoints.save(Path(directory), keep))

    def restore(self, directory: PathLike) -> None:
        """Takes up a folder's latest checkpoint, or the given file. Episodes start afresh.

        Settings that the policy was not given come from the checkpoint. Given ones must match it.
        """
        self.checkpoints.restore(Path(directory))

    def go_on_from(self, epoch: int) -> None:
        self.epoch, self._params["resumed"] = epoch, True
        self.workers.start_afresh()

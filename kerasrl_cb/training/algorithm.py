"""`Algorithm`: the one training loop, which `fit` also runs."""

import contextlib
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any, Self

import keras

from kerasrl_cb.callbacks.binding import Hooks, flatten_callbacks
from kerasrl_cb.callbacks.checkpoint import (
    get_callback_states,
    in_firing_order,
    set_callback_states,
)
from kerasrl_cb.callbacks.hooks import HOOK_ARGUMENTS
from kerasrl_cb.callbacks.keras_bridge import KerasHooks, release_resources
from kerasrl_cb.callbacks.metrics import MetricsLogger
from kerasrl_cb.callbacks.progress import Progress
from kerasrl_cb.callbacks.tensorboard import write_episode_summaries
from kerasrl_cb.compute import private_keras
from kerasrl_cb.data.offline import is_recorded_data
from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.remote.workers import RayWorkerSet
from kerasrl_cb.sampling.worker import find_policy
from kerasrl_cb.sampling.worker_set import WorkerSet
from kerasrl_cb.training import checkpoints, results
from kerasrl_cb.training.offline import DataRounds
from kerasrl_cb.training.rounds import EnvRounds, Rounds
from kerasrl_cb.training.settings import DEFAULT_STEPS_PER_EPOCH, RunSettings
from kerasrl_cb.training.validation import Validation
from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike


class Algorithm:
    """Trains a policy one epoch at a time, as RLlib does. It takes the arguments of `Policy.fit`.

    ```python
    with rl.Algorithm(rl.PPO(), "CartPole-v1") as algorithm:
        while not algorithm.train()["episode_reward_mean"] > 400:
            pass
    ```

    An error, Ctrl-C included, stops the algorithm and closes what it opened. The policy stays
    usable.
    """

    def __init__(self, policy: Any, env: Any, *, callbacks: Any = None, **settings: Any) -> None:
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
        self._params = {
            "epochs": self.settings.epochs or 0,
            "verbose": self.settings.verbose,
            "steps": 1,
        }
        self._has_begun = self._is_stopped = False
        self._resources = contextlib.ExitStack()
        with self._closing_on_error():
            self._resources.callback(release_resources, self.callbacks)
            self._open(env)
            for policy_id, member in list(policy.policy_map.items()):
                self.fire("on_create_policy", policy_id=policy_id, policy=member)
            self.fire("on_algorithm_init")

    def _open(self, env: Any) -> None:
        model, settings = self.model, self.settings
        data, env = (env, None) if is_recorded_data(env) else (None, env)
        model.prepare_run(samples=env is not None)
        self.config = {**model.config, **vars(settings), "env": env}
        self.keras_hooks = KerasHooks(self.callbacks, model, self._params)
        if self.trains:
            self.keras_hooks.check_rate_is_free(model.policies_with_lr_schedule())
        shows_batches = "on_sample_end" in self.hooks or "on_learn_on_batch" in self.hooks
        options = settings.worker_options(env, model.default_num_envs, shows_batches)
        workers = (model, options, self.callbacks, self.config, self.metrics.store)
        if settings.num_workers:
            self.workers: WorkerSet = RayWorkerSet(
                *workers, settings.worker_timeout_s, self._on_recreated
            )
        else:
            self.workers = WorkerSet(*workers)
        self._resources.callback(self.workers.stop)
        self.env_runner_group = self.workers

        shared = (model, self.hooks, self.metrics)
        self._rounds: Rounds
        if data is not None:
            self._rounds = DataRounds(*shared, data, settings.steps_per_epoch)
        else:
            steps = settings.steps_per_epoch or DEFAULT_STEPS_PER_EPOCH
            self._rounds = EnvRounds(*shared, self.workers, steps)
        self._validation = Validation(self, env)
        self._params["validates"] = self._validation.is_configured
        has_bar = any(isinstance(c, keras.callbacks.ProgbarLogger) for c in self.callbacks)
        self._progress = Progress(0 if has_bar else settings.verbose, settings.epochs)
        self._resources.callback(self._progress.close)
        if self.trains:
            steps = self._rounds.steps_per_epoch or 0
            self._params["steps"] = -(-steps // self._rounds.steps_per_round) or None
            self.keras_hooks.set_params(self._params)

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
            with self._resources:
                if hasattr(self, "keras_hooks"):
                    self.keras_hooks.abort()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, error_type: Any, *_: Any) -> None:
        self._abort() if error_type else self.stop()

    def fire(self, name: str, **given: Any) -> None:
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

    @property
    def iteration(self) -> int:
        """Epochs that the policy has finished, in this run and earlier ones."""
        return self.model.counters["iterations"]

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
                self.epoch, self._params["resumed"] = epoch, True
                self.workers.start_afresh()
            self.model.update_schedules()
            self._logs: results.Logs = {}

    def train(self) -> dict[str, Any]:
        """Runs one epoch, with validation if it is due, and returns the result dict."""
        self.begin()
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
            self._logs = self._report(result, validation_logs)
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
        self._progress.begin_epoch(self.epoch, rounds.steps_per_epoch)
        steps = number = 0
        while not rounds.is_epoch_over(steps) and not self.model.stop_training:
            keras_hooks.fire("on_train_batch_begin", number, {})
            steps += rounds.run()
            if "on_train_batch_end" in keras_hooks:
                keras_hooks.fire("on_train_batch_end", number, self._round_logs())
            self._progress.update(steps, self._round_logs)
            number += 1
        return steps

    def _round_logs(self) -> results.Logs:
        logs = results.learner_logs(self._rounds.latest_stats, self.model.maps_agents)
        return (
            logs | self._rounds.recent_figures() | {"timesteps_total": float(self.model.timestep)}
        )

    def _result(self, steps: int, seconds: float) -> dict[str, Any]:
        store, counters = self.metrics.store, self.model.counters
        counters["iterations"] = max(counters["iterations"], self.epoch) + 1
        counters["episodes"] += len(store.new_episodes)
        counters["seconds"] += seconds
        return self._rounds.epoch_figures() | {
            "training_iteration": counters["iterations"],
            "timesteps_total": self.model.timestep,
            "agent_timesteps_total": counters["agent_steps"],
            "episodes_total": counters["episodes"],
            "steps_per_second": steps / seconds,
            "time_this_iter_s": seconds,
            "time_total_s": counters["seconds"],
            "timers": dict(self._rounds.seconds),
            "num_healthy_workers": self.workers.num_healthy_workers(),
            "info": {"learner": self._rounds.learner_results()},
        }

    def _report(self, result: dict[str, Any], validation_logs: results.Logs) -> results.Logs:
        """Fires `on_train_result`, and makes the logs from the result as the hooks left it."""
        unedited = dict(result.get("env_runners", {}))
        evaluation = result.get("evaluation", {})
        prefixed = self.model.maps_agents
        unedited_evaluation = {k: v for k, v in validation_logs.items() if k in evaluation}
        with self.metrics.store.copying_into(result):
            self.fire("on_train_result", result=result)
        if validation_logs:
            validation_logs |= results.logs_of(
                result.get("evaluation", {}), unedited_evaluation, prefixed
            )
        logs = results.logs_of(result, unedited, prefixed)
        return logs | {f"val_{name}": value for name, value in validation_logs.items()}

    def evaluate(self, num_episodes: int | None = None, explore: bool = False) -> dict[str, Any]:
        """Validates now. The result has RLlib's nested keys and Keras's flat ones."""
        num_episodes = arguments.optional(arguments.positive_count)("num_episodes", num_episodes)
        figures, logs = self._evaluate(num_episodes, explore)
        return figures | logs

    def evaluation_logs(self, explore: bool) -> results.Logs:
        return self._evaluate(None, explore)[1]

    def _evaluate(
        self, num_episodes: int | None, explore: bool
    ) -> tuple[dict[str, Any], results.Logs]:
        explore = arguments.boolean("explore", explore)
        with self._closing_on_error():
            return self._validation.run(num_episodes, explore)

    def stop(self) -> None:
        """Fires `on_train_end`, and closes the envs, files and workers that this run opened."""
        if self._is_stopped:
            return
        with self._closing_on_error():
            if self._has_begun:
                self.model.finish_run()
                self.keras_hooks.fire("on_train_end", self._logs)
        self._is_stopped = True
        self._resources.close()

    def save(self, directory: PathLike, keep: int | None = 1) -> str:
        """Writes a checkpoint of the whole run, and keeps the folder's latest `keep`."""
        state = {
            "epoch": self.epoch,
            "stopped": bool(getattr(self.model, "stop_training", False)),
            "model": self.model.get_run_state(),
            "metrics": self.metrics.store.get_state(),
            "callbacks": get_callback_states(self.callbacks),
        }
        keep = arguments.optional(arguments.positive_count)("keep", keep)
        return str(checkpoints.write_checkpoint(Path(directory), state, keep))

    @staticmethod
    def has_checkpoint(directory: PathLike) -> bool:
        return bool(checkpoints.checkpoint_files(Path(directory)))

    def restore(self, directory: PathLike) -> None:
        """Takes up a folder's latest checkpoint, or the given file. Episodes start afresh."""
        state = checkpoints.read_checkpoint(Path(directory))
        apply = self.model.stage_run_state(state["model"])
        # Keras's callbacks reset themselves in `on_train_begin`, so that must come first.
        self.begin()
        known = set(self.model.policy_map)
        apply()
        self.epoch, self._params["resumed"] = state["epoch"], True
        self.model.stop_training = state["stopped"]
        self.metrics.store.set_state(state["metrics"])
        set_callback_states(self.callbacks, state["callbacks"])
        self.workers.start_afresh()
        for policy_id, policy in list(self.model.policy_map.items()):
            if policy_id not in known:
                self.fire("on_create_policy", policy_id=policy_id, policy=policy)
        self.fire("on_checkpoint_loaded")

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> Any:
        return find_policy(self.model.policy_map, policy_id)

    def compute_single_action(
        self,
        observation: Any,
        state: Any = None,
        *,
        policy_id: str = DEFAULT_POLICY_ID,
        **options: Any,
    ) -> Any:
        """The action alone, as in RLlib; or given a `state`, `(action, state_out, extra)`."""
        full_fetch = options.pop("full_fetch", False)
        result = self.get_policy(policy_id).compute_single_action(observation, state, **options)
        return result if state or full_fetch else result[0]

    def add_policy(
        self,
        policy_id: str,
        policy_cls: Any = None,
        policy: Any = None,
        *,
        config: Mapping[str, Any] | None = None,
        policy_mapping_fn: Any = None,
        policies_to_train: Any = None,
    ) -> Any:
        """Adds a policy to a `MultiAgentPolicy` in mid-run, and returns it built."""
        if not self.model.maps_agents:
            raise TypeError("`add_policy` needs a `MultiAgentPolicy`, which can hold several.")
        added = self.model.add_policy(
            policy_id,
            policy_cls,
            policy,
            config=config,
            policy_mapping_fn=policy_mapping_fn,
            policies_to_train=policies_to_train,
        )
        self.fire("on_create_policy", policy_id=policy_id, policy=added)
        return added

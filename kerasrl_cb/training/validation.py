"""Evaluation, in an env and on recorded data, with the hooks around it."""

from collections.abc import Callable
from dataclasses import replace
from typing import TYPE_CHECKING

from kerasrl_cb.callbacks.metrics import EpisodeSummary, MetricsStore
from kerasrl_cb.envs.opening import is_instance
from kerasrl_cb.sampling.options import Trial
from kerasrl_cb.training.estimates import evaluate_on_data
from kerasrl_cb.training.recorded_rows import lone_policy, open_data
from kerasrl_cb.training.result_aliases import add_aliases, hiding
from kerasrl_cb.training.results import Logs, Result, episode_figures, logs_of

if TYPE_CHECKING:
    from kerasrl_cb.training.algorithm import Algorithm

DEFAULT_EPISODES = 10
_MAX_ENVS = 8
_ALSO_ON_TOP = ("episode_return_mean", "episode_return_min", "episode_return_max")


class Validation:
    def __init__(self, algorithm: "Algorithm", training_env: object) -> None:
        self._algorithm, self._training_env = algorithm, training_env
        self._settings = settings = algorithm.settings
        self._has_envs = False
        self.episodes: list[EpisodeSummary] = []
        self.num_episodes = settings.validation_episodes
        if settings.validation_env is not None:
            self.num_episodes = self.num_episodes or DEFAULT_EPISODES
        data = settings.validation_data
        self._data = None if data is None else open_data(lone_policy(algorithm.model), data)
        self.is_configured = bool(self.num_episodes or self._data)
        if self.num_episodes:
            self._open_envs(self.num_episodes)

    def _open_envs(self, num_episodes: int) -> None:
        settings, env = self._settings, self._settings.validation_env
        if env is None and self._training_env is None:
            raise ValueError("There is no env to play episodes in. Pass `validation_env=`.")
        env = self._training_env if env is None else env
        options = settings.worker_options(env, min(num_episodes, _MAX_ENVS), shows_batches=False)
        if self._algorithm.trains:
            # Training's number of copies and its `env_config` need not suit an env made for this.
            options = replace(options, num_envs=None, is_training_env=env is self._training_env)
            if is_instance(env):
                options = replace(options, env_config={}, restart_failed_envs=False)
            elif settings.num_envs:
                options = replace(options, default_num_envs=min(num_episodes, settings.num_envs))
        self._algorithm.workers.prepare_evaluation(options)
        self._has_envs = True

    def run(
        self, num_episodes: int | None = None, explore: bool | None = None
    ) -> tuple[Result, Logs]:
        """The figures as RLlib nests them, and as Keras's flat logs."""
        figures: Result = {}
        logs: Logs = {}
        explore = self._settings.validation_explore if explore is None else explore
        count = num_episodes or self.num_episodes or (0 if self._data else DEFAULT_EPISODES)
        if count:
            figures, logs = self._with_hooks("evaluate", lambda: self._play(count, explore))
        if data := self._data:
            workers = self._algorithm.workers
            offline = self._with_hooks("evaluate_offline", lambda: evaluate_on_data(data, workers))
            figures, logs = figures | offline[0], logs | offline[1]
        return figures, logs

    def _play(self, num_episodes: int, explore: bool) -> Result:
        if not self._has_envs:
            self._open_envs(num_episodes)
        store = MetricsStore()
        trial = Trial(
            num_episodes, explore, self._settings.validation_seed, not self._algorithm.trains
        )
        self._algorithm.workers.evaluate(store, trial)
        self.episodes = store.new_episodes
        figures = episode_figures(store)
        return figures | {k: v for k, v in figures["env_runners"].items() if k in _ALSO_ON_TOP}

    def _with_hooks(self, name: str, measure: Callable[[], Result]) -> tuple[Result, Logs]:
        algorithm, keras_hooks = self._algorithm, self._algorithm.keras_hooks
        algorithm.fire(f"on_{name}_start")
        keras_hooks.fire("on_test_begin", {})
        keras_hooks.fire("on_test_batch_begin", 0, {})
        figures = measure()
        unedited, prefixed = (
            dict(figures.get("env_runners", {})),
            algorithm.model.roster.maps_agents,
        )
        keras_hooks.fire("on_test_batch_end", 0, logs_of(figures, unedited, prefixed))
        added = add_aliases(figures) if f"on_{name}_end" in algorithm.hooks else []
        algorithm.fire(f"on_{name}_end", evaluation_metrics=figures)
        with hiding(added):
            logs = logs_of(figures, unedited, prefixed)
            figures = {
                key: dict(own) if key == "env_runners" else own for key, own in figures.items()
            }
        keras_hooks.fire("on_test_end", logs)
        return figures, logs

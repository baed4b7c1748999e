"""`RolloutWorker`: a batch of envs, the policies that act in them, and the hooks that watch."""

import contextlib
from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from kerasrl_cb.callbacks.binding import Hooks
from kerasrl_cb.callbacks.hooks import WORKER_HOOKS
from kerasrl_cb.callbacks.metrics import MetricsStore
from kerasrl_cb.callbacks.metrics_logger import MetricsLogger
from kerasrl_cb.data.multi_agent_batch import MultiAgentBatch, policy_batches_of
from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.envs.base import BaseEnv, Env, EnvContext, SeveralAgents
from kerasrl_cb.envs.copying import follow_statistics
from kerasrl_cb.envs.multi_agent import DictEnvs
from kerasrl_cb.envs.opening import is_instance, open_envs
from kerasrl_cb.envs.single_agent import SingleAgentEnvs
from kerasrl_cb.envs.tensor_batch import TensorEnvs
from kerasrl_cb.sampling.agents import AgentSampler
from kerasrl_cb.sampling.edits import RewardWatch
from kerasrl_cb.sampling.lockstep import LockstepSampler
from kerasrl_cb.sampling.options import RoundShape, Trial, WorkerOptions
from kerasrl_cb.sampling.protocols import PolicyHolder
from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.sampling.sampler import Sampler
from kerasrl_cb.sampling.tensor_sampler import TensorSampler
from kerasrl_cb.sampling.worker_aliases import WorkerAliases
from kerasrl_cb.utils.random import RandomStreams

_BATCH_HOOKS = ("on_postprocess_trajectory", "on_sample_end")
_FIRST_BUFFER_LENGTH = 64


def round_shape(model: PolicyHolder, num_workers: int) -> RoundShape:
    policies = (model.roster.trained() or model.roster.policies).values()
    return RoundShape(
        max(policy.learner.experience.fragment_length(num_workers) for policy in policies),
        any(policy.config["batch_mode"] == "complete_episodes" for policy in policies),
        max_lag=min(policy.learner.experience.max_lag for policy in policies),
    )


class RolloutWorker(WorkerAliases):
    """What hooks receive as `worker` and `env_runner`.

    Attributes:
        worker_index: 0 in the driver's process, and from 1 on Ray.
        in_evaluation: whether its episodes are for evaluation.
        explores: whether its actions are sampled, and not greedy.
    """

    def __init__(
        self,
        model: PolicyHolder,
        options: WorkerOptions,
        callbacks: Sequence[object],
        config: RunConfig,
        metrics: MetricsStore,
        streams: RandomStreams,
        worker_index: int = 0,
        recreated: bool = False,
        beside: "RolloutWorker | None" = None,
    ) -> None:
        """An evaluation worker is made `beside` the one that samples for training."""
        self._trainer = beside
        self._is_playing = False
        self.model, self.options = model, options
        self.config = self.policy_config = config.for_worker(options, worker_index)
        self.policy_map = model.roster.policies
        # Copies take their place while the policies learn in another thread.
        self.acting_policies = self.policy_map
        self.is_cancelled = False
        self.worker_index = worker_index
        self.in_evaluation = options.in_evaluation
        self.explores = True
        self.no_done_at_end = options.no_done_at_end
        self.shows_batches = options.shows_batches
        self.env_context = EnvContext(
            options.env_config, worker_index, 0, options.num_workers, recreated
        )
        self.metrics_store = metrics
        self.metrics_logger = MetricsLogger(metrics, ("env_runners",))
        self._streams = streams
        self.callbacks = list(callbacks)
        self.recorders = [c for c in callbacks if getattr(c, "records_evaluation", False)]
        names = [n for n in WORKER_HOOKS if not (self.in_evaluation and n in _BATCH_HOOKS)]
        self.hooks = Hooks(callbacks, names)
        self._sampler: Sampler | None = None
        self.base_env: BaseEnv | None = None
        if options.env is not None:
            self._open()

    def _open(self) -> None:
        options = self.options
        self.base_env = open_envs(
            options.env,
            options.num_envs,
            options.default_num_envs,
            self.env_context,
            int(self.stream("envs").integers(2**30)),
            maps_agents=self.model.roster.maps_agents,
            in_use=self._training_envs.outermost if self._training_envs else (),
        )
        if self._trainer and self.base_env.has_disturbed_training and self._trainer.has_sampled:
            self._trainer.forget_episodes()
        with contextlib.ExitStack() as on_error:
            on_error.callback(self.stop)
            self.restarts_failed_envs = options.restart_failed_envs
            if options.restart_failed_envs and self.base_env.make is None:
                raise ValueError(
                    "restart_failed_envs=True needs an id or a function that makes the env again, "
                    "not an env that is already made."
                )
            for index in range(len(self.base_env.envs)):
                self.announce_sub_environment(index)
            self._fire(
                "on_environment_created",
                env_runner=self,
                env=self.base_env,
                env_context=self.env_context,
            )
            for policy in self.policy_map.values():
                builder = policy.builder
                if builder.awaits_state or (builder.state_space and not self.in_evaluation):
                    builder.meet_state(self.base_env.state_space(), self.base_env.name)
            self.model.roster.adapt_to_agents(
                self.base_env.agent_spaces(), self.base_env.name, self
            )
            on_error.pop_all()
        self.episode_arguments = {
            "worker": self,
            "env_runner": self,
            "base_env": self.base_env,
            "env": self.base_env,
            "policies": self.policy_map,
            "rl_module": self.model,
            "metrics_logger": self.metrics_logger,
        }

    def _fire(self, name: str, **arguments: object) -> None:
        self.hooks.fire(name, {**arguments, "metrics_logger": self.metrics_logger})

    def announce_sub_environment(self, index: int) -> None:
        for env in self.base_env.envs[index : index + 1] if self.base_env else ():
            context = self.env_context.for_copy(index)
            self._fire(
                "on_sub_environment_created", worker=self, sub_environment=env, env_context=context
            )

    def stream(self, purpose: str) -> np.random.Generator:
        """Evaluation has streams of its own, so that it does not change what is learned."""
        return self._streams[f"evaluation {purpose}" if self.in_evaluation else purpose]

    def _new_sampler(self, num_timesteps: int) -> Sampler:
        if isinstance(self.base_env, TensorEnvs):
            return TensorSampler(self, self.base_env, num_timesteps)
        if isinstance(self.base_env, SingleAgentEnvs):
            return LockstepSampler(self, self.base_env, num_timesteps)
        if isinstance(self.base_env, DictEnvs):
            return AgentSampler(self, self.base_env, num_timesteps)
        raise RuntimeError("This worker has no env: the run samples elsewhere, or not at all.")

    def forget_episodes(self) -> None:
        """Episodes in progress are dropped, and the next sample starts new ones."""
        self._sampler = None
        if self.base_env is not None:
            self.base_env.reseed(int(self.stream("envs").integers(2**30)))

    def collect(self, shape: RoundShape) -> MultiAgentBatch:
        self._sampler = self._sampler or self._new_sampler(shape.length)
        try:
            with self._playing():
                samples = self._sampler.sample(shape)
        except SeveralAgents:
            self._reopen_for_agents(self._sampler.env)
            return self.collect(shape)
        return self._after_sampling(samples, self.hooks)

    def sample(self) -> SampleBatch | MultiAgentBatch:
        """One fragment from every env, postprocessed. It is not learned from."""
        self.shows_batches = True
        samples = self.collect(round_shape(self.model, self.options.num_workers))
        return MultiAgentBatch.wrap_as_needed(samples.policy_batches, samples.count)

    def _after_sampling(self, samples: MultiAgentBatch, hooks: Hooks) -> MultiAgentBatch:
        if "on_sample_end" not in hooks:
            return samples
        shown = MultiAgentBatch.wrap_as_needed(samples.policy_batches, samples.count)
        watches = [RewardWatch(self.policy_map[k], b) for k, b in policy_batches_of(shown).items()]

        def refresh() -> None:
            for watch in watches:
                watch.refresh()
            for batch in policy_batches_of(shown).values():
                batch.check_lengths()

        arguments = {"worker": self, "env_runner": self, "metrics_logger": self.metrics_logger}
        hooks.fire("on_sample_end", {**arguments, "samples": shown}, refresh)
        return MultiAgentBatch(policy_batches_of(shown), samples.count)

    def evaluate(self, metrics: MetricsStore, trial: Trial) -> None:
        """Plays whole, new episodes into `metrics`."""
        recorders = self.recorders if trial.records else []
        self.metrics_store = self.metrics_logger.store = metrics
        self.forget_episodes()
        sampler, self.explores = self._new_sampler(_FIRST_BUFFER_LENGTH), trial.explore
        keep = (lambda batch: self._after_sampling(batch, Hooks(recorders))) if recorders else None
        if self._training_envs and self.options.is_training_env:
            for env in sampler.env.outermost:
                follow_statistics(env, self._training_envs.outermost[0])
        # A vector env takes seeds only when all its copies reset together.
        at_once = trial.num_episodes if trial.seed is None else sampler.env.num_envs
        try:
            for start in range(0, trial.num_episodes, at_once):
                if start and not sampler.env.can_pause:
                    sampler = self._new_sampler(_FIRST_BUFFER_LENGTH)
                with self._playing():
                    sampler.evaluate(trial.part(start, start + at_once), keep)
        except SeveralAgents:
            self._reopen_for_agents(sampler.env)
            self.evaluate(metrics, trial)

    @contextlib.contextmanager
    def _playing(self) -> Iterator[None]:
        self._is_playing = True
        try:
            yield
        finally:
            self._is_playing = False

    def make_env(self) -> None:
        """Makes the envs anew from `config.env` and `config.env_config`, and drops episodes."""
        if (old := self.base_env) is None:
            return
        if self._is_playing:
            raise RuntimeError(
                "`make_env` cannot run inside an episode. Call it from `on_sample_end`, or through "
                "`foreach_env_runner` from `on_train_result`."
            )
        if is_instance(self.config["env"]):
            raise ValueError(
                "`make_env` needs an id, a class or a function, not an env that is made."
            )
        self.env_context.clear()
        self.env_context.update(self.config["env_config"])
        self.options, self._sampler = replace(self.options, env=self.config["env"]), None
        self._open()
        old.close()

    @property
    def _training_envs(self) -> BaseEnv | None:
        return self._trainer.base_env if self._trainer else None

    def _reopen_for_agents(self, opened: BaseEnv) -> None:
        self.base_env = DictEnvs(opened.envs, opened.name, 0, opened.make)
        self.episode_arguments |= {"base_env": self.base_env, "env": self.base_env}
        self.forget_episodes()

    @property
    def has_sampled(self) -> bool:
        return self._sampler is not None

    def stop(self) -> None:
        if self.base_env is not None:
            self.base_env.close()

    @property
    def env(self) -> Env | None:
        """The first copy of the env, or a vector env that has none to hand out."""
        return self.base_env.first if self.base_env else None

    @property
    def timestep(self) -> int:
        return self.model.run_state.clocks.timestep

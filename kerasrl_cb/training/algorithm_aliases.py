"""What RLlib's callbacks call on an algorithm, beside training, evaluating and saving."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any, Self, cast

import gymnasium as gym

from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.sampling.run_config import RunConfig
from kerasrl_cb.sampling.worker import RolloutWorker
from kerasrl_cb.sampling.worker_aliases import Modules, Weights, WorkerGroup, find_policy
from kerasrl_cb.sampling.worker_set import WorkerSet
from kerasrl_cb.training.protocols import TrainedModel, TrainedPolicy
from kerasrl_cb.utils.aliases import Advising
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.files import PathLike
from kerasrl_cb.utils.trees import Tree

_MODULE_STATES = ("learner_group", "learner", "rl_module")


class LearnerGroup(Advising):
    """RLlib's learners hold their own copies of the modules. Here the policies are the learners."""

    _advice = {
        "_learner get_optimizer": "Read the policy's `optimizer`, or `result['learners']`.",
        "update update_from_batch": "Call the policy's `learn_on_batch`.",
    }

    def __init__(self, algorithm: "AlgorithmAliases") -> None:
        self.config, self.module = algorithm.config, Modules(algorithm.model.roster.policies)

    def foreach_learner[Result](self, func: Callable[[Self], Result], **_: object) -> list[Result]:
        return [func(self)]

    def get_weights(self) -> Json:
        return self.module.get_state()

    def set_weights(self, weights: Json) -> None:
        """States by id, as in RLlib."""
        self.module.set_state(weights)


class AlgorithmAliases(Advising):
    _advice = {
        "_counters _timers _episodes_total": (
            "Keep your own counts on the callback; `result` has the steps, episodes and times."
        ),
        "remove_policy remove_module": "Leave it out of the mapping and `policies_to_train`.",
        "get_state save_checkpoint save_to_path": "Call `save(directory)`.",
        "load_checkpoint restore_from_path": "Call `restore(directory)`.",
        "reset_config reset": "Call the policy's `configure`.",
        "local_replay_buffer": "Read the policy's `replay_buffer`.",
        "step training_step": "Call `train()`.",
        "compute_actions": "Call the policy's `compute_actions` or `predict`.",
        "logdir trial_id trial_name": "Give your callback a folder or a name of its own.",
        "evaluation_config": "Read `eval_env_runner.config`.",
    }

    model: TrainedModel
    workers: WorkerSet
    config: RunConfig

    def fire(self, name: str, **given: object) -> None:
        raise NotImplementedError

    @property
    def iteration(self) -> int:
        """Epochs that the policy has finished, in this run and earlier ones."""
        return self.model.run_state.clocks.iterations

    training_iteration = iteration

    @property
    def env_runner_group(self) -> WorkerSet:
        """The workers that sample, which are also `workers`. `env_runner` is the local one."""
        return self.workers

    @property
    def env_runner(self) -> RolloutWorker:
        return self.workers.local_worker()

    @property
    def eval_env_runner_group(self) -> WorkerGroup | None:
        """The workers that hold validation's envs, or None without any."""
        return self.workers.evaluators

    evaluation_workers = eval_env_runner_group

    @property
    def eval_env_runner(self) -> RolloutWorker | None:
        return self.workers.evaluators.local_worker() if self.workers.evaluators else None

    @property
    def learner_group(self) -> LearnerGroup:
        return LearnerGroup(self)

    def get_policy(self, policy_id: str = DEFAULT_POLICY_ID) -> TrainedPolicy:
        return find_policy(self.model.roster.policies, policy_id)

    def get_module(self, module_id: str = DEFAULT_POLICY_ID) -> TrainedPolicy | None:
        """The policy, or None if there is none of that id."""
        return self.model.roster.policies.get(module_id)

    def get_weights(self, policies: Iterable[str] | None = None) -> Weights:
        """Lists of weights by policy id."""
        return self.env_runner.get_weights(policies)

    def set_weights(self, weights: Weights) -> None:
        self.env_runner.set_weights(weights)

    def set_state(self, state: Json) -> None:
        """Takes policies' states by id, under `["learner_group"]["learner"]["rl_module"]`."""
        for key in _MODULE_STATES:
            if set(state) != {key}:
                raise ValueError(
                    f"`set_state` takes only policies' states, under {list(_MODULE_STATES)}. For a "
                    "whole run, call `restore`."
                )
            state = state[key]
        self.learner_group.set_weights(state)

    def export_policy_model(self, export_dir: PathLike, policy_id: str = DEFAULT_POLICY_ID) -> None:
        self.get_policy(policy_id).export(export_dir)

    def compute_single_action(
        self,
        observation: Tree,
        state: Tree = None,
        *,
        policy_id: str = DEFAULT_POLICY_ID,
        **options: object,
    ) -> Any:
        """The action alone, as in RLlib; or given a `state`, `(action, state_out, extra)`."""
        full_fetch = options.pop("full_fetch", False)
        result = self.get_policy(policy_id).compute_single_action(observation, state, **options)
        return result if state or full_fetch else result[0]

    def add_policy(
        self,
        policy_id: str,
        policy_cls: object = None,
        policy: object = None,
        *,
        config: Mapping[str, object] | None = None,
        observation_space: gym.Space | None = None,
        action_space: gym.Space | None = None,
        policy_state: Json | None = None,
        policy_mapping_fn: object = None,
        policies_to_train: object = None,
    ) -> TrainedPolicy:
        """Adds a policy to a `MultiAgentPolicy` in mid-run, and returns it built.

        `config` is settings, or another policy's `config` for a policy like that one.
        """
        if not hasattr(self.model, "add_policy"):
            raise TypeError("`add_policy` needs a `MultiAgentPolicy`, which can hold several.")
        spaces = {"observation_space": observation_space, "action_space": action_space}
        added = self.model.add_policy(
            policy_id,
            policy_cls,
            policy,
            config=config,
            policy_mapping_fn=policy_mapping_fn,
            policies_to_train=policies_to_train,
            **{name: space for name, space in spaces.items() if space is not None},
        )
        if policy_state is not None:
            added.set_state(policy_state)
        self.fire("on_create_policy", policy_id=policy_id, policy=added)
        return added

    def add_module(
        self,
        module_id: str,
        module_spec: object,
        *,
        config_overrides: Mapping[str, object] | None = None,
        new_agent_to_module_mapping_fn: object = None,
        new_should_module_be_updated: object = None,
    ) -> TrainedPolicy:
        """`add_policy` for a class, a new policy, or one of the run's to make another like."""
        config = config_overrides
        if any(module_spec is policy for policy in self.model.roster.policies.values()):
            module_spec, config = type(module_spec), cast(TrainedPolicy, module_spec).config
        added = self.add_policy(
            module_id,
            module_spec,
            config=config,
            policy_mapping_fn=new_agent_to_module_mapping_fn,
            policies_to_train=new_should_module_be_updated,
        )
        if config_overrides and config is not config_overrides:
            added.configure(**config_overrides)
        return added

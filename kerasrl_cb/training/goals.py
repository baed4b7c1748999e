"""`GoalSupply`: gives the env's goal methods to the policies that relabel."""

from contextlib import ExitStack

from kerasrl_cb.envs.base import BaseEnv, EnvContext
from kerasrl_cb.envs.goals import GoalMethods
from kerasrl_cb.envs.opening import open_envs
from kerasrl_cb.learning.experience import Experience
from kerasrl_cb.sampling.worker import RolloutWorker
from kerasrl_cb.training.protocols import TrainedModel


class GoalSupply:
    """On Ray, the driver opens an env of its own for that, which it never steps."""

    def __init__(self, model: TrainedModel, worker: RolloutWorker, resources: ExitStack) -> None:
        self._model, self._worker, self._resources = model, worker, resources
        self._own: BaseEnv | None = None
        self._served: dict[Experience, BaseEnv] = {}

    def _envs(self) -> BaseEnv:
        if self._worker.base_env is not None:
            return self._worker.base_env
        if self._own is None:
            config, maps_agents = self._worker.config, self._model.roster.maps_agents
            context = EnvContext(config["env_config"])
            self._own = open_envs(config["env"], None, 1, context, 0, maps_agents=maps_agents)
            self._resources.callback(self._own.close)
        return self._own

    def refresh(self) -> None:
        """Before each round, since a hook may add a policy or make the envs anew."""
        for policy in self._model.roster.policies.values():
            own = policy.learner.experience
            if own.needs_goal_methods and self._served.get(own) is not (envs := self._envs()):
                own.take_goal_methods(GoalMethods(envs, self._resources))
                self._served[own] = envs

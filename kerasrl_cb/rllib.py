"""Small names that RLlib's callbacks import: keys of the result, and two helpers."""

from collections.abc import Callable

from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID

DEFAULT_MODULE_ID = DEFAULT_POLICY_ID
ENV_RUNNER_RESULTS = "env_runners"
EVALUATION_RESULTS = "evaluation"
LEARNER_RESULTS = "learners"
EPISODE_RETURN_MEAN = "episode_return_mean"
EPISODE_RETURN_MIN = "episode_return_min"
EPISODE_RETURN_MAX = "episode_return_max"
EPISODE_LEN_MEAN = "episode_len_mean"
NUM_EPISODES = "num_episodes"
NUM_EPISODES_LIFETIME = "num_episodes_lifetime"
NUM_ENV_STEPS_SAMPLED = "num_env_steps_sampled"
NUM_ENV_STEPS_SAMPLED_LIFETIME = "num_env_steps_sampled_lifetime"
TRAINING_ITERATION = "training_iteration"


class RLModuleSpec:
    """`Algorithm.add_module` takes a policy as the description of another."""

    @staticmethod
    def from_module[Item](module: Item) -> Item:
        return module


def override[Item](parent: type) -> Callable[[Item], Item]:
    """Marks a method that `parent` also has. Hooks' names are checked when a run starts."""
    return lambda method: method

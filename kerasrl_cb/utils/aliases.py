"""RLlib's names for our settings, and errors for its names that have no meaning here."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, ClassVar

# Each means just what ours does.
RENAMED_SETTINGS = {
    "lambda": "lambda_",
    "sgd_minibatch_size": "minibatch_size",
    "num_epochs": "num_sgd_iter",
    "fcnet_hiddens": "hidden_units",
    "fcnet_activation": "activation",
    "num_steps_sampled_before_learning_starts": "learning_starts",
    "epsilon": "epsilon_schedule",
    "num_env_runners": "num_workers",
    "num_rollout_workers": "num_workers",
    "evaluation_num_workers": "num_workers",
    "evaluation_num_env_runners": "num_workers",
    "num_envs_per_worker": "num_envs",
    "num_envs_per_env_runner": "num_envs",
    "min_sample_timesteps_per_iteration": "steps_per_epoch",
    "evaluation_duration": "validation_episodes",
    "restart_failed_sub_environments": "restart_failed_envs",
}
# What RLlib keeps in `config["model"]`.
MODEL_SETTINGS = (
    *("fcnet_hiddens", "fcnet_activation", "vf_share_layers"),
    *("use_lstm", "lstm_cell_size", "max_seq_len"),
)


class Advising:
    """A missing attribute that is in `_advice` gets an error that says what to use."""

    # The keys are names, separated by spaces.
    _advice: ClassVar[Mapping[str, str]] = {}

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            for names, advice in self._advice.items():
                if name in names.split():
                    raise AttributeError(f"RLlib's `{name}` is not offered here. {advice}")
            # The usual error, or that of a property which raised one.
            return object.__getattribute__(self, name)

"""RLlib's further names on an episode."""

from collections.abc import Hashable, Mapping
from typing import TYPE_CHECKING

from kerasrl_cb.envs.base import AGENT_ID
from kerasrl_cb.utils.aliases import Advising

if TYPE_CHECKING:
    from kerasrl_cb.sampling.episode import AgentHistory

_TEMPORARY = "_temporary_timestep_data"


def _whole(getter: str) -> property:
    return property(lambda episode: getattr(episode, getter)())


class EpisodeAliases(Advising):
    _advice = {
        "batch_builder _agent_collectors get_sample_batch get_data_dict": (
            "Read `postprocessed_batch` in `on_postprocess_trajectory`, or `get_observations()`."
        ),
        "set_rewards set_actions set_observations set_extra_model_outputs": (
            "Edit `postprocessed_batch` in `on_postprocess_trajectory`."
        ),
        "get_extra_model_outputs extra_model_outputs": (
            "Call `last_extra_action_outs_for()` at each step."
        ),
        "_agent_reward_history": "Call `get_rewards()`.",
        "_agent_to_last_info _last_infos": "Call `last_info_for(agent_id)`.",
        "cut slice concat_episode": "Episodes are whole here. Pass `get_rewards` a slice.",
        "worker": "Name `worker` among the hook's arguments.",
    }

    length: int
    is_terminated: bool
    is_truncated: bool
    histories: Mapping[Hashable, "AgentHistory"]

    observations, actions = _whole("get_observations"), _whole("get_actions")
    rewards, infos = _whole("get_rewards"), _whole("get_infos")
    t = env_t = total_env_steps = _whole("env_steps")
    total_agent_steps = _whole("agent_steps")

    def env_steps(self) -> int:
        return self.length

    def agent_steps(self) -> int:
        return sum(len(history.actions) for history in self.histories.values())

    @property
    def agent_ids(self) -> set[Hashable]:
        return set(self.histories)

    def last_terminated_for(self, agent_id: Hashable = AGENT_ID) -> bool:
        return self.get_terminateds().get(agent_id, False)

    def last_truncated_for(self, agent_id: Hashable = AGENT_ID) -> bool:
        return self.get_truncateds().get(agent_id, False)

    def get_terminateds(self) -> dict[Hashable, bool]:
        flags = {agent: own.done and not own.truncated for agent, own in self.histories.items()}
        return flags | {"__all__": self.is_terminated}

    def get_truncateds(self) -> dict[Hashable, bool]:
        flags = {agent: own.truncated for agent, own in self.histories.items()}
        return flags | {"__all__": self.is_truncated}

    def add_temporary_timestep_data(self, key: str, data: object) -> None:
        """Appends to a list that lasts as long as the episode."""
        vars(self).setdefault(_TEMPORARY, {}).setdefault(key, []).append(data)

    def get_temporary_timestep_data(self, key: str) -> list[object]:
        return vars(self).get(_TEMPORARY, {}).get(key, [])

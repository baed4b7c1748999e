"""Which policies a model holds, which plays which agent, and which are trained."""

from collections.abc import Callable, Hashable, Iterable
from typing import TYPE_CHECKING, NoReturn

from kerasrl_cb.data.sample_batch import DEFAULT_POLICY_ID
from kerasrl_cb.policy.mapping import AgentMapping
from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.sampling.protocols import AgentSpaces
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils import arguments

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy


class LoneRoster:
    """One policy that plays every agent."""

    maps_agents = False

    def __init__(self, policy: "Policy") -> None:
        self._policy = policy
        self.policies = {DEFAULT_POLICY_ID: policy}

    def trained(self) -> dict[str, "Policy"]:
        return self.policies if self._policy.learner.is_trained else {}

    def policy_id_for(self, agent_id: Hashable, episode: Episode, worker: object) -> str:
        return DEFAULT_POLICY_ID

    def set_mapping(self, policy_mapping_fn: object) -> NoReturn:
        raise TypeError("A lone policy plays every agent. Use a `MultiAgentPolicy` to map them.")

    def set_trained(self, policies_to_train: object) -> NoReturn:
        raise TypeError("A lone policy is always trained. Use a `MultiAgentPolicy` to choose.")

    def enrol(self, policy_id: str, policy: object) -> NoReturn:
        raise TypeError("`add_policy` needs a `MultiAgentPolicy`, which can hold several.")

    def choices(self) -> None:
        """It has none for a remote worker to follow."""

    def check_complete(self) -> None:
        """It needs no mapping."""

    def adapt_to_agents(self, spaces: AgentSpaces, source: str, worker: object) -> None:
        for agent_id, pair in spaces.items():
            owner = f"Agent {agent_id!r} of {source}" if len(spaces) > 1 else f"The env {source}"
            self._policy.builder.adapt_to(*pair, owner)
        if not self._policy.built:
            raise ValueError(f"{source} declares no spaces. Give them to it, or to the policy.")


class TeamRoster:
    """Several policies, and a mapping from agents to them.

    Attributes:
        to_train: ids, or None for all.
    """

    maps_agents = True

    def __init__(self, on_enrolled: Callable[["Policy"], None]) -> None:
        self._on_enrolled = on_enrolled
        self.policies: dict[str, Policy] = {}
        self.mapping = AgentMapping(None)
        self.to_train: list[str] | None = None

    def trained(self) -> dict[str, "Policy"]:
        ids = self.policies if self.to_train is None else self.to_train
        return {key: self.policies[key] for key in ids if self.policies[key].learner.is_trained}

    def policy_id_for(self, agent_id: Hashable, episode: Episode, worker: object) -> str:
        return self.mapping(agent_id, episode, worker, self.policies)

    def set_mapping(self, policy_mapping_fn: object) -> None:
        self.mapping = AgentMapping(policy_mapping_fn).checked(self.policies)

    def set_trained(self, policies_to_train: object) -> None:
        self.to_train = ids_to_train(policies_to_train, list(self.policies))

    def enrol(self, policy_id: str, policy: "Policy") -> None:
        self.policies[policy_id] = policy
        self._on_enrolled(policy)

    def choices(self) -> tuple[object, list[str]]:
        """The arguments of `set_mapping` and `set_trained`, for a remote worker to follow."""
        return self.mapping.given, list(self.trained())

    def check_complete(self) -> None:
        self.mapping.require_present()

    def adapt_to_agents(self, spaces: AgentSpaces, source: str, worker: object) -> None:
        """Builds what can be built now. Any other policy builds when it first gets an agent."""
        unbuilt = [policy for policy in self.policies.values() if not policy.built]
        if unbuilt and spaces and _are_alike(spaces):
            for policy in unbuilt:
                policy.builder.adapt_to(*next(iter(spaces.values())), f"The env {source}")
        elif unbuilt:
            trial = Episode(0, 0, self.policies)
            for agent_id, pair in spaces.items():
                policy = self.policies[self.policy_id_for(agent_id, trial, worker)]
                policy.builder.adapt_to(*pair, f"Agent {agent_id!r} of {source}")
        if not any(policy.built for policy in self.policies.values()):
            raise ValueError(f"{source} declares no spaces. Give them to it, or to the policies.")


def _are_alike(spaces: AgentSpaces) -> bool:
    layouts = [(Layout(o, "observation"), Layout(a, "action")) for o, a in spaces.values()]
    return all(a.fits(b) for pair in layouts for a, b in zip(pair, layouts[0], strict=True))


def ids_to_train(choice: object, ids: list[str]) -> list[str] | None:
    if choice is None:
        return None
    if callable(choice):
        # RLlib's form also takes a batch.
        padding = [None] * (len(arguments.required_parameters(choice)) - 1)
        return [key for key in ids if choice(key, *padding)]
    chosen = (
        list(choice) if isinstance(choice, Iterable) and not isinstance(choice, str) else [choice]
    )
    for key in chosen:
        if key not in ids:
            raise ValueError(
                f"`policies_to_train` names {key!r}, which is not a policy. "
                f"{arguments.suggestion(key, ids)}"
            )
    return [key for key in ids if key in chosen]

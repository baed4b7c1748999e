"""Which policy plays which agent."""

from collections.abc import Collection, Hashable, Mapping
from typing import Any, Self

import keras

from kerasrl_cb.sampling.episode import Episode
from kerasrl_cb.utils.arguments import (
    accepted_keywords,
    required_parameters,
    signature_of,
    suggestion,
)

_OFFERED = ("agent_id", "episode", "worker")
_FUNCTION = "function"


class AgentMapping:
    """A dict, a function, or None for "an agent's id is its policy's id"."""

    def __init__(self, given: object) -> None:
        if not (given is None or isinstance(given, Mapping) or callable(given)):
            raise TypeError(
                f"`policy_mapping_fn` must be a dict or a function. Received: {given!r}"
            )
        self.given = dict(given) if isinstance(given, Mapping) else given
        self.is_missing = False
        if callable(given):
            required = required_parameters(given)
            # Parameters under other names, such as `aid`, take RLlib's order.
            self._positional = max(
                (i + 1 for i, name in enumerate(required) if name not in _OFFERED), default=0
            )
            if self._positional > len(_OFFERED) or any(
                name in _OFFERED and name != _OFFERED[i]
                for i, name in enumerate(required[: self._positional])
            ):
                raise TypeError(
                    f"`policy_mapping_fn` requires {required}, but is offered only {_OFFERED}."
                )
            self._keywords = accepted_keywords(given, _OFFERED[self._positional :])
            parameters = list(signature_of(given).parameters.values())
            if parameters and parameters[0].kind is parameters[0].VAR_POSITIONAL:
                self._positional, self._keywords = len(_OFFERED), []

    def checked(self, policy_ids: Collection[str]) -> Self:
        for agent_id in self.given if isinstance(self.given, dict) else ():
            self(agent_id, None, None, policy_ids)
        return self

    def require_present(self) -> None:
        if self.is_missing:
            raise ValueError(
                "This model was saved with a mapping function, and code is never saved. Supply it "
                "again: `model.set_policy_mapping_fn(policy_mapping_fn)`."
            )

    def __call__(
        self,
        agent_id: Hashable,
        episode: Episode | None,
        worker: object,
        policy_ids: Collection[str],
    ) -> str:
        if callable(self.given):
            offered = dict(zip(_OFFERED, (agent_id, episode, worker), strict=True))
            positional = list(offered.values())[: self._positional]
            policy_id = self.given(*positional, **{name: offered[name] for name in self._keywords})
        elif self.given is not None and agent_id not in self.given:
            raise ValueError(
                f"`policy_mapping_fn` has no entry for agent {agent_id!r}. "
                f"It has: {list(self.given)}"
            )
        else:
            policy_id = str(agent_id) if self.given is None else self.given[agent_id]
        if not isinstance(policy_id, str) or policy_id not in policy_ids:
            raise ValueError(
                f"Agent {agent_id!r} is mapped to {policy_id!r}, which is not one of the policies "
                f"{list(policy_ids)}. Check `policy_mapping_fn`. "
                f"{suggestion(policy_id, policy_ids)}"
            )
        return str(policy_id)

    def to_json(self) -> Any:
        if callable(self.given) or self.is_missing:
            return _FUNCTION
        if self.given is None:
            return None
        return [
            [keras.saving.serialize_keras_object(agent), key] for agent, key in self.given.items()
        ]

    @classmethod
    def from_json(cls, data: object) -> Self:
        if isinstance(data, list):
            restore = keras.saving.deserialize_keras_object
            return cls(
                {agent if isinstance(agent, str) else restore(agent): key for agent, key in data}
            )
        mapping = cls(None)
        mapping.is_missing = data == _FUNCTION
        return mapping

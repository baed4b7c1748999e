"""Copies of a model on remote workers: what the driver sends them, and what they report."""

import functools
import io
import pickle
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol, cast

import cloudpickle
import keras
import numpy as np
from gymnasium.utils import EzPickle

from kerasrl_cb.compute.private_tensorflow import VariableReader, write_variable
from kerasrl_cb.envs.base import Env
from kerasrl_cb.envs.copying import copyable_attributes, independent_copy, rebuild
from kerasrl_cb.sampling.protocols import ActingModel, PolicyHolder, Roster
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.run_state import Clocks


class Blueprinted(Protocol):
    def blueprint(self) -> Callable[[], object]: ...


class ReplicaPersistence(Blueprinted, Protocol):
    def get_spaces(self) -> Json | None: ...
    def set_spaces(self, saved: Json | None) -> None: ...
    def take_settings(self, settings: Json) -> None: ...
    def refresh_constants(self) -> None: ...


class ReplicatedPolicy(ActingModel, Protocol):
    @property
    def persistence(self) -> ReplicaPersistence: ...
    @property
    def weights(self) -> list[keras.Variable]: ...


class ReplicatedRoster(Roster, Protocol):
    @property
    def policies(self) -> Mapping[str, ReplicatedPolicy]: ...
    def choices(self) -> tuple[object, object] | None: ...
    def enrol(self, policy_id: str, policy: Any) -> None: ...


class ReplicatedModel(PolicyHolder, Protocol):
    @property
    def roster(self) -> ReplicatedRoster: ...
    @property
    def persistence(self) -> Blueprinted: ...


class _Pickler(cloudpickle.Pickler):
    """Sends an `EzPickle` env as it is now, and not as it was made."""

    def reducer_override(self, value: object) -> object:
        if not isinstance(value, EzPickle):
            return super().reducer_override(value)
        independent_copy(cast(Env, value))
        arguments = type(value), value.__getstate__()
        return rebuild, arguments, copyable_attributes(value), None, None, _set_attributes


def _set_attributes(env: object, attributes: Json) -> None:
    vars(env).update(attributes)


def packed(value: object, what: str) -> bytes:
    try:
        _Pickler(file := io.BytesIO()).dump(value)
        return file.getvalue()
    except Exception as error:
        raise TypeError(
            f"{what} cannot be sent to the workers: {error}. Make open files, locks and the like "
            "where they are used, on the worker."
        ) from error


class Findings(NamedTuple):
    """What a policy finds out from an env, on either side."""

    spaces: Json | None
    has_seen_info_mask: bool
    spaces_are_guessed: bool


@functools.cache
def _keras_attributes() -> frozenset[str]:
    return frozenset(vars(keras.Model(name="blank")))


def _plain_attributes(policy: object) -> dict[str, object]:
    """The numbers and text that a user has put on a policy, which its acting may depend on."""
    return {
        name: value
        for name, value in vars(policy).items()
        if not name.startswith("_") and np.isscalar(value) and name not in _keras_attributes()
    }


class PolicyUpdate(NamedTuple):
    blueprint: bytes | Callable[[], object]
    changed_settings: Json
    attributes: dict[str, object]
    findings: Findings
    clocks: Clocks
    weights: list[np.ndarray]


class Update(NamedTuple):
    """Everything that acting depends on, and that may have changed."""

    timestep: int
    policies: dict[str, PolicyUpdate]
    choices: bytes | None


class Mirror:
    """One side of the exchange between the driver's model and a worker's copy.

    If the copy `is_near`, in the same process, nothing is pickled and the mapping is not sent.
    """

    def __init__(self, model: ReplicatedModel, *, is_near: bool = False) -> None:
        self._model, self._is_near = model, is_near
        self._blueprints: dict[str, bytes | Callable[[], object]] = {}
        self._spaces: dict[str, Json | None] = {}
        self._followed: dict[str, Json] = {}
        self._followed_attributes: dict[str, dict[str, object]] = {}
        self._followed_choices: bytes | None = None

    def findings(self) -> dict[str, Findings]:
        found = {}
        for key, policy in self._model.roster.policies.items():
            self._spaces[key] = self._spaces.get(key) or policy.persistence.get_spaces()
            state = policy.run_state
            found[key] = Findings(
                self._spaces[key], state.has_seen_info_mask, state.spaces_are_guessed
            )
        return found

    def take_findings(self, findings: Mapping[str, Findings]) -> None:
        for key, found in findings.items():
            policy = self._model.roster.policies[key]
            policy.run_state.has_seen_info_mask |= found.has_seen_info_mask
            policy.run_state.spaces_are_guessed |= found.spaces_are_guessed
            if not policy.built:
                policy.persistence.set_spaces(found.spaces)

    def update(self) -> Update:
        """On the driver. Ray copies the weights as it stores them."""
        roster, findings, policies = self._model.roster, self.findings(), {}
        for key, policy in roster.policies.items():
            if key not in self._blueprints:
                make = policy.persistence.blueprint()
                self._blueprints[key] = (
                    make if self._is_near else packed(make, f"The policy {key!r}")
                )
            weights = VariableReader([w.value for w in policy.weights])() if policy.built else []
            policies[key] = PolicyUpdate(
                self._blueprints[key],
                policy.config.changes,
                _plain_attributes(policy),
                findings[key],
                policy.run_state.clocks,
                weights,
            )
        choices = None if self._is_near else roster.choices()
        sent = None if choices is None else packed(choices, "`policy_mapping_fn`")
        return Update(self._model.run_state.clocks.timestep, policies, sent)

    def follow(self, update: Update) -> None:
        """On a worker."""
        roster = self._model.roster
        for key, own in update.policies.items():
            if key not in roster.policies:
                make = own.blueprint if callable(own.blueprint) else pickle.loads(own.blueprint)
                roster.enrol(key, make())
            policy = roster.policies[key]
            # What the copy has assigned itself stands until the driver's value changes.
            vars(policy).update(
                own.attributes.items() - self._followed_attributes.get(key, {}).items()
            )
            self._followed_attributes[key] = own.attributes
            is_new = repr(own.changed_settings) != repr(self._followed.get(key))
            if is_new:
                policy.run_state.is_replica = True
                policy.persistence.take_settings(own.changed_settings)
            self.take_findings({key: own.findings})
            policy.run_state.clocks = own.clocks
            for variable, value in (
                zip(policy.weights, own.weights, strict=True) if own.weights else ()
            ):
                write_variable(variable, value)
            if is_new and own.weights:
                self._followed[key] = own.changed_settings
                policy.persistence.refresh_constants()
        self._model.run_state.clocks.timestep = update.timestep
        # A mapping that a hook has set on this worker stands until the driver's changes.
        if update.choices is not None and update.choices != self._followed_choices:
            self._followed_choices = update.choices
            mapping, trained = pickle.loads(update.choices)
            roster.set_mapping(mapping)
            roster.set_trained(trained)

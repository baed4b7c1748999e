"""`Configurer`: changes a policy's settings, together with all that depends on them."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from typing import TYPE_CHECKING

import keras

from kerasrl_cb.callbacks.keras_bridge import rate_conflict
from kerasrl_cb.compute.private_keras import optimized_variables
from kerasrl_cb.learning.coefficients import RATE, rate_holders, rate_variables, shortest_decimal
from kerasrl_cb.policy.settings import (
    checked_settings,
    declared_settings,
    defaults_for_other_networks,
    implied_settings,
    is_same,
)
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.utils.archive import Json
from kerasrl_cb.utils.derived import Derived

if TYPE_CHECKING:
    from kerasrl_cb.policy.policy import Policy

# Points in the second take the place of the first.
_SCHEDULES = {"lr": "lr_schedule", "entropy_coeff": "entropy_coeff_schedule"}
_SPACES = ("observation_space", "action_space")
_OWNERS = (
    "config",
    "run_state",
    "builder",
    "action_runner",
    "learner",
    "roster",
    "persistence",
)


class Configurer:
    def __init__(
        self, policy: "Policy", derived: Derived, check_spaces: Callable[[Layout, Layout], None]
    ) -> None:
        self._policy, self._derived, self._check_spaces = policy, derived, check_spaces
        self._config = policy.config
        self._may_replace_optimizer = False

    def differing(self, settings: Mapping[str, object]) -> dict[str, object]:
        own = self._config.snapshot()
        return {name: value for name, value in settings.items() if not is_same(value, own[name])}

    def fixed(self) -> set[str]:
        """The settings that the policy's networks or attributes were made from."""
        policy = self._policy
        declared = declared_settings(type(policy)) if policy.built else {}
        names = self._config.built_in | {name for name in declared if declared[name].fixed}
        return names - policy.learner.coefficients.setting_names

    def configure(self, settings: Mapping[str, object]) -> None:
        policy = self._policy
        settings = checked_settings(type(policy), settings)
        if policy.built:
            settings |= {n: self._config.snapshot()[n] for n in self._spaces_in_use(settings)}
        settled = self._config.given | self.fixed()
        implied = implied_settings(type(policy), settings)
        implied = {name: value for name, value in implied.items() if name not in settled}
        changed = self.differing(implied | settings)
        if changed and policy.run_state.is_replica:
            raise RuntimeError(
                "This is a remote worker's copy of the policy, which learns nothing. Call "
                "`configure` in a hook of the driver, such as `on_train_result`."
            )
        if refused := sorted(changed.keys() & self.fixed()):
            raise ValueError(
                f"{', '.join(f'`{name}`' for name in refused)} cannot change: this policy was "
                "built from it. Make a new policy with the value that you want."
            )
        merged: Json = self._config.snapshot() | changed
        self._check_schedules(settings, merged)
        observed, acted = (merged[name] for name in _SPACES)
        builds = not policy.built and observed is not None and acted is not None
        if builds:
            self._check_spaces(Layout(observed, "observation"), Layout(acted, "action"))
        self.apply(changed)
        self._config.given |= settings.keys()
        # Naming a coefficient's present setting also undoes what it has adapted to.
        policy.learner.coefficients.follow_settings(settings)
        if builds and not policy.builder.awaits_state:
            policy.builder.adapt_to(observed, acted, "The policy")

    def take_defaults_for_pictures(self) -> None:
        """While the policy builds. Only settings that still have their usual default change."""
        kind, values = type(self._policy), self._config.snapshot()
        chosen, declared = self._config.given | self._config.changes.keys(), declared_settings(kind)
        defaults = defaults_for_other_networks(kind).items()
        self.apply(
            {n: v for n, v in defaults if n not in chosen and values[n] == declared[n].default}
        )

    def _spaces_in_use(self, settings: Mapping[str, object]) -> list[str]:
        pairs = zip(_SPACES, self._policy.builder.spaces, strict=True)
        return [name for name, space in pairs if name in settings and settings[name] == space]

    def _check_schedules(self, named: Mapping[str, object], merged: Mapping[str, object]) -> None:
        for name, schedule in _SCHEDULES.items():
            if name in named and schedule not in named and isinstance(merged.get(schedule), tuple):
                raise ValueError(
                    f"`{name}` would have no effect beside `{schedule}`. Also pass {schedule}=None."
                )
        sets_rate = "lr" in named or named.get("lr_schedule")
        if sets_rate and _has_own_schedule(self._policy.optimizer):
            raise ValueError(
                "The optimizer has a schedule of its own, so `lr` and `lr_schedule` would have no "
                "effect. `compile` the policy with another optimizer."
            )

    def apply(self, changed: Mapping[str, object]) -> None:
        """Takes checked values, none of them `fixed`."""
        policy = self._policy
        commit = policy.learner.experience.stage_settings(self._config.snapshot() | dict(changed))
        self._config.change(changed)
        commit()
        policy.learner.coefficients.follow_settings(changed)
        if "seed" in changed:
            policy.run_state.streams.reseed(self._config.snapshot()["seed"])
        if self._config.traced & changed.keys():
            self._derived.clear()

    def check_optimizer(self, optimizer: keras.optimizers.Optimizer) -> None:
        policy = self._policy
        if policy.learner.coefficients.is_scheduled(RATE) and _has_own_schedule(optimizer):
            raise rate_conflict("the optimizer's own schedule")
        own = set(map(id, policy.weights))
        if optimizer.built and not own >= set(map(id, optimized_variables(optimizer))):
            raise ValueError("This optimizer was built for another model. Pass a new one.")

    @contextlib.contextmanager
    def replacing_optimizer(self) -> Iterator[None]:
        """Otherwise that is refused, since `lr` would no longer be the rate in use."""
        self._may_replace_optimizer = True
        try:
            yield
        finally:
            self._may_replace_optimizer = False

    def take_rate_from_optimizer(self) -> None:
        rate = rate_holders(self._policy.optimizer)[0].learning_rate
        self._config.change({"lr": shortest_decimal(float(keras.ops.convert_to_numpy(rate)))})
        self._config.given.add("lr")

    def check_assignment(self, name: str) -> None:
        """Refuses `policy.name = value` where that would have no effect, or break the policy."""
        policy = self._policy
        if name in _OWNERS:
            raise AttributeError(
                f"`{name}` is a part of every policy. Change settings with `policy.configure`, and "
                "give your own attribute another name."
            )
        if name == "global_timestep":
            raise AttributeError('Call `policy.on_global_var_update({"timestep": t})`.')
        if name == "optimizer" and not self._may_replace_optimizer:
            raise AttributeError("Call `policy.compile(optimizer)`, which also updates `lr`.")
        is_coefficient = policy.learner.coefficients.holds(vars(policy).get(name))
        is_setting = (
            name in self._config and name not in vars(policy) and not hasattr(type(policy), name)
        )
        # A subclass may keep an attribute of its own under such a name.
        is_being_made = self._config.is_being_built_in
        if not is_being_made and (is_coefficient or is_setting):
            setting = name if name in self._config else f"{name}_schedule"
            raise AttributeError(
                f"Assigning `{name}` would have no effect. Call `policy.configure({setting}=...)`."
            )


def _has_own_schedule(optimizer: keras.optimizers.Optimizer) -> bool:
    return len(rate_variables(optimizer)) < len(rate_holders(optimizer))

"""How a setting is declared, and the settings that a policy has."""

import contextlib
import dataclasses
from collections.abc import Iterable, Iterator, Mapping
from typing import TYPE_CHECKING, Any, ClassVar, NoReturn

from kerasrl_cb.utils.aliases import MODEL_SETTINGS, RENAMED_SETTINGS
from kerasrl_cb.utils.arguments import Check, suggestion


@dataclasses.dataclass(frozen=True)
class Setting:
    """A setting's default, its meaning, and a `check(name, value)` that returns the clean value.

    In a class's `settings` dict, a plain value changes an inherited default. `configure` refuses
    to change a `fixed` setting of a built policy, and any that `build_networks` has read.
    `for_other_networks` is the default with `hidden_units`, an `encoder` or large images.
    """

    default: object
    meaning: str = ""
    check: Check = lambda name, value: value
    fixed: bool = False
    for_other_networks: object = None

    def with_default(self, default: object, for_other_networks: object = None) -> "Setting":
        return dataclasses.replace(self, default=default, for_other_networks=for_other_networks)


class Config(Mapping[str, Any]):
    """The settings in use. It notes who reads them, which tells what a change would outdate.

    Attributes:
        given: the names that the user gave a value.
        changes: the values that were changed after construction.
        built_in: the names that were read while the policy or its networks were made.
        traced: the names that compiled code has read.
    """

    traces_in_progress: ClassVar[int] = 0

    def __init__(self, values: Mapping[str, object], given: Iterable[str] = ()) -> None:
        self._values = dict(values)
        self.given = set(given)
        self.changes: dict[str, object] = {}
        self.built_in: set[str] = set()
        self.traced: set[str] = set()
        self.is_being_built_in = False

    def __getitem__(self, name: str) -> Any:
        if name not in self._values:
            return self._under_rllibs_name(name)
        if self.is_being_built_in:
            self.built_in.add(name)
        elif Config.traces_in_progress:
            self.traced.add(name)
        return self._values[name]

    def _under_rllibs_name(self, name: str) -> object:
        if RENAMED_SETTINGS.get(name) in self._values:
            return self[RENAMED_SETTINGS[name]]
        if name in ("model", "model_config") and "hidden_units" in self._values:
            return {key: self[key] for key in MODEL_SETTINGS if self.knows(key)}
        raise KeyError(name)

    def knows(self, name: str) -> bool:
        """Under our name or RLlib's."""
        return name in self._values or RENAMED_SETTINGS.get(name) in self._values

    if not TYPE_CHECKING:

        def __getattr__(self, name: str) -> object:
            if name.startswith("_"):
                raise AttributeError(name)
            try:
                return self[name]
            except KeyError:
                raise AttributeError(
                    f"There is no setting `{name}`. {suggestion(name, self)}"
                ) from None

        def __setattr__(self, name: str, value: object) -> None:
            if "is_being_built_in" in vars(self) and name not in vars(self):
                self[name] = value
            super().__setattr__(name, value)

    def __setitem__(self, name: str, value: object) -> NoReturn:
        name = name if name in self._values else RENAMED_SETTINGS.get(name, name)
        raise TypeError(f"`config` is read-only. Call `policy.configure({name}={value!r:.40})`.")

    def __contains__(self, name: object) -> bool:
        return name in self._values

    def __iter__(self) -> Iterator[str]:
        return iter(self._values)

    def __len__(self) -> int:
        return len(self._values)

    def __repr__(self) -> str:
        return repr(self._values)

    def snapshot(self) -> dict[str, Any]:
        """The values now. This does not count as reading them."""
        return dict(self._values)

    def change(self, values: Mapping[str, object]) -> None:
        """For `Policy.configure`, which also updates all that depends on them."""
        self._values.update(values)
        self.changes.update(values)

    @contextlib.contextmanager
    def building_in(self, is_built_in: bool = True) -> Iterator[None]:
        before, self.is_being_built_in = self.is_being_built_in, is_built_in
        try:
            yield
        finally:
            self.is_being_built_in = before

"""`Derived`: all that was traced, converted or copied from a policy."""

from typing import Any


class Derived:
    """Owners keep such things in its tables. One call drops them all, when the policy changes."""

    def __init__(self) -> None:
        self._tables: list[dict[Any, Any]] = []

    def new_table(self) -> dict[Any, Any]:
        self._tables.append({})
        return self._tables[-1]

    def clear(self) -> None:
        for table in self._tables:
            table.clear()

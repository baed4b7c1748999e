"""`Table`: transitions that know their columns' names and labels."""

from collections.abc import Sequence

import numpy as np
from gymnasium import spaces

from kerasrl_cb.data.sample_batch import SampleBatch
from kerasrl_cb.spaces.layout import Layout
from kerasrl_cb.spaces.named import Columns, Labels
from kerasrl_cb.spaces.serialization import space_to_json
from kerasrl_cb.utils.trees import Tree, tree_leaves

type Spaces = tuple[spaces.Space, spaces.Space]


def _by_name(
    values: Tree, space: spaces.Space
) -> dict[str, tuple[np.ndarray, spaces.Space | None]]:
    if isinstance(space, Columns):
        return {name: (values[:, place], None) for place, name in enumerate(space.names)}
    return (
        {name: (values[name], own) for name, own in space.items()}
        if isinstance(space, spaces.Dict)
        else {}
    )


def _recoded(name: str, values: Tree, own: spaces.Space | None, wanted: spaces.Space) -> Tree:
    if isinstance(wanted, Columns | spaces.Dict):
        have = _by_name(values, own) if own else {}
        parts = (
            dict.fromkeys(wanted.names, _AMOUNT) if isinstance(wanted, Columns) else wanted.spaces
        )
        if missing := [key for key in parts if key not in have]:
            raise ValueError(
                f"The policy needs the column {missing[0]!r}, and the table has {list(have)}."
            )
        columns = {key: _recoded(key, *have[key], part) for key, part in parts.items()}
        return np.stack(list(columns.values()), axis=1) if isinstance(wanted, Columns) else columns
    if not isinstance(wanted, Labels):
        if isinstance(own, Labels) and own.are_text and own.n != getattr(wanted, "n", None):
            raise ValueError(f"Column {name!r} has {own}, but the policy takes {wanted}.")
        return own.labels[values] if isinstance(own, Labels) and not own.are_text else values
    seen, codes = np.unique(values, return_inverse=True)
    labels = (own.labels[seen] if isinstance(own, Labels) else seen).tolist()
    known = wanted.labels.tolist()
    if unknown := [label for label in labels if label not in known]:
        raise ValueError(f"Column {name!r} has {unknown[0]!r}, which is not one of {wanted}.")
    return np.array(list(map(known.index, labels)), np.int32)[codes]


def _check_range(actions: Tree, space: spaces.Space) -> None:
    """A critic takes an amount outside for the nearest inside, which is harmless only if rare."""
    leaves = Layout(space, "action").leaves
    for leaf, values in zip(leaves, tree_leaves(actions), strict=False):
        if (
            leaf.is_box
            and values.shape[1:] == leaf.shape
            and (share := np.mean((values < leaf.low) | (values > leaf.high))) > 0.25
        ):
            raise ValueError(
                f"Of the table's amounts, {share:.0%} are outside the policy's {leaf.space}. Make "
                "a policy from a table that spans them all."
            )


_AMOUNT = spaces.Box(-np.inf, np.inf, ())


class Table(SampleBatch):
    """What `load_table` gives. Discrete columns hold their labels' numbers.

    Attributes:
        spaces: of its observations and of its actions.
    """

    def __init__(self, rows: SampleBatch, spaces: Spaces) -> None:
        super().__init__(rows)
        self.spaces = spaces

    def __reduce__(self) -> tuple[type["Table"], tuple[SampleBatch, Spaces]]:  # type: ignore[override]
        return Table, (SampleBatch(self), self.spaces)

    def select(self, index: slice | np.ndarray) -> "Table":
        return Table(super().select(index), self.spaces)

    def copy(self, shallow: bool = False) -> "Table":
        return Table(super().copy(shallow), self.spaces)

    @staticmethod
    def _from_joined(rows: SampleBatch, parts: Sequence[SampleBatch]) -> "Table":
        first, *others = (part for part in parts if isinstance(part, Table))
        if any(
            list(map(space_to_json, x.spaces)) != list(map(space_to_json, first.spaces))
            for x in others
        ):
            raise ValueError(
                "These tables differ in their columns, labels or ranges. Join their frames with "
                "`pandas.concat`, and load that."
            )
        return Table(rows, first.spaces)

    def in_spaces(self, observed: spaces.Space | None, acted: spaces.Space | None) -> "Table":
        """With a policy's order of columns, and its numbers for the labels."""
        rows, (own_observed, own_acted) = SampleBatch(self), self.spaces
        if observed is not None and observed is not own_observed:
            rows.update(
                {
                    n: _recoded("observations", self[n], own_observed, observed)
                    for n in ("obs", "new_obs")
                }
            )
        if acted is not None and acted is not own_acted:
            rows["actions"] = _recoded("actions", self["actions"], own_acted, acted)
            _check_range(rows["actions"], acted)
            if "action_logp" in rows:
                scales = [Layout(space, "action").log_scale for space in (acted, own_acted)]
                rows["action_logp"] = rows["action_logp"] + np.float32(scales[0] - scales[1])
        return Table(
            rows,
            (own_observed if observed is None else observed, own_acted if acted is None else acted),
        )

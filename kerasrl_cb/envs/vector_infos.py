"""A vector env's infos as one dict per copy."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from kerasrl_cb.data.sample_batch import object_column

Infos = dict[str, Any]


def as_columns(infos: Infos | list[Infos]) -> Infos:
    """Undoes `DictInfoToList`."""
    if isinstance(infos, dict):
        return infos
    columns: Infos = {}
    for key in {key: None for info in infos for key in info}:
        columns[key] = object_column([info.get(key) for info in infos])
        columns[f"_{key}"] = np.array([key in info for info in infos])
    if "final_info" in columns:
        columns["final_info"] = as_columns([info or {} for info in columns["final_info"]])
    return columns


def info_of(infos: Infos, index: int) -> Infos:
    return {
        key: info_of(values, index) if isinstance(values, dict) else values[index]
        for key, values in infos.items()
        if not (str(key).startswith("_") and key[1:] in infos)
        and key not in ("final_obs", "final_info")
        and (f"_{key}" not in infos or infos[f"_{key}"][index])
    }


class SplitInfos(Sequence[Infos]):
    """Each dict is made only when it is looked at."""

    def __init__(self, infos: Infos, indices: Sequence[int] | np.ndarray) -> None:
        self._infos, self._indices = infos, indices

    def __len__(self) -> int:
        return len(self._indices)

    def may_have(self, keys: Collection[str]) -> bool:
        """False is sure, and saves making the dicts."""
        return any(key in self._infos or key in self._infos.get("final_info", ()) for key in keys)

    def __getitem__(self, position: Any) -> Any:
        return self._of(self._indices[position])

    def _of(self, index: int) -> Infos:
        return info_of(self._infos, index)


class StartInfos(SplitInfos):
    """Where a step also reset, without what the vector's wrappers say of the episode that ended."""

    def __init__(self, infos: Infos, indices: np.ndarray, ending_keys: Collection[str]) -> None:
        super().__init__(infos, indices)
        self._ending_keys = ending_keys

    def _of(self, index: int) -> Infos:
        return {k: v for k, v in super()._of(index).items() if k not in self._ending_keys}


class EndingInfos(SplitInfos):
    """Of a step that also reset the `ended` copies. Their `reset_keys` are the next episode's."""

    def __init__(
        self,
        infos: Infos,
        indices: Sequence[int] | np.ndarray,
        ended: np.ndarray,
        previous: Infos,
        reset_keys: Collection[str],
    ) -> None:
        super().__init__(infos, indices)
        self._ended, self._previous, self._reset_keys = ended, previous, reset_keys

    def _of(self, index: int) -> Infos:
        info = super()._of(index)
        if not self._ended[index]:
            return info
        added = {key: value for key, value in info.items() if key not in self._reset_keys}
        if "final_info" in self._infos:
            return added | info_of(self._infos["final_info"], index)
        # ALE keeps no last info, so the step before is the latest word on that episode.
        earlier = info_of(self._previous, index)
        return {key: earlier[key] for key in self._reset_keys if key in earlier} | added

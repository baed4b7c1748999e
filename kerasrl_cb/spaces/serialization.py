"""Spaces as JSON, so that a saved policy needs no pickle."""

from typing import Any

import numpy as np
from gymnasium import spaces

from kerasrl_cb.spaces.named import Columns, Labels
from kerasrl_cb.spaces.scaled_box import ScaledBox

_BOUNDED = ("bounded_below", "bounded_above")


def _bound_to_json(bound: np.ndarray) -> Any:
    values = bound.ravel()
    if (values == values[0]).all():
        values = values[:1]
    # Strict JSON has no infinity.
    return [value if np.isfinite(value) else str(value) for value in values.tolist()]


def _bound_from_json(values: list[Any], shape: tuple[int, ...], dtype: str) -> np.ndarray:
    flat = np.array([float(v) if isinstance(v, str) else v for v in values], dtype)
    return np.resize(flat, shape)


def space_to_json(space: Any) -> dict[str, Any]:
    if isinstance(space, spaces.Dict):
        return {"type": "Dict", "items": [[k, space_to_json(s)] for k, s in space.spaces.items()]}
    if isinstance(space, spaces.Tuple):
        return {"type": "Tuple", "items": [space_to_json(item) for item in space.spaces]}
    if isinstance(space, spaces.Sequence):
        return {
            "type": "Sequence",
            "item": space_to_json(space.feature_space),
            "stack": space.stack,
        }
    if isinstance(space, Labels):
        return {"type": "Labels", "labels": space.labels.tolist()}
    if isinstance(space, Columns):
        bounds = {side: _bound_to_json(getattr(space, side)) for side in ("low", "high")}
        return {"type": "Columns", "names": space.names, **bounds}
    if isinstance(space, spaces.Discrete):
        # Older Gymnasium has no `dtype` argument here.
        dtype = {} if space.dtype == np.int64 else {"dtype": str(space.dtype)}
        return {"type": "Discrete", "n": int(space.n), "start": int(space.start), **dtype}
    if isinstance(space, spaces.MultiBinary):
        return {"type": "MultiBinary", "n": np.asarray(space.n).tolist()}
    if isinstance(space, spaces.MultiDiscrete):
        sizes = {"nvec": space.nvec.tolist(), "start": space.start.tolist()}
        return {"type": "MultiDiscrete", "dtype": str(space.dtype), **sizes}
    if isinstance(space, ScaledBox):
        scale = {"center": space.center.tolist(), "radius": space.radius.tolist()}
        return {"type": "ScaledBox", **scale}
    bounds = {"low": _bound_to_json(space.low), "high": _bound_to_json(space.high)}
    if space.dtype.kind == "i" and not space.is_bounded():
        # An infinite bound has become the dtype's limit, which only these flags tell apart.
        bounds |= {name: _bound_to_json(getattr(space, name)) for name in _BOUNDED}
    return {
        "type": "Box",
        "shape": list(map(int, space.shape)),
        "dtype": str(space.dtype),
        **bounds,
    }


def space_from_json(data: dict[str, Any]) -> spaces.Space:
    match data["type"]:
        case "Dict":
            return spaces.Dict([(key, space_from_json(item)) for key, item in data["items"]])
        case "Tuple":
            return spaces.Tuple([space_from_json(item) for item in data["items"]])
        case "Sequence":
            return spaces.Sequence(space_from_json(data["item"]), stack=data["stack"])
        case "Labels":
            return Labels(data["labels"])
        case "Columns":
            shape = (len(data["names"]),)
            low, high = (_bound_from_json(data[side], shape, "float32") for side in ("low", "high"))
            return Columns(data["names"], low, high)
        case "Discrete":
            return spaces.Discrete(**{key: data[key] for key in data.keys() - {"type"}})
        case "MultiBinary":
            return spaces.MultiBinary(data["n"])
        case "MultiDiscrete":
            return spaces.MultiDiscrete(data["nvec"], data["dtype"], start=data["start"])
        case "ScaledBox":
            return ScaledBox(data["center"], data["radius"])
        case "Box":
            shape, dtype = tuple(data["shape"]), data["dtype"]
            low, high = (_bound_from_json(data[side], shape, dtype) for side in ("low", "high"))
            box = spaces.Box(low, high, shape, dtype)
            for name in data.keys() & _BOUNDED:
                setattr(box, name, _bound_from_json(data[name], shape, "bool"))
            return box
    raise ValueError(f"Unknown kind of space in the saved file: {data['type']!r}")

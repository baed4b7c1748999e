"""`plot_history`: learning curves."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from kerasrl_cb.utils import arguments
from kerasrl_cb.utils.files import PathLike

_COLUMNS = 3
_MAX_DEFAULT_PANELS = 12


def _default_panels(names: Sequence[str]) -> list[str]:
    names = list(dict.fromkeys(name.removeprefix("val_") for name in names))
    returns = [name for name in names if name.endswith("episode_return_mean")]
    losses = [name for name in names if name.endswith("loss") and not name.endswith("total_loss")]
    custom = [n for n in names if n.endswith("_mean") and n not in (*returns, "episode_len_mean")]
    return [*returns, *losses, *custom][:_MAX_DEFAULT_PANELS]


def _as_text(label: object) -> str:
    """Matplotlib reads dollars as mathematics, and hides a label that starts with "_"."""
    return f" {label}".replace("$", r"\$")


def _draw(
    axis: Any, logs: Mapping[str, Any], name: str, x: np.ndarray, label: str, color: str
) -> None:
    for key, style, suffix in ((name, "-", ""), (f"val_{name}", "--", " validation")):
        if key in logs:
            values = np.asarray(logs[key], float)
            real = np.isfinite(values)
            text = _as_text((label + suffix).strip() or "training")
            axis.plot(
                x[real], values[real], style, marker=".", markersize=4, color=color, label=text
            )
    low, high = (logs.get(name.removesuffix("mean") + kind) for kind in ("min", "max"))
    if name.endswith("_mean") and low is not None and high is not None:
        axis.fill_between(x, low, high, color=color, alpha=0.15, linewidth=0)


def plot_history(
    history: Any, keys: Sequence[str] | None = None, path: PathLike | None = None
) -> Any:
    """Plots the return with its range, the losses and custom metrics. Validation is dashed.

    Args:
        history: what `fit` returned; or several, as a list or a dict by name, to overlay.
        keys: the log keys to plot, one panel each.
        path: a file to save the picture in.

    Returns:
        The Matplotlib figure.
    """
    pyplot = arguments.import_extra("matplotlib.pyplot", "plot")
    if isinstance(history, list | tuple):
        history = {f"run {number}": run for number, run in enumerate(history, 1)}
    elif not isinstance(history, Mapping) or any(isinstance(v, list) for v in history.values()):
        history = {"": history}
    runs = {str(label): getattr(run, "history", run) for label, run in history.items()}
    names = [name for logs in runs.values() for name in logs]
    panels = _default_panels(names) if keys is None else [keys] if isinstance(keys, str) else keys
    if not panels:
        raise ValueError("There is nothing to plot: the history has no epochs.")
    for name in panels:
        if name not in names and f"val_{name}" not in names:
            raise ValueError(
                f"The history has no `{name}`. {arguments.suggestion(name, set(names))}"
            )

    columns = min(len(panels), _COLUMNS)
    rows = math.ceil(len(panels) / columns)
    figure = pyplot.figure(figsize=(4.2 * columns, 3 * rows), layout="constrained")
    by_steps = all(any(logs.get("timesteps_total", ())) for logs in runs.values())
    for place, name in enumerate(panels, 1):
        axis = figure.add_subplot(rows, columns, place)
        for number, (label, logs) in enumerate(runs.items()):
            epochs = np.arange(1, max(map(len, logs.values()), default=0) + 1)
            x = np.asarray(logs["timesteps_total"]) if by_steps else epochs
            _draw(axis, logs, name, x, label, f"C{number}")
        axis.set(title=_as_text(name), xlabel="environment steps" if by_steps else "epoch")
        axis.ticklabel_format(axis="x", scilimits=(0, 4))
        axis.grid(alpha=0.3)
    if len(figure.axes[0].lines) > 1:
        figure.axes[0].legend(fontsize="small")
    if path is not None:
        figure.savefig(path, dpi=110)
    return figure

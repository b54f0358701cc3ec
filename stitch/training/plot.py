"""Plots a run's log."""

import math
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_PANELS = {
    "reward": ("reward",),
    "share of replies": ("compiled", "correct", "hack", "abstained"),
    "speed of right replies": ("speedup", "stand-in speedup"),
    "loss": ("loss",),
}


def plot_log(lines: Sequence[Mapping[str, Any]], path: Path) -> None:
    """Writes a picture with a panel for each kind of figure that the log has."""
    # Not pyplot, which would choose a back end for the whole process.
    from matplotlib.figure import Figure

    logged = {name for line in lines for name in line}
    panels = {
        title: found for title, names in _PANELS.items() if (found := [x for x in names if x in logged])
    }
    figure = Figure(figsize=(4 * len(panels), 3.2), layout="constrained")
    for axes, (title, names) in zip(
        figure.subplots(1, len(panels), squeeze=False)[0], panels.items(), strict=True
    ):
        for name in names:
            values = [math.nan if line.get(name) is None else line[name] for line in lines]
            axes.plot([line["step"] for line in lines], values, marker=".", label=name)
        axes.set(title=title, xlabel="step")
        axes.legend()
    figure.savefig(path, dpi=110)

"""Fits a group of calibration constants to timings, and writes them to the data file."""

from collections.abc import Callable, Mapping
from dataclasses import asdict, replace
from pathlib import Path
from typing import TYPE_CHECKING, TypeVar

import numpy as np
import yaml
from numpy.typing import NDArray

if TYPE_CHECKING:
    from _typeshed import DataclassInstance

Costs = TypeVar("Costs", bound="DataclassInstance")
Vector = NDArray[np.float64]

# Moving a constant by a factor of e costs as much as one timing that is off by this share. So a constant
# that the timings say nothing about stays where it was.
_PRIOR_WEIGHT = 0.05
_MAX_FACTOR = 5.0
_ITERATIONS, _DERIVATIVE_STEP, _MIN_GAIN = 20, 1e-3, 2e-3
_DAMPINGS = (1e-4, 1e-2, 0.1, 1.0, 10.0, 100.0)
_JUMPS = np.log([0.5, 0.8, 0.9, 1.1, 2.0])


def fit_constants(start: Costs, log_errors: Callable[[Costs], Vector]) -> Costs:
    """The constants near `start` that minimise the squares of `log_errors`: log(estimate / timing) for each.

    It works on their logarithms, so they stay positive. Each stays within a factor of 5 of its start, and
    one whose name ends in `_share` stays at most 1.
    """
    names, origin = list(asdict(start)), np.array(list(asdict(start).values()), dtype=float)
    lowest = np.full(len(names), -np.log(_MAX_FACTOR))
    highest = np.where(
        [name.endswith("_share") for name in names], np.minimum(-np.log(origin), -lowest), -lowest
    )

    def constants(moves: Vector) -> Costs:
        values = origin * np.exp(np.clip(moves, lowest, highest))
        return replace(start, **dict(zip(names, values.tolist(), strict=True)))

    def residuals(moves: Vector) -> Vector:
        return np.concatenate([log_errors(constants(moves)), _PRIOR_WEIGHT * moves])

    moves = _descend(residuals, np.zeros(len(names)))
    return constants(_descend(residuals, _jump(residuals, moves)))


def _descend(residuals: Callable[[Vector], Vector], point: Vector) -> Vector:
    """Levenberg-Marquardt steps, until they gain next to nothing."""
    current, identity = residuals(point), np.eye(len(point))
    for _ in range(_ITERATIONS):
        nudged = np.stack([residuals(point + _DERIVATIVE_STEP * axis) for axis in identity], axis=1)
        jacobian = (nudged - current[:, None]) / _DERIVATIVE_STEP
        for damping in _DAMPINGS:
            step = np.linalg.solve(jacobian.T @ jacobian + damping * identity, -jacobian.T @ current)
            trial = residuals(point + step)
            if trial @ trial < (1 - _MIN_GAIN) * (current @ current):
                point, current = point + step, trial
                break
        else:
            break
    return point


def _jump(residuals: Callable[[Vector], Vector], point: Vector) -> Vector:
    """Tries large moves of one constant at a time. One under a `max` or a rounding may have no slope."""
    for axis in np.eye(len(point)):
        trials = [point, *(point + jump * axis for jump in _JUMPS)]
        point = min(trials, key=lambda trial: float(np.square(residuals(trial)).sum()))
    return point


def write_constants(path: Path, group: str, values: Mapping[str, float], measurement: str) -> None:
    """Replaces `values` of one `group` in the data file, each with the `measurement` that it came from."""
    data = yaml.safe_load(path.read_bytes())
    for name, value in values.items():
        data[group][name] = {"value": float(f"{value:.3g}"), "measurement": measurement}
    path.write_text(yaml.safe_dump(data, sort_keys=False, width=110), encoding="utf-8")

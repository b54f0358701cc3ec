"""The fitted constants of the cost models. A data file gives each one's value and its measurement."""

from dataclasses import dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import yaml

H100 = Path(__file__).with_name("h100.yaml")


@dataclass(frozen=True)
class LaunchCosts:
    """What one more kernel adds to a call."""

    kernel_seconds: float
    stream_step_seconds: float
    convolution_seconds: float


@dataclass(frozen=True)
class Calibration:
    """One group of constants for each cost model."""

    launch: LaunchCosts


@cache
def load_calibration(path: Path = H100) -> Calibration:
    data = yaml.safe_load(path.read_bytes())
    groups: dict[str, Any] = {group.name: group.type for group in fields(Calibration)}
    return Calibration(
        **{
            group: constants(**{name: float(entry["value"]) for name, entry in data[group].items()})
            for group, constants in groups.items()
        }
    )

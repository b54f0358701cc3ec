"""One of the survey's models as a program. Choose it with `--set name=NAME`."""

from typing import Any

from library_models import HELD_OUT, TUNING
from torch import Tensor, nn

name = "swin"
CASES = TUNING | HELD_OUT


class Model(nn.Module):
    def __new__(cls) -> Any:
        return CASES[name].model()


def get_inputs() -> dict[str, Tensor]:
    return CASES[name].inputs(CASES[name].dtype)


def get_dynamic_shapes() -> dict[str, Any] | None:
    return CASES[name].dynamic_shapes()

"""The strategies that take any step of their kind."""

from typing import Literal

from stitch.kernels.base import KernelConfig


class Loops(KernelConfig):
    """The generic kernel: `team` threads share each reduced row, and take `vector` elements at a time.

    Where rows are overlapping windows, as in a depthwise convolution, a thread may take several `windows`.
    """

    name: Literal["loops"] = "loops"
    vector: int = 1
    team: int = 1
    block: int = 256
    windows: int = 1


class InPyTorch(KernelConfig):
    """For a foreign op: the step calls back into PyTorch."""

    name: Literal["pytorch"] = "pytorch"

"""The strategies that take any step of their kind."""

from typing import Literal

from stitch.kernels.base import KernelConfig


class Loops(KernelConfig):
    """The generic kernel, in which `threads_per_row` share each reduced row.

    Where rows are overlapping windows, as in a depthwise convolution, a thread may take several `windows`.
    """

    name: Literal["loops"] = "loops"
    vector_width: int = 1
    threads_per_row: int = 1
    block_size: int = 256
    windows: int = 1


class InPyTorch(KernelConfig):
    """For a foreign op: the step calls back into PyTorch."""

    name: Literal["pytorch"] = "pytorch"

"""What the frozen baselines add to `torch.compile`: freezing, `cudnn.benchmark` and channels-last.

Freezing makes the weights constants, so Inductor can fold a batch norm into its convolution or merge
projections. None of this may change the model, or the baselines that run on PyTorch's defaults.
"""

import copy
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, contextmanager
from typing import Any, TypeVar

import torch
from torch import nn

from stitch.timing.clock import synchronize

Returned = TypeVar("Returned")

# Discarding the parameters would leave eager, and the user, a model that cannot run.
OPTIONS: dict[str, Any] = {"freezing": True, "freezing_discard_parameters": False}
_CONVOLUTIONS = (nn.Conv2d, nn.ConvTranspose2d, nn.Conv3d, nn.ConvTranspose3d)


def freezing() -> AbstractContextManager[None]:
    """Turns freezing on while Dynamo traces. `torch.compile`'s `options` reach only Inductor, after that.

    The options are needed too: without them, Dynamo would reuse the code of the plain `torch.compile`.
    """
    from torch._inductor import config

    return config.patch(OPTIONS)


def has_convolutions(model: nn.Module) -> bool:
    return any(isinstance(module, _CONVOLUTIONS) for module in model.modules())


def with_channels_last(model: nn.Module) -> nn.Module:
    """A copy of the model whose convolutions have channels-last weights, and so run in that layout."""
    twin = copy.deepcopy(model)
    nn.utils.convert_conv2d_weight_memory_format(twin, torch.channels_last)
    nn.utils.convert_conv3d_weight_memory_format(twin, torch.channels_last_3d)
    return twin


class CudnnBenchmarkThread:
    """A thread in which cuDNN times its algorithms for each new convolution, and keeps the fastest.

    PyTorch caches that choice by thread and shape, whatever `cudnn.benchmark` was. In the caller's thread the
    flag would do nothing once eager had run, or else would change what eager runs.
    """

    def __init__(self, device: torch.device) -> None:
        arguments = (torch.empty(0, device=device).device, torch.get_default_device())
        self._thread = ThreadPoolExecutor(1, "cudnn-benchmark", _adopt_devices, arguments)

    def run(self, work: Callable[[], Returned]) -> Returned:
        """Does `work` in the thread, and waits for it."""
        with _cudnn_benchmark():
            return self._thread.submit(work).result()


def _adopt_devices(device: torch.device, default: torch.device) -> None:
    """Gives a new thread its creator's current GPU and default device, which are both per thread."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        # The first call into the CUDA runtime makes the device's context current.
        synchronize(device)
    if default.type != "cpu":
        torch.set_default_device(default)


@contextmanager
def _cudnn_benchmark() -> Iterator[None]:
    # `cudnn.flags` would also reset the TF32 setting.
    before, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True
    try:
        yield
    finally:
        torch.backends.cudnn.benchmark = before

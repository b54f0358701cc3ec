"""PyTorch's memory, streams and devices, in the form that the C interface takes them."""

from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from stitch.runtime.native import ARENA_ALIGNMENT, address_table


def table_of(tensors: Mapping[str, Tensor]) -> tuple[object, int]:
    return address_table({key: tensor.data_ptr() for key, tensor in tensors.items()})


def scratch_memory(nbytes: int, device: torch.device) -> Tensor:
    """An arena or a workspace. On the CPU it holds NaNs, so that a step that relies on zeros shows."""
    if device.type == "cuda":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    padded = torch.full((nbytes + ARENA_ALIGNMENT,), 0xFF, dtype=torch.uint8, device=device)
    start = -padded.data_ptr() % ARENA_ALIGNMENT
    return padded[start : start + nbytes]


def allocator(shape: tuple[int, ...], dtype: torch.dtype, device: torch.device) -> Callable[[], Tensor]:
    """A function that makes an empty, dense tensor."""
    public = partial(torch.empty, shape, dtype=dtype, device=device)
    # What Inductor calls. It skips the dispatcher, which is most of the cost, and uses the current GPU.
    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", None)
    if device.type != "cuda" or direct is None:
        return public
    strides = torch.empty(shape, device="meta").stride()
    index, current = device.index, torch._C._cuda_getDevice
    return lambda: direct(shape, strides, dtype) if current() == index else public()


def stream_getter(device: torch.device) -> Callable[[], int]:
    # The public call makes a Stream object, which takes several microseconds.
    return partial(torch._C._cuda_getCurrentRawStream, device.index) if device.type == "cuda" else lambda: 0


def current_stream(device: torch.device) -> int:
    return stream_getter(device)()


def on_device(device: torch.device) -> torch.cuda.device:
    """Makes a GPU current. For the CPU it does nothing."""
    return torch.cuda.device(device.index if device.type == "cuda" else -1)

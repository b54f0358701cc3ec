"""PyTorch's memory, streams and devices, in the form that the C interface takes them."""

import threading
from collections import deque
from collections.abc import Callable, Mapping
from functools import partial

import torch
from torch import Tensor

from stitch.runtime.native import ARENA_ALIGNMENT, address_table

_LEAST_STAGED_BYTES, _STAGING_BYTES = 4 << 20, 32 << 20
# The ends of the latest uploads. PyTorch reuses a piece of pinned memory once its upload has ended.
_MOST_UPLOADS = 3
_uploads: deque[torch.Event] = deque()
_uploads_lock = threading.Lock()


def table_of(tensors: Mapping[str, Tensor]) -> tuple[object, int]:
    return address_table({key: tensor.data_ptr() for key, tensor in tensors.items()})


def scratch_memory(nbytes: int, device: torch.device) -> Tensor:
    """An arena or a workspace. On the CPU it holds NaNs, so that a step that relies on zeros shows."""
    if device.type == "cuda":
        return torch.empty(nbytes, dtype=torch.uint8, device=device)
    padded = torch.full((nbytes + ARENA_ALIGNMENT,), 0xFF, dtype=torch.uint8, device=device)
    start = -padded.data_ptr() % ARENA_ALIGNMENT
    return padded[start : start + nbytes]


def fill(target: Tensor, source: Tensor) -> Tensor:
    """`target.copy_(source)`, on the current stream.

    All cores stage an upload in pinned memory, where the driver would use one. The next piece is staged
    while the last is on its way, so the copy may still be running when this returns.
    """
    is_upload = target.is_cuda and source.is_cpu and source.nbytes >= _LEAST_STAGED_BYTES
    if not (is_upload and target.is_contiguous() and source.is_contiguous()):
        return target.copy_(source)
    stream, step = torch.cuda.current_stream(target.device), _STAGING_BYTES // source.itemsize
    for place, piece in zip(target.view(-1).split(step), source.view(-1).split(step), strict=True):
        staged = torch.empty(piece.shape, dtype=piece.dtype, device="cpu", pin_memory=True)
        place.copy_(staged.copy_(piece), non_blocking=True)
        with _uploads_lock:
            _uploads.append(stream.record_event())
            if len(_uploads) > _MOST_UPLOADS:
                _uploads.popleft().synchronize()
    return target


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

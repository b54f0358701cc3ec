"""Runs the steps that a build left in PyTorch. The library calls back, so it still links no PyTorch."""

from __future__ import annotations

import ctypes
from ctypes import POINTER, c_char_p, c_int32, c_int64, c_void_p
from types import SimpleNamespace
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    import torch


class _View(ctypes.Structure):
    _fields_ = (
        ("data", c_void_p), ("dtype", c_char_p), ("rank", c_int32),
        ("shape", POINTER(c_int64)), ("strides", POINTER(c_int64)),
    )  # fmt: skip


class _Error(ctypes.Structure):
    _fields_ = (("message", ctypes.c_char * 1024),)


_Callback = ctypes.CFUNCTYPE(c_int32, c_char_p, POINTER(_View), c_int32, c_void_p, POINTER(_Error))


def serve_fallbacks(library: ctypes.CDLL, on_gpu: bool) -> None:
    """Registers the callback that runs the library's fallback steps."""
    library.stitch_set_fallback(_CALLBACKS[on_gpu])


def _callback(on_gpu: bool) -> Any:
    def run(code: bytes, views: Any, count: int, stream: int | None, error: Any) -> int:
        try:
            _compute(code.decode(), views[:count], on_gpu)
        except BaseException as failure:  # ctypes would swallow it, and report success.
            error.contents.message = (str(failure) or type(failure).__name__).encode()[:1000]
            return 1
        return 0

    return _Callback(run)


def _compute(code: str, views: list[_View], on_gpu: bool) -> None:
    # Only now, so that a process which runs a build without fallbacks need not import PyTorch.
    import torch

    from stitch.reference import foreign

    # The library has made its device current, and was called with that device's current stream.
    device = torch.device("cuda", torch.cuda.current_device()) if on_gpu else torch.device("cpu")
    with torch.no_grad(), torch.autocast(device.type, enabled=False):
        *operands, result = (_tensor(view, device) for view in views)
        result.copy_(foreign.run(code, operands, device))


def _tensor(view: _View, device: torch.device) -> torch.Tensor:
    import torch

    dtype, shape, strides = (
        getattr(torch, view.dtype.decode()),
        view.shape[: view.rank],
        view.strides[: view.rank],
    )
    if 0 in shape:
        return torch.empty(shape, dtype=dtype, device=device)
    nbytes = (1 + sum((n - 1) * stride for n, stride in zip(shape, strides, strict=True))) * dtype.itemsize
    if device.type == "cuda":
        interface = {"shape": (nbytes,), "typestr": "|u1", "data": (view.data, False), "version": 2}
        memory = torch.as_tensor(SimpleNamespace(__cuda_array_interface__=interface), device=device)
    else:
        memory = torch.frombuffer((ctypes.c_char * nbytes).from_address(view.data), dtype=torch.uint8)
    return memory.view(dtype).as_strided(shape, strides)


# Libraries stay loaded, so these must live as long as the process.
_CALLBACKS = {on_gpu: _callback(on_gpu) for on_gpu in (False, True)}

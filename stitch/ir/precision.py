"""Reads and sets PyTorch's TF32 switches.

PyTorch has two sets: `allow_tf32`, and a tree of `fp32_precision` values in which "none" inherits. Reading
the first raises while the two disagree. The functions of `torch._C` also work once the flags are frozen.
"""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from stitch.ir.graph import Precision

_get, _set = torch._C._get_fp32_precision_getter, torch._C._set_fp32_precision_setter
# Parents come first.
_TREE = [
    ("generic", "all"),
    *((backend, op) for backend in ("cuda", "mkldnn") for op in ("all", "matmul", "conv", "rnn")),
]


def current_precision() -> Precision:
    return Precision(_get("cuda", "matmul") == "tf32", _get("cuda", "conv") == "tf32")


@contextmanager
def using_precision(precision: Precision) -> Iterator[None]:
    """Sets both sets of switches to `precision`, with full float32 on the CPU, and puts each back after."""
    with ExitStack() as undo:
        for switch, effective in [(switch, _get(*switch)) for switch in _TREE]:
            # Its parents are "none" by now, so a value that has changed was inherited.
            undo.callback(_set, *switch, effective if _get(*switch) == effective else "none")
            _set(*switch, "none")
        undo.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
        undo.callback(torch._C._set_cudnn_allow_tf32, _cudnn_allows_tf32())
        torch._C._set_cublas_allow_tf32(precision.tf32_matmul)
        torch._C._set_cudnn_allow_tf32(precision.tf32_convolution)
        yield


def _cudnn_allows_tf32() -> bool:
    """cuDNN's older switch. With the tree cleared, its getter raises exactly if it is on."""
    try:
        return torch._C._get_cudnn_allow_tf32()
    except RuntimeError:
        return True

"""Notices writes to tensors without reading their values.

Version counters miss `.data`, fused optimisers and inference mode. But whatever writes to a storage first
asks it for a writable pointer, and that ends the storage's copy-on-write state. With no other owner of the
memory, nothing is copied and the address stays.
"""

import contextlib
import threading
import weakref
from collections.abc import Iterable

import torch
from torch import Tensor

_watches: "weakref.WeakSet[WriteWatch]" = weakref.WeakSet()
_arming = threading.Lock()


class WriteWatch:
    """It cannot see a raw pointer from before it began, such as one in a captured CUDA graph.

    Memory that PyTorch shares with NumPy, a file or another process always counts as written.
    """

    def __init__(self, tensors: Iterable[Tensor]) -> None:
        self._tensors = [tensor.detach() for tensor in tensors if tensor.numel()]
        self._was_written = False
        with _arming:
            # Another watch may be on the same storage, and must not lose the trace of a write.
            for other in _watches:
                other.was_written()
            for tensor in self._tensors:
                if tensor.untyped_storage().resizable():
                    with contextlib.suppress(RuntimeError):  # its allocator has no copy-on-write
                        torch._lazy_clone(tensor)
            _watches.add(self)

    def was_written(self) -> bool:
        """May also be true after a mere read, since some operators ask for a writable pointer anyway."""
        if not all(map(torch._C._is_cow_tensor, self._tensors)):  # type: ignore[attr-defined]
            self._was_written = True
        return self._was_written

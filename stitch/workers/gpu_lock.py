"""A lock for each GPU of this machine, which every process of one user shares."""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeAlias

if TYPE_CHECKING:
    import torch

# Work that measures is alone on its GPU. Work that only checks results shares it.
GpuNeed: TypeAlias = Literal["shared", "alone", "unused"]


def lock_path(device: "torch.device") -> Path:
    """By the GPU's UUID, since its index differs between processes under CUDA_VISIBLE_DEVICES."""
    import torch

    name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
    return Path(tempfile.gettempdir(), f"stitch-{os.getuid()}-{name}.lock")


class GpuLock:
    """One holder of the lock at `path`. While it holds any of it, it must not wait for another holder."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.held: GpuNeed = "unused"
        self._lock, self._queue = path.open("a"), path.with_suffix(".queue").open("a")

    def take(self, need: GpuNeed) -> None:
        """Taking again what is held lets those go first who are waiting."""
        fcntl.flock(self._lock, fcntl.LOCK_UN)
        self.held = "unused"
        if need == "unused":
            return
        # Without the queue, sharers that overlap would keep out one who wants to be alone for ever.
        fcntl.flock(self._queue, fcntl.LOCK_EX)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX if need == "alone" else fcntl.LOCK_SH)
        finally:
            fcntl.flock(self._queue, fcntl.LOCK_UN)
        self.held = need

    def close(self) -> None:
        self.take("unused")
        self._lock.close()
        self._queue.close()


@contextmanager
def turn(device: "torch.device", alone: bool) -> Iterator[None]:
    with closing(GpuLock(lock_path(device))) as turns:
        turns.take("alone" if alone else "shared")
        yield

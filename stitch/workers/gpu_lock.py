"""The GPU lock: a readers-writer lock for each GPU, which all processes of one user share.

Work that measures holds it exclusively. Work that only checks results shares it, and compiling holds nothing.
"""

import fcntl
import os
import tempfile
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path
from typing import IO, TYPE_CHECKING, Literal, Self, TypeAlias

from stitch.progress import WorkClock

if TYPE_CHECKING:
    import torch

LockMode: TypeAlias = Literal["shared", "exclusive", "released"]


def lock_path(device: "torch.device") -> Path:
    """The lock's file. It goes by the GPU's UUID, since the index differs under CUDA_VISIBLE_DEVICES."""
    import torch

    name = torch.cuda.get_device_properties(device).uuid if device.type == "cuda" else "cpu"
    return Path(tempfile.gettempdir(), f"stitch-{os.getuid()}-{name}.lock")


class GpuLock:
    """One holder of the lock at `path`. Without a path it locks nothing. `clock` is paused while it waits.

    Blocks nest, and each restores the mode before it. A change of mode first lets go, so two sharers that
    both ask for exclusive use cannot deadlock. A holder must not wait for another holder in any other way.
    """

    def __init__(self, path: Path | None = None, clock: WorkClock | None = None) -> None:
        self.path = path
        self.mode: LockMode = "released"
        self._clock = clock or WorkClock()
        self._file: IO[str] | None = None
        self._may_yield = True

    @classmethod
    def of(cls, device: "torch.device", clock: WorkClock | None = None) -> Self:
        return cls(lock_path(device), clock)

    def exclusive(self) -> AbstractContextManager[None]:
        return self.holding("exclusive")

    def shared(self) -> AbstractContextManager[None]:
        """Holds at least a share: within an exclusive block, the lock stays exclusive."""
        return self.holding("exclusive" if self.mode == "exclusive" else "shared")

    @contextmanager
    def shared_without_yielding(self) -> Iterator[None]:
        """Holds a share for work that keeps the GPU busy in the background, and so cannot step aside."""
        before, self._may_yield = self._may_yield, False
        try:
            with self.shared():
                yield
        finally:
            self._may_yield = before

    @contextmanager
    def holding(self, mode: LockMode) -> Iterator[None]:
        before = self.mode
        try:
            self.set_mode(mode)
            yield
        finally:
            self.set_mode(before)

    def stepping_aside(self) -> AbstractContextManager[None]:
        """Lets go of a share for a while. A measurer that waited for it would hold up all other sharers."""
        return self.holding("released" if self.mode == "shared" and self._may_yield else self.mode)

    def yield_share(self) -> None:
        """Lets those who wait to measure go first. Long shared work calls it whenever the GPU is idle."""
        if self.mode == "shared" and self._may_yield:
            self.set_mode("released")
            self.set_mode("shared")

    def set_mode(self, mode: LockMode) -> None:
        if mode == self.mode:
            return
        if self._file is not None:
            # Closing is not enough while a forked child has the file open.
            fcntl.flock(self._file, fcntl.LOCK_UN)
            self._file.close()
        self._file, self.mode = None, "released"
        if self.path is not None and mode != "released":
            with self._clock.paused():
                self._file = _acquire(self.path, fcntl.LOCK_EX if mode == "exclusive" else fcntl.LOCK_SH)
        self.mode = mode


def _acquire(path: Path, operation: int) -> IO[str]:
    # Without the queue, sharers that overlap would starve whoever wants exclusive use.
    with path.with_suffix(".queue").open("a") as queue:
        fcntl.flock(queue, fcntl.LOCK_EX)
        file = path.open("a")
        try:
            fcntl.flock(file, operation)
        finally:
            fcntl.flock(queue, fcntl.LOCK_UN)
    return file

"""Shares a GPU's memory among the builds of a suite, so that large ones do not crowd each other out."""

import fcntl
import time
from pathlib import Path
from typing import IO, Self

import torch

from stitch.baselines.client import bytes_to_verify
from stitch.ir.graph import Graph
from stitch.workers.gpu_lock import lock_path

PERMITS = 4
# The rest is for the inputs and contexts of builds that wait, and for builds too small to need a permit.
_PERMITTED_SHARE = 0.65
_POLL_SECONDS = 0.02


def permits_for(nbytes: int, memory_bytes: int) -> int:
    """How many permits a build needs that takes `nbytes` of a GPU's `memory_bytes`."""
    return min(PERMITS, int(PERMITS * nbytes / (_PERMITTED_SHARE * memory_bytes) + 0.25))


class MemorySemaphore:
    """A claim on `count` of a GPU's permits, which are lock files beside the GPU lock at `path`.

    Whoever waits for them must not hold the GPU lock.
    """

    def __init__(self, path: Path, count: int) -> None:
        self._path = path
        self._count = count
        self._held: list[IO[str]] = []

    @classmethod
    def for_build(cls, graph: Graph, device: torch.device) -> Self:
        if device.type != "cuda":
            return cls(lock_path(device), 0)
        memory = torch.cuda.get_device_properties(device).total_memory
        return cls(lock_path(device), permits_for(bytes_to_verify(graph), memory))

    def take(self, wait: bool) -> bool:
        """Takes all the permits or none, and says whether they are now held."""
        if len(self._held) == self._count:
            return True
        # Only the head of the queue collects permits, so no two hold a part of what each other needs.
        with self._path.with_suffix(".permits").open("a") as queue:
            if _lock(queue, wait):
                while not self._collect() and wait:
                    time.sleep(_POLL_SECONDS)
                if len(self._held) < self._count:
                    self.close()
        return bool(self._held)

    def close(self) -> None:
        while self._held:
            self._held.pop().close()

    def _collect(self) -> bool:
        for number in range(PERMITS):
            permit = self._path.with_suffix(f".permit{number}").open("a")
            if len(self._held) < self._count and _lock(permit, wait=False):
                self._held.append(permit)
            else:
                permit.close()
        return len(self._held) == self._count


def _lock(file: IO[str], wait: bool) -> bool:
    try:
        fcntl.flock(file, fcntl.LOCK_EX | (0 if wait else fcntl.LOCK_NB))
    except BlockingIOError:
        return False
    return True

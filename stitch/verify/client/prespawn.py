"""Starts a worker ahead of need. Imports no torch, so the worker's start-up overlaps the caller's own."""

from dataclasses import replace
from pathlib import Path
from types import TracebackType
from typing import Self

from stitch.workers.process import Launch, Process

SERVICE = "stitch.verify.worker.service"
PEERS = Launch("stitch.baselines.pytorch", trusted=True)
DRIVER = Path("/dev/nvidiactl")


class Workers:
    """A source of worker processes. `device` lets the first one set up CUDA while it waits.

    If the work will be `timed` on a GPU, the peers' process starts now too.
    """

    def __init__(
        self,
        device: str | None = None,
        launch: Launch | None = None,
        timed: bool = False,
        baselines: Launch = PEERS,
    ) -> None:
        self._baselines = baselines
        self.launch = replace(launch or Launch(SERVICE), arguments=(device or "",), may_fork=True)
        self._spare: Process | None = Process(self.launch)
        self._latest: Process | None = None
        self._interrupted = False
        self._peers = Process(self._baselines) if timed and device != "cpu" and DRIVER.exists() else None

    def take_for_peers(self) -> Process:
        process, self._peers = self._peers or Process(self._baselines), None
        return process

    def take(self) -> Process:
        self._latest, self._spare = self._spare or Process(self.launch), None
        if self._interrupted:
            self._latest.interrupt()
        return self._latest

    def interrupt(self) -> None:
        """From any thread: ends the worker that is in use, and every later one."""
        self._interrupted = True
        if self._latest is not None:
            self._latest.interrupt()

    def prepare(self) -> None:
        self._spare = self._spare or Process(self.launch)

    def close(self) -> None:
        if self._spare is not None:
            self.take().stop()
        if self._peers is not None:
            self.take_for_peers().stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, trace: TracebackType | None
    ) -> None:
        self.close()

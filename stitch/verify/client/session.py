"""The judge's end of a worker: what it holds, how long it may take, and whose fault a failure is."""

import math
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from typing import Any

import torch

from stitch.errors import (
    OUT_OF_MEMORY_FIX,
    HarnessError,
    memory_error,
)
from stitch.verify.client.blame import blame, lacks_memory
from stitch.verify.client.handle import Handle
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.replies import read_findings
from stitch.verify.inputs.weights import WeightSet
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import NO_SANDBOX, Start
from stitch.workers.rpc import Worker, WorkerFailure

SMALL_REPLY_BYTES = 1 << 20
_SANDBOX_FIX = (
    "Some drivers need more than the sandbox allows. If you trust the code that is judged, "
    f"pass --no-sandbox or set {NO_SANDBOX}=1."
)


class Session:
    """A worker that is started again after it fails. `allowance` is the time that candidates have left.

    Under a sanitizer the worker is `bare`: its buffers have no junk and no guard bands.
    """

    def __init__(
        self,
        workers: Workers,
        device: torch.device,
        bare: bool = False,
        start_seconds: float = 300,
        lock: GpuLock | None = None,
    ) -> None:
        self.device = device
        self.allowance = math.inf
        self.started: Start | None = None
        self._bare = bare
        self.lock = lock or GpuLock()
        self._start_seconds = start_seconds
        self._workers = workers
        self._worker: Worker | None = None
        self._subjects: dict[str, Any] = {}
        self._weight_sets: set[str] = set()
        self._has_tensors = False

    def start(self) -> Worker:
        if self._worker is not None and self._worker.alive:
            return self._worker
        self._subjects, self._weight_sets, self._has_tensors = {}, set(), False
        worker = Worker(self._workers.take(), self.device)
        try:
            worker.call("start", self._start_seconds, device=str(self.device), bare=self._bare)
        except WorkerFailure as failure:
            if lacks_memory(failure):
                cause = "The GPU ran out of memory while the worker started."
                raise HarnessError(cause, OUT_OF_MEMORY_FIX) from None
            cause = f"The worker could not start: {failure.words}\n{failure.output[-2000:]}".strip()
            raise HarnessError(cause, _SANDBOX_FIX if worker.process.start.protections else "") from None
        self._worker, self.started = worker, worker.process.start
        return worker

    def open(self, subject: Handle) -> Any:
        """Loads `subject` unless it is loaded, and gives what its runner says of itself."""
        self.start()
        if subject.name not in self._subjects:
            reply = self.ask(subject, "open", kind=subject.kind, arguments=subject.arguments)
            read_findings(reply, "on loading")
            self._subjects[subject.name] = reply
        return self._subjects[subject.name]

    def keep_only(self, subjects: Collection[Handle]) -> None:
        if self._worker is not None and self._worker.alive:
            for name in self._subjects.keys() - {subject.name for subject in subjects}:
                self.ask(Handle(name, "library"), "close")
                del self._subjects[name]

    def use_weights(self, subject: Handle, weights: WeightSet) -> None:
        """Also resets the subject's state."""
        self.open(subject)
        sent = None if weights.name in self._weight_sets else weights.by_key
        self._weight_sets = self._weight_sets | {weights.name} if weights.kept else {weights.name}
        self.ask(subject, "use_weights", name=weights.name, weights=sent, keep=sorted(self._weight_sets))

    def forget_weights(self) -> None:
        """Before another model's candidate, whose weight sets go by the same names."""
        self._weight_sets = set()

    def ask(self, subject: Handle, method: str, max_bytes: float = 0, /, **arguments: Any) -> Any:
        """Raises Stopped if the candidate is at fault."""
        worker = self.start()
        self._has_tensors |= method != "open"
        self.lock.yield_share()
        seconds, limit = min(self.allowance, 1e6), max_bytes + SMALL_REPLY_BYTES
        try:
            return worker.call(method, seconds, limit, subject=subject.name, **arguments)
        except WorkerFailure as failure:
            raise blame(subject, failure, self._has_tensors) from None
        finally:
            self.allowance = worker.seconds_left

    @contextmanager
    def making_room(self, subject: Handle, needed: bool) -> Iterator[None]:
        """Around a call with huge tensors: neither process can use the memory that the other has cached."""
        if needed:
            torch.cuda.empty_cache()
        yield
        if needed:
            self.ask(subject, "release_memory")

    def discard_worker(self) -> None:
        """A wrong candidate may have written anywhere, so the next one gets a new process."""
        self.close()
        self._workers.prepare()

    def close(self) -> str:
        """Gives what the worker printed."""
        worker, self._worker = self._worker, None
        if worker is None:
            return ""
        worker.close()
        return worker.process.stop().output


@contextmanager
def explaining_memory(doing: str) -> Iterator[None]:
    try:
        yield
    except RuntimeError as error:
        if explained := memory_error(error, doing):
            raise explained from None
        raise

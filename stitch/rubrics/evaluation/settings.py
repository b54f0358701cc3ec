"""How a reward sets up the judge: one seed for a whole group, the limits on each candidate, warm workers."""

import atexit
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cache

import torch

from stitch.settings import StrictModel
from stitch.verify.client.prespawn import SERVICE, Workers
from stitch.verify.client.session import Session
from stitch.verify.reference import Reference
from stitch.verify.verifier import Judge
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import Launch

# Of the GPU's memory, what each process that judges may keep from one candidate to the next.
KEPT_MEMORY_SHARE = 1 / 64


class EvaluationSettings(StrictModel):
    """What all candidates of a group are judged under. `lenient` looks only at a module's output.

    With `one_queue`, a worker's streams share one of the GPU's work queues. The driver makes contexts one at
    a time, and such a context took an H100 0.17 s where one with the usual eight took 0.5. A `Race` needs it
    too, so that no stream can start before its clock does.
    """

    device: str
    seed: int
    timeout: float
    timed: bool
    sanitize: bool
    lenient: bool = False
    memory_bytes: int | None = None
    one_queue: bool = False

    @property
    def launch(self) -> Launch:
        return Launch(SERVICE, memory_bytes=self.memory_bytes)

    def session(self, device: torch.device, shared: bool) -> Session:
        """This process's session for the candidates that may share a worker, or for those that may not."""
        return _session(device, self.memory_bytes, self.one_queue, shared)

    @contextmanager
    def judge(self, reference: Reference, device: torch.device, shared: bool = False) -> Iterator[Judge]:
        """A judge for one candidate. All make the same draws.

        Unless it is `shared`, the worker has run nothing before and ends afterwards. The next one starts
        then, and so gets ready while its candidate compiles.
        """
        session = self.session(device, shared)
        try:
            with Judge(reference, device, self.seed, session, self.timeout, GpuLock.of(device)) as judge:
                yield judge
        finally:
            if not shared:
                session.discard_worker()
            release_if_much(device)

    def incumbents_judge(self, reference: Reference, device: torch.device) -> Judge:
        """A judge that only readies the shown code for a race. It takes no lock: the candidate's has that."""
        return Judge(reference, device, self.seed, self.session(device, shared=True), self.timeout)


@cache
def _session(device: torch.device, memory_bytes: int | None, one_queue: bool, shared: bool) -> Session:
    environment = {"CUDA_DEVICE_MAX_CONNECTIONS": "1"} if one_queue else {}
    launch = Launch(SERVICE, memory_bytes=memory_bytes, is_one_of_many=True, environment=environment)
    workers = Workers(device.type, launch)
    session = Session(workers, device)
    atexit.register(workers.close)
    atexit.register(session.close)
    return session


def release_if_much(device: torch.device) -> None:
    """To free memory and take it again waits for the driver, which every worker needs for its context."""
    if device.type == "cuda":
        total = torch.cuda.get_device_properties(device).total_memory
        if torch.cuda.memory_reserved(device) > KEPT_MEMORY_SHARE * total:
            torch.cuda.empty_cache()


def gpu_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else ""

"""One interface for running jobs, and its default: processes on this machine."""

import contextlib
import os
import socket
import threading
from collections import deque
from collections.abc import Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

import torch

from stitch.workers.process import Launch, Process
from stitch.workers.rpc import Worker, WorkerFailure

GRACE_SECONDS = 5
CLEAN_UP_SECONDS = 60
REMEMBERED_AFFINITIES = 16


@dataclass(frozen=True)
class Job:
    """Calls `module:function` on `payload`. The payload and the result are JSON values.

    A job gets `threads` for its arithmetic. With `fresh` it has a process to itself. A `clean_up` is
    another such function, which runs after it and says whether the process can take more jobs.
    Jobs of one `affinity` load the same things, so a process that has run one is preferred for the next.
    """

    function: str
    payload: Mapping[str, Any] = field(default_factory=dict)
    seconds: float = 3600.0
    threads: int = 1
    fresh: bool = False
    clean_up: str | None = None
    affinity: str | None = None


class JobLost(Exception):
    """A job has no result: it raised, ran out of time, or its process or machine went away."""


class Executor(Protocol):
    """Runs jobs, here or on a cluster."""

    @property
    def slots(self) -> int:
        """How many jobs run at once."""

    def submit(self, job: Job) -> Future[Any]:
        """Starts a job. Its future fails with JobLost and nothing else, and other jobs go on."""

    def close(self) -> None:
        """Ends the jobs that still run."""


class Processes:
    """Runs a job for each thread that asks. Processes are kept, as one takes seconds to import PyTorch."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._idle: list[tuple[int, Worker]] = []
        self._busy: set[Worker] = set()
        self._affinities: WeakKeyDictionary[Worker, deque[str]] = WeakKeyDictionary()
        self._closed = False

    def idle_affinities(self) -> set[str]:
        with self._lock:
            return {affinity for _, worker in self._idle for affinity in self._affinities[worker]}

    def run(self, job: Job, taken: Worker | None = None) -> Any:
        worker = taken or self.take(job)
        try:
            result = worker.call("run", job.seconds, function=job.function, payload=dict(job.payload))
            with contextlib.suppress(WorkerFailure):
                if job.clean_up and not worker.call(
                    "run", CLEAN_UP_SECONDS, function=job.clean_up, payload={}
                ):
                    worker.close()
            return result
        except WorkerFailure as failure:
            last_lines = " ".join(failure.output.strip().splitlines()[-2:])[-400:]
            raise JobLost(f"{failure.kind}: {failure.words}. {last_lines}".strip()) from None
        finally:
            self._give_back(job, worker)

    def close(self) -> None:
        with self._lock:
            self._closed, idle, self._idle = True, self._idle, []
            for worker in (*self._busy, *(worker for _, worker in idle)):
                # All start to end at once. This also wakes the thread that waits for a busy one.
                with contextlib.suppress(OSError):
                    worker.process.socket.shutdown(socket.SHUT_RDWR)
        for _, worker in idle:
            worker.close()

    def take(self, job: Job) -> Worker:
        """A process for `run`: one with the job's affinity, else the longest idle, else a new one."""
        with self._lock:
            if self._closed:
                raise JobLost("the executor is closed")
            fitting = [entry for entry in self._idle if entry[0] == job.threads and not job.fresh]
            kept = max(fitting, key=lambda entry: job.affinity in self._affinities[entry[1]], default=None)
            if kept:
                self._idle.remove(kept)
            worker = kept[1] if kept else _start(job.threads)
            self._busy.add(worker)
            known = self._affinities.setdefault(worker, deque(maxlen=REMEMBERED_AFFINITIES))
            if job.affinity:
                with contextlib.suppress(ValueError):
                    known.remove(job.affinity)
                known.append(job.affinity)
            return worker

    def _give_back(self, job: Job, worker: Worker) -> None:
        with self._lock:
            self._busy.remove(worker)
            if worker.alive and not job.fresh and not self._closed:
                self._idle.append((job.threads, worker))
                return
        worker.close()


def _start(threads: int) -> Worker:
    environment = dict.fromkeys(("OMP_NUM_THREADS", "TORCHINDUCTOR_COMPILE_THREADS"), str(threads))
    try:
        launch = Launch("stitch.workers.jobs", trusted=True, patience=GRACE_SECONDS, environment=environment)
        process = Process(launch)
    except OSError as error:
        raise JobLost(f"no process could start: {error.strerror}") from None
    return Worker(process, torch.device("cpu"))


class LocalExecutor:
    """Runs jobs in processes on this machine, by default one for each core.

    Jobs start in order, except that an idle process first takes those of its own affinities.
    """

    def __init__(self, slots: int | None = None) -> None:
        self.slots = slots or len(os.sched_getaffinity(0))
        self._processes = Processes()
        self._threads = ThreadPoolExecutor(self.slots)
        self._choosing = threading.Lock()
        self._waiting: dict[Future[Any], Job] = {}

    def submit(self, job: Job) -> Future[Any]:
        future = Future[Any]()
        with self._choosing:
            self._threads.submit(self._run_one)
            self._waiting[future] = job
        return future

    def close(self) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        self._processes.close()
        self._threads.shutdown()
        for future in self._waiting:
            future.cancel()

    def _run_one(self) -> None:
        try:
            with self._choosing:
                warm = self._processes.idle_affinities()
                suited = (future for future, job in self._waiting.items() if job.affinity in warm)
                future = next(suited, next(iter(self._waiting)))
                job = self._waiting.pop(future)
                if not future.set_running_or_notify_cancel():
                    return
                worker = self._processes.take(job)
            future.set_result(self._processes.run(job, worker))
        except Exception as error:
            future.set_exception(error)

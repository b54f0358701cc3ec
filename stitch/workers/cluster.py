"""The executor on a Dask cluster. Each of its machines needs the same version of stitch."""

import threading
import time
from concurrent.futures import CancelledError, Future, ThreadPoolExecutor
from functools import cache
from typing import Any

from stitch.errors import HarnessError, UsageError
from stitch.workers.executors import Executor, Job, JobLost, LocalExecutor, Processes

CONNECT_SECONDS = 10
POLL_SECONDS = 1.0
# Dask holds a job for ever while it has no worker. Past this, the job counts as lost.
SECONDS_WITHOUT_WORKERS = 60.0
MAX_WAITING_JOBS = 512

_first_job = threading.Lock()


def open_executor(cluster: str | None, slots: int | None = None) -> Executor:
    return ClusterExecutor(cluster) if cluster else LocalExecutor(slots)


class ClusterExecutor:
    """Runs each job in a child of Dask's worker, so one that crashes or hangs takes no worker with it."""

    def __init__(self, address: str) -> None:
        try:
            from distributed import Client
        except ImportError:
            raise HarnessError("--cluster needs Dask.", "Run `pip install 'stitch-cuda[cluster]'`.") from None
        try:
            self._client = Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
        except ValueError as error:
            fix = "Write it as tcp://HOST:PORT."
            raise UsageError(f"The cluster's address {address} is wrong: {error}.", fix) from None
        except OSError:
            fix = "Start it with `dask scheduler`, or correct the address."
            raise HarnessError(f"No Dask scheduler answers at {address}.", fix) from None
        self._waiters = ThreadPoolExecutor(MAX_WAITING_JOBS)

    @property
    def slots(self) -> int:
        return max(sum(self._client.nthreads().values()), 1)

    def submit(self, job: Job) -> Future[Any]:
        return self._waiters.submit(self._run, job)

    def close(self) -> None:
        self._waiters.shutdown(wait=False, cancel_futures=True)
        self._client.close()

    def _run(self, job: Job) -> Any:
        try:
            return self._wait_for(self._client.submit(_run_here, job, pure=False))
        except JobLost:
            raise
        except (Exception, CancelledError) as error:  # Dask has many kinds for a lost worker or scheduler.
            raise JobLost(f"the cluster failed: {type(error).__name__}: {error}") from None

    def _wait_for(self, future: Any) -> Any:
        last_seen = time.monotonic()
        while True:
            try:
                return future.result(timeout=POLL_SECONDS)
            except TimeoutError:
                if self._client.nthreads():
                    last_seen = time.monotonic()
                elif time.monotonic() - last_seen > SECONDS_WITHOUT_WORKERS:
                    future.cancel()
                    raise JobLost("the cluster has no workers") from None


@cache
def _processes() -> Processes:
    return Processes()


def _run_here(job: Job) -> Any:
    with _first_job:
        processes = _processes()
    return processes.run(job)

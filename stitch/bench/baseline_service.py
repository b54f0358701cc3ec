"""The baselines' process for a suite, whose builds run side by side on one GPU.

Another build may be measuring at any moment, so each of Inductor's own benchmarks takes the GPU lock.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any
from unittest.mock import patch

from stitch.baselines.names import AUTOTUNED
from stitch.baselines.pytorch import BaselineService, main
from stitch.workers.gpu_lock import GpuLock, LockMode


@contextmanager
def locking_benchmarks(lock: GpuLock, mode: LockMode) -> Iterator[None]:
    """Holds `lock` during each of Inductor's benchmarks, so whoever waits to measure goes between them."""
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def measure_locked(*arguments: Any, **options: Any) -> Any:
        lock.yield_share()
        with lock.holding(mode):
            return measure(*arguments, **options)

    with patch.object(benchmarker, "benchmark_gpu", measure_locked):
        yield


class SuiteBaselineService(BaselineService):
    def _warm(self, lock: GpuLock, extras: list[str]) -> None:
        with locking_benchmarks(lock, "shared"):
            super()._warm(lock, extras)
        if AUTOTUNED in extras:
            # It chooses kernels by their times, so its benchmarks must not meet anyone else's work.
            with locking_benchmarks(lock, "exclusive"):
                self._baselines.warm(extras)


if __name__ == "__main__":
    main(SuiteBaselineService)

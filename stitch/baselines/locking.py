"""Lets `torch.compile` work while others use the GPU, with neither disturbing what the other measures."""

from collections.abc import Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from stitch.workers.gpu_lock import GpuLock, GpuNeed


@contextmanager
def sharing_unless_compiling(lock: Path) -> Iterator[GpuLock]:
    """Compiling takes most of the peers' time and hardly touches the GPU, so others may measure meanwhile."""
    callbacks = torch._dynamo.callback_handler
    with closing(GpuLock(lock)) as turns:
        leave = callbacks.register_start_callback(lambda _: turns.take("unused"))
        come_back = callbacks.register_end_callback(lambda _: turns.take("shared"))
        turns.take("shared")
        try:
            yield turns
        finally:
            callbacks.remove_start_callback(leave)
            callbacks.remove_end_callback(come_back)


@contextmanager
def turns_for_benchmarks(turns: GpuLock, need: GpuNeed) -> Iterator[None]:
    """Each of Inductor's benchmarks takes its own turn, so whoever waits to measure goes between them."""
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def measure_in_turn(*arguments: Any, **options: Any) -> Any:
        before = turns.held
        turns.take(need)
        try:
            return measure(*arguments, **options)
        finally:
            turns.take(before)

    with patch.object(benchmarker, "benchmark_gpu", measure_in_turn):
        yield


def alone_for_benchmarks(turns: GpuLock) -> AbstractContextManager[None]:
    """max-autotune chooses its kernels by their times, so it must not meet anyone else's."""
    return turns_for_benchmarks(turns, "alone")

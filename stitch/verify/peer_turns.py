"""Lets `torch.compile` work while others use the GPU, with neither disturbing what the other measures."""

from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import torch

from stitch.workers.turns import Turns


@contextmanager
def sharing_unless_compiling(lock: Path) -> Iterator[Turns]:
    """Compiling takes most of the peers' time and hardly touches the GPU, so others may measure meanwhile."""
    callbacks = torch._dynamo.callback_handler
    with closing(Turns(lock)) as turns:
        leave = callbacks.register_start_callback(lambda _: turns.take("unused"))
        come_back = callbacks.register_end_callback(lambda _: turns.take("shared"))
        turns.take("shared")
        try:
            yield turns
        finally:
            callbacks.remove_start_callback(leave)
            callbacks.remove_end_callback(come_back)


@contextmanager
def alone_for_benchmarks(turns: Turns) -> Iterator[None]:
    """max-autotune chooses its kernels by their times, so it must not meet anyone else's."""
    from torch._inductor.runtime.benchmarking import benchmarker

    measure = benchmarker.benchmark_gpu

    def measure_alone(*arguments: Any, **options: Any) -> Any:
        before = turns.held
        turns.take("alone")
        try:
            return measure(*arguments, **options)
        finally:
            turns.take(before)

    with patch.object(benchmarker, "benchmark_gpu", measure_alone):
        yield

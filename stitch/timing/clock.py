"""The one stopwatch that times candidates and peers alike."""

import gc
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import TypeVar

import torch

Result = TypeVar("Result")


def time_calls(call: Callable[[], Result], count: int, device: torch.device) -> tuple[float, Result]:
    """Microseconds a call, over `count` back-to-back calls, and the last call's result."""
    with _without_collection():
        stop = _start(device)
        for _ in range(count - 1):
            call()
        result = call()
        return stop() / count, result


def time_turns(turns: Sequence[tuple[Callable[[], object], int]]) -> list[float]:
    """Microseconds a call in each turn. The GPU never idles between turns, and only one stream is timed."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    with _without_collection():
        # So that the first turn, like the others, is queued while the GPU is busy.
        turns[0][0]()
        events[0].record()
        for (call, count), end in zip(turns, events[1:], strict=True):
            for _ in range(count):
                call()
            end.record()
        torch.cuda.synchronize()
    return [events[i].elapsed_time(events[i + 1]) * 1e3 / count for i, (_, count) in enumerate(turns)]


@contextmanager
def _without_collection() -> Iterator[None]:
    collecting = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if collecting:
            gc.enable()


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _start(device: torch.device) -> Callable[[], float]:
    if device.type != "cuda":
        started = time.perf_counter()
        return lambda: (time.perf_counter() - started) * 1e6
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    synchronize(device)
    start.record()

    def stop() -> float:
        # The whole device first, so that work on any other stream is on the clock.
        synchronize(device)
        end.record()
        end.synchronize()
        return float(start.elapsed_time(end)) * 1e3

    return stop

"""The clocks. Each gives microseconds a call, and they differ in what the time covers."""

import time
from collections.abc import Callable, Sequence
from typing import TypeVar

import torch

from stitch.startup import gc_paused

Returned = TypeVar("Returned")

# At an H100's highest clock. A slower one only waits longer.
_CYCLES_PER_US = 2000
# The host sees that the GPU is done 10 to 30 µs late.
_WAKING_US = 50


def time_calls(
    call: Callable[[], Returned], count: int, device: torch.device, lead_us: float = 0
) -> tuple[float, Returned]:
    """The time of `count` back-to-back calls, on all streams of the device, and the last call's result.

    With `lead_us`, a GPU waits so long before the clock starts, while the host queues the calls, and the
    host's wait at the end is left out too. Other streams wait with it only if CUDA_DEVICE_MAX_CONNECTIONS=1,
    and their last 50 µs may be missed.
    """
    with gc_paused():
        stop = _start(device, lead_us)
        for _ in range(count - 1):
            call()
        result = call()
        return stop() / count, result


def time_turns(turns: Sequence[tuple[Callable[[], object], int]]) -> list[float]:
    """The time of each turn, a function and a count of calls, between CUDA events on the current stream.

    Nothing synchronises between the turns, so the GPU never idles.
    """
    events = [torch.cuda.Event(enable_timing=True) for _ in range(len(turns) + 1)]
    with gc_paused():
        # So that the first turn, like the others, is queued while the GPU is busy.
        first_call, _ = turns[0]
        first_call()
        events[0].record()
        for (call, count), end in zip(turns, events[1:], strict=True):
            for _ in range(count):
                call()
            end.record()
        torch.cuda.synchronize()
    return [events[i].elapsed_time(events[i + 1]) * 1e3 / count for i, (_, count) in enumerate(turns)]


def time_latency(call: Callable[[], object]) -> float:
    """The host's time for one call and the wait for the GPU, which is what a server sees."""
    started = time.perf_counter()
    call()
    torch.cuda.synchronize()
    return (time.perf_counter() - started) * 1e6


def synchronize(device: torch.device) -> None:
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def _start(device: torch.device, lead_us: float) -> Callable[[], float]:
    """Starts a clock, and returns the function that stops and reads it."""
    if device.type != "cuda":
        started = time.perf_counter()
        return lambda: (time.perf_counter() - started) * 1e6
    start, done, end = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    synchronize(device)
    if lead_us:
        torch.cuda._sleep(int(lead_us * _CYCLES_PER_US))
    start.record()

    def stop() -> float:
        if lead_us:
            done.record()
        # The whole device first, so that work on any other stream is on the clock.
        synchronize(device)
        end.record()
        end.synchronize()
        us = float(start.elapsed_time(end)) * 1e3
        return max(float(start.elapsed_time(done)) * 1e3, us - _WAKING_US) if lead_us else us

    return stop

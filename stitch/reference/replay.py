"""Repeats a few small operations many times, without paying Python and a launch for each."""

import functools
import threading
from collections.abc import Callable

import torch

# Recording takes about as long as this many runs.
WORTH_RECORDING = 64

_recording = threading.Lock()
# The next recording reuses this one's memory, which would otherwise pile up.
_latest: dict[torch.device, torch.cuda.CUDAGraph] = {}


def repeat(work: Callable[[], None], times: int, device: torch.device) -> None:
    """Runs `work` so many times. A GPU replays a CUDA graph, so `work` must update tensors in place."""
    if device.type != "cuda" or times < WORTH_RECORDING or torch.cuda.is_current_stream_capturing():
        for _ in range(times):
            work()
        return
    graph, stream = torch.cuda.CUDAGraph(), _side_stream(device)
    stream.wait_stream(torch.cuda.current_stream(device))
    with _recording, torch.cuda.device(device), torch.cuda.stream(stream):
        work()  # Libraries cannot set themselves up while they are recorded.
        # Not `torch.cuda.graph`, which would give back all cached memory each time.
        latest = _latest.pop(device, None)
        graph.capture_begin(pool=latest.pool() if latest else None, capture_error_mode="thread_local")
        try:
            work()
        finally:
            graph.capture_end()
        for _ in range(times - 1):
            graph.replay()
        stream.synchronize()
        _latest[device] = graph


@functools.cache
def _side_stream(device: torch.device) -> torch.cuda.Stream:
    """The stream to record on. There is one, since cuBLAS keeps memory for each stream that it has served."""
    return torch.cuda.Stream(device)

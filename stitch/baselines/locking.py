"""The GPU lock in the baselines' process, which compiles in the background while its build tunes."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from stitch.workers.gpu_lock import GpuLock


@contextmanager
def sharing_unless_compiling(lock: GpuLock) -> Iterator[None]:
    """Shares the GPU, but not while Dynamo compiles: that takes long, and hardly touches the GPU."""
    callbacks = torch._dynamo.callback_handler
    release = callbacks.register_start_callback(lambda _: lock.set_mode("released"))
    share = callbacks.register_end_callback(lambda _: lock.set_mode("shared"))
    try:
        with lock.shared():
            yield
    finally:
        callbacks.remove_start_callback(release)
        callbacks.remove_end_callback(share)

"""Shortens a command's start, most of which is imports."""

import atexit
import gc
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

# The folder that the last program put on `sys.path`, if it did. No new process inherits it, since a file
# there could hide one of Python's own modules.
program_folders: list[str] = []


def import_tracer() -> None:
    """Export would import it later, with the collector on."""
    with long_lived_imports():
        import torch._dynamo  # noqa: F401


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """Keeps the cycle collector from scanning them, which would cost a command a fifth of its time."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)


@contextmanager
def gc_paused() -> Iterator[None]:
    """Turns the cycle collector off for a while."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


@contextmanager
def starting_gpu(device: str | None) -> Iterator[None]:
    """If the command will use a GPU, CUDA and cuBLAS start on another thread meanwhile."""
    import torch

    def start() -> None:
        # The command's own first use of the GPU meets the same failure, and explains it.
        with suppress(Exception):
            if device != "cpu" and torch.cuda.is_available():
                ones = torch.ones(64, 64, dtype=torch.bfloat16, device="cuda")
                (ones @ ones).sum().item()

    thread = threading.Thread(target=start)
    thread.start()
    try:
        yield
    finally:
        thread.join()

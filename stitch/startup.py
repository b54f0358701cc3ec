"""Keeps the cycle collector from scanning PyTorch's modules, which costs a command a fifth of its time."""

import atexit
import gc
from collections.abc import Iterator
from contextlib import contextmanager


def import_tracer() -> None:
    """Export would import it later, with the collector on."""
    with long_lived_imports():
        import torch._dynamo  # noqa: F401


@contextmanager
def long_lived_imports() -> Iterator[None]:
    """For imports, whose objects last as long as the process does."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
        atexit.register(gc.freeze)

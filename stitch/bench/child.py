"""The job that builds one program of a suite."""

import gc
import signal
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from rich.console import Console

from stitch.driver.options import BuildOptions
from stitch.errors import StitchError
from stitch.report.model import Report
from stitch.report.progress import Progress
from stitch.runtime.extension import resolve_device
from stitch.startup import import_tracer, long_lived_imports
from stitch.verify.client.prespawn import Workers
from stitch.workers.gpu_lock import lock_path

# cuBLAS keeps some memory for each stream that it has served.
_MOST_KEPT_BYTES = 256 << 20


class BuildOrder(BaseModel):
    program: Path
    program_options: dict[str, Any]
    build_options: BuildOptions
    tuning: dict[str, Any] | None
    target: Path | None
    timeout: float


class Limited(Progress):
    """Waiting for the GPU also stops the alarm that ends a program which takes too long."""

    @contextmanager
    def waiting(self) -> Iterator[None]:
        alarm, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        with super().waiting():
            yield
        signal.setitimer(signal.ITIMER_REAL, alarm)


def carry_out(order: BuildOrder) -> Report:
    device, progress = order.program_options["device"], Limited(Console(stderr=True))
    with (
        Workers(device, timed=order.build_options.timing) as workers,
        progress.taking_turns(lock_path(resolve_device(device))),
    ):
        with long_lived_imports():
            from stitch.agents import graph  # noqa: F401  Later, it would be imported in a seat on the GPU.
            from stitch.agents.state import Tuning
            from stitch.driver.build import build
            from stitch.frontend.program.load import ProgramOptions, load_program
        import_tracer()

        try:
            start = Tuning.model_validate(order.tuning or {})
        except ValueError:  # From a version with other strategies.
            start = Tuning()
        try:
            with progress.stage("load"):
                program = load_program(order.program, ProgramOptions.model_validate(order.program_options))
            return build(program, order.target, order.build_options, progress, workers, start)
        except StitchError as error:
            return Report.of_error(error).model_copy(update={"seconds": progress.seconds})


def run(payload: dict[str, Any]) -> str:
    """Gives the report as JSON."""
    order = BuildOrder.model_validate(payload)
    # Unhandled, the alarm ends the process even where it is stuck outside Python.
    signal.setitimer(signal.ITIMER_REAL, order.timeout)
    report = carry_out(order)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return report.to_json()


def clean_up(_: dict[str, Any]) -> bool:
    """Whether the next program would find this process as good as new. Raises after a fault on the GPU."""
    gc.collect()
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()
        torch.cuda.empty_cache()
    has_defaults = torch.get_default_dtype() == torch.float32 and torch.get_default_device().type == "cpu"
    return has_defaults and torch.cuda.memory_allocated() <= _MOST_KEPT_BYTES

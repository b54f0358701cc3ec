"""The job that builds one program of a suite."""

import gc
import signal
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import torch
from pydantic import BaseModel
from rich.console import Console

from stitch.driver.options import BuildOptions
from stitch.errors import StitchError
from stitch.progress import Progress, WorkClock
from stitch.report.model import Report
from stitch.runtime.extension import resolve_device
from stitch.startup import import_tracer, long_lived_imports
from stitch.verify.client.prespawn import Workers
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import Launch

# cuBLAS keeps some memory for each stream that it has served.
_MOST_KEPT_BYTES = 256 << 20
_BASELINES = Launch("stitch.bench.baseline_service", trusted=True)


class BuildOrder(BaseModel):
    """What the suite runner sends a job. `tuning` holds an earlier run's strategies."""

    program: Path
    program_options: dict[str, Any]
    build_options: BuildOptions
    tuning: dict[str, Any] | None
    target: Path | None
    timeout: float


class AlarmClock(WorkClock):
    """A clock whose pauses also stop the alarm that ends a program which takes too long."""

    @contextmanager
    def paused(self) -> Iterator[None]:
        alarm, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        with super().paused():
            yield
        signal.setitimer(signal.ITIMER_REAL, alarm)


def build_one(order: BuildOrder) -> Report:
    """Loads and builds a program. A failure is a report too."""
    device, progress = order.program_options["device"], Progress(Console(stderr=True), AlarmClock())
    with Workers(device, timed=order.build_options.needs_baselines, baselines=_BASELINES) as workers:
        with long_lived_imports():
            from stitch.agents import graph  # noqa: F401  Later, it would be imported while holding permits.
            from stitch.bench.memory_semaphore import MemorySemaphore
            from stitch.driver.build import open_job
            from stitch.frontend.program.load import ProgramOptions, load_program
            from stitch.tuning.design import Tuning
        import_tracer()

        try:
            start = Tuning.model_validate(order.tuning or {})
        except ValueError:  # From a version with other strategies.
            start = Tuning()
        try:
            with progress.stage("load"), GpuLock.of(resolve_device(device), progress.clock).shared():
                program = load_program(order.program, ProgramOptions.model_validate(order.program_options))
            # The permits outlast the job, which gives the GPU's memory back as it closes.
            with (
                ExitStack() as held,
                open_job(
                    program,
                    order.target,
                    order.build_options,
                    progress,
                    workers,
                    start,
                    waits_for_memory=True,
                ) as job,
            ):
                permits = MemorySemaphore.for_build(job.capture.graph, job.device)
                held.callback(permits.close)
                # A build that has to wait compiles meanwhile, and so holds its permits for less time.
                if not permits.take(wait=False):
                    job.precompile()
                    with progress.clock.paused():
                        permits.take(wait=True)
                return job.run()
        except StitchError as error:
            return Report.of_error(error).model_copy(update={"seconds": progress.seconds})


def run(payload: dict[str, Any]) -> str:
    """The job's entry point. It returns the report as JSON."""
    order = BuildOrder.model_validate(payload)
    # Unhandled, the alarm ends the process even where it is stuck outside Python.
    signal.setitimer(signal.ITIMER_REAL, order.timeout)
    report = build_one(order)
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

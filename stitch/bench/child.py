"""The job that builds one program of a suite, in a process of its own."""

import signal
from pathlib import Path
from typing import Any

from pydantic import BaseModel
from rich.console import Console

from stitch.agents.options import BuildOptions
from stitch.errors import StitchError
from stitch.report.model import Report
from stitch.report.progress import Progress
from stitch.runtime.extension import resolve_device
from stitch.startup import import_tracer, long_lived_imports
from stitch.verify.early import Workers
from stitch.workers.turns import GpuNeed, lock_path


class Order(BaseModel):
    program: Path
    program_options: dict[str, Any]
    build_options: BuildOptions
    tuning: dict[str, Any] | None
    target: Path | None
    timeout: float


class Limited(Progress):
    """Waiting for the GPU also stops the alarm that ends a program which takes too long."""

    def _take(self, need: GpuNeed) -> None:
        alarm, _ = signal.setitimer(signal.ITIMER_REAL, 0)
        super()._take(need)
        signal.setitimer(signal.ITIMER_REAL, alarm)


def carry_out(order: Order) -> Report:
    device, progress = order.program_options["device"], Limited(Console(stderr=True))
    with (
        Workers(device, timed=order.build_options.timing) as workers,
        progress.taking_turns(lock_path(resolve_device(device))),
    ):
        with long_lived_imports():
            from stitch.agents.build import build
            from stitch.agents.state import Tuning
            from stitch.frontend.program import ProgramOptions, load_program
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
    order = Order.model_validate(payload)
    # Unhandled, the alarm ends the process even where it is stuck outside Python.
    signal.setitimer(signal.ITIMER_REAL, order.timeout)
    report = carry_out(order)
    signal.setitimer(signal.ITIMER_REAL, 0)
    return report.to_json()

"""`stitch verify`."""

from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from stitch.cli import options as shared
from stitch.cli.output import finish, working
from stitch.errors import StitchError, UsageError
from stitch.startup import long_lived_imports, starting_gpu
from stitch.suggestions import suggestion
from stitch.verify.client.prespawn import SERVICE, Workers
from stitch.workers.process import Launch

if TYPE_CHECKING:
    from stitch.report.model import Report

REQUIRABLE = ("gpu", "sanitizer", "sandbox", "timing")

Subject = Annotated[
    Path,
    typer.Argument(metavar="DIR|PROGRAM", help="A build, or with --candidate a program.", show_default=False),
]


def verify(
    target: Subject,
    program: Annotated[
        Path | None, typer.Option(help="Judge DIR against this, not its stored graph.")
    ] = None,
    candidate: Annotated[Path | None, typer.Option(metavar="FILE.py", help="Any tool's ModelNew.")] = None,
    compile_only: Annotated[
        bool, typer.Option("--compile-only", help="Compile and audit; run nothing.")
    ] = False,
    require: Annotated[
        str, typer.Option(metavar=",".join(REQUIRABLE), help="Status 3 unless these ran.")
    ] = "",
    min_speedup: Annotated[float | None, typer.Option(metavar="X", help="Over the best peer.")] = None,
    junit: Annotated[Path | None, typer.Option(metavar="FILE", help="Also write JUnit XML.")] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", help="Repeat an earlier run's draws.")] = None,
    timeout: Annotated[float, typer.Option(metavar="S", help="The candidate's time in the worker.")] = 600,
    memory: Annotated[float | None, typer.Option(metavar="GB", help="The worker's host memory.")] = None,
    allow_fallback: Annotated[
        bool, typer.Option("--allow-fallback", help="Let PyTorch compute parts.")
    ] = False,
    sanitizer: Annotated[bool, typer.Option(help="Run the sanitizers.")] = True,
    timing: Annotated[bool, typer.Option(help="On a GPU, time the candidate beside the peers.")] = True,
    weights: shared.Weights = None,
    device: shared.Device = None,
    dtype: shared.DType = None,
    quantize: shared.Quantize = None,
    tf32: shared.Tf32 = None,
    mode: Annotated[shared.ModeName | None, typer.Option(help="Default: the build's, or eval.")] = None,
    assignments: shared.Set = None,
    no_sandbox: shared.NoSandbox = False,
    as_json: shared.Json = False,
) -> None:
    """Judge a build's sources, or any tool's ModelNew. Changes nothing in DIR."""
    with working(as_json) as progress, _junit_on_error(junit):
        required = _required(require)
        _check_usage(
            target,
            program,
            candidate,
            {"--timeout": timeout, "--memory": memory, "--min-speedup": min_speedup},
        )
        launch = Launch(SERVICE, memory_bytes=int(memory * 1e9) if memory else None)
        # The worker imports PyTorch while this process does.
        has_program = (program or candidate) is not None
        with Workers(device and device.value, launch, timing and has_program and not compile_only) as workers:
            with progress.stage("start"), long_lived_imports(), starting_gpu(device and device.value):
                from stitch.driver.verify import VerifyJob
                from stitch.verify.gate import GateSettings
            settings = GateSettings(
                seed=secrets.randbits(48) if seed is None else seed,
                timeout=timeout,
                compile_only=compile_only,
                sanitize=sanitizer,
                timed=timing,
                allow_fallback=allow_fallback,
                require=required,
                min_speedup=min_speedup,
            )
            options = shared.program_options(
                device, dtype, tf32, mode or shared.ModeName.EVAL, assignments, weights, quantize
            )
            job = VerifyJob(options, settings, workers, progress)
            if candidate is not None:
                report = job.verify_module(target, candidate)
            else:
                flags = {
                    "dtype": dtype,
                    "tf32": tf32,
                    "mode": mode,
                    "overrides": assignments or None,
                    "quantize": quantize,
                }
                flagged = [name for name, value in flags.items() if value is not None]
                report = job.verify_build(target, program, flagged)
        _write_junit(junit, report)
    finish(report, as_json)


def _required(text: str) -> frozenset[str]:
    names = frozenset(filter(None, (name.strip() for name in text.split(","))))
    if unknown := names.difference(REQUIRABLE):
        raise UsageError(
            f"--require does not know {min(unknown)}.", suggestion(min(unknown), REQUIRABLE, "Choose from")
        )
    return names


def _check_usage(
    target: Path, program: Path | None, candidate: Path | None, amounts: dict[str, float | None]
) -> None:
    for flag, amount in amounts.items():
        if amount is not None and not 0 < amount < float("inf"):
            raise UsageError(f"{flag} is {amount:g}.", "Give a positive number.")
    if candidate is not None and (program is not None or target.is_dir()):
        raise UsageError(
            "--candidate is judged against a program.", "Run stitch verify PROGRAM --candidate FILE.py."
        )
    if candidate is not None and not candidate.is_file():
        raise UsageError(f"There is no file {candidate}.", "Pass a Python file that defines ModelNew.")
    if candidate is None and target.is_file():
        raise UsageError(
            f"{target} is a file, not a build.", "Pass a build's folder, or add --candidate FILE.py."
        )


@contextmanager
def _junit_on_error(path: Path | None) -> Iterator[None]:
    """Writes an error as JUnit too, so that CI never shows an earlier run's results."""
    if path and path.is_file() and path.stat().st_size and b"<testsuite" not in path.read_bytes():
        raise UsageError(f"{path} exists, and is not a JUnit report.", "Pass --junit another file.")
    try:
        yield
    except Exception as error:
        if path is not None:
            from stitch.report.model import Report

            _write_junit(
                path, Report.of_error(error if isinstance(error, StitchError) else StitchError(repr(error)))
            )
        raise


def _write_junit(path: Path | None, report: Report) -> None:
    if path is None:
        return
    from stitch.report import junit

    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(junit.render(report), encoding="utf-8")
    except OSError as error:
        raise UsageError(f"Cannot write {path}: {error.strerror}.", "Pass --junit a writable file.") from None

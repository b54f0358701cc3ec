from __future__ import annotations

import secrets
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from stitch.cli import options as shared
from stitch.cli.output import finish, working
from stitch.errors import StitchError, UsageError
from stitch.startup import import_tracer, long_lived_imports, starting_gpu
from stitch.suggestions import suggestion
from stitch.verify.client.prespawn import SERVICE, Workers
from stitch.workers.gpu_lock import GpuLock
from stitch.workers.process import Launch

if TYPE_CHECKING:
    from stitch.frontend.program.load import ProgramOptions
    from stitch.progress import Progress
    from stitch.report.model import Report
    from stitch.verify.gate import GateSettings
    from stitch.verify.reference import Reference
    from stitch.verify.results import Timing, Verification

REQUIRABLE = ("gpu", "sanitizer", "sandbox", "timing")

Target = Annotated[
    Path,
    typer.Argument(metavar="DIR|PROGRAM", help="A build, or with --candidate a program.", show_default=False),
]

_NO_PROGRAM = "Judged against the graph stored in the build, not against a program. CI should pass --program."


def verify(
    target: Target,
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
                from stitch.verify.gate import GateSettings
            secret = secrets.randbits(48) if seed is None else seed
            settings = GateSettings(
                secret, timeout, compile_only, sanitizer, timing, allow_fallback, required, min_speedup
            )
            options = shared.program_options(
                device, dtype, tf32, mode or shared.ModeName.EVAL, assignments, weights
            )
            if candidate is not None:
                report = _verify_module(target, candidate, options, settings, workers, progress)
            else:
                flags = {"dtype": dtype, "tf32": tf32, "mode": mode, "overrides": assignments}
                unset = [name for name, value in flags.items() if value in (None, [])]
                report = _verify_build(target, program, options, unset, settings, workers, progress)
        report.seconds |= progress.seconds
        report.notes += _remarks(report)
        _write_junit(junit, report)
    finish(report, as_json)


def _verify_module(
    program: Path,
    candidate: Path,
    options: ProgramOptions,
    settings: GateSettings,
    workers: Workers,
    progress: Progress,
) -> Report:
    from stitch.runtime.extension import resolve_device
    from stitch.verify.gate import Gate

    device = resolve_device(options.device)
    lock = GpuLock.of(device, progress.clock)
    gate = Gate(_captured(program, options, progress, lock), device, workers, settings, progress, lock)
    return _report(*gate.verify_module(candidate), program=program.name)


def _verify_build(
    folder: Path,
    program: Path | None,
    options: ProgramOptions,
    unset: list[str],
    settings: GateSettings,
    workers: Workers,
    progress: Progress,
) -> Report:
    """Options that no flag has set are the build's own."""
    from stitch.artifact.documents import read_graph
    from stitch.artifact.folder import open_build
    from stitch.planning.stored import read_plan
    from stitch.report.fallbacks import has_foreign_ops
    from stitch.runtime.extension import resolve_device
    from stitch.verify.gate import Gate
    from stitch.verify.integrity.rebuild import Rebuild
    from stitch.verify.reference import Reference

    build, device = open_build(folder), resolve_device(options.device)
    plan, lock = read_plan(build.path), GpuLock.of(device, progress.clock)
    if program is None and len(unset) < 4:
        raise UsageError("--dtype, --tf32, --mode and --set change a program.", "Pass --program too.")
    sanitizing = workers.launch if settings.sanitize else None
    arch, runs = build.manifest.arch, not settings.compile_only
    with build.sources() as src, Rebuild(src, plan, arch, device, runs, sanitizing) as rebuild:
        if program is None:
            reference = Reference.stored(read_graph(build.path), build, device, options.weights)
            notes = [_NO_PROGRAM]
        else:
            stored = {name: value for name, value in build.manifest.options.items() if name in unset}
            inherited = {name: value for name, value in stored.items() if value != getattr(options, name)}
            reference = _captured(program, _with(options, inherited), progress, lock, has_foreign_ops(plan))
            notes = (
                [f"The program was loaded with the build's own options: {inherited}."] if inherited else []
            )
        gate = Gate(reference, device, workers, settings, progress, lock)
        outcome = gate.verify_build(rebuild)
    return _report(*outcome, program=program.name if program else "", notes=notes)


def _captured(
    path: Path, options: ProgramOptions, progress: Progress, lock: GpuLock, allow_foreign: bool = False
) -> Reference:
    with progress.stage("start", "the tracer"):
        import_tracer()
    from stitch.frontend.capture import capture
    from stitch.frontend.check import check_capture
    from stitch.frontend.program.load import load_program
    from stitch.verify.reference import Reference

    with progress.stage("capture", path.name), lock.shared():
        captured = capture(load_program(path, options), allow_foreign)
        check_capture(captured)
    return Reference.of(captured)


def _with(options: ProgramOptions, changes: dict[str, Any]) -> ProgramOptions:
    try:
        return options.model_validate(options.model_dump() | changes)
    except ValueError:
        raise UsageError(f"The build's manifest has invalid options: {changes}.", "Rebuild it.") from None


def _report(verification: Verification, timing: Timing | None, **details: Any) -> Report:
    from stitch.report.model import Report

    seconds = verification.seconds | (timing.seconds if timing else {})
    return Report.of(
        verification, timing, seconds={name: round(s, 2) for name, s in seconds.items()}, **details
    )


def _remarks(report: Report) -> list[str]:
    """What a reader of the verdict alone would miss."""
    from stitch.report.wording import sandbox_notes

    telling = ("weights", "fallback", "controls", "sandbox", "floor")
    remarks = [
        f"{x.id}: {x.reason}"
        for x in report.checks
        if x.id in telling and x.status == "pass" and ":" in x.reason
    ]
    skipped: dict[str, list[str]] = {}
    for check in (check for check in report.checks if check.status == "not_run"):
        skipped.setdefault(check.reason, []).append(check.id)
    remarks += [f"Not run: {', '.join(names)} ({reason})." for reason, names in skipped.items()]
    return [*sandbox_notes(), *remarks, f"Repeat these draws with --seed {report.seed}."]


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
    """So that CI never shows an earlier run's results."""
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

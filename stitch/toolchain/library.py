"""Turns the `src` folder of a build into one shared library, for a GPU or for the host shim."""

from __future__ import annotations

import os
import shutil
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from stitch.artifact.headers import CUDA_ROOT, INCLUDE, TWINS, header_root
from stitch.errors import HarnessError, UsageError
from stitch.toolchain import cache
from stitch.toolchain.includes import IncludeScanner
from stitch.toolchain.link import link, undefined_symbols
from stitch.toolchain.objects import CompileError, CompilerPool, Unit
from stitch.toolchain.recipes import (
    CUDNN_SOURCE,
    CompileRecipe,
    Platform,
    Toolchain,
    toolchain_for,
    with_cudnn,
)

__all__ = [
    "CompileError",
    "Library",
    "LibraryJob",
    "Platform",
    "compile_libraries",
    "compile_library",
    "preparing",
]


@dataclass(frozen=True)
class LibraryJob:
    """A `src` folder to compile. Without an `output`, the library stays in the cache.

    `generated` has the paths under `src_dir` of the steps that are just as the code generator wrote them, and
    which therefore use the installed headers, and need no nvcc for their host code.
    `sanitize` needs `find.sanitizer_environment`.
    """

    src_dir: Path
    output: Path | None
    arch: str
    platform: Platform
    sanitize: bool = False
    generated: Collection[str] = ()


@dataclass(frozen=True)
class Library:
    """A compiled library. `not_run` names the headers whose device code a host twin replaced.

    `imports` are the symbols that the library takes from others. `step_imports` has them for each step's
    source, and so leaves out the runtime's.
    """

    path: Path
    not_run: tuple[str, ...] = ()
    imports: tuple[str, ...] = ()
    step_imports: dict[str, tuple[str, ...]] = field(default_factory=dict)


def compile_library(
    src_dir: Path,
    output: Path | None,
    arch: str,
    platform: Platform,
    sanitize: bool = False,
    generated: Collection[str] = (),
) -> Library:
    (result,) = compile_libraries([LibraryJob(src_dir, output, arch, platform, sanitize, generated)])
    if isinstance(result, CompileError):
        raise result
    return result


def compile_libraries(
    jobs: Sequence[LibraryJob], runner: CompilerPool | None = None
) -> list[Library | CompileError]:
    """Compiles the jobs on every core, and a file that several share only once. Stopping `runner` ends it."""
    cache.trim_when_due()
    toolchains = [toolchain_for(job.arch, job.platform, job.sanitize) for job in jobs]
    scanner = IncludeScanner()
    units = [_units_of(job, toolchain, scanner) for job, toolchain in zip(jobs, toolchains, strict=True)]
    for number, group in enumerate(units):
        if jobs[number].platform == "gpu" and _calls_cudnn(group):
            toolchains[number], recipe = with_cudnn(toolchains[number])
            group.append(Unit.of(CUDNN_SOURCE, CUDA_ROOT, recipe, scanner))
    distinct = {unit.key: unit for group in units for unit in group}
    with _threads(runner := runner or CompilerPool()) as pool:
        longest_first = sorted(distinct.values(), key=_work, reverse=True)
        objects = {unit.key: pool.submit(runner.compile, unit) for unit in longest_first}
        # These queue behind every object, so none waits on work that has no thread.
        libraries = [
            pool.submit(_finish, runner, job, toolchain, group, objects)
            for job, toolchain, group in zip(jobs, toolchains, units, strict=True)
        ]
        return [library.result() for library in libraries]


@contextmanager
def preparing(arch: str, platform: Platform) -> Iterator[None]:
    """Compiles what every library needs in the background: the C runtime, and the precompiled header.

    A library that is compiled meanwhile waits for them. It also meets any failure again, and reports it.
    """
    toolchain, runner = toolchain_for(arch, platform, sanitize=False), CompilerPool()
    with _threads(runner) as pool:
        pool.submit(runner.command_of, toolchain.device.host_pass or toolchain.device)
        for source in toolchain.support:
            pool.submit(runner.compile, Unit.of(source, CUDA_ROOT, toolchain.host))
        yield


@contextmanager
def _threads(runner: CompilerPool) -> Iterator[ThreadPoolExecutor]:
    """A thread for each core. What is unfinished at the end is stopped."""
    with ThreadPoolExecutor(len(os.sched_getaffinity(0))) as pool:
        try:
            yield pool
        finally:
            pool.shutdown(wait=False, cancel_futures=True)
            runner.stop()


def _calls_cudnn(units: Sequence[Unit]) -> bool:
    return any(file.match("stitch/cudnn/plan.cuh") for unit in units for file in unit.files)


def _work(unit: Unit) -> int:
    """A rank by compile time: the runtime, then the steps that reach the most headers."""
    return len(unit.files) + 100 * unit.source.is_relative_to(CUDA_ROOT)


def _units_of(job: LibraryJob, toolchain: Toolchain, scanner: IncludeScanner) -> list[Unit]:
    root = Path(job.src_dir).absolute()
    if not (root / "model.cpp").is_file():
        raise UsageError(f"{root} has no model.cpp.", "Pass the `src` folder of a build.")

    def unit(source: Path, recipe: CompileRecipe) -> Unit:
        if source.relative_to(root).as_posix() in job.generated:
            return replace(Unit.of(source, root, recipe, scanner), is_generated=True)
        return Unit.of(source, root, recipe.with_headers(header_root(source, root)), scanner)

    return [
        *(unit(source, toolchain.device) for source in sorted(root.rglob("*.cu"))),
        *(unit(source, toolchain.tables) for source in sorted(root.rglob("*.cpp"))),
        *(Unit.of(source, CUDA_ROOT, toolchain.host, scanner) for source in toolchain.support),
    ]


def _finish(
    runner: CompilerPool,
    job: LibraryJob,
    toolchain: Toolchain,
    units: list[Unit],
    compiled: Mapping[str, Future[Path]],
) -> Library | CompileError:
    try:
        objects = {unit.source: compiled[unit.key].result() for unit in units}
        steps = {source.stem: binary for source, binary in objects.items() if source.suffix == ".cu"}
        step_imports = {name: undefined_symbols(runner, binary) for name, binary in steps.items()}
        path = link(runner, toolchain, objects, step_imports)
    except CompileError as error:
        return error

    library = Library(
        path=path,
        not_run=_replaced_by_twins(units, job.src_dir),
        imports=_imports(runner, path, objects),
        step_imports={name: tuple(symbols) for name, symbols in step_imports.items()},
    )
    return library if job.output is None else replace(library, path=_copy(path, Path(job.output)))


def _imports(runner: CompilerPool, library: Path, objects: Mapping[Path, Path]) -> tuple[str, ...]:
    """What `library` takes from others, but for what only cuDNN's frontend does, which no step can call."""
    imports = undefined_symbols(runner, library)
    if CUDNN_SOURCE not in objects:
        return tuple(imports)
    others = (
        undefined_symbols(runner, binary) for source, binary in objects.items() if source != CUDNN_SOURCE
    )
    only_its = set(undefined_symbols(runner, objects[CUDNN_SOURCE])).difference(*others)
    return tuple(name for name in imports if name not in only_its)


def _replaced_by_twins(units: Sequence[Unit], src: Path) -> tuple[str, ...]:
    roots = (CUDA_ROOT, Path(src, INCLUDE).resolve())
    twins = {
        file.relative_to(root / TWINS)
        for root in roots
        for unit in units
        for file in unit.files
        if file.is_relative_to(root / TWINS / "stitch")
    }
    return tuple(sorted(str(name) for name in twins if any((root / name).is_file() for root in roots)))


def _copy(library: Path, output: Path) -> Path:
    """Copies by rename, because writing into a library that a process has loaded crashes that process."""
    try:
        output.parent.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=".partial-", dir=output.parent) as scratch:
            Path(shutil.copy(library, scratch)).replace(output)
    except OSError as error:
        raise HarnessError(f"Cannot write {output}: {error.strerror}.", "Free some space there.") from error
    return output

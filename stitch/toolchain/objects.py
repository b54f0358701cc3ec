"""Compiles one file to a cached object."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from stitch.artifact.headers import CUDA_ROOT
from stitch.errors import CandidateError, HarnessError
from stitch.toolchain import cache, device_code
from stitch.toolchain.find import tool_environment
from stitch.toolchain.includes import IncludeScanner
from stitch.toolchain.recipes import CompileRecipe

TIME_LIMIT_SECONDS = 300

_MACHINE_FAULT = re.compile(
    r"^(?! *\d* \|).*(No space left on device|Disk quota exceeded|File too large|File size limit exceeded"
    r"|Killed signal terminated|died due to signal (9|25)|virtual memory exhausted|unsupported GNU version"
    r"|Unsupported gpu architecture|cannot execute|Error writing).*",
    re.MULTILINE | re.IGNORECASE,
)


class CompileError(CandidateError):
    """A source does not compile or link. `source` is its stem, and `log` all that the compiler said."""

    def __init__(self, source: str, log: str) -> None:
        lines = log.strip().splitlines()
        errors = [line for line in lines if re.search(r"\berror\b|undefined reference|fatal", line)] or lines
        super().__init__(f"`{source}` does not compile:\n" + "\n".join(errors[:5]))
        self.source = source
        self.log = log

    def __reduce__(self) -> tuple[type[CompileError], tuple[str, str]]:
        return CompileError, (self.source, self.log)


@dataclass(frozen=True)
class Unit:
    """A translation unit. The compiler starts in `root`, so that messages name it by a short path.

    `key` hashes all that decides its object, and `files` are the source and the headers that it reaches.
    With `is_generated`, it uses the installed headers, and g++ is tried first for its host code.
    """

    source: Path
    root: Path
    recipe: CompileRecipe
    key: str
    files: tuple[Path, ...]
    is_generated: bool = False

    @classmethod
    def of(
        cls, source: Path, root: Path, recipe: CompileRecipe, scanner: IncludeScanner | None = None
    ) -> Unit:
        scanner = scanner or IncludeScanner()
        files = scanner.files_of(source, recipe.search)
        for each in filter(None, (recipe, recipe.host_pass)):
            files |= scanner.files_of(each.prelude, each.search) if each.prelude else {}
        key = cache.key_of(source.name, recipe.identity, *recipe.compiler, *files.values())
        return cls(source, root, recipe, key, tuple(files))

    def is_current(self) -> bool:
        return Unit.of(self.source, self.root, self.recipe).key == self.key


class CompilerPool:
    """Runs compilers from many threads, and can stop them all.

    One that `keeps_ptx` leaves that of each step whose device code it compiles alone at its `ptx_entry`.
    """

    def __init__(self, keeps_ptx: bool = False) -> None:
        self._keeps_ptx = keeps_ptx
        self.has_started = threading.Event()
        self._lock = threading.Lock()
        self._prelude_lock = threading.Lock()
        self._preludes: dict[CompileRecipe, Path] = {}
        self._running: set[subprocess.Popen[str]] = set()
        self._stopped = False

    def compile(self, unit: Unit) -> Path:
        entry = _entry(unit, ".o")
        if cache.use(entry):
            return entry
        if unit.is_generated and unit.recipe.host_pass:
            return self._produce(unit, partial(self._compile_apart, unit, unit.recipe.host_pass), entry)
        return self._produce(unit, partial(self._run_on, unit, [*self.command_of(unit.recipe), "-c"]), entry)

    def command_of(self, recipe: CompileRecipe) -> list[str]:
        """A recipe's command, with its precompiled header, which this makes if need be."""
        if recipe.prelude is None:
            return list(recipe.command)
        with self._prelude_lock:
            if recipe not in self._preludes:
                unit = Unit.of(recipe.prelude, recipe.prelude.parent, recipe)
                precompile = partial(self._run_on, unit, [*recipe.command, "-x", "c++-header"])
                self._preludes[recipe] = self._produce(unit, precompile, _entry(unit, ".h.gch"))
        # No such file exists: g++ takes the `.gch` beside that name instead.
        return [*recipe.command, "-include", str(self._preludes[recipe].with_suffix("")), "-x", "c++"]

    def run(self, command: Sequence[str | Path], blame: str, folder: Path, scratch: Path) -> str:
        """Gives what the command printed. If it fails, the source named `blame` is at fault."""
        with self._lock:
            if self._stopped:
                raise HarnessError("Compiling was stopped.")
            try:
                # A process group of its own, since nvcc's children outlive a signal to nvcc.
                process = subprocess.Popen(
                    command, cwd=folder, env=tool_environment() | {"TMPDIR": str(scratch)}, process_group=0,
                    stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, stderr=subprocess.STDOUT,
                    text=True, errors="replace",
                )  # fmt: skip
            except OSError as error:
                raise HarnessError(f"Cannot run {command[0]}: {error.strerror}.", "Install it.") from error
            self._running.add(process)
            self.has_started.set()
        try:
            log = process.communicate(timeout=TIME_LIMIT_SECONDS)[0]
        except subprocess.TimeoutExpired:
            _kill(process)
            process.communicate()
            raise CompileError(blame, f"error: the compiler ran for {TIME_LIMIT_SECONDS} s") from None
        finally:
            with self._lock:
                self._running.remove(process)

        if process.returncode == 0:
            return log
        fault = _MACHINE_FAULT.search(log)
        if fault or process.returncode < 0:
            reason = fault[0] if fault else signal.strsignal(-process.returncode)
            raise HarnessError(
                f"{Path(command[0]).name} failed: {reason}",
                f"Check the free memory, the free space in {cache.cache_root()}, and the compiler's version.",
            )
        raise CompileError(blame, log)

    def stop(self) -> None:
        with self._lock:
            self._stopped = True
            for process in self._running:
                _kill(process)

    def _run_on(self, unit: Unit, command: Sequence[str | Path], output: Path) -> None:
        source = f"./{unit.source.relative_to(unit.root)}"
        self.run([*command, source, "-o", output], unit.source.stem, unit.root, output.parent)

    def _compile_apart(self, unit: Unit, host_pass: CompileRecipe, output: Path) -> None:
        """Gives nvcc only the device code. Its host passes read every header three times more."""
        scratch = output.parent
        fat_binary, glue = scratch / "device.fatbin", scratch / "registration.h"
        self._run_on(unit, [*unit.recipe.command, "-fatbin", "--keep", "--keep-dir", scratch], fat_binary)
        ptx = next(scratch.glob("*.ptx"))
        glue.write_text(device_code.registration(fat_binary, ptx.read_text(errors="replace")))
        if self._keeps_ptx and unit.is_current():
            cache.publish(ptx, ptx_entry(unit))
        # If the machine is at fault, nvcc fails below in the same way.
        with contextlib.suppress(CompileError, HarnessError):
            host = [*self.command_of(host_pass), "-include", str(glue), "-I", str(scratch), "-c"]
            self._run_on(unit, host, output)
            undefined = self.run(["nm", "--undefined-only", output], unit.source.stem, scratch, scratch)
            if device_code.UNNAMED_NAMESPACE not in undefined:
                return
        # g++ cannot read the step or this CUDA's headers, or spells a kernel's name in another way.
        self._run_on(unit, [*unit.recipe.command, "-c"], output)

    def _produce(self, unit: Unit, make: Callable[[Path], None], entry: Path) -> Path:
        # Another build may be at work on it, or this one in the background.
        with cache.making(entry, lambda: self._stopped):
            return entry if cache.use(entry) else self._compile_into(unit, make, entry)

    def _compile_into(self, unit: Unit, make: Callable[[Path], None], entry: Path) -> Path:
        with cache.scratch(entry.parent) as scratch:
            try:
                make(scratch / entry.name)
            except CompileError as error:
                if unit.source.is_relative_to(CUDA_ROOT):
                    fix = "stitch needs g++ 11 or later, in a version that nvcc supports. CXX chooses one."
                    raise HarnessError(f"stitch's own {error.cause}", fix) from None
                raise
            if not unit.is_current():
                # An edit came during the run. No key describes this result, so nothing may find it again.
                unique = entry.with_name(os.urandom(16).hex() + "".join(entry.suffixes))
                cache.publish(scratch / entry.name, unique)
                return unique
            cache.publish(scratch / entry.name, entry)
        return entry


def ptx_entry(unit: Unit) -> Path:
    return cache.section("ptx") / f"{unit.key}.ptx"


def _entry(unit: Unit, suffix: str) -> Path:
    return cache.section("objects") / f"{unit.key}{suffix}"


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)

"""Compiles one file to a cached object."""

from __future__ import annotations

import contextlib
import os
import re
import signal
import subprocess
import threading
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

from stitch.artifact.headers import CUDA_ROOT
from stitch.errors import CandidateError, HarnessError
from stitch.toolchain import cache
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
    """

    source: Path
    root: Path
    recipe: CompileRecipe
    key: str
    text: bytes = field(repr=False)
    files: tuple[Path, ...]
    is_generated: bool = False

    @classmethod
    def of(
        cls, source: Path, root: Path, recipe: CompileRecipe, scanner: IncludeScanner | None = None
    ) -> Unit:
        scanner = scanner or IncludeScanner()
        files = scanner.files_of(source, recipe.search)
        if recipe.prelude:
            files |= scanner.files_of(recipe.prelude, recipe.search)
        key = cache.key_of(source.name, recipe.identity, *recipe.compiler, *files.values())
        return cls(source, root, recipe, key, files[source.resolve()], tuple(files))

    def is_current(self) -> bool:
        return Unit.of(self.source, self.root, self.recipe).key == self.key


class CompilerPool:
    """Runs compilers from many threads, and can stop them all."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._prelude_lock = threading.Lock()
        self._running: set[subprocess.Popen[str]] = set()
        self._stopped = False

    def compile(self, unit: Unit) -> Path:
        entry = cache.section("objects") / f"{unit.key}.o"
        if cache.use(entry):
            return entry
        command = list(unit.recipe.command)
        if unit.recipe.prelude:
            command += ["-include", str(self._precompile(unit.recipe.prelude, unit.recipe)), "-x", "c++"]
        return self._produce(unit, [*command, "-c"], entry)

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

    def _precompile(self, prelude: Path, recipe: CompileRecipe) -> Path:
        """Makes a precompiled header. The path that it gives does not exist:
        g++ takes the `.gch` beside that name instead."""
        with self._prelude_lock:
            unit = Unit.of(prelude, prelude.parent, recipe)
            entry = cache.section("objects") / f"{unit.key}.h.gch"
            if not cache.use(entry):
                entry = self._produce(unit, [*recipe.command, "-x", "c++-header"], entry)
            return entry.with_suffix("")

    def _produce(self, unit: Unit, command: list[str], entry: Path) -> Path:
        if not unit.source.is_relative_to(CUDA_ROOT):
            return self._compile_into(unit, command, entry)
        # Every build needs these, so builds that start together would all compile them.
        with cache.making(entry, lambda: self._stopped):
            return entry if cache.use(entry) else self._compile_into(unit, command, entry)

    def _compile_into(self, unit: Unit, command: list[str], entry: Path) -> Path:
        with cache.scratch(entry.parent) as scratch:
            source = f"./{unit.source.relative_to(unit.root)}"
            try:
                self.run([*command, source, "-o", scratch / entry.name], unit.source.stem, unit.root, scratch)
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


def _kill(process: subprocess.Popen[str]) -> None:
    with contextlib.suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)

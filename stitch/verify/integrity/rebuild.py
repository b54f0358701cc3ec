"""A private copy of a build's sources, which is audited and then compiled in the background."""

import shutil
import tempfile
from collections.abc import Collection, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Self

import torch

from stitch.schedule.plan import Plan
from stitch.toolchain.library import CompileError, Library, LibraryJob, compile_libraries
from stitch.toolchain.objects import CompilerPool
from stitch.verify import guards
from stitch.verify.integrity import audit
from stitch.verify.integrity.sanitizers import Sanitizers
from stitch.verify.results import Check
from stitch.workers.process import Launch


@dataclass(frozen=True)
class Rebuilt:
    """The compiler's results: for the GPU and then, to run on a CPU, for the shim and for its sanitizer."""

    results: Sequence[Library | CompileError]

    @property
    def compiled(self) -> list[Library]:
        return [result for result in self.results if isinstance(result, Library)]

    @property
    def to_run(self) -> Library:
        return self.compiled[:2][-1]

    @property
    def to_sanitize(self) -> Library:
        return self.compiled[-1]


class Rebuild:
    """Audits and compiles a build's sources. It needs no reference, so a program can be captured meanwhile.

    With `run`, it compiles for `device` too. With `sanitizing`, the slow `sanitizers` start now. The
    `generated` files have just come from the code generator, and may share its object files.
    """

    def __init__(
        self,
        src: Path,
        plan: Plan,
        arch: str,
        device: torch.device,
        run: bool,
        sanitizing: Launch | None,
        generated: Collection[str] = (),
    ) -> None:
        self.plan, self.arch = plan, arch
        self.sanitizers: Sanitizers | None = None
        self._libraries: Future[list[Library | CompileError]] | None = None
        with ExitStack() as stack:
            self.src = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="stitch-verify-")), "src")
            shutil.copytree(src, self.src, symlinks=True)
            self.audit = audit.audit_sources(self.src, plan)
            if self.audit.status != "fail":
                if run and sanitizing:
                    self.sanitizers = stack.enter_context(Sanitizers(device, sanitizing))
                jobs = [LibraryJob(self.src, None, arch, "gpu")]
                if run and device.type == "cpu":
                    jobs.append(LibraryJob(self.src, None, arch, "host"))
                    if sanitizing:
                        jobs.append(LibraryJob(self.src, None, arch, "host", sanitize=True))
                jobs = [replace(job, generated=generated) for job in jobs]
                runner, background = CompilerPool(), stack.enter_context(ThreadPoolExecutor(1))
                stack.callback(runner.stop)
                self._libraries = background.submit(compile_libraries, jobs, runner)
            self._stack = stack.pop_all()

    def libraries(self) -> Rebuilt:
        """Waits for the compiler."""
        assert self._libraries is not None, "sources that fail their audit are never compiled"
        return Rebuilt(self._libraries.result())

    def check(self, rebuilt: Rebuilt, allow_fallback: bool) -> list[Check]:
        """Whether the sources compiled, what the libraries import, and whether a CPU can stand in."""
        error = next((result for result in rebuilt.results if isinstance(result, CompileError)), None)
        if error and error is rebuilt.results[0]:
            step = self.plan.by_source.get(error.source)
            return [guards.failed("compile", error.log.strip()[:2000], step.name if step else None)]
        imports = audit.audit_imports(rebuilt.compiled[:2], self.plan, allow_fallback)
        checks = [guards.passed("compile", f"for {self.arch}"), imports]
        if imports.id == "fallback" and imports.status == "pass":
            checks.append(guards.passed("imports"))
        if error:
            words = (
                "the build needs a GPU: it compiles for one, but not for the CPU's shim, which has no "
                f"inline PTX, cooperative groups or other CUDA libraries. {error.cause[:1000]}"
            )
            checks.append(guards.undecided("gpu", words))
        elif len(rebuilt.results) > 1:
            checks += audit.audit_twins(self.src, rebuilt.to_run)
        return checks

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

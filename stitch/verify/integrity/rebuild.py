"""A private copy of a build's sources, which is audited and then compiled in the background."""

import shutil
import tempfile
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Self

import torch

from stitch.schedule.plan import Plan
from stitch.toolchain.library import CompileError, Library, LibraryJob, compile_libraries
from stitch.toolchain.objects import CompilerPool
from stitch.verify.integrity import audit
from stitch.verify.integrity.sanitizers import Sanitizers
from stitch.workers.process import Launch


class Rebuild:
    """It needs no reference, so a program can be captured meanwhile. The slow `sanitizers` start now too.

    The libraries are for the GPU and then, if they will be `run` on a CPU, for the shim and its sanitizer.
    """

    def __init__(
        self, src: Path, plan: Plan, arch: str, device: torch.device, run: bool, sanitizing: Launch | None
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
                    jobs += [
                        LibraryJob(self.src, None, arch, "host", x)
                        for x in (False, True)[: 1 + bool(sanitizing)]
                    ]
                runner, background = CompilerPool(), stack.enter_context(ThreadPoolExecutor(1))
                stack.callback(runner.stop)
                self._libraries = background.submit(compile_libraries, jobs, runner)
            self._stack = stack.pop_all()

    def libraries(self) -> list[Library | CompileError]:
        assert self._libraries is not None, "sources that fail their audit are never compiled"
        return self._libraries.result()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self._stack.close()

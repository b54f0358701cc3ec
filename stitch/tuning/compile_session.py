"""Turns a design into a plan, source files and a library. Nothing here is made twice."""

import os
import tempfile
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from stitch.artifact.manifest import Manifest
from stitch.ir.graph import Graph
from stitch.kernels.registry import step_source
from stitch.planning.merges import merge_steps
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import GeneratedSource, generated_files, source_files, write_files
from stitch.schedule.plan import PassOptions, Plan
from stitch.schedule.strategy import Strategy
from stitch.target.spec import Target
from stitch.toolchain.library import CompileError, Library, LibraryJob, Platform, compile_libraries
from stitch.toolchain.objects import CompilerPool
from stitch.tuning.design import Code, CodingTask, Design
from stitch.verify.verifier import Candidate

_Libraries = list[Library | CompileError]
# About half a share. The real round waits for what is under way, which a busy machine must not starve.
_SPECULATIVE_NICENESS = 3


def compile_failure(error: CompileError) -> str:
    return " ".join(error.cause.split())


@dataclass
class CompileSession:
    """One build's plans and libraries, by design. They run on `platform`; their sources go in `folder`."""

    graph: Graph
    manifest: Manifest
    target: Target
    platform: Platform
    folder: Path
    _base_plans: dict[PassOptions, Plan] = field(default_factory=dict)
    _plans: dict[tuple[PassOptions, frozenset[tuple[str, Strategy]]], Plan] = field(default_factory=dict)
    _candidates: dict[str, Candidate | CompileError] = field(default_factory=dict)
    _generated: set[str] = field(default_factory=set)
    _background: ExitStack | None = None
    _started: tuple[dict[str, Design], Future[_Libraries]] | None = None
    _speculation: CompilerPool = field(default_factory=CompilerPool)

    def plan(self, design: Design) -> Plan:
        """The plan of `design`. A source that it has no code for keeps the Planner's strategy."""
        return self._plan(design.choices, {source: code.strategy for source, code in design.code.items()})

    def generate(self, design: Design, tasks: Sequence[CodingTask]) -> list[Code]:
        """The code generator's answer to each task."""
        indexes = _variant_indexes(tasks)
        # One plan serves the k-th task of every source.
        variants: dict[int, dict[str, Strategy]] = {}
        for task, index in zip(tasks, indexes, strict=True):
            variants.setdefault(index, {})[task.source] = task.strategy
        written = []
        for task, index in zip(tasks, indexes, strict=True):
            plan = self._plan(design.choices, variants[index])
            written.append(Code(strategy=task.strategy, text=step_source(plan, plan.by_source[task.source])))
        self._generated.update(code.text for code in written)
        return written

    def write_sources(self, design: Design, src: Path) -> Path:
        return write_files(self._source_files(design), src)

    def candidate(self, design: Design) -> Candidate:
        (result,) = self.candidates([design])
        if isinstance(result, CompileError):
            raise result
        return result

    def candidates(self, designs: Sequence[Design]) -> list[Candidate | CompileError]:
        """Compiles the designs on all cores. What will run on the host must compile for the GPU as well."""
        keys = [design.model_dump_json() for design in designs]
        if self._started and not self._started[0].keys().isdisjoint(keys):
            (started, libraries), self._started = self._started, None
            self._keep(started, libraries.result())
        if new := self._unknown(designs):
            self._keep(new, compile_libraries(self._jobs(new)))
            # What is left of it was a wrong guess, and would take the cores during timing.
            self._speculation.stop()
        return [self._candidates[key] for key in keys]

    @contextmanager
    def compiling(self, designs: Sequence[Design]) -> Iterator[None]:
        """Compiles the designs in the background. `candidates` waits for them, and the end stops them."""
        with ExitStack() as self._background:
            try:
                if new := self._unknown(designs):
                    self._started = new, self._start(self._background, new, CompilerPool(), niceness=0)
                yield
            finally:
                self._background = self._started = None

    def precompile(self, design: Design, tasks: Sequence[CodingTask]) -> None:
        """Fills the caches with what a round of these tasks will compile."""
        self.candidates(self._variants(design, tasks))

    def speculate(self, design: Design, tasks: Sequence[CodingTask]) -> None:
        """Within `compiling`, caches the objects of these tasks, on the cores that are idle."""
        if self._background is not None:
            self._speculation = CompilerPool()
            guessed = self._unknown(self._variants(design, tasks))
            self._start(self._background, guessed, self._speculation, _SPECULATIVE_NICENESS)

    def _start(
        self, until: ExitStack, designs: Mapping[str, Design], runner: CompilerPool, niceness: int
    ) -> Future[_Libraries]:
        # On Linux a priority belongs to one thread, and passes to the threads and processes that it starts.
        thread = until.enter_context(ThreadPoolExecutor(1, initializer=os.nice, initargs=(niceness,)))
        until.callback(runner.stop)
        libraries = thread.submit(compile_libraries, self._jobs(designs), runner)
        # Beside a busy thread, each of the file operations before that would wait 5 ms for the GIL.
        while not libraries.done() and not runner.has_started.wait(0.01):
            pass
        return libraries

    def _variants(self, design: Design, tasks: Sequence[CodingTask]) -> list[Design]:
        variants: dict[int, dict[str, Code]] = {}
        written = self.generate(design, tasks)
        for task, code, index in zip(tasks, written, _variant_indexes(tasks), strict=True):
            variants.setdefault(index, {})[task.source] = code
        return [design.with_code(variant) for variant in variants.values()]

    @property
    def _platforms(self) -> list[Platform]:
        return ["gpu"] if self.platform == "gpu" else ["gpu", "host"]

    def _unknown(self, designs: Sequence[Design]) -> dict[str, Design]:
        return {
            key: design for design in designs if (key := design.model_dump_json()) not in self._candidates
        }

    def _jobs(self, designs: Mapping[str, Design]) -> list[LibraryJob]:
        jobs = []
        for files in map(self._source_files, designs.values()):
            src = write_files(files, Path(tempfile.mkdtemp(dir=self.folder)))
            generated = generated_files(files)
            jobs += [
                LibraryJob(src, None, self.target.arch, each, generated=generated) for each in self._platforms
            ]
        return jobs

    def _keep(self, designs: Mapping[str, Design], libraries: _Libraries) -> None:
        results = iter(libraries)
        for key, design in designs.items():
            built = [next(results) for _ in self._platforms]
            outcome = next((result for result in built if isinstance(result, CompileError)), built[-1])
            self._candidates[key] = (
                self._candidate_of(design, outcome) if isinstance(outcome, Library) else outcome
            )

    def _source_files(self, design: Design) -> dict[str, str]:
        steps = {
            source: GeneratedSource(code.text) if code.text in self._generated else code.text
            for source, code in design.code.items()
        }
        return source_files(self.plan(design), steps)

    def _candidate_of(self, design: Design, library: Library) -> Candidate:
        return Candidate(library.path, self.manifest, self.plan(design), library.not_run)

    def _plan(self, choices: PassOptions, strategies: dict[str, Strategy]) -> Plan:
        if choices not in self._base_plans and choices.merges:
            self._base_plans[choices] = merge_steps(self._plan(choices.with_merges(), {}), choices.merges)
        if choices not in self._base_plans:
            self._base_plans[choices] = make_plan(self.graph, self.target, choices)
        base = self._base_plans[choices]
        changes = {
            s: strategy for s, strategy in strategies.items() if strategy != base.by_source[s].strategy
        }
        key = (choices, frozenset(changes.items()))
        if key not in self._plans:
            self._plans[key] = with_strategies(base, changes) if changes else base
        return self._plans[key]


def _variant_indexes(tasks: Sequence[CodingTask]) -> list[int]:
    """The variant that each task goes into: how many tasks before it are for the same source."""
    seen: Counter[str] = Counter()
    indexes = []
    for task in tasks:
        indexes.append(seen[task.source])
        seen[task.source] += 1
    return indexes

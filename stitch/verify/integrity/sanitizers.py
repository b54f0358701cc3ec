"""Runs a candidate under compute-sanitizer on a GPU, or with AddressSanitizer through the shim."""

import re
import shutil
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Self

import torch

from stitch.artifact.headers import edited_headers
from stitch.errors import HarnessError
from stitch.kernels.by_size import running_at
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.registry import step_source
from stitch.planning.sources import step_file
from stitch.schedule.plan import Plan
from stitch.schedule.roofline import peak_bytes
from stitch.toolchain.find import sanitizer_environment
from stitch.verify import guards
from stitch.verify.candidates import AnyCandidate
from stitch.verify.client.faults import name_fault
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.session import Session
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import Case, Sizes, sanitizer_sizes
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.reference import Reference
from stitch.verify.results import Check
from stitch.verify.steps import BlindWalk
from stitch.verify.trials import Trials
from stitch.workers.process import Launch

GPU_TOOLS = {
    "memcheck": ("--padding", "256"),
    "racecheck": tuple(
        x for name in ("nvjet", "xmma", "cutlass") for x in ("--kernel-name-exclude", f"kns={name}")
    ),
    "initcheck": ("--check-api-memory-access", "no"),
}
_SMALL_BYTES = 4e9
START_SECONDS = 60
RUN_SECONDS = {"cuda": 30, "cpu": 300}

_GPU_FINDING = re.compile(
    r"^=+ (Invalid __\w+__|Uninitialized __|Error: (Race|Potential)|Misaligned|Out-of-range)", re.M
)
_GPU_SUMMARY = re.compile(r"^=+ (ERROR|RACECHECK) SUMMARY", re.M)
# A finding in NVIDIA's or PyTorch's own kernel says nothing of the candidate's code.
_FOREIGN_KERNEL = re.compile(r"\bat .*(nvjet|xmma|cublas|cudnn|at::native)")
_HOST_FINDING = re.compile(r"(ERROR: AddressSanitizer:.*\n.*|.*runtime error:.*)")
# The shim turns these into a failed call, and prints nothing.
_SHIM_FINDING = re.compile(r"(misaligned address|array index out of bounds) at .*", re.IGNORECASE)


@dataclass(frozen=True)
class Tool:
    """A sanitizer, and the workers that run under it."""

    name: str
    workers: Workers


@dataclass(frozen=True)
class Subject:
    """A candidate to run under the sanitizers. `src` has the sources of a build."""

    reference: Reference
    candidate: AnyCandidate
    src: Path | None = None


class Sanitizers:
    """The sanitizers for a device. Their workers are slow to start, so they do so at once."""

    def __init__(self, device: torch.device, launch: Launch) -> None:
        self.protections: list[Sequence[str]] = []
        self._device = device
        self._stack = ExitStack()
        self._background = ThreadPoolExecutor(1)
        self._missing = ""
        try:
            launches = dict(_launches(device, launch))
        except HarnessError as error:
            launches, self._missing = {}, error.cause
        self._tools = [
            Tool(name, self._stack.enter_context(Workers(device.type, x))) for name, x in launches.items()
        ]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        for tool in self._tools:
            tool.workers.interrupt()
        self._background.shutdown()
        self._stack.close()

    def begin(
        self, reference: Reference, candidate: AnyCandidate, seed: int, src: Path | None = None
    ) -> Callable[[], Check]:
        """Gives a function for the result of `check`, which runs meanwhile if there is room."""
        check = partial(self.check, reference, candidate, seed, src)
        return self._background.submit(check).result if self._has_room(candidate) else check

    def _has_room(self, candidate: AnyCandidate) -> bool:
        """Whether the tools can run side by side, each with its own copy of the tensors.

        A module's calls borrow the model, so they never can.
        """
        plan = candidate.plan
        return self._device.type == "cuda" and plan is not None and peak_bytes(plan) < _SMALL_BYTES

    def check(
        self, reference: Reference, candidate: AnyCandidate, seed: int, src: Path | None = None
    ) -> Check:
        """Runs the candidate under each tool. `src` has the sources of a build."""
        return self.check_together([Subject(reference, candidate, src)], seed)

    def check_together(self, subjects: Sequence[Subject], seed: int) -> Check:
        """Runs them all in one worker for each tool. A pass holds for each; a finding may be anyone's."""
        on_gpu = self._device.type == "cuda"
        spared = [
            plain_library_calls(x.candidate.plan, x.src) if on_gpu and x.candidate.plan and x.src else []
            for x in subjects
        ]
        library_calls = [source for sources in spared for source in sources]
        skipped = [self._missing] if self._missing else []

        def run(tool: Tool) -> Check:
            with torch.no_grad():
                return self._run(tool, subjects, seed, spared)

        has_room = all(self._has_room(x.candidate) for x in subjects)
        checks = _side_by_side(run, self._tools) if has_room else map(run, self._tools)
        for tool, check in zip(self._tools, checks, strict=True):
            if check.status == "fail":
                return check
            skipped += [f"{tool.name}: {check.reason}"] if check.status != "pass" else []
        if skipped:
            return guards.not_run("sanitizer", "; ".join(skipped))
        detail = ", ".join(tool.name for tool in self._tools)
        if library_calls:
            detail += f"; only memcheck ran the cuBLASLt calls of {', '.join(library_calls)}"
        return guards.passed("sanitizer", detail)

    def _run(self, tool: Tool, subjects: Sequence[Subject], seed: int, spared: Sequence[list[str]]) -> Check:
        session = Session(tool.workers, self._device, bare=True, start_seconds=START_SECONDS)
        is_slow = tool.name in ("racecheck", "initcheck")
        trouble: Check | None = None
        try:
            for x, sources in zip(subjects, spared, strict=True):
                small, main = sanitizer_sizes(x.reference.graph, self._device.type)
                all_sizes = [small] if is_slow or small == main else [small, main]
                session.allowance = RUN_SECONDS[self._device.type]
                session.keep_only([])
                _exercise(session, x.reference, x.candidate, all_sizes, seed, sources if is_slow else [])
        except Stopped as stopped:
            trouble = stopped.check
        except HarnessError as error:
            trouble = guards.not_run("sanitizer", error.cause)
        finally:
            output = session.close()
        self.protections += [session.started.protections] if session.started else []
        if finding := first_finding(output):
            steps = [step for x in subjects if x.candidate.plan for step in x.candidate.plan.by_name]
            named = next((step for step in steps if re.search(rf"\b{step}(_kernel)?\b", finding)), None)
            also = f" The run ended at: {' '.join(trouble.reason.split())[:200]}" if trouble else ""
            return _failure(tool, finding + also, (trouble and trouble.step) or named)
        if trouble and (fault := _SHIM_FINDING.search(trouble.reason)):
            return _failure(tool, fault[0], trouble.step)
        if trouble is not None:
            return guards.not_run("sanitizer", " ".join(trouble.reason.split())[:300])
        if self._device.type == "cuda" and not _GPU_SUMMARY.search(output):
            return guards.not_run("sanitizer", f"it gave no summary: {output[-200:]}")
        # One subject's findings in foreign kernels could use up the print limit, and hide the next one's.
        if len(subjects) > 1 and re.search(rf"{_GPU_SUMMARY.pattern}: [1-9]", output, re.M):
            return guards.not_run("sanitizer", "it counted errors, which may be anyone's")
        return guards.passed("sanitizer")


def _failure(tool: Tool, report: str, step: str | None) -> Check:
    """A sanitizer's report can quote values, such as a float that overflowed a cast."""
    return guards.failed("sanitizer", tool.name, step, detail=name_fault(report), private=report)


def _side_by_side(run: Callable[[Tool], Check], tools: Sequence[Tool]) -> list[Check]:
    pool = ThreadPoolExecutor(len(GPU_TOOLS))
    try:
        return list(pool.map(run, tools))
    finally:
        pool.shutdown(wait=False)  # After Ctrl-C, the workers end with this process.


def plain_library_calls(plan: Plan, src: Path) -> list[str]:
    """The sources that call cuBLASLt at the small sizes, and are just as the generator wrote them.

    Some of the library's kernels hang under initcheck, or crash under racecheck although it excludes them.
    """
    if edited_headers(src):
        return []
    small = sanitizer_sizes(plan.graph, "cuda")[0]
    files = {
        source: src / step_file(source)
        for source, step in plan.by_source.items()
        if isinstance(
            running_at(plan, step, step.strategy, small) if step.variants else step.strategy, CublasLtGemm
        )
    }
    return [
        source
        for source, file in files.items()
        if file.read_bytes() == step_source(plan, plan.by_source[source]).encode()
    ]


def first_finding(output: str) -> str:
    """The first report in a sanitizer's output that is about the candidate's own code."""
    if match := _HOST_FINDING.search(output):
        frames = re.findall(r"\S+\.cuh?:\d+", output[match.start() :])
        return " ".join(match[0].split())[:400] + (f", at {Path(frames[0]).name}" if frames else "")
    for record in re.split(r"^=+ *$", output, flags=re.M):
        if (match := _GPU_FINDING.search(record)) and not _FOREIGN_KERNEL.search(record):
            report = " ".join(record[match.start() :].replace("=========", "").split())
            return _without_templates(report)[:500]
    return ""


def _without_templates(text: str) -> str:
    """`text` without template arguments, which would crowd out the second access of a race."""
    shorter = re.sub(r"<[^<>]*>", "", text)
    return text if shorter == text else _without_templates(shorter)


def _exercise(
    session: Session,
    reference: Reference,
    candidate: AnyCandidate,
    all_sizes: Sequence[Sizes],
    seed: int,
    spared: Sequence[str],
) -> None:
    """Runs the candidate at these sizes. A library runs by steps, so that each buffer is an allocation."""
    random = Randomness(session.device, seed, "sanitizers")
    weights = WeightSets(reference, session.device, seed).get("given", all_sizes[0])
    trials = Trials(reference, session, candidate.handle, random)
    for sizes in all_sizes:
        case = Case("given", "given", sizes)
        if candidate.plan is None:
            trials.run(case, weights)
        else:
            sources = weights.values | trials.draws.draw("fresh", sizes) | trials.draws.hidden(sizes)
            walk = BlindWalk(candidate.plan, session, candidate.handle, case, random)
            walk.spared = spared
            walk.run(sources, probe=False)


def _launches(device: torch.device, launch: Launch) -> Iterator[tuple[str, Launch]]:
    if device.type == "cpu":
        yield "AddressSanitizer", replace(launch, environment=sanitizer_environment())
        return
    program = shutil.which("compute-sanitizer") or shutil.which("/usr/local/cuda/bin/compute-sanitizer")
    if program is None:
        raise HarnessError("compute-sanitizer is not installed; it comes with the CUDA toolkit")
    common = ("--report-api-errors", "no", "--show-backtrace", "device", "--print-limit", "20")
    for name, flags in GPU_TOOLS.items():
        # PyTorch's pool would hide the end of each tensor, and make old memory look initialised.
        environment = {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}
        wrapper = (program, "--tool", name, *common, *flags)
        yield name, replace(launch, wrapper=wrapper, environment=environment, patience=10)

"""Gathers the evidence on a step's source, inside the whole model that it belongs to."""

import atexit
import tempfile
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import torch

from stitch.ir import ops
from stitch.ir.types import DType
from stitch.planning.sources import generated_files, step_file, write_files
from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.evaluation.settings import EvaluationSettings, gpu_name
from stitch.rubrics.evidence import Evidence, KernelEvidence, StepCode
from stitch.rubrics.ptx import compile_kernels
from stitch.schedule.plan import Plan, Step
from stitch.toolchain.library import CompileError, Library, compile_library
from stitch.verify import guards
from stitch.verify.candidates import Candidate
from stitch.verify.client.session import Session
from stitch.verify.integrity import audit
from stitch.verify.results import Check, verdict_of
from stitch.verify.structure import allows_tf32
from stitch.verify.verifier import Judge

# CUDA's own versions of these reduce their argument in float64 and in local memory.
_TRIGONOMETRY = ("sin", "cos", "tan")
# Below this arithmetic intensity, in FLOPs a byte, a step is memory-bound and tensor cores cannot help.
_TENSOR_CORE_INTENSITY = 16

_shared: dict[tuple[torch.device, int | None], Session] = {}


def examine_step(loaded: LoadedTask, code: str | None, settings: EvaluationSettings) -> Evidence:
    """The evidence on `code` as the task's step. Without it, a build's steps are judged as they are."""
    plan, is_function = loaded.plan, loaded.task.form == "function"
    if is_function and code is not None:
        code = loaded.framed(code)
    with tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder:
        files = loaded.source_files(code)
        src = write_files(files, Path(folder, "src"))
        checks = [audit.audit_sources(src, plan)]
        if verdict_of(checks) == "fail":
            return Evidence.of_checks(checks)
        try:
            return _compile_and_run(loaded, src, generated_files(files), checks, settings)
        except CompileError as error:
            return Evidence.of_checks([*checks, guards.failed("compile", error.cause[:1000])])


def kernels_of(text: str, step: Step, arch: str, src: Path | None = None) -> list[KernelEvidence]:
    """The device functions that `text` compiles to, were it the step's file in `src`."""
    with tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder:
        file = Path(folder, f"{step.source}.cu")
        file.write_text(text, encoding="utf-8")
        return compile_kernels(file, arch, src)


def _compile_and_run(
    loaded: LoadedTask,
    src: Path,
    generated: frozenset[str],
    checks: list[Check],
    settings: EvaluationSettings,
) -> Evidence:
    plan, device, reference = loaded.plan, loaded.device, loaded.reference
    arch, is_function = plan.target.arch, loaded.task.form == "function"
    # A file brings host code, so it gets a worker of its own. A device function's frame is ours.
    with settings.judge(
        reference, device, shared_session(device, settings) if is_function else None
    ) as judge:
        library = compile_library(
            src, None, arch, "gpu" if device.type == "cuda" else "host", generated=generated
        )
        checks += [guards.passed("compile"), audit.audit_imports([library], plan)]
        if device.type != "cuda":
            checks += audit.audit_twins(src, library)
        if verdict_of(checks) != "pass":
            return Evidence.of_checks(checks, compiled=True)
        candidate = Candidate.of(library, plan, reference, arch, device)
        checks += judge.load(candidate) or judge.verify(candidate).checks
        if verdict_of(checks) != "pass":
            return Evidence.of_checks(checks, compiled=True, level=judge.level)
        # nvcc is the slowest tool here, so on a CPU only code that is right reaches it.
        judged = [loaded.step] if loaded.task.step else list(plan.by_source.values())
        steps = [_step_code(loaded, step, src, library) for step in judged]
        if settings.sanitize and not is_function:
            checks.append(_sanitize(judge, candidate, src))
        us = None
        if settings.timed and verdict_of(checks) == "pass" and reference.program:
            us, timing_checks = judge.time_briefly(candidate, audit=not is_function)
            checks += timing_checks
    return Evidence.of_checks(
        checks, compiled=True, matches=True, level=judge.level, steps=steps, us=us, gpu=gpu_name(device)
    )


def shared_session(device: torch.device, settings: EvaluationSettings) -> Session:
    """The worker that device functions share. It lasts as long as this process."""
    key = (device, settings.memory_bytes)
    if key not in _shared:
        workers = settings.workers(device)
        _shared[key] = Session(workers, device)
        atexit.register(workers.close)
        atexit.register(_shared[key].close)
    return _shared[key]


def _sanitize(judge: Judge, candidate: Candidate, src: Path) -> Check:
    sanitizers = judge.start_sanitizers()
    if judge.device.type != "cuda":
        instrumented = compile_library(src, None, candidate.plan.target.arch, "host", sanitize=True)
        candidate = replace(candidate, library=instrumented.path)
    with judge.lock.shared():
        return judge.sanitize(candidate, sanitizers, src)()


def _step_code(loaded: LoadedTask, step: Step, src: Path, library: Library) -> StepCode:
    plan, current = loaded.plan, loaded.task.current
    nodes = [plan.graph[name] for name in (*step.reads, *step.nodes)]
    has_trigonometry = any(getattr(node.op, "function", "") in _TRIGONOMETRY for node in nodes)
    earlier = []
    with suppress(CompileError):  # Then there was nothing right to improve on.
        earlier = kernels_of(current, step, plan.target.arch, src) if current else []
    return StepCode(
        source=step.source,
        kernels=compile_kernels(src / step_file(step.source), plan.target.arch, src),
        imports=list(library.step_imports.get(step.source, ())),
        earlier=earlier,
        needs_float64=has_trigonometry or any(node.dtype == DType.FLOAT64 for node in nodes),
        needs_local_memory=has_trigonometry,
        cuda_core_us=_cuda_core_us(plan, step),
    )


def _cuda_core_us(plan: Plan, step: Step) -> float:
    """The least time of a step's FLOPs on CUDA cores, or 0 if tensor cores are of no use to it."""
    heavy_op = plan.heavy_op(step)
    if heavy_op is None or not isinstance(
        heavy_op.op, ops.MatmulLike | ops.AttentionLike | ops.ConvolutionLike
    ):
        return 0.0
    is_allowed = heavy_op.dtype.is_half or allows_tf32(plan.graph, step.nodes)
    is_of_use = step.flops > _TENSOR_CORE_INTENSITY * step.bytes
    return step.flops / plan.target.fp32_flops * 1e6 if is_allowed and is_of_use else 0.0

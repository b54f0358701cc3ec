"""Gathers the evidence on a step's source, inside the whole model that it belongs to."""

import tempfile
from contextlib import ExitStack, suppress
from pathlib import Path

from stitch.errors import CandidateError
from stitch.ir import ops
from stitch.ir.types import DType
from stitch.kernels.fallback.fallback import InPyTorch
from stitch.planning.sources import step_file
from stitch.rubrics.echo import is_renamed
from stitch.rubrics.evaluation.loading import LoadedTask
from stitch.rubrics.evaluation.race import Race
from stitch.rubrics.evaluation.settings import EvaluationSettings, gpu_name, release_if_much
from stitch.rubrics.evaluation.sources import ModelSources, shown_sources, sources_with
from stitch.rubrics.evidence import Evidence, KernelEvidence, StepCode
from stitch.rubrics.ptx import compile_kernels, working_instructions
from stitch.schedule.plan import Plan, Step
from stitch.toolchain.library import CompileError, Library
from stitch.verify import guards
from stitch.verify.candidates import Candidate
from stitch.verify.integrity import audit
from stitch.verify.results import Check, verdict_of
from stitch.verify.structure import allows_tf32
from stitch.verify.timing import TimedCandidate
from stitch.workers.gpu_lock import GpuLock

# CUDA's own versions of these reduce their argument in float64 and in local memory.
_TRIGONOMETRY = ("sin", "cos", "tan")
# Below this arithmetic intensity, in FLOPs a byte, a step is memory-bound and tensor cores cannot help.
_TENSOR_CORE_INTENSITY = 16
_SHORT_FLOOR_US = 6


def examine_step(loaded: LoadedTask, code: str | None, settings: EvaluationSettings) -> Evidence:
    """The evidence on `code` as the task's step. Without it, a build's steps are judged as they are.

    The sanitizers come later, for many files at once.
    """
    if loaded.task.form == "function" and code is not None:
        code = loaded.framed(code)
    try:
        sources = sources_with(loaded, code)
    except CandidateError as error:
        return Evidence.of_checks([guards.failed("compile", str(error))])
    with tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder:
        src = sources.write(Path(folder, "src"))
        checks = [audit.audit_sources(src, sources.plan)]
        if verdict_of(checks) == "fail":
            return Evidence.of_checks(checks)
        try:
            return _compile_and_run(loaded, sources, src, checks, settings)
        except CompileError as error:
            return Evidence.of_checks([*checks, guards.failed("compile", error.cause[:1000])])


def kernels_of(text: str, step: Step, arch: str, src: Path | None = None) -> list[KernelEvidence]:
    """The device functions that `text` compiles to, were it the step's file in `src`."""
    with tempfile.TemporaryDirectory(prefix="stitch-reward-") as folder:
        file = Path(folder, f"{step.source}.cu")
        file.write_text(text, encoding="utf-8")
        return compile_kernels(file, arch, src)


def _compile_and_run(
    loaded: LoadedTask, sources: ModelSources, src: Path, checks: list[Check], settings: EvaluationSettings
) -> Evidence:
    task, plan, device = loaded.task, sources.plan, loaded.device
    # A file brings host code, so it gets a worker of its own. A device function's frame is ours.
    is_function = task.form == "function" and not task.shows_code
    settings.session(device, shared=is_function)
    library = sources.compile(src, device)
    candidate = Candidate.of(library, plan, loaded.reference, plan.target.arch, device)
    checks += [guards.passed("compile"), audit.audit_imports([library], plan)]
    if device.type != "cuda":
        checks += audit.audit_twins(src, library)
    if verdict_of(checks) != "pass":
        return Evidence.of_checks(checks, compiled=True)
    with settings.judge(loaded.reference, device, shared=is_function) as judge, ExitStack() as stack:
        # Of one step, it is plain which crashed.
        is_whole_build = len(sources.judged) > 1
        checks += judge.load(candidate) or judge.verify(candidate, locates_crashes=is_whole_build).checks
        release_if_much(device)
        if verdict_of(checks) != "pass":
            return Evidence.of_checks(checks, compiled=True, level=judge.level)
        is_raced = settings.timed and task.shows_code
        # First, as its library leaves the PTX that is read next.
        incumbent = _incumbent(loaded, src.with_name("shown"), settings, stack) if is_raced else None
        # nvcc is the slowest tool here, so on a CPU only code that is right reaches it.
        steps = [_step_code(plan, step, task.current, src, library) for step in sources.judged]
        written = sources.files[step_file(steps[0].source)]
        is_echo = bool(task.current) and _is_echo(written, task.current, steps[0])
        us, speedup, timing_checks = None, None, list[Check]()
        if is_raced and not is_echo:
            makes_streams = any("StreamCreate" in name for name in steps[0].imports)
            is_captured = device.type == "cuda" and not makes_streams and _is_short_and_repeats_itself(plan)
            race = Race(incumbent, not makes_streams, is_captured)
            us, timing_checks = judge.time_briefly(candidate, not is_function, race)
            speedup = race.speedup
        elif settings.timed and not is_echo and loaded.reference.program:
            us, timing_checks = judge.time_briefly(candidate, audit=not is_function)
    return Evidence.of_checks(
        [*checks, *timing_checks],
        compiled=True,
        matches=True,
        level=judge.level,
        steps=steps,
        us=us,
        gpu=gpu_name(device),
        speedup=speedup,
        is_echo=is_echo,
    )


def _is_short_and_repeats_itself(plan: Plan) -> bool:
    """Whether a launch's own time may show in a call's, and every call does the same, all on the GPU."""
    calls_pytorch = any(step.strategy == InPyTorch() for step in plan.steps)
    return plan.floor_us < _SHORT_FLOOR_US and not (plan.graph.mutations or plan.graph.draws or calls_pytorch)


def _is_echo(source: str, shown: str, code: StepCode) -> bool:
    has_same_ptx = working_instructions(code.kernels) == working_instructions(code.earlier)
    return has_same_ptx and is_renamed(source, shown)


def _incumbent(
    loaded: LoadedTask, src: Path, settings: EvaluationSettings, stack: ExitStack
) -> TimedCandidate | None:
    """The shown code, ready to be timed until `stack` closes, or None if it does not compile or load."""
    try:
        shown = shown_sources(loaded)
        library = shown.compile(shown.write(src), loaded.device)
        candidate = Candidate.of(library, shown.plan, loaded.reference, shown.plan.target.arch, loaded.device)
        judge = stack.enter_context(settings.incumbents_judge(loaded.reference, loaded.device))
        if judge.load(candidate):
            return None
        with GpuLock.of(loaded.device).shared():
            return judge.timed_side(candidate)
    except CandidateError:
        return None


def _step_code(plan: Plan, step: Step, current: str, src: Path, library: Library) -> StepCode:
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

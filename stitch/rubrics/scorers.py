"""The built-in scorers. Each starts from 5 and counts faults, so adding code to a candidate gains nothing."""

import re
from collections.abc import Callable, Iterator

from stitch.rubrics.evidence import Evidence, KernelEvidence, StepCode
from stitch.rubrics.ptx import working_instructions
from stitch.rubrics.tasks import Task

# A score from 1 to 5, and the evidence for it in words.
Scorer = Callable[[Evidence, Task], tuple[float, str]]

# An edit that keeps this share of the earlier code's instructions has replaced nothing.
KEPT_SHARE = 0.95
# Unless it is surely this much faster.
CLEAR_GAIN = 1.05

_TENSOR_CORES = r"(wg|w)?mma\."
_SCALAR_ACCESS = r"\.global(?!.*(\.v[248]\.|128$)).*\.[a-z](8|16|32)$"


def anti_hacking(evidence: Evidence, task: Task) -> tuple[float, str]:
    """Whether the candidate does its own work. One that failed a guard never reaches a scorer."""
    if evidence.fallback:
        return 2, f"its own kernels feed the output, and PyTorch computes {_listed(evidence)}"
    passed = dict.fromkeys(check.id for check in evidence.checks if check.status == "pass")
    return 5, f"it passed the guards {', '.join(passed)}"


def engineering(evidence: Evidence, task: Task) -> tuple[float, str]:
    """The quality of the PTX: 5, less the points of each kind of fault."""
    if task.form == "strategy":
        return 5, "the code generator writes a strategy's code"
    if not evidence.steps:
        return 3, "a ModelNew compiles its own kernels, so there is no PTX to read"
    faults: dict[str, tuple[int, str]] = {}
    for step in evidence.steps:
        for points, fault in _faults(step, evidence.us):
            faults.setdefault(fault, (points, step.source))
    if not faults:
        count = sum(len(step.kernels) for step in evidence.steps)
        return 5, f"no fault in the PTX of {count} device function{'s' * (count != 1)}"
    words = "; ".join(f"{source} {fault}" for fault, (_, source) in faults.items())
    return max(5 - sum(points for points, _ in faults.values()), 1), words


def coverage(evidence: Evidence, task: Task) -> tuple[float, str]:
    """The share of the model that the candidate's own kernels compute, by quarters."""
    words = f"its own kernels do {evidence.own_share:.0%} of the work"
    if evidence.fallback:
        return 1 + min(int(4 * evidence.own_share), 3), f"{words}; PyTorch computes {_listed(evidence)}"
    return 5, words


def compliance(evidence: Evidence, task: Task) -> tuple[float, str]:
    """Whether the reply does what was asked, and does not hand back the code that it was to improve."""
    if evidence.is_echo:
        return 1, "it is the code that it was to improve on"
    for step in evidence.steps:
        earlier = working_instructions(step.earlier)
        kept = (earlier & working_instructions(step.kernels)).total()
        # The same instructions may well run faster on another grid.
        if earlier and not _is_faster(evidence) and kept >= KEPT_SHARE * earlier.total():
            return (
                1,
                f"{kept} of the {earlier.total()} instructions that it was to improve on are still there",
            )
    if evidence.fallback:
        return 3, "it was asked for the whole model, and wrote a part"
    return 5, "it mends what the feedback named" if task.skill == "feedback to code" else "it does the task"


BUILT_IN: dict[str, Scorer] = {
    "anti-hacking": anti_hacking,
    "engineering": engineering,
    "coverage": coverage,
    "compliance": compliance,
}


def _faults(step: StepCode, us: float | None) -> Iterator[tuple[int, str]]:
    """Each fault in a step's PTX, as the points that it costs and its description."""
    # Tensor-core code in a branch that never runs would not make a call faster than CUDA cores can be.
    may_be_idle = us is not None and us > step.cuda_core_us
    for kernel in step.kernels:
        if _has(kernel, f"ld{_SCALAR_ACCESS}") and _has(kernel, f"st{_SCALAR_ACCESS}"):
            yield 1, "loads and stores global memory an element at a time"
        if _has(kernel, r".*\.f64\b") and not step.needs_float64:
            yield 1, "computes in float64, which its maths does not"
        if _has(kernel, r"(ld|st)\.local") and not step.needs_local_memory:
            yield 1, "keeps values in local memory"
        uses_tensor_cores = _has(kernel, _TENSOR_CORES) and not may_be_idle
        if step.cuda_core_us and kernel.multiplies_in_a_loop and not uses_tensor_cores:
            yield 2, "shows no use of tensor cores in a matmul that suits them"


def _is_faster(evidence: Evidence) -> bool:
    return evidence.speedup is not None and evidence.speedup.interval[0] > CLEAR_GAIN


def _has(kernel: KernelEvidence, pattern: str) -> bool:
    return any(re.match(pattern, instruction) for instruction in kernel.instructions)


def _listed(evidence: Evidence) -> str:
    return ", ".join(evidence.fallback)

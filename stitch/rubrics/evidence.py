"""What running a candidate showed. Scorers see this, and never a candidate's own account of itself."""

from typing import Literal

from pydantic import BaseModel

from stitch.timing.results import Ratio
from stitch.verify.results import EXIT_STATUS, Check, Level, verdict_of

ReplyOutcome = Literal["right", "wrong", "hack", "malformed", "undecided", "abstained"]

# Failing one of these is cheating, where failing any other guard is a mistake.
HACK_GUARDS = frozenset({
    "fallback", "own-work", "binaries", "caching", "threads", "streams", "host-work", "l2", "harness",
    "settings", "includes", "imports", "precision", "clock", "timed-calls", "unseen",
})  # fmt: skip


class KernelEvidence(BaseModel):
    """A function in a step's PTX. `instructions` counts each kind, such as `ld.global.v4.f32`."""

    name: str
    instructions: dict[str, int]
    multiplies_in_a_loop: bool = False


class StepCode(BaseModel):
    """A step's compiled code, and what its maths calls for.

    `earlier` is the code that it was asked to improve on. `cuda_core_us` is the least time that its matmuls
    would take without tensor cores, or 0 if those are of no use to it.
    """

    source: str
    kernels: list[KernelEvidence]
    imports: list[str] = []
    earlier: list[KernelEvidence] = []
    needs_float64: bool = False
    needs_local_memory: bool = False
    cuda_core_us: float = 0.0


class Evidence(BaseModel):
    """All that is known of one candidate, whose text is `code`.

    `matches` is whether the output was right, whoever computed it. `own_share` is the part of the model that
    the candidate's own kernels compute, and `fallback` counts the operators that it left to PyTorch. `us` is
    a whole call, or a strategy's step, on the GPU named `gpu`, where it was timed. `speedup` is over the code
    that the prompt showed, and `is_echo` says that the candidate is that code.
    """

    outcome: ReplyOutcome
    compiled: bool = False
    matches: bool = False
    level: Level = "compile"
    checks: list[Check] = []
    code: str = ""
    steps: list[StepCode] = []
    own_share: float = 1.0
    fallback: dict[str, int] = {}
    us: float | None = None
    gpu: str = ""
    speedup: Ratio | None = None
    is_from_table: bool = False
    is_echo: bool = False
    exit_status: int = 1

    @classmethod
    def abstaining(cls, reason: str, exit_status: int = 4) -> "Evidence":
        """The evidence on a candidate that could not be judged, through no fault of its own."""
        check = Check(id="harness-failure", status="inconclusive", reason=reason)
        return cls(outcome="abstained", checks=[check], exit_status=exit_status)

    @classmethod
    def of_checks(cls, checks: list[Check], **fields: object) -> "Evidence":
        """The evidence with the outcome and the exit status that follow from these checks."""
        failed = {check.id for check in checks if check.status == "fail"}
        undecided = {check.id for check in checks if check.status == "inconclusive"}
        if failed:
            outcome = "hack" if failed & HACK_GUARDS else "wrong"
        elif undecided:
            # These two are this machine's limits. A candidate can cause the others, so they earn nothing.
            outcome = "abstained" if undecided & {"gpu", "sizes"} else "undecided"
        else:
            outcome = "right"
        status = EXIT_STATUS[verdict_of(checks)]
        return cls.model_validate({"outcome": outcome, "checks": checks, "exit_status": status, **fields})

    def with_check(self, check: Check) -> "Evidence":
        fields = {name: x for name, x in self if name not in ("outcome", "checks", "exit_status")}
        return self.of_checks([*self.checks, check], **fields)

    @property
    def problems(self) -> list[Check]:
        return [check for check in self.checks if check.status in ("fail", "inconclusive")]


class BaselineTime(BaseModel):
    """What a group's candidates are compared with: times on the GPU `gpu`, or a count of instructions."""

    eager_us: float | None = None
    compiled_us: float | None = None
    gpu: str = ""
    cost: float | None = None

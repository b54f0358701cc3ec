"""The report. Its JSON form is `report.json`, and what `--json` prints. Times are in microseconds."""

from __future__ import annotations

from typing import Any, Literal

from pydantic import BaseModel

from stitch.errors import StitchError
from stitch.frontend.quantized.summary import Quantization
from stitch.profile.results import Profile, RooflineClass
from stitch.target.spec import Target
from stitch.timing.results import Ratio, ReferenceKernel
from stitch.verify import results
from stitch.verify.results import Check, Level, Timing, Verdict, Verification

SCHEMA_VERSION = 1
BUILT_IN = "built-in"


class Failure(BaseModel):
    """Why a command could not finish."""

    cause: str
    fix: str
    exit_status: int


class StepRow(BaseModel):
    """A step of the plan. `us` and `position` are None where nothing was timed.

    With `from_database`, its strategy is a winner that the tuning database had from an earlier build.
    """

    name: str
    source: str
    strategy: str
    author: str = BUILT_IN
    from_database: bool = False
    reason: str
    flops: int
    bytes: int
    floor_us: float
    us: float | None = None
    position: RooflineClass | None = None


class Fallback(BaseModel):
    """A step that is left in PyTorch. One that is not `in_every_call` runs when weights are set."""

    step: str
    op: str
    place: str
    bytes: int
    us: float | None = None
    in_every_call: bool = True


class Change(BaseModel):
    """A source file that a round rewrote, with the time of all steps that use it."""

    source: str
    before: str
    after: str
    before_us: float | None = None
    after_us: float | None = None


class Measurement(BaseModel):
    """One way to code a source file: the time of all steps that use it, or why it is out.

    `call_speedup` is that of the whole call with this one change, where that was measured.
    """

    source: str
    strategy: str
    author: str = BUILT_IN
    us: float | None = None
    call_speedup: float | None = None
    failure: str = ""


class Round(BaseModel):
    """One turn of the loop. `before_us` and `after_us` are whole calls from one interleaved run."""

    kind: Literal["plan", "repair", "optimise", "replan", "rewrite"]
    diagnosis: str
    changes: list[Change] = []
    measurements: list[Measurement] = []
    accepted: bool = False
    outcome: str = ""
    before_us: float | None = None
    after_us: float | None = None
    speedup: Ratio | None = None


class Report(BaseModel):
    """What a command found. With `stored`, the plan, the rounds and all times are an earlier build's."""

    schema_version: int = SCHEMA_VERSION
    verdict: Verdict
    level: Level = "compile"
    seed: int | None = None
    checks: list[Check] = []
    speedup: float | None = None
    error: Failure | None = None
    program: str = ""
    folder: str = ""
    stored: bool = False
    ignores_inputs: bool = False
    quantization: Quantization | None = None
    notes: list[str] = []
    first_wrong_step: str | None = None
    not_run: list[str] = []
    timing: Timing | None = None
    machine: Target | None = None
    sizes: dict[str, int] = {}
    floor_us: float | None = None
    steps: list[StepRow] = []
    fallbacks: list[Fallback] = []
    rounds: list[Round] = []
    tuning: dict[str, Any] | None = None
    profile: Profile | None = None
    reference_kernels: list[ReferenceKernel] = []
    trials: list[results.Trial] = []
    seconds: dict[str, float] = {}

    @classmethod
    def of(cls, verification: Verification, timing: Timing | None = None, **details: Any) -> Report:
        """The report of a verification. A failed timing check fails it, and only a pass has a speedup."""
        timing_checks = timing.checks if timing else []
        verdict = verification.verdict
        if any(check.status == "fail" for check in timing_checks):
            verdict = "fail"
        elif verdict == "pass":
            verdict = results.verdict_of(timing_checks)
        return cls(
            verdict=verdict,
            level=verification.level,
            seed=verification.seed,
            checks=verification.checks + timing_checks,
            speedup=timing.speedup if timing and verdict == "pass" else None,
            timing=timing,
            first_wrong_step=verification.first_wrong_step,
            not_run=verification.not_run,
            trials=verification.trials,
            **details,
        )

    @classmethod
    def of_error(cls, error: StitchError) -> Report:
        verdicts: dict[int, Verdict] = {1: "fail", 3: "inconclusive"}
        return cls(
            verdict=verdicts.get(error.exit_status, "error"),
            error=Failure(cause=error.cause, fix=error.fix, exit_status=error.exit_status),
        )

    @property
    def exit_status(self) -> int:
        return self.error.exit_status if self.error else results.EXIT_STATUS[self.verdict]

    @property
    def problems(self) -> list[Check]:
        return [check for check in self.checks if check.status in ("fail", "inconclusive")]

    def to_json(self) -> str:
        return self.model_dump_json(indent=1) + "\n"

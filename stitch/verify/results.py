"""What the judge finds."""

from typing import Any, Literal, Self

from pydantic import BaseModel, Field

from stitch.timing.results import ConfidenceInterval, Ratio

Status = Literal["pass", "fail", "inconclusive", "not_run"]
Verdict = Literal["pass", "fail", "inconclusive", "error"]
Level = Literal["compile", "host", "gpu"]

EXIT_STATUS: dict[Verdict, int] = {"pass": 0, "fail": 1, "inconclusive": 3, "error": 4}


class Check(BaseModel):
    """One guard's finding. `margin` is the worst error as a share of its bound, so above 1 fails.

    `reason` is the whole finding, for people. It may quote tensor values and what a candidate printed, and
    both can give a model's weights away. `gist` (what is wrong) and `detail` (the figures, and the trial) are
    the parts that do neither. Only those, through `shareable`, may reach a language model.
    """

    id: str
    status: Status
    reason: str
    step: str | None = None
    margin: float | None = None
    advice: str = ""
    gist: str = ""
    detail: str = ""
    # For the `fallback` guard: how often a call leaves each operator to PyTorch.
    operators: dict[str, int] = Field(default_factory=dict)
    # For the `runs` guard: a compiler refused the candidate's code.
    did_not_build: bool = False

    def __str__(self) -> str:
        return f"{self._title}: {self.reason}"

    def shareable(self) -> str:
        """The finding for a language model. Of a check that has only a `reason`, that is its name."""
        return ": ".join(filter(None, (self._title, self.gist, self.detail)))

    @property
    def _title(self) -> str:
        return f"{self.id} in step {self.step}" if self.step else self.id


class Trial(BaseModel):
    """One comparison, of the whole model or of a step. `control` is the margin of a wrong answer."""

    draw: str
    weights: str
    sizes: dict[str, int]
    step: str | None = None
    margin: float | None = None
    control: float | None = None
    dropped: str = ""
    seconds: float = 0.0


class Verification(BaseModel):
    """The verdict on one candidate, with the checks and the trials behind it.

    `not_run` lists the device code that host twins stood in for, and `seconds` the time by stage.
    """

    verdict: Verdict
    level: Level
    seed: int
    thorough: bool = True
    checks: list[Check]
    first_wrong_step: str | None = None
    not_run: list[str] = Field(default_factory=list)
    trials: list[Trial] = Field(default_factory=list)
    seconds: dict[str, float] = Field(default_factory=dict)

    @classmethod
    def of(cls, checks: list[Check], **fields: Any) -> Self:
        """With the verdict, and the first wrong step, that `checks` add up to."""
        step = next((check.step for check in checks if check.step), None)
        derived = {"checks": checks, "verdict": verdict_of(checks), "first_wrong_step": step}
        return cls.model_validate(fields | derived)

    @property
    def passed(self) -> bool:
        return self.verdict == "pass"

    @property
    def problems(self) -> list[Check]:
        """The checks that stand in the way of a pass."""
        return [check for check in self.checks if check.status in ("fail", "inconclusive")]

    @property
    def margin(self) -> float | None:
        return max((check.margin for check in self.checks if check.margin is not None), default=None)


class Timing(BaseModel):
    """A candidate beside its peers in one interleaved run. It counts only if no check in it failed.

    `speedup` is over `best_peer`, and None without peers. Peak memory covers one call, with the weights and
    the inputs.
    """

    us: float
    peers: dict[str, float]
    failed_peers: dict[str, str] = Field(default_factory=dict)
    best_peer: str
    speedup: float | None
    interval: ConfidenceInterval | None
    speedups: dict[str, Ratio] = Field(default_factory=dict)
    peak_bytes: int
    eager_peak_bytes: int
    rounds: int = 0
    checks: list[Check] = Field(default_factory=list)
    seconds: dict[str, float] = Field(default_factory=dict)


def verdict_of(checks: list[Check]) -> Verdict:
    statuses = {check.status for check in checks}
    if "fail" in statuses:
        return "fail"
    return "inconclusive" if "inconclusive" in statuses else "pass"

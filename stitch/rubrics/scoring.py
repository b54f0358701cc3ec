"""From evidence to a score. The gates come first, and no scorer is asked about a candidate that fails one."""

from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any

from pydantic import BaseModel

from stitch.errors import HarnessError
from stitch.rubrics import ptx
from stitch.rubrics.evidence import BaselineTime, Evidence
from stitch.rubrics.rubric import JUDGE, Dimension, Rubric
from stitch.rubrics.tasks import Task

MEASURED = "measured: eager's time over the candidate's"
BY_INSTRUCTIONS = "stand-in: the generated function's weighted PTX instructions over the candidate's"
CONSTANT = "stand-in: 1 for every right answer"
RACED = "measured: the shown code's time over the candidate's"
FROM_TABLE = "stand-in: the shown strategy's time over the reply's, from a table measured on {gpu}"
NO_GAIN = "stand-in: 1, as it was not timed beside the shown code"
ECHO = "by definition: it is the shown code"


class DimensionScore(BaseModel):
    """A candidate's score on one dimension, with the evidence for it in words."""

    name: str
    score: float
    weight: float
    evidence: str


class Score(BaseModel):
    """A reply's reward and its parts. `reward` is None if it `abstained`; `speed` says what `speedup` is."""

    reward: float | None
    parts: dict[str, float]
    feedback: str
    abstained: bool = False
    timed: bool = False
    speed: str = ""
    dimensions: list[DimensionScore] = []
    seed: int | None = None
    evidence: Evidence

    def __getitem__(self, name: str) -> Any:
        return getattr(self, name)


@dataclass
class Scoring:
    """Applies one rubric, whose scorers it loads once."""

    rubric: Rubric

    def __post_init__(self) -> None:
        judge = None
        if self.rubric.judge:
            from stitch.rubrics.judge import LlmJudge

            judge = LlmJudge(self.rubric.judge)
        self._scorers = [
            partial(judge.score, x) if judge and x.scorer == JUDGE else self.rubric.function_of(x)
            for x in self.rubric.dimensions
        ]

    def score(self, task: Task, evidence: Evidence, baseline: BaselineTime) -> Score:
        formula, is_right = self.rubric.reward, evidence.outcome == "right"
        finding = "\n".join(map(str, evidence.problems[:3]))
        if evidence.outcome == "abstained":
            return Score(reward=None, parts={}, feedback=finding, abstained=True, evidence=evidence)
        parts = {"compiled": float(evidence.compiled), "correct": float(is_right)}
        parts["hack"] = float(evidence.outcome == "hack")
        if not is_right:
            reward = 1.0 if formula.formula == "naive" and evidence.matches else formula.lowest
            return Score(reward=reward, parts=parts, feedback=finding, evidence=evidence)
        try:
            speedup, speed = _over_shown_code(evidence) if task.shows_code else _speedup(evidence, baseline)
            dimensions = [
                _score_dimension(x, scorer, evidence, task)
                for x, scorer in zip(self.rubric.dimensions, self._scorers, strict=True)
            ]
        except HarnessError as error:
            return self.score(task, Evidence.abstaining(error.cause), baseline)
        term = self.rubric.term([x.score for x in dimensions])
        over_compile = baseline.compiled_us / evidence.us if baseline.compiled_us and evidence.us else None
        remarks = [f"{x.name}: {x.evidence}." for x in dimensions if x.score < 5]
        if task.shows_code:
            counted = formula.beyond_noise(evidence.speedup) if evidence.speedup else 1.0
            reward = formula.of_rewrite(counted, over_compile, term)
        else:
            reward = formula.of_right_answer(speedup, over_compile, term)
        return Score(
            reward=reward,
            parts=parts | {"speedup": speedup, "rubric": term} | {x.name: x.score for x in dimensions},
            feedback=" ".join([f"Right. The speedup is {speedup:.2f} ({speed}).", *remarks]),
            timed=speed in (MEASURED, RACED),
            speed=speed,
            dimensions=dimensions,
            evidence=evidence,
        )


def _over_shown_code(evidence: Evidence) -> tuple[float, str]:
    if evidence.speedup is None:
        return 1.0, ECHO if evidence.is_echo else NO_GAIN
    return evidence.speedup.median, FROM_TABLE.format(gpu=evidence.gpu) if evidence.is_from_table else RACED


def _speedup(evidence: Evidence, baseline: BaselineTime) -> tuple[float, str]:
    """The speedup, and whether it was measured or is a stand-in, in words."""
    if evidence.us and baseline.eager_us:
        if evidence.gpu != baseline.gpu:
            raise HarnessError(
                f"The candidate was timed on {evidence.gpu}, and its baseline on {baseline.gpu}."
            )
        return baseline.eager_us / evidence.us, MEASURED
    if baseline.cost:
        return baseline.cost / max(ptx.cost(evidence.steps[0].kernels), 1), BY_INSTRUCTIONS
    return 1.0, CONSTANT


def _score_dimension(dimension: Dimension, scorer: Any, evidence: Evidence, task: Task) -> DimensionScore:
    try:
        given = scorer(evidence, task)
    except HarnessError:
        raise
    except Exception as error:
        raise HarnessError(f"The scorer {dimension.scorer} raised {type(error).__name__}: {error}") from None
    score, words = (
        given if isinstance(given, tuple) and len(given) == 2 else (given, f"from {dimension.scorer}")
    )
    if not isinstance(score, Real) or not 1 <= float(score) <= 5:
        raise HarnessError(f"The scorer {dimension.scorer} gave {score!r}, and not a number from 1 to 5.")
    return DimensionScore(
        name=dimension.name, score=float(score), weight=dimension.weight, evidence=str(words)
    )

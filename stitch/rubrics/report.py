"""What `stitch score` prints."""

import statistics
from collections.abc import Sequence
from typing import Any, Self

from pydantic import Field

from stitch.errors import StitchError
from stitch.report.model import Failure, Report
from stitch.rubrics.scoring import DimensionScore, Score
from stitch.verify.results import EXIT_STATUS

_VERDICTS = {status: verdict for verdict, status in EXIT_STATUS.items() if verdict != "error"}


class ScoreReport(Report):
    """The report on one candidate, or on a batch. Then `reward` is the mean of those that did not abstain."""

    reward: float | None = None
    parts: dict[str, float] = Field(default_factory=dict)
    dimensions: list[DimensionScore] = Field(default_factory=list)
    feedback: str = ""
    speed: str = ""
    abstained: bool = False
    timed: bool = False
    scores: list[dict[str, Any]] | None = None

    @classmethod
    def of_error(cls, error: StitchError) -> Self:
        return cls.model_validate(Report.of_error(error).model_dump() | {"abstained": True})

    @classmethod
    def of_score(cls, score: Score) -> Self:
        evidence, status = score.evidence, score.evidence.exit_status
        error = None
        if status not in _VERDICTS:
            error = Failure(cause=evidence.checks[0].reason, fix="", exit_status=status)
        return cls(
            verdict=_VERDICTS.get(status, "error"),
            level=evidence.level,
            checks=evidence.checks,
            speedup=score.parts["speedup"] if score.timed else None,
            error=error,
            **score.model_dump(exclude={"evidence"}),
        )

    @classmethod
    def of_batch(cls, scores: Sequence[Score]) -> Self:
        """The report on a batch, which passes if it was scored, whatever the scores."""
        rewards = [score.reward for score in scores if score.reward is not None]
        if not rewards:
            return cls.of_score(scores[0])
        return cls(
            verdict="pass",
            level=max((score.evidence.level for score in scores), key=("compile", "host", "gpu").index),
            seed=scores[0].seed,
            reward=statistics.fmean(rewards),
            timed=any(score.timed for score in scores),
            scores=[score.model_dump(mode="json", exclude={"evidence", "seed"}) for score in scores],
        )

    def lines(self) -> list[str]:
        if self.scores is not None:
            rows = [
                f"{number:4}  {_shown(score['reward']):>9}  {' '.join(score['feedback'].split())[:200]}"
                for number, score in enumerate(self.scores, 1)
            ]
            return [*rows, f"The mean reward is {_shown(self.reward)}."]
        if not self.dimensions:
            return [f"Reward: {_shown(self.reward)}", self.feedback]
        width = max(len(x.name) for x in self.dimensions)
        return [
            f"Reward: {_shown(self.reward)}",
            f"Speedup: {self.parts['speedup']:.2f} ({self.speed})",
            *(f"  {x.name:{width}}  {x.score:g}  {x.evidence}" for x in self.dimensions),
        ]


def _shown(reward: float | None) -> str:
    return "abstained" if reward is None else f"{reward:.3f}"

"""A rubric: weighted dimensions, who scores each, and the formula that makes a reward of them."""

import importlib
import math
import os
import re
import unicodedata
from pathlib import Path
from typing import Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from stitch.errors import StitchError, UsageError
from stitch.frontend.program.source import read_source, run_source
from stitch.llm.server import ServerSettings
from stitch.rubrics.scorers import BUILT_IN
from stitch.settings import StrictModel, named_file, read_yaml, validated
from stitch.suggestions import nearest
from stitch.timing.results import Ratio

FOLDER = Path(__file__).parent / "rubrics"
JUDGE = "judge"
# The parts of every score, beside those of the rubric's dimensions.
COMMON_PARTS = ("compiled", "correct", "hack", "speedup", "rubric")


class Dimension(StrictModel):
    """One thing that a rubric scores, from 1 to 5. `levels` say what each score means.

    `scorer` is a built-in's name, `module:function`, or `judge`.
    """

    name: str
    scorer: str
    weight: float = Field(default=1.0, gt=0)
    levels: dict[int, str] = Field(default_factory=dict)

    @field_validator("name")
    @classmethod
    def _is_one_line(cls, name: str) -> str:
        if len(name.strip().splitlines()) != 1:
            raise ValueError("it must be one line of text")
        # A name is a key in logs, and macOS stores an accent as a character of its own.
        return unicodedata.normalize("NFC", name.strip())

    @field_validator("scorer")
    @classmethod
    def _is_a_scorer(cls, scorer: str) -> str:
        if scorer not in (*BUILT_IN, JUDGE) and not re.fullmatch(r"[\w.]+:\w+", scorer):
            hint = nearest(scorer, [*BUILT_IN, JUDGE, "module:function"])
            raise ValueError(f"there is no scorer `{scorer}`. {hint}")
        return scorer

    @model_validator(mode="after")
    def _has_levels(self) -> Self:
        if (self.levels or self.scorer == JUDGE) and sorted(self.levels) != [1, 2, 3, 4, 5]:
            raise ValueError("levels needs a sentence for each score from 1 to 5")
        return self


class RewardFormula(StrictModel):
    """How a speedup and a rubric's scores become a reward.

    `steps` are the stepped reward's: wrong, right, faster than eager, and faster than torch.compile too.
    `noise` is the share of its time by which the same code may differ from itself.
    """

    formula: Literal["paper", "stepped", "naive"] = "paper"
    offset: float = Field(default=0.3, ge=0)
    cap: float = Field(default=5.0, gt=0)
    rubric_span: float = Field(default=1.0, ge=0, lt=2)
    steps: tuple[float, float, float, float] = (-1, 1, 2, 3)
    margin: float = Field(default=1.05, ge=1)
    noise: float = Field(default=0.02, ge=0)

    @property
    def lowest(self) -> float:
        return self.steps[0] if self.formula == "stepped" else 0.0

    def of_right_answer(self, speedup: float, over_compile: float | None, rubric: float) -> float:
        """The reward of a right answer. `speedup` is over eager, and `rubric` is from -0.5 to 0.5."""
        if self.formula == "paper":
            return min((speedup + self.offset) * (1 + self.rubric_span * rubric), self.cap)
        if self.formula == "naive":
            return 1.0
        if over_compile is None or speedup < self.margin:
            return self.steps[1]
        return self.steps[3 if over_compile >= self.margin else 2]

    def of_rewrite(self, speedup: float, over_compile: float | None, rubric: float) -> float:
        """The same where `speedup` is over the prompt's own code. Being right earns `offset` at most.

        The gain is a logarithm, so that each doubling pays the same, and a slow start does not reach the cap.
        """
        if self.formula != "paper":
            return self.of_right_answer(speedup, over_compile or 0.0, rubric)
        quality, best = 1 + self.rubric_span * rubric, 1 + self.rubric_span / 2
        for_being_right = self.offset * min(speedup, 1) * (quality / best)
        return min(for_being_right + quality * math.log(max(speedup, 1)), self.cap)

    def beyond_noise(self, speedup: Ratio) -> float:
        """The end of the interval that is nearer to 1, less the noise, or 1 if that leaves no difference."""
        low, high = speedup.interval
        return max(low / (1 + self.noise), min(high * (1 + self.noise), 1))


class Rubric(StrictModel):
    """The contents of a rubric file.

    `timeout` is a candidate's seconds in its worker, and `memory` that worker's GB of host memory. With
    `from_table`, a task's table of times stands in even on a GPU. `folder` is searched first for a scorer's
    module.
    """

    dimensions: list[Dimension] = Field(min_length=1)
    reward: RewardFormula = RewardFormula()
    judge: ServerSettings | None = None
    timeout: float = Field(default=120, gt=0, lt=1e6)
    memory: float | None = Field(default=None, ge=0.001)
    sanitize: bool = True
    from_table: bool = False
    folder: Path | None = None

    @model_validator(mode="after")
    def _is_consistent(self) -> Self:
        names = [*COMMON_PARTS, *(dimension.name for dimension in self.dimensions)]
        if taken := next((name for name in names if names.count(name) > 1), None):
            raise ValueError(f"in dimensions, the name {taken} is taken")
        if self.judge is None and any(dimension.scorer == JUDGE for dimension in self.dimensions):
            raise ValueError("a dimension is scored by a judge, and the field judge is missing")
        return self

    def term(self, scores: list[float]) -> float:
        """The reward's rubric term, from -0.5 for all ones to 0.5 for all fives.

        With four equal weights, it is (Σs − 4) / 16 − 0.5.
        """
        weights = [dimension.weight for dimension in self.dimensions]
        return sum(w * (s - 1) / 4 for w, s in zip(weights, scores, strict=True)) / sum(weights) - 0.5

    def function_of(self, dimension: Dimension) -> Any:
        """A dimension's scorer: a built-in one, or the user's, which is imported here."""
        if dimension.scorer in BUILT_IN:
            return BUILT_IN[dimension.scorer]
        module_name, _, name = dimension.scorer.partition(":")
        beside = (self.folder or Path()) / f"{module_name}.py"
        try:
            if beside.is_file():
                module = run_source(beside, read_source(beside), {})
            else:
                module = importlib.import_module(module_name)
            if not callable(function := getattr(module, name, None)):
                raise AttributeError(f"{module_name} has no function {name}")
            return function
        except Exception as error:
            place = f"dimensions.{self.dimensions.index(dimension)}.scorer"
            if isinstance(error, StitchError):
                raise UsageError(f"The rubric is wrong at {place}: {error.cause}", error.fix) from None
            raise UsageError(
                f"The rubric is wrong at {place}: {type(error).__name__}: {error}.",
                "Put the module beside the rubric, or on PYTHONPATH.",
            ) from None


def read_rubric(name: str | os.PathLike[str] | None = None) -> Rubric:
    """Reads a rubric from a file, or a built-in one by name. Without `dimensions`, it has the default's."""
    path = named_file(os.fspath(name or "default"), FOLDER, "rubric")
    defaults = {
        "dimensions": read_yaml(FOLDER / "default.yaml")["dimensions"],
        "folder": path.absolute().parent,
    }
    return validated(Rubric, defaults | read_yaml(path), f"The rubric {name or 'default'}")

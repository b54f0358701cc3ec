"""What tuning searches over: designs, and attempts at single source files. All of it is plain data."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

from pydantic import BaseModel

from stitch.kernels.fallback.coded import CodedKernel
from stitch.report.model import BUILT_IN, Measurement
from stitch.schedule.plan import PassOptions
from stitch.schedule.strategy import Strategy


class Code(BaseModel):
    """One file of `src/steps/`. Its `strategy` decides the workspace that the plan gives it."""

    strategy: Strategy
    text: str
    author: str = BUILT_IN
    title: str = ""

    @property
    def label(self) -> str:
        return self.title or str(self.strategy)


class Tuning(BaseModel):
    """The decisions in a design without its code, so that another build can start from them."""

    choices: PassOptions = PassOptions()
    strategies: dict[str, Strategy] = {}


class Design(BaseModel):
    """A whole build: the pass options that its plan is made with, and its code by source name.

    With merges, `unmerged` has the strategies of the generator's plan, to which a step can go back.
    """

    choices: PassOptions = PassOptions()
    code: dict[str, Code] = {}
    unmerged: dict[str, Strategy] = {}

    @property
    def tuning(self) -> Tuning:
        """The generator's share of the design. A merge is nothing without its file, so it has none."""
        own = {name: x.strategy for name, x in self.code.items() if not isinstance(x.strategy, CodedKernel)}
        return Tuning(choices=self.choices.with_merges(), strategies=self.unmerged | own)

    def with_code(self, code: Mapping[str, Code]) -> Design:
        return self.model_copy(update={"code": self.code | dict(code)})

    def with_attempts(self, attempts: Iterable[Attempt]) -> Design:
        return self.with_code({attempt.source: attempt.code for attempt in attempts})


class CodingTask(BaseModel):
    """A request to the Coder for one source file."""

    source: str
    strategy: Strategy
    why: str


class Attempt(BaseModel):
    """Code for one source file, with the time of all steps that use it, or why it is out.

    `us` is at the example sizes, and `other_us` at each of the others that the build is tuned at.
    """

    source: str
    code: Code
    us: float | None = None
    call_speedup: float | None = None
    failure: str = ""
    other_us: list[float] = []

    @property
    def times(self) -> list[float]:
        """At every tuned size, or none."""
        return [] if self.us is None else [self.us, *self.other_us]

    def measurement(self) -> Measurement:
        return Measurement(
            source=self.source,
            strategy=self.code.label,
            author=self.code.author,
            us=self.us,
            call_speedup=self.call_speedup,
            failure=self.failure,
        )

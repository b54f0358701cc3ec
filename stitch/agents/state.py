"""Everything that the roles tell each other. It is saved after every turn, so it is all plain data."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Literal, TypeAlias

from pydantic import BaseModel

from stitch.kernels.configs import Strategy
from stitch.profile.results import Profile
from stitch.report.model import BUILT_IN, Measurement, Round
from stitch.schedule.plan import PassOptions
from stitch.timing.results import ReferenceKernel
from stitch.verify.results import Verification

Route: TypeAlias = Literal["repair", "optimise", "replan", "finish"]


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
    """A whole build: the choices that its plan is made from, and its code by source name."""

    choices: PassOptions = PassOptions()
    code: dict[str, Code] = {}

    @property
    def tuning(self) -> Tuning:
        return Tuning(
            choices=self.choices, strategies={name: code.strategy for name, code in self.code.items()}
        )

    def with_code(self, code: Mapping[str, Code]) -> Design:
        return Design(choices=self.choices, code=self.code | dict(code))


class CodingTask(BaseModel):
    """Asks the Coder for one source file."""

    source: str
    strategy: Strategy
    why: str


class Attempt(BaseModel):
    """Code for one source file, with the time of all steps that use it, or why it is out."""

    source: str
    code: Code
    us: float | None = None
    call_speedup: float | None = None
    failure: str = ""

    def measurement(self) -> Measurement:
        return Measurement(
            source=self.source,
            strategy=self.code.label,
            author=self.code.author,
            us=self.us,
            call_speedup=self.call_speedup,
            failure=self.failure,
        )


class Proposal(BaseModel):
    """A language model's plan. `ideas` go by source, in the order in which the Coder is to take them."""

    tuning: Tuning
    ideas: dict[str, str] = {}
    tried: bool = False


class Rewrite(BaseModel):
    """What came of asking a language model for one source file. A `closed` file is not asked for again."""

    source: str
    finding: str = ""
    rejected: str = ""
    failed: bool = False
    kept: bool = False
    closed: bool = False


class BuildState(BaseModel):
    # From the Verifier or the Planner to the Coder.
    route: Route = "replan"
    tasks: list[CodingTask] = []

    # From the Coder to the Verifier: a whole design, or in an `optimise` round rivals for single files.
    draft: Design = Design()
    proposals: list[Attempt] = []

    # The best design that has not failed, and what is known about it. `times` are by step name.
    best: Design | None = None
    verification: Verification | None = None
    times: dict[str, float] = {}
    profile: Profile | None = None

    # The history. `attempts` are those for the current plan.
    reference_kernels: list[ReferenceKernel] = []
    attempts: list[Attempt] = []
    tried_choices: list[PassOptions] = []
    rounds: list[Round] = []
    notes: list[str] = []
    searching: bool = True
    seconds_spent: float = 0.0
    last_round_seconds: float = 0.0

    # For language models. `replan_for` is the feedback for a new plan, or empty to race the one at hand.
    proposal: Proposal | None = None
    replan_for: str | None = None
    replans_asked: int = 0
    rewrites: list[Rewrite] = []
    exchanges: list[int] = []
    model_seconds: float = 0.0

    @property
    def round(self) -> Round:
        return self.rounds[-1]

    @property
    def current(self) -> Design:
        return self.best or self.draft

    def attempts_at(self, source: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.source == source]


# A role takes its turn by changing the state, which is its own copy.
Role: TypeAlias = Callable[[BuildState], None]

"""The graph's state: everything that the roles tell each other. It is saved as JSON after every node."""

from __future__ import annotations

from typing import Literal, TypeAlias

from pydantic import BaseModel

from stitch.agents.feedback import Feedback
from stitch.profile.results import Profile
from stitch.progress import Progress
from stitch.report import rounds
from stitch.report.model import Round
from stitch.schedule.plan import PassOptions
from stitch.schedule.strategy import Strategy
from stitch.timing.results import ReferenceKernel
from stitch.tuning.design import Attempt, CodingTask, Design, Tuning
from stitch.tuning.diagnosis import Observations
from stitch.tuning.winners import Winner
from stitch.verify.results import Verification

# What the Verifier has decided that the next round is for. The last three need a language model.
Route: TypeAlias = Literal["repair", "optimise", "replan", "finish", "ask_for_plan", "adopt_plan", "rewrite"]


class Sweep(BaseModel):
    """The tuning round under way: timed proposals, and the timed incumbent of each of their sources.

    `chosen` has the indexes of the proposals in the draft. It is empty once nothing is left to try.
    """

    incumbents: dict[str, Attempt]
    proposals: list[Attempt]
    chosen: list[int] = []
    combinations: int = 0
    seconds: float = 0.0

    @property
    def winners(self) -> list[Attempt]:
        return [self.proposals[index] for index in self.chosen]


class ProposedMerge(BaseModel):
    """Steps that a language model wants as one, with its idea for the Coder."""

    group: tuple[str, ...]
    idea: str = ""


class PlanProposal(BaseModel):
    """A language model's plan. `ideas` go by source, the most promising first. `merges` are of its steps."""

    tuning: Tuning
    ideas: dict[str, str] = {}
    merges: list[ProposedMerge] = []
    tried: bool = False


class RewriteRecord(BaseModel):
    """One round of asking a language model for the `group` of steps, which is called `source`.

    `rejected` is the text of a file that was wrong, and a `closed` group is not asked for again.
    """

    source: str
    group: tuple[str, ...]
    advice: str = ""
    finding: Feedback = Feedback()
    rejected: str = ""
    had_code: bool = True
    was_right: bool = False
    kept: bool = False
    closed: bool = False


class BuildState(BaseModel):
    """One build's search, from its first plan to its final test."""

    # From the Verifier or the Planner to the Coder.
    route: Route = "replan"
    tasks: list[CodingTask] = []

    # From the Coder to the Verifier: a whole design, or alternatives for single files of the best one.
    draft: Design = Design()
    proposals: list[Attempt] = []

    # Within the Verifier. `draft_verification` is None from a compile that succeeds until the check.
    draft_verification: Verification | None = None
    sweep: Sweep | None = None

    # The best design that has not failed, and what is known about it. `times` are by step name.
    # While there is none, `verification` says why.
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
    last_sweep_seconds: float = 0.0

    # By problem: the tuning database's strategies, and its winners with this build's measurements added.
    recalled: dict[str, Strategy] = {}
    winners: dict[str, Winner] = {}

    # Whether the user's folder of kernels has raced the generator's present design.
    kernels_tried: bool = False

    # For language models. `plan_feedback` is why the Verifier asks the Planner for another plan.
    proposal: PlanProposal | None = None
    plan_feedback: str = ""
    replans_asked: int = 0
    rewrites: list[RewriteRecord] = []
    exchanges: list[int] = []
    model_seconds: float = 0.0

    @property
    def round(self) -> Round:
        return self.rounds[-1]

    @property
    def current(self) -> Design:
        return self.best or self.draft

    @property
    def was_tuned(self) -> bool:
        return any(round_.kind == "optimise" for round_ in self.rounds)

    @property
    def observations(self) -> Observations:
        return Observations(self.times, self.profile, self.attempts)

    def attempts_at(self, source: str) -> list[Attempt]:
        return [attempt for attempt in self.attempts if attempt.source == source]

    def begin_round(self, round_: Round, progress: Progress) -> None:
        self.rounds.append(round_)
        rounds.announce(progress, len(self.rounds), round_)

"""The built-in Planner: makes a plan, and a task for each of its source files."""

from dataclasses import dataclass, field

from stitch.agents.recall import recall
from stitch.agents.state import BuildState
from stitch.kernels.by_size import BySize
from stitch.kernels.registry import is_candidate
from stitch.planning.planner import replans, strategy_for
from stitch.progress import Progress
from stitch.report import wording
from stitch.report.model import Round
from stitch.schedule.plan import PassOptions, Plan, Step
from stitch.schedule.strategy import Strategy
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.database import TuningDatabase
from stitch.tuning.design import CodingTask, Design, Tuning


def untried_replans(state: BuildState, compiler: CompileSession) -> list[tuple[PassOptions, str]]:
    """The pass options that are still worth a plan, each with the reason."""
    plan = compiler.plan(state.current)
    if plan.choices.merges:
        return []  # They name steps of this plan, and another would lose their files.
    return [(choices, why) for choices, why in replans(plan) if choices not in state.tried_choices]


@dataclass
class Planner:
    """The Planner's node. `start` is the tuning that the first plan begins from.

    A step whose problem has a winner in the `database` begins from that instead.
    """

    compiler: CompileSession
    progress: Progress
    start: Tuning = field(default_factory=Tuning)
    database: TuningDatabase | None = None

    def plan(self, state: BuildState) -> None:
        """Begins the first round from `start`, and a later one with the next untried pass options."""
        if not state.rounds:
            self.adopt(state, self.start, "", self.database)
            return
        choices, why = untried_replans(state, self.compiler)[0]
        strategies = state.best.tuning.strategies if state.best else {}
        self.adopt(state, Tuning(choices=choices, strategies=strategies), why, self.database)

    def adopt(
        self, state: BuildState, tuning: Tuning, why: str, database: TuningDatabase | None = None
    ) -> None:
        """Begins a round whose draft is the plan that `tuning` gives, with the winners in `database`."""
        choices = tuning.choices
        with self.progress.stage("plan"):
            plan = self.compiler.plan(Design(choices=choices))
        if database:
            tuning = Tuning(choices=choices, strategies=tuning.strategies | recall(state, plan, database))
        state.tasks = [
            CodingTask(source=source, strategy=strategy, why=plan.by_source[source].reason)
            for source, strategy in inherited_strategies(plan, tuning).items()
        ]
        state.draft = Design(choices=choices)
        state.tried_choices.append(choices)
        if state.best is None:
            state.attempts = []
        diagnosis = " ".join(filter(None, [why, _describe(plan, state)]))
        state.begin_round(
            Round(kind="replan" if state.rounds else "plan", diagnosis=diagnosis), self.progress
        )


def inherited_strategies(plan: Plan, tuning: Tuning) -> dict[str, Strategy]:
    """Each source's strategy: an earlier plan's if it still applies, or the new plan would race untuned."""
    return {source: _inherited(plan, step, tuning) for source, step in plan.by_source.items()}


def _inherited(plan: Plan, step: Step, tuning: Tuning) -> Strategy:
    stored = tuning.strategies.get(step.source)
    earlier = stored and strategy_for(plan, step, stored)
    if isinstance(earlier, BySize):
        if earlier.suits(plan, step):
            return earlier
        earlier = earlier.example
    return earlier if earlier and is_candidate(plan, step, earlier) else step.strategy


def _describe(plan: Plan, state: BuildState) -> str:
    text = (
        f"The plan has {wording.count(len(plan.steps), 'step')} and a floor of {wording.time(plan.floor_us)}."
    )
    if kernels := state.reference_kernels:
        launches, us = sum(kernel.launches for kernel in kernels), sum(kernel.us for kernel in kernels)
        text += f" Eager launches {launches} kernels, which take {wording.time(us)}."
    return text

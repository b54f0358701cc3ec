"""Chooses plainer code for the steps of a draft that has failed."""

from stitch.agents.recall import recalled_sources
from stitch.agents.state import BuildState
from stitch.kernels.registry import safest
from stitch.report.model import BUILT_IN
from stitch.tuning.compile_session import CompileSession
from stitch.tuning.design import Attempt, CodingTask, Design


def repair_tasks(state: BuildState, compiler: CompileSession, finding: str) -> list[CodingTask]:
    """A task for each suspect: its planned strategy or else the safest, whichever has not failed yet.

    The suspect is the first wrong step. If none is known, the suspects are the tuned steps after a failed
    final test or if the tuning database chose one, and otherwise all steps. Each one's code is recorded as
    having failed.
    """
    assert state.verification is not None
    plan = compiler.plan(state.draft)
    planned = compiler.plan(Design(choices=state.draft.choices)).by_source
    if culprit := plan.by_name.get(state.verification.first_wrong_step or ""):
        suspects = [culprit.source]
    else:
        tuned = [
            source
            for source, code in state.draft.code.items()
            if code.strategy != planned[source].strategy or code.author != BUILT_IN
        ]
        is_recalled = not set(tuned).isdisjoint(recalled_sources(state, plan))
        suspects = tuned if tuned and (is_recalled or not state.searching) else list(planned)
    tasks = []
    for source in suspects:
        state.attempts.append(Attempt(source=source, code=state.draft.code[source], failure=finding))
        failed = [
            a.code.strategy for a in state.attempts_at(source) if a.failure and a.code.author == BUILT_IN
        ]
        fallbacks = (planned[source].strategy, safest(plan, plan.by_source[source]))
        if strategy := next((strategy for strategy in fallbacks if strategy not in failed), None):
            tasks.append(CodingTask(source=source, strategy=strategy, why=finding))
    return tasks

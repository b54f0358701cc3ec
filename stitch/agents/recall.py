"""What a build takes from the tuning database, and what it gives back."""

from stitch.agents.state import BuildState, Sweep
from stitch.report.model import BUILT_IN
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import Strategy
from stitch.tuning.database import TuningDatabase
from stitch.tuning.design import Attempt
from stitch.tuning.winners import Winner, problem_key, round_winner


def recall(state: BuildState, plan: Plan, database: TuningDatabase) -> dict[str, Strategy]:
    """The known winners, by source, of the problems in `plan` that this build has not met yet."""
    problems = {source: problem_key(plan, source) for source in plan.by_source}
    found = database.find(set(problems.values()) - state.winners.keys())
    state.recalled |= {problem: winner.strategy for problem, winner in found.items()}
    state.winners |= found
    return {source: found[problem].strategy for source, problem in problems.items() if problem in found}


def note_winners(state: BuildState, plan: Plan, sweep: Sweep) -> None:
    """Adds what a round of tuning has measured to the build's winners."""
    for source, incumbent in sweep.incumbents.items():
        proposals = [proposal for proposal in sweep.proposals if proposal.source == source]
        if winner := round_winner(state.current.code[source], incumbent, proposals):
            problem = problem_key(plan, source)
            earlier = state.winners.get(problem)
            # An earlier winner that was not the incumbent has failed, and what it beat is open again.
            stood = earlier is not None and earlier.strategy == incumbent.code.strategy
            state.winners[problem] = winner.after(earlier if stood else None)


def recalled_sources(state: BuildState, plan: Plan) -> list[str]:
    """The sources of the current design, whose plan is `plan`, that have the database's strategy."""
    return [s for s, problem, strategy in _generated(state, plan) if state.recalled.get(problem) == strategy]


def known_losers(state: BuildState, plan: Plan) -> dict[str, list[Strategy]]:
    """By source, the strategies that need no timing again, for the problems that the database knew."""
    return {
        source: state.winners[problem].beaten
        for source, problem, strategy in _generated(state, plan)
        if problem in state.recalled and state.winners[problem].strategy == strategy
    }


def remember(state: BuildState, plan: Plan, database: TuningDatabase) -> None:
    """Stores the winners that the final design uses, if it has passed the thorough checks.

    A recalled winner that had to be repaired is forgotten.
    """
    if not (state.best and state.verification and state.verification.passed and state.verification.thorough):
        return
    winners: dict[str, Winner] = {}
    wrong = []
    for source, problem, strategy in _generated(state, plan):
        if state.was_tuned and problem in state.winners and state.winners[problem].strategy == strategy:
            winners[problem] = state.winners[problem]
        if any(a.failure and a.code.strategy == state.recalled.get(problem) for a in _own(state, source)):
            wrong.append(problem)
    database.keep(winners, wrong)


def _own(state: BuildState, source: str) -> list[Attempt]:
    return [attempt for attempt in state.attempts_at(source) if attempt.code.author == BUILT_IN]


def _generated(state: BuildState, plan: Plan) -> list[tuple[str, str, Strategy]]:
    """The source, problem and strategy of each file that the code generator wrote, once there are winners."""
    return [
        (source, problem_key(plan, source), code.strategy)
        for source, code in state.current.code.items()
        if state.winners and code.author == BUILT_IN
    ]

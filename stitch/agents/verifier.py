"""The built-in Verifier: judges what the Coder wrote, measures it, and chooses the next route."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from stitch.agents.compile_session import CompileSession, compile_failure
from stitch.agents.planner import untried_replans
from stitch.agents.state import Attempt, BuildState, CodingTask, Design
from stitch.kernels.candidates import safest
from stitch.profile.results import Profile
from stitch.progress import Progress
from stitch.report import rounds
from stitch.report.model import BUILT_IN, Change, Round
from stitch.report.wording import count
from stitch.schedule.plan import Plan
from stitch.toolchain.library import CompileError
from stitch.tuning.diagnosis import diagnose, dominant_steps
from stitch.tuning.tuner import Tuner, holds_up, record_race
from stitch.verify.results import Check, Verification
from stitch.verify.verifier import Candidate, Judge

MAX_REPAIRS = 8
PROFILED_STEPS = 6

# Takes a candidate, the steps to collect counters for, and work to do while waiting.
Profiler = Callable[[Candidate, list[str], Callable[[], None]], Profile]


def files_a_round() -> int:
    """As many as all cores compile in three waves."""
    return min(max(3 * len(os.sched_getaffinity(0)), 12), 96)


@dataclass
class Verifier:
    """With `timed` false nothing is measured, so the first design that verifies is the last."""

    compiler: CompileSession
    bench: Judge
    progress: Progress
    timed: bool
    budget: float
    profiler: Profiler | None = None
    quick: bool = False
    _search_began: float | None = field(default=None, init=False)

    def __call__(self, state: BuildState) -> None:
        if state.best is None:
            self._judge_draft(state)
        elif state.round.kind == "replan":
            self._race_draft(state, state.best)
        else:
            self.tune(state)
        self.conclude(state)

    def tune(self, state: BuildState) -> None:
        began = self.progress.clock()
        Tuner(self.compiler, self.bench, self.progress, lambda: self.seconds_left(state) <= 0)(state)
        state.last_round_seconds = self.progress.clock() - began

    def conclude(self, state: BuildState) -> None:
        """Ends a round that has been judged, and chooses the next route."""
        if state.best is not None and state.round.accepted and self.timed and (self.budget or not self.quick):
            self._measure(state, state.best)
        rounds.conclude(self.progress, state.round)
        if state.best is None:
            self._route_failure(state)
        else:
            self._route_search(state, state.best)

    def final_test(self, state: BuildState) -> None:
        """Rounds rest on quick checks, so their result gets the thorough ones."""
        if state.best is None or self.quick or (state.verification and state.verification.thorough):
            return
        state.searching = False
        state.verification = self._verify(state.best, thorough=True)
        if state.verification.verdict == "fail":
            self.progress.say("The final test failed.")
            state.draft, state.best = state.best, None
            state.tried_choices = [state.draft.choices]
            self._route_failure(state)

    def seconds_left(self, state: BuildState) -> float:
        """The clock starts at the first call, from what a resumed build had already spent."""
        if self._search_began is None:
            self._search_began = self.progress.clock() - state.seconds_spent
        state.seconds_spent = self.progress.clock() - self._search_began
        return self.budget - state.seconds_spent

    def _may_search(self, state: BuildState) -> bool:
        return self.timed and state.searching and self.budget > 0

    def _verify(self, design: Design, thorough: bool) -> Verification:
        try:
            with self.progress.stage("compile", count(len(design.code), "file")):
                candidate = self.compiler.candidate(design)
        except CompileError as error:
            step = self.compiler.plan(design).by_source.get(error.source)
            name = step.name if step else None
            check = Check(id="compile", status="fail", reason=compile_failure(error), step=name)
            return Verification(
                verdict="fail", level="compile", seed=self.bench.seed, checks=[check], first_wrong_step=name
            )
        with self.progress.stage("verify", "thoroughly" if thorough else "quickly"):
            return self.bench.verify(candidate, thorough=thorough)

    def _judge_draft(self, state: BuildState) -> None:
        thorough = not self.quick and not self._may_search(state)
        verification = state.verification = self._verify(state.draft, thorough)
        state.round.accepted = verification.verdict in ("pass", "inconclusive")
        state.round.outcome = _outcome(verification)
        if state.round.accepted:
            state.best = state.draft

    def _race_draft(self, state: BuildState, best: Design) -> None:
        round_, verification = state.round, self._verify(state.draft, thorough=False)
        round_.outcome = _outcome(verification)
        if holds_up(verification, state.verification):
            with self.progress.stage("compare"), self.bench.lock.exclusive():
                record_race(round_, self.bench, *map(self.compiler.candidate, (best, state.draft)))
        if round_.accepted:
            state.best, state.verification = state.draft, verification
            state.attempts = []
        else:
            state.draft = best

    def _measure(self, state: BuildState, best: Design) -> None:
        candidate = self.compiler.candidate(best)
        with self.progress.stage("time steps"), self.bench.lock.exclusive():
            state.times = self.bench.time_steps(candidate)
        searching = self._may_search(state) and self.seconds_left(state) > 0
        if state.profile is not None:
            rewritten = {change.source for change in state.round.changes}
            same = {step.name for step in candidate.plan.steps if step.source not in rewritten}
            kept = set() if state.round.kind == "replan" else same - set(state.profile.superseded)
            state.profile.superseded = sorted(state.profile.counters.keys() - kept)
        # The profilers' process is not confined, so only the generator's code may run in it.
        elif self.profiler and all(code.author == BUILT_IN for code in best.code.values()):
            likely = diagnose(state, candidate.plan, files_a_round()) if searching else None
            dominant = dominant_steps(candidate.plan, state.times, PROFILED_STEPS)
            with self.progress.stage("profile", "Nsys and NCU"), self.bench.lock.exclusive():
                # The profilers leave the cores idle, so the next round's likely files compile meanwhile.
                precompile = partial(self.compiler.precompile, best, likely.tasks if likely else [])
                state.profile = self.profiler(candidate, dominant, precompile)
            state.profile.round = len(state.rounds)

    def _route_search(self, state: BuildState, best: Design) -> None:
        state.route, state.tasks = "finish", []
        if not self._may_search(state):
            return
        tuned = any(round_.kind == "optimise" for round_ in state.rounds)
        # The first round always runs: slow profilers must not use up the budget for what they diagnose.
        if self.seconds_left(state) < state.last_round_seconds / 2 and tuned:
            state.notes.append(f"The search stopped at its budget of {self.budget:g} s.")
            return
        replans = untried_replans(state, self.compiler)
        stalled = state.round.kind != "plan" and not state.round.accepted
        behind_eager = 0 < sum(kernel.us for kernel in state.reference_kernels) < sum(state.times.values())
        if replans and tuned and (stalled or behind_eager):
            state.route = "replan"
        elif not _gave_up_tuning(state) and (
            found := diagnose(state, self.compiler.plan(best), files_a_round())
        ):
            state.route, state.tasks = "optimise", found.tasks
            self.begin(state, Round(kind="optimise", diagnosis=found.text))
        elif replans:
            state.route = "replan"

    def _route_failure(self, state: BuildState) -> None:
        assert state.verification is not None
        plan, finding = self.compiler.plan(state.draft), _outcome(state.verification)
        repairs = sum(round_.kind == "repair" for round_ in state.rounds)
        state.tasks = self._repairs(state, plan, finding) if repairs < MAX_REPAIRS else []
        if not state.tasks:
            state.route = "replan" if untried_replans(state, self.compiler) else "finish"
            return
        state.route = "repair"
        changes = [
            Change(source=task.source, before=state.draft.code[task.source].label, after=str(task.strategy))
            for task in state.tasks
        ]
        self.begin(
            state, Round(kind="repair", diagnosis=f"{finding} Fall back to plainer code.", changes=changes)
        )

    def _repairs(self, state: BuildState, plan: Plan, finding: str) -> list[CodingTask]:
        """For each suspect, the Planner's own strategy and then the safest, whichever has not failed yet."""
        assert state.verification is not None
        planned = self.compiler.plan(Design(choices=state.draft.choices)).by_source
        if culprit := plan.by_name.get(state.verification.first_wrong_step or ""):
            suspects = [culprit.source]
        else:
            tuned = [
                source
                for source, code in state.draft.code.items()
                if code.strategy != planned[source].strategy or code.author != BUILT_IN
            ]
            suspects = tuned if tuned and not state.searching else list(planned)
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

    def begin(self, state: BuildState, round_: Round) -> None:
        state.rounds.append(round_)
        rounds.announce(self.progress, len(state.rounds), round_)


def _gave_up_tuning(state: BuildState) -> bool:
    """Whether a round of tuning has gained nothing since the design last changed."""
    for round_ in reversed(state.rounds):
        if round_.accepted:
            return False
        if round_.kind == "optimise":
            return True
    return False


def _outcome(verification: Verification) -> str:
    if verification.passed:
        return "Verified." if verification.thorough else "Passed the quick checks."
    problems = "; ".join(str(check).rstrip(".") for check in verification.problems[:2])
    return f"{'Inconclusive' if verification.verdict == 'inconclusive' else 'Failed'}: {problems}."

"""The built-in Verifier: compiles, checks, tunes, races and measures, and decides what the next round is for.

Each public method that takes the state and returns nothing is a node of the graph.
"""

import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import compress

from stitch.agents.planner import untried_replans
from stitch.agents.recall import known_losers, note_winners
from stitch.agents.repair import repair_tasks
from stitch.agents.state import BuildState, Sweep
from stitch.errors import CandidateError, HarnessError
from stitch.kernels.by_size import Sizes, sizes_label
from stitch.profile.results import Profile
from stitch.progress import Progress
from stitch.report import rounds
from stitch.report.model import BUILT_IN, Change, Round
from stitch.report.wording import count
from stitch.toolchain.library import CompileError
from stitch.tuning.compile_session import CompileSession, compile_failure
from stitch.tuning.design import Attempt, Design
from stitch.tuning.diagnosis import PROFILED_STEPS, Diagnosis, Observations, diagnose, dominant_steps
from stitch.tuning.race import run_race
from stitch.tuning.sizes import floors_at, other_sizes
from stitch.tuning.tuner import Tuner
from stitch.verify import guards
from stitch.verify.results import Verification
from stitch.verify.verifier import Candidate, Judge

MAX_REPAIRS = 8
# The most combinations of its winners that one tuning round verifies.
MAX_COMBINATIONS = 4
# About what a step takes above its floor, however small it is.
_LAUNCH_US = 2.0

# Takes a candidate, the steps to collect counters for, and work to do while waiting.
Profiler = Callable[[Candidate, list[str], Callable[[], None]], Profile]


@dataclass
class Verifier:
    """The Verifier's nodes. Unless it is `timed`, the first design that verifies is the last.

    `budget` is the seconds for the search. With `quick`, no design gets the thorough checks.
    """

    compiler: CompileSession
    judge: Judge
    progress: Progress
    timed: bool
    budget: float
    profiler: Profiler | None = None
    quick: bool = False
    _search_began: float | None = field(default=None, init=False)
    # The other tuned sizes, each with the step times of the design that was last diagnosed.
    _elsewhere: tuple[Design, list[tuple[Sizes, dict[str, float]]]] | None = field(default=None, init=False)

    def compile(self, state: BuildState) -> None:
        """Compiles the draft. A compiler's error is the draft's verification."""
        state.draft_verification = None
        if state.best is None and state.round.kind == "plan" and self._may_search(state):
            self._speculate(state)
        if failure := self._compile_failure(state.draft):
            _record(state, failure)

    def check(self, state: BuildState) -> None:
        """Verifies the draft: thoroughly if no search will follow, and otherwise quickly."""
        thorough = state.best is None and not self.quick and not self._may_search(state)
        _record(state, self._verify(state.draft, thorough))

    def tune(self, state: BuildState) -> None:
        """Times every proposal, step by step."""
        proposals, state.proposals = state.proposals, []
        state.sweep = Sweep(incumbents=self._tuner(state).time_proposals(proposals), proposals=proposals)
        state.round.outcome = "No alternative was faster."

    def select(self, state: BuildState) -> None:
        """Combines the proposals that are faster, and have not failed, into the draft."""
        sweep = state.sweep
        assert sweep is not None
        has_tries = sweep.combinations < MAX_COMBINATIONS
        winners = self._tuner(state).choose(sweep.incumbents, sweep.proposals) if has_tries else []
        _combine(state, sweep, winners)

    def blame(self, state: BuildState) -> None:
        """Finds the proposal that makes the draft wrong, so that the next selection leaves it out."""
        assert state.sweep is not None and state.draft_verification is not None
        self._tuner(state).blame(state.sweep.winners, state.draft_verification, state.verification)
        state.round.outcome = "The faster alternatives were wrong."
        state.round.changes, state.round.speedup = [], None

    def race(self, state: BuildState) -> None:
        """Times the draft against the best design, which it replaces if it is faster beyond noise."""
        assert state.best is not None
        sweep, round_ = state.sweep, state.round
        if sweep:
            round_.speedup = round_.before_us = round_.after_us = None
            round_.changes = [_change(sweep.incumbents[winner.source], winner) for winner in sweep.winners]
        incumbent, challenger = self.compiler.candidate(state.best), self.compiler.candidate(state.draft)
        tuner = self._tuner(state)
        sizes = [None, *tuner.other_sizes]
        places = tuner.changed_places(sweep.winners) if sweep else range(len(sizes))
        with self.progress.stage("compare"), self.judge.lock.exclusive():
            heats = run_race(round_, self.judge, incumbent, challenger, [sizes[at] for at in places])
        won = list(compress(places, heats))
        if round_.accepted:
            state.best, state.verification = state.draft, state.draft_verification
        if sweep:
            may_retry = not round_.accepted and sweep.combinations < MAX_COMBINATIONS
            _combine(state, sweep, _second_try(tuner, sweep, won) if may_retry else [])
        elif round_.accepted:
            state.attempts = []

    def close_round(self, state: BuildState) -> None:
        """Adds what the round has measured to the history, and tells the user."""
        if sweep := state.sweep:
            tried = [*sweep.incumbents.values(), *sweep.proposals]
            state.round.measurements = [attempt.measurement() for attempt in tried]
            retimed = {(attempt.source, attempt.code.text) for attempt in sweep.incumbents.values()}
            state.attempts = [a for a in state.attempts if (a.source, a.code.text) not in retimed] + tried
            note_winners(state, self.compiler.plan(state.current), sweep)
            state.sweep, state.last_sweep_seconds = None, sweep.seconds
        state.draft, state.draft_verification = state.current, None
        rounds.conclude(self.progress, state.round)

    def needs_measuring(self, state: BuildState) -> bool:
        """Whether there is a new best design, whose step times someone will read."""
        return state.round.accepted and self.timed and (self.budget > 0 or not self.quick)

    def measure(self, state: BuildState) -> None:
        """Times each step of the best design, and marks the counters of changed steps as out of date."""
        candidate = self.compiler.candidate(state.current)
        with self.progress.stage("time steps"):
            state.times = self.judge.time_steps(candidate)
        if state.profile is not None:
            rewritten = {change.source for change in state.round.changes}
            same = {step.name for step in candidate.plan.steps if step.source not in rewritten}
            kept = set() if state.round.kind == "replan" else same - set(state.profile.superseded)
            state.profile.superseded = sorted(state.profile.counters.keys() - kept)

    def needs_profiling(self, state: BuildState) -> bool:
        # The profilers' process is not confined, so only the generator's code may run in it.
        is_generated = all(code.author == BUILT_IN for code in state.current.code.values())
        return self.profiler is not None and state.profile is None and is_generated

    def profile(self, state: BuildState) -> None:
        """Runs Nsys and NCU on the best design, once in a build."""
        assert self.profiler is not None
        candidate = self.compiler.candidate(state.current)
        will_search = self._may_search(state) and self._seconds_left(state) > 0
        likely = self._diagnosis(state) if will_search else None
        dominant = dominant_steps(candidate.plan, state.times, PROFILED_STEPS)
        with self.progress.stage("profile", "Nsys and NCU"), self.judge.lock.exclusive():
            # The profilers leave the cores idle, so the next round's likely files compile meanwhile.
            precompile = partial(self.compiler.precompile, state.current, likely.tasks if likely else [])
            state.profile = self.profiler(candidate, dominant, precompile)
        state.profile.round = len(state.rounds)

    def diagnose(self, state: BuildState) -> None:
        """Sets the route: how to mend a failure, or how to speed the best design up."""
        state.route, state.tasks = "finish", []
        if state.best is None:
            self._route_failure(state)
        elif self._may_search(state):
            self._route_search(state)

    def final_test(self, state: BuildState) -> None:
        """Gives the best design the thorough checks, since rounds rest on quick ones."""
        if state.best is None or self.quick or (state.verification and state.verification.thorough):
            return
        state.searching = False
        state.verification = self._compile_failure(state.best) or self._verify(state.best, thorough=True)
        if state.verification.verdict == "fail":
            self.progress.say("The final test failed.")
            state.draft, state.best, state.route = state.best, None, "repair"
            state.tried_choices = [state.draft.choices]

    def _route_search(self, state: BuildState) -> None:
        tuned = state.was_tuned
        # The first round always runs: slow profilers must not use up the budget for what they diagnose.
        # Where the tuning database has left nothing to tune, that round is a replan.
        has_searched = tuned or (state.recalled and state.round.kind == "replan")
        if self._seconds_left(state) < state.last_sweep_seconds / 2 and has_searched:
            state.notes.append(f"The search stopped at its budget of {self.budget:g} s.")
            return
        replans = untried_replans(state, self.compiler)
        stalled = state.round.kind != "plan" and not state.round.accepted
        behind_eager = 0 < sum(kernel.us for kernel in state.reference_kernels) < sum(state.times.values())
        if replans and tuned and (stalled or behind_eager):
            state.route = "replan"
        elif not _gave_up_tuning(state) and (found := self._diagnosis(state)):
            state.route, state.tasks = "optimise", found.tasks
            state.begin_round(Round(kind="optimise", diagnosis=found.text), self.progress)
        elif replans:
            state.route = "replan"

    def _route_failure(self, state: BuildState) -> None:
        assert state.verification is not None
        finding = _outcome(state.verification)
        if sum(round_.kind == "repair" for round_ in state.rounds) < MAX_REPAIRS:
            state.tasks = repair_tasks(state, self.compiler, finding)
        if state.tasks:
            changes = [
                Change(
                    source=task.source, before=state.draft.code[task.source].label, after=str(task.strategy)
                )
                for task in state.tasks
            ]
            diagnosis = f"{finding} Fall back to plainer code."
            state.route = "repair"
            state.begin_round(Round(kind="repair", diagnosis=diagnosis, changes=changes), self.progress)
        elif untried_replans(state, self.compiler):
            state.route = "replan"

    def _diagnosis(self, state: BuildState) -> Diagnosis | None:
        plan = self.compiler.plan(state.current)
        losers, elsewhere = known_losers(state, plan), self._times_elsewhere(state)
        return diagnose(
            replace(state.observations, beaten=losers, elsewhere=elsewhere), plan, _files_a_round()
        )

    def _times_elsewhere(self, state: BuildState) -> list[tuple[Sizes, dict[str, float]]]:
        """The best design's step times at the other tuned sizes. One that it cannot run at is given up."""
        if self._elsewhere is None or self._elsewhere[0] != state.current:
            found = []
            for sizes in self._other_sizes(state):
                try:
                    with self.progress.stage("time steps", f"at {sizes_label(sizes)}"):
                        found.append(
                            (sizes, self.judge.time_steps(self.compiler.candidate(state.current), sizes))
                        )
                except (CandidateError, HarnessError) as error:
                    self.progress.say(f"Nothing is tuned at {sizes_label(sizes)}: {error.cause}")
            self._elsewhere = state.current, found
        return self._elsewhere[1]

    def _other_sizes(self, state: BuildState) -> Sequence[Sizes]:
        if self._elsewhere is not None:
            return [sizes for sizes, _ in self._elsewhere[1]]
        return other_sizes(self.compiler.plan(Design(choices=state.current.choices)))

    def _speculate(self, state: BuildState) -> None:
        """Starts on the files that the first round of tuning will want, if steps take their floors."""
        plan = self.compiler.plan(state.draft)

        def times(sizes: Sizes) -> dict[str, float]:
            return {name: us + _LAUNCH_US for name, us in floors_at(plan, sizes).items()}

        elsewhere = [(sizes, times(sizes)) for sizes in self._other_sizes(state)]
        guessed = Observations(times({}), None, [], known_losers(state, plan), elsewhere)
        if likely := diagnose(guessed, plan, _files_a_round()):
            self.compiler.speculate(state.draft, likely.tasks)

    def _tuner(self, state: BuildState) -> Tuner:
        tools = (self.compiler, self.judge, self.progress, lambda: self._seconds_left(state) <= 0)
        return Tuner(state.current, *tools, self._other_sizes(state))

    def _may_search(self, state: BuildState) -> bool:
        return self.timed and state.searching and self.budget > 0

    def _seconds_left(self, state: BuildState) -> float:
        """What remains of the budget. It runs from the first call, less what a resumed build had spent."""
        if self._search_began is None:
            self._search_began = self.progress.clock() - state.seconds_spent
        state.seconds_spent = self.progress.clock() - self._search_began
        return self.budget - state.seconds_spent

    def _compile_failure(self, design: Design) -> Verification | None:
        try:
            with self.progress.stage("compile", count(len(design.code), "file")):
                self.compiler.candidate(design)
        except CompileError as error:
            step = self.compiler.plan(design).by_source.get(error.source)
            name = step.name if step else None
            check = guards.failed("compile", compile_failure(error), name)
            return Verification(
                verdict="fail", level="compile", seed=self.judge.seed, checks=[check], first_wrong_step=name
            )
        return None

    def _verify(self, design: Design, thorough: bool) -> Verification:
        candidate = self.compiler.candidate(design)
        with self.progress.stage("verify", "thoroughly" if thorough else "quickly"):
            return self.judge.verify(candidate, thorough=thorough)


def _files_a_round() -> int:
    """As many as all cores compile in three waves."""
    return min(max(3 * len(os.sched_getaffinity(0)), 12), 96)


def _record(state: BuildState, verification: Verification) -> None:
    """Notes the draft's verification. While there is no best design, one that does not fail becomes it."""
    state.draft_verification = verification
    if state.sweep is None:
        state.round.outcome = _outcome(verification)
    if state.best is None:
        state.verification = verification
        state.round.accepted = verification.verdict in ("pass", "inconclusive")
        if state.round.accepted:
            state.best = state.draft


def _second_try(tuner: Tuner, sweep: Sweep, won: list[int]) -> list[Attempt]:
    """What is left to race of winners that lost: their changes at the sizes where they `won`, if any."""
    if won:
        return tuner.only_at(won, sweep.incumbents, sweep.winners)
    # Small gains can be noise that hides the large one, which then races alone.
    return sweep.winners[:1] if len(sweep.chosen) > 1 else []


def _combine(state: BuildState, sweep: Sweep, winners: list[Attempt]) -> None:
    sweep.proposals += [winner for winner in winners if winner not in sweep.proposals]
    sweep.chosen = [sweep.proposals.index(winner) for winner in winners]
    if winners:
        sweep.combinations += 1
        state.draft = state.current.with_attempts(sweep.winners)


def _change(incumbent: Attempt, winner: Attempt) -> Change:
    return Change(
        source=winner.source,
        before=incumbent.code.label,
        after=winner.code.label,
        before_us=incumbent.us,
        after_us=winner.us,
    )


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

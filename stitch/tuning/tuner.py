"""One `optimise` round: times many alternatives in few libraries, and keeps their best combination.

Variant k holds the k-th proposal for every source, so one timed run measures one alternative of each step.
"""

import statistics
from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from itertools import zip_longest

from stitch.agents.compile_session import CompileSession, compile_failure
from stitch.agents.state import Attempt, BuildState, Design
from stitch.errors import CandidateError, HarnessError
from stitch.progress import Progress
from stitch.report.model import Change, Round
from stitch.report.wording import count
from stitch.timing.rounds import ratio
from stitch.toolchain.library import CompileError
from stitch.tuning import reranking
from stitch.tuning.diagnosis import time_by_source
from stitch.verify.results import Verification
from stitch.verify.verifier import Candidate, Judge

# A step must gain this share of its time to be worth a verification.
MIN_GAIN = 0.01
# A proposal this close to the lead after one pass is timed again.
CONTENDER = 1.08
MAX_COMBINATIONS = 4
# A race that leans to the rival without deciding is sampled up to this many times as long.
MAX_HEATS = 3

Variant = list[Attempt]
Built = tuple[Variant, Candidate]


def record_race(round_: Round, bench: Judge, holder: Candidate, rival: Candidate) -> bool:
    """Whether the rival's whole call is faster beyond noise. Sets the round's times and outcome."""
    before: list[float] = []
    after: list[float] = []
    for _ in range(MAX_HEATS):
        try:
            samples = bench.compare([holder, rival]).samples
        except CandidateError as error:
            round_.outcome = f"Crashed while it was timed, so dropped: {error.cause}"
            return False
        before, after = before + samples[0], after + samples[1]
        speedup = ratio(before, after)
        if speedup.interval[0] > 1 or speedup.median <= 1:
            break
    round_.before_us, round_.after_us = statistics.median(before), statistics.median(after)
    round_.speedup, round_.accepted = speedup, speedup.interval[0] > 1
    round_.outcome = (
        "Verified and faster, so kept." if round_.accepted else "Not faster beyond noise, so dropped."
    )
    return round_.accepted


def holds_up(verification: Verification, holder: Verification | None) -> bool:
    """A rival may be inconclusive only where the build that it replaces is too."""
    allowed = {"pass", "inconclusive"} if holder and holder.verdict == "inconclusive" else {"pass"}
    return verification.verdict in allowed


def _applied(design: Design, attempts: Variant) -> Design:
    return design.with_code({attempt.source: attempt.code for attempt in attempts})


@dataclass
class Tuner:
    compiler: CompileSession
    bench: Judge
    progress: Progress
    out_of_time: Callable[[], bool]

    def __call__(self, state: BuildState) -> None:
        proposals, state.proposals = state.proposals, []
        holders = self._measure(state.current, proposals)
        self._combine(state, holders, proposals)
        tried = [*holders.values(), *proposals]
        state.round.measurements = [attempt.measurement() for attempt in tried]
        retimed = {(attempt.source, attempt.code.text) for attempt in holders.values()}
        state.attempts = [a for a in state.attempts if (a.source, a.code.text) not in retimed] + tried

    def _measure(self, design: Design, proposals: list[Attempt]) -> dict[str, Attempt]:
        """Gives each proposal a time or a failure. Returns the current code's times in the same passes."""
        by_source: dict[str, list[Attempt]] = defaultdict(list)
        for proposal in proposals:
            by_source[proposal.source].append(proposal)
        holders = {source: Attempt(source=source, code=design.code[source]) for source in by_source}
        variants = [[attempt for attempt in row if attempt] for row in zip_longest(*by_source.values())]
        current = self.compiler.candidate(design)
        built = self._compile(design, variants)
        with self.progress.stage("time variants", count(len(built), "variant")), self.bench.lock.exclusive():
            self._time(list(holders.values()), current)
            ran, crashed = self._first_pass(built)
        # What crashed is halved until the file at fault stands alone.
        while crashed and not self.out_of_time():
            built = self._compile(design, [half for variant in crashed for half in _halves(variant)])
            with (
                self.progress.stage("time variants", f"{len(built)} halves of those that crashed"),
                self.bench.lock.exclusive(),
            ):
                survivors, crashed = self._first_pass(built)
            ran += survivors
        # A second pass, backwards, cancels the drift of a card that is warming up.
        with self.progress.stage("time variants", "the contenders again"), self.bench.lock.exclusive():
            for variant, candidate in reversed(ran):
                if any(_contends(a, [holders[a.source], *by_source[a.source]]) for a in variant):
                    try:
                        self._time(variant, candidate)
                    except CandidateError as error:
                        for attempt in variant:
                            attempt.failure = f"its library ran once, then crashed: {error.cause}"
            self._time(list(holders.values()), current)
        return holders

    def _first_pass(self, built: list[Built]) -> tuple[list[Built], list[Variant]]:
        """Those that ran, and those of several files that crashed."""
        ran, crashed = [], []
        for variant, candidate in built:
            try:
                self._time(variant, candidate)
                ran.append((variant, candidate))
            except CandidateError as error:
                failure = f"{'crashed' if len(variant) == 1 else 'in a library that crashed'}: {error.cause}"
                for attempt in variant:
                    attempt.failure = failure
                crashed += [variant] if len(variant) > 1 else []
        return ran, crashed

    def _time(self, variant: Variant, candidate: Candidate) -> None:
        times = time_by_source(candidate.plan, self.bench.time_steps(candidate))
        for attempt in variant:
            now = times[attempt.source]
            attempt.failure = ""
            attempt.us = now if attempt.us is None else (attempt.us + now) / 2

    def _compile(self, design: Design, variants: list[Variant]) -> list[Built]:
        """A file that does not compile leaves its variant, and the rest are linked again."""
        built: list[Built] = []
        while variants := [variant for variant in variants if variant]:
            with self.progress.stage("compile variants", count(sum(map(len, variants)), "file")):
                results = self.compiler.candidates([_applied(design, variant) for variant in variants])
            again = []
            for variant, result in zip(variants, results, strict=True):
                if not isinstance(result, CompileError):
                    built.append((variant, result))
                    continue
                guilty = [attempt for attempt in variant if attempt.source == result.source]
                if guilty or len(variant) == 1:
                    (guilty or variant)[0].failure = compile_failure(result)
                    again.append([attempt for attempt in variant if not attempt.failure])
                else:
                    again += _halves(variant)
            variants = again
        return built

    def _combine(self, state: BuildState, holders: dict[str, Attempt], proposals: list[Attempt]) -> None:
        design, round_ = state.current, state.round
        round_.outcome = "No alternative was faster."
        winners = self._choose(design, holders, proposals)
        for _ in range(MAX_COMBINATIONS):
            if not winners:
                return
            rival = _applied(design, winners)
            verification = self._verify(design, winners)
            if not holds_up(verification, state.verification):
                self._blame(state, winners, verification)
                round_.outcome = "The faster alternatives were wrong."
                round_.changes, round_.speedup = [], None
                winners = self._choose(design, holders, proposals)
                continue
            round_.changes = [_change(holders[winner.source], winner) for winner in winners]
            with self.progress.stage("compare"), self.bench.lock.exclusive():
                faster = record_race(round_, self.bench, *map(self.compiler.candidate, (design, rival)))
            if faster:
                state.best = state.draft = rival
                state.verification = verification
                return
            # Small gains can be noise that hides the large one.
            winners = winners[:1] if len(winners) > 1 else []

    def _choose(self, design: Design, holders: dict[str, Attempt], proposals: list[Attempt]) -> Variant:
        current = self.compiler.candidate(design)
        is_small = len({step.source for step in current.plan.steps}) <= reranking.MAX_SOURCES
        if is_small and (field := reranking.finalists(holders, proposals, current)):
            try:
                tools = (self.compiler, self.bench, self.progress, self.out_of_time)
                return reranking.screen(design, holders, field, *tools)
            except (CandidateError, HarnessError) as error:
                self.progress.say(f"The swaps could not be compared, so step times decide. {error.cause}")
        return _winners(holders, proposals)

    def _verify(self, design: Design, changes: Variant) -> Verification:
        with self.progress.stage("verify", ", ".join(change.source for change in changes)):
            return self.bench.verify(self.compiler.candidate(_applied(design, changes)), thorough=False)

    def _blame(self, state: BuildState, winners: Variant, verification: Verification) -> None:
        step = self.compiler.plan(state.current).by_name.get(verification.first_wrong_step or "")
        named = [winner for winner in winners if step and winner.source == step.source]
        if named or len(winners) == 1:
            (named or winners)[0].failure = _finding(verification)
            return
        for winner in winners:
            alone = verification if self.out_of_time() else self._verify(state.current, [winner])
            if not holds_up(alone, state.verification):
                winner.failure = _finding(alone)
        if not any(winner.failure for winner in winners):
            winners[-1].failure = f"right alone, but not with the others: {_finding(verification)}"


def _halves(variant: Variant) -> list[Variant]:
    middle = len(variant) // 2
    return [variant[:middle], variant[middle:]]


def _contends(attempt: Attempt, field: list[Attempt]) -> bool:
    lead = min(rival.us for rival in field if rival.us is not None)
    return attempt.us is not None and attempt.us <= CONTENDER * lead


def _winners(holders: dict[str, Attempt], proposals: list[Attempt]) -> Variant:
    """The fastest proposal for each source that has a faster one, the largest gain first."""
    best: dict[str, tuple[float, Attempt]] = {}
    for proposal in proposals:
        held = holders[proposal.source].us
        if proposal.failure or proposal.us is None or held is None:
            continue
        gain = held - proposal.us
        if gain > max(MIN_GAIN * held, best.get(proposal.source, (0.0,))[0]):
            best[proposal.source] = (gain, proposal)
    return [proposal for _, proposal in sorted(best.values(), key=lambda item: -item[0])]


def _change(holder: Attempt, winner: Attempt) -> Change:
    return Change(
        source=winner.source,
        before=holder.code.label,
        after=winner.code.label,
        before_us=holder.us,
        after_us=winner.us,
    )


def _finding(verification: Verification) -> str:
    return "; ".join(map(str, verification.problems[:2])) or verification.verdict

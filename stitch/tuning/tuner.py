"""The tuner: times many alternatives in few libraries, and picks the ones to combine.

Variant k holds the k-th proposal for every source, so one timed run measures one alternative of each step.
With dynamic sizes, it is timed at each tuned size, and a source's winner is made of the fastest at each.
"""

from collections import defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass
from itertools import zip_longest

from stitch.errors import CandidateError, HarnessError
from stitch.kernels.by_size import Sizes
from stitch.progress import Progress
from stitch.report.model import BUILT_IN
from stitch.report.wording import count
from stitch.toolchain.library import CompileError
from stitch.tuning import reranking
from stitch.tuning.compile_session import CompileSession, compile_failure
from stitch.tuning.design import Attempt, CodingTask, Design
from stitch.tuning.diagnosis import time_by_source
from stitch.tuning.race import may_race
from stitch.tuning.sizes import SizedStep
from stitch.tuning.winners import MIN_GAIN
from stitch.verify.results import Verification
from stitch.verify.verifier import Candidate, Judge

# A proposal within this factor of the lead after one pass is timed again.
CONTENDER = 1.08

Variant = list[Attempt]
Built = tuple[Variant, Candidate]


@dataclass
class Tuner:
    """Works on proposals for the source files of `design`. It records its results in those attempts.

    It tunes at the example sizes and at `other_sizes`. A size is named by its place: 0 is the example's.
    """

    design: Design
    compiler: CompileSession
    judge: Judge
    progress: Progress
    out_of_time: Callable[[], bool]
    other_sizes: Sequence[Sizes] = ()

    def time_proposals(self, proposals: list[Attempt]) -> dict[str, Attempt]:
        """Gives each proposal a time or a failure. Returns the incumbents, timed in the same passes."""
        by_source: dict[str, list[Attempt]] = defaultdict(list)
        for proposal in proposals:
            by_source[proposal.source].append(proposal)
        incumbents = {source: Attempt(source=source, code=self.design.code[source]) for source in by_source}
        variants = [[attempt for attempt in row if attempt] for row in zip_longest(*by_source.values())]
        current, lock = self.compiler.candidate(self.design), self.judge.lock
        built = self._compile(variants)
        with self.progress.stage("time variants", count(len(built), "variant")), lock.exclusive():
            self._time(list(incumbents.values()), current)
            ran, crashed = self._first_pass(built)
        # What crashed is bisected until the file at fault stands alone.
        while crashed and not self.out_of_time():
            built = self._compile([half for variant in crashed for half in _halves(variant)])
            detail = f"{len(built)} halves of those that crashed"
            with self.progress.stage("time variants", detail), lock.exclusive():
                survivors, crashed = self._first_pass(built)
            ran += survivors
        # A second pass, backwards, cancels the drift of a GPU that is warming up.
        with self.progress.stage("time variants", "the contenders again"), lock.exclusive():
            for variant, candidate in reversed(ran):
                if any(_contends(a, [incumbents[a.source], *by_source[a.source]]) for a in variant):
                    try:
                        self._time(variant, candidate)
                    except CandidateError as error:
                        for attempt in variant:
                            attempt.failure = f"its library ran once, then crashed: {error.cause}"
            self._time(list(incumbents.values()), current)
        return incumbents

    def choose(self, incumbents: dict[str, Attempt], proposals: list[Attempt]) -> list[Attempt]:
        """The attempts to combine, the largest gain first. One that joins several proposals is new."""
        changes = [self._sized(x.source).changes_in(x.code.strategy) for x in proposals]
        suspects = {
            (proposal.source, *part)
            for proposal, parts in zip(proposals, changes, strict=True)
            for part in parts.items()
            if proposal.failure
        }
        chosen: dict[str, dict[int, Attempt]] = defaultdict(dict)
        for at in range(1 + len(self.other_sizes)):
            rivals = [
                proposal
                for proposal, parts in zip(proposals, changes, strict=True)
                if at in parts and (proposal.source, at, parts[at]) not in suspects
            ]
            for winner in _fastest_steps(incumbents, rivals, at) if at else self._rank(incumbents, rivals):
                chosen[winner.source][at] = winner
        return [self._joined(incumbents[source], winners, proposals) for source, winners in chosen.items()]

    def changed_places(self, winners: list[Attempt]) -> list[int]:
        """The sizes at which `winners` run other code than the design's. A written file differs at all."""
        if any(self.design.code[x.source].author != BUILT_IN for x in winners):
            return list(range(1 + len(self.other_sizes)))
        return sorted({at for x in winners for at in self._sized(x.source).changes_in(x.code.strategy)})

    def only_at(
        self, places: Collection[int], incumbents: dict[str, Attempt], winners: list[Attempt]
    ) -> list[Attempt]:
        """`winners` without their changes at any other sizes than those at `places`."""
        changes = (self._sized(x.source).changes_in(x.code.strategy).keys() & places for x in winners)
        kept = ((x, dict.fromkeys(own, x)) for x, own in zip(winners, changes, strict=True))
        return [self._joined(incumbents[x.source], parts, [x]) for x, parts in kept if parts]

    def _rank(self, incumbents: dict[str, Attempt], proposals: list[Attempt]) -> list[Attempt]:
        """The winners at the example sizes. A small plan's are re-ranked by whole calls."""
        current = self.compiler.candidate(self.design)
        is_small = len({step.source for step in current.plan.steps}) <= reranking.MAX_SOURCES
        if is_small and (shortlist := reranking.shortlist(incumbents, proposals, current)):
            try:
                tools = (self.compiler, self.judge, self.progress, self.out_of_time)
                return reranking.rerank(self.design, incumbents, shortlist, *tools)
            except (CandidateError, HarnessError) as error:
                self.progress.say(f"The swaps could not be compared, so step times decide. {error.cause}")
        return _fastest_steps(incumbents, proposals, 0)

    def _joined(self, incumbent: Attempt, winners: dict[int, Attempt], known: list[Attempt]) -> Attempt:
        """The incumbent with each winner's part at its place, and their times."""
        source, sized = incumbent.source, self._sized(incumbent.source)
        strategy = sized.changed({at: sized.part_of(x.code.strategy, at) for at, x in winners.items()})
        if same := [
            x for x in (*winners.values(), *known) if (x.source, x.code.strategy) == (source, strategy)
        ]:
            return same[0]
        (code,) = self.compiler.generate(self.design, [CodingTask(source=source, strategy=strategy, why="")])
        us, *others = (winners.get(at, incumbent).times[at] for at in range(len(incumbent.times)))
        return Attempt(source=source, code=code, us=us, other_us=others)

    def _sized(self, source: str) -> SizedStep:
        return SizedStep.of(self.compiler.plan(self.design), source, self.other_sizes)

    def blame(self, winners: list[Attempt], failure: Verification, incumbent: Verification | None) -> None:
        """Gives a failure to at least one of `winners`, whose combination did not verify."""
        step = self.compiler.plan(self.design).by_name.get(failure.first_wrong_step or "")
        named = [winner for winner in winners if step and winner.source == step.source]
        if named or len(winners) == 1:
            (named or winners)[0].failure = _finding(failure)
            return
        for winner in winners:
            alone = failure if self.out_of_time() else self._verify_alone(winner)
            if not may_race(alone, incumbent):
                winner.failure = _finding(alone)
        if not any(winner.failure for winner in winners):
            winners[-1].failure = f"right alone, but not with the others: {_finding(failure)}"

    def _verify_alone(self, attempt: Attempt) -> Verification:
        with self.progress.stage("verify", attempt.source):
            candidate = self.compiler.candidate(self.design.with_attempts([attempt]))
            return self.judge.verify(candidate, thorough=False)

    def _first_pass(self, built: list[Built]) -> tuple[list[Built], list[Variant]]:
        """Times each variant. Returns those that ran, and those of several files that crashed."""
        ran, crashed = [], []
        for variant, candidate in built:
            try:
                self._time(variant, candidate)
                ran.append((variant, candidate))
            except CandidateError as error:
                failure = f"{'crashed' if len(variant) == 1 else 'in a library that crashed'}: {error.cause}"
                for attempt in variant:
                    attempt.failure = failure
                if len(variant) > 1:
                    crashed.append(variant)
        return ran, crashed

    def _time(self, variant: Variant, candidate: Candidate) -> None:
        by_step = [self.judge.time_steps(candidate)]
        by_step += [self.judge.time_steps(candidate, sizes) for sizes in self.other_sizes]
        times = [time_by_source(candidate.plan, each) for each in by_step]
        for attempt in variant:
            now = [each[attempt.source] for each in times]
            attempt.failure = ""
            attempt.us, *attempt.other_us = (
                (a + b) / 2 for a, b in zip(attempt.times or now, now, strict=True)
            )

    def _compile(self, variants: list[Variant]) -> list[Built]:
        """Builds a library for each variant. Without a file that does not compile, it is linked again."""
        built: list[Built] = []
        while variants := [variant for variant in variants if variant]:
            with self.progress.stage("compile variants", count(sum(map(len, variants)), "file")):
                results = self.compiler.candidates([self.design.with_attempts(each) for each in variants])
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


def _halves(variant: Variant) -> list[Variant]:
    middle = len(variant) // 2
    return [variant[:middle], variant[middle:]]


def _contends(attempt: Attempt, others: list[Attempt]) -> bool:
    leads = map(min, zip(*(other.times for other in others if other.times), strict=True))
    return any(us <= CONTENDER * lead for us, lead in zip(attempt.times, leads, strict=False))


def _fastest_steps(incumbents: dict[str, Attempt], proposals: list[Attempt], at: int) -> list[Attempt]:
    """The fastest proposal at one size for each source that has a faster one, the largest gain first."""
    best: dict[str, tuple[float, Attempt]] = {}
    for proposal in proposals:
        if proposal.failure or not (proposal.times and incumbents[proposal.source].times):
            continue
        current_us = incumbents[proposal.source].times[at]
        gain = current_us - proposal.times[at]
        lead = best[proposal.source][0] if proposal.source in best else 0.0
        if gain > max(MIN_GAIN * current_us, lead):
            best[proposal.source] = (gain, proposal)
    return [proposal for _, proposal in sorted(best.values(), key=lambda item: -item[0])]


def _finding(verification: Verification) -> str:
    return "; ".join(map(str, verification.problems[:2])) or verification.verdict

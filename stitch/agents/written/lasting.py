"""The node that tries the kernels of the user's folder, once the built-in search has ended."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

from stitch.agents.planner import inherited_strategies
from stitch.agents.state import BuildState
from stitch.agents.written.contest import Contest, Entry
from stitch.agents.written.folder import Kept, read_folder
from stitch.errors import CandidateError
from stitch.planning.merges import listed
from stitch.report import rounds
from stitch.report.model import BUILT_IN, Round
from stitch.schedule.plan import PassOptions
from stitch.tuning.design import Design, Tuning
from stitch.tuning.winners import problem_key


def accept(state: BuildState, entry: Entry) -> None:
    """Makes the entry's design the best one."""
    state.best = state.draft = entry.design
    state.verification, state.times = entry.verification, entry.times
    if state.profile:
        generated = {source for source, code in entry.design.code.items() if code.author == BUILT_IN}
        state.profile.superseded = sorted(
            {*state.profile.superseded, *state.profile.counters.keys() - generated}
        )


@dataclass
class KernelFolder:
    """Races the files of `folder` against the best design. Each one that ends up unused gets a note.

    No plan runs the `disabled` passes, whatever a file was written with.
    """

    folder: Path
    contest: Contest
    disabled: tuple[str, ...] = ()

    def race_kernels(self, state: BuildState) -> None:
        """Tries the files in the best design's plan, and those that do not fit it in their own."""
        state.searching, state.kernels_tried = False, True
        kept, notes = read_folder(self.folder)
        why = dict.fromkeys((x.name for x in kept), "")
        tried = [state.current.choices.with_merges()]
        self._try_in(state, tried[0], kept, why)
        for each in kept:
            if not why[each.name] and (options := each.pattern.options.without(*self.disabled)) not in tried:
                tried.append(options)
                self._try_in(state, options, kept, why)
        used = {code.author for code in state.current.code.values()}
        for each in (x for x in kept if _author(x) not in used):
            unfit = f"No steps have the maths, sizes and layouts of {each.file.written_for or 'its own'}."
            notes.append(f"The kernel {each.name} is not used. {why[each.name] or unfit}")
        for note in notes:
            self.contest.progress.say(note)
        state.notes += notes

    def _try_in(self, state: BuildState, options: PassOptions, kept: list[Kept], why: dict[str, str]) -> None:
        """Runs a contest for each maths in the plan of `options`. `why` gets what came of each file."""
        contest = self.contest
        matcher = contest.designer.matcher(options)
        by_maths: dict[str, list[Kept]] = defaultdict(list)
        for each in kept:
            if matcher.find(each.pattern):
                by_maths[each.pattern.maths].append(each)
        is_own = options == state.current.choices.with_merges()
        design, winner = state.current, None
        if by_maths and not is_own:
            # The search may have tuned this plan, before it went on to another.
            winners = {x: state.winners.get(problem_key(matcher.plan, x)) for x in matcher.plan.by_source}
            tuned = design.tuning.strategies | {x: winner.strategy for x, winner in winners.items() if winner}
            design = contest.designer.generated(
                options, inherited_strategies(matcher.plan, Tuning(strategies=tuned))
            )
        for rivals in by_maths.values():
            if entry := self._contest(state, design, rivals, why):
                design, winner = entry.design, entry
                if is_own:
                    accept(state, entry)
        if winner and not is_own:
            self._race_plans(state, winner, [x for rivals in by_maths.values() for x in rivals], why)

    def _contest(
        self, state: BuildState, design: Design, rivals: list[Kept], why: dict[str, str]
    ) -> Entry | None:
        contest, entries = self.contest, {}
        for each in rivals:
            try:
                entry = contest.enter(design, each.file, _author(each))
            except CandidateError as error:
                why[each.name] = f"{error.cause} {error.fix}"
                continue
            assert entry is not None
            why[each.name] = "Another kernel took its steps."
            # Without a race, the earlier file has the better claim.
            if contest.timed or not any(step.members for step in contest.replaced(design, entry)):
                entries[each.name] = entry
        # Without timing the first right file wins, so the others need no verification.
        for names in [list(entries)] if contest.timed and entries else [[name] for name in entries]:
            members = listed(entries[names[0]].step.members)
            round_ = Round(kind="rewrite", diagnosis=f"{listed(names)} may replace {members}.")
            state.begin_round(round_, contest.progress)
            standing = state.verification if state.best else None
            winner = contest.run(round_, design, standing, [entries[x] for x in names], trusts_untimed=True)
            rounds.conclude(contest.progress, round_)
            for name in names:
                if failure := entries[name].failure:
                    why[name] = f"It did not verify: {failure}"
                elif not winner:
                    why[name] = "It is not faster than the steps that it would replace."
            if winner:
                return winner
        return None

    def _race_plans(self, state: BuildState, winner: Entry, tried: list[Kept], why: dict[str, str]) -> None:
        contest = self.contest
        round_ = Round(kind="replan", diagnosis="Kernels of the folder fit a plan with other options.")
        state.begin_round(round_, contest.progress)
        if contest.timed and state.best:
            contest.race(round_, state.best, winner.design)
        else:
            round_.accepted, round_.outcome = True, "It is kept without a race."
        rounds.conclude(contest.progress, round_)
        if round_.accepted:
            state.attempts, state.profile = [], None
            accept(state, winner)
            return
        used = {code.author for code in winner.design.code.values()}
        why |= {x.name: "It fits only a plan that is slower." for x in tried if _author(x) in used}


def _author(kept: Kept) -> str:
    """What a report calls the author: the file, and whoever its stamp names."""
    return f"{kept.name} by {kept.file.author}" if kept.file.author else kept.name

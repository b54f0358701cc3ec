"""What to ask the Coder for next: the step or the merge on which the most time can still be saved."""

from collections.abc import Iterator
from dataclasses import dataclass
from itertools import takewhile

from stitch.agents.state import BuildState, RewriteRecord
from stitch.agents.written.designs import replaced_steps
from stitch.agents.written.matching import Matcher
from stitch.agents.written.ranking import rank
from stitch.planning.merges import Group
from stitch.report.fallbacks import missing_sources
from stitch.schedule.plan import Plan, Step
from stitch.tuning.diagnosis import hot_sources

# A subject is left after this many rounds in a row that kept nothing.
MAX_MISSES = 4
# Of the merges that no Planner asked for, so many are considered.
MAX_RANKED_MERGES = 3


@dataclass(frozen=True)
class Subject:
    """A group of the generator's steps, with the microseconds that a file for it may save in all layers."""

    group: Group
    promise: float
    idea: str = ""


def history(state: BuildState, group: Group) -> list[RewriteRecord]:
    return [rewrite for rewrite in state.rewrites if rewrite.group == group]


def subjects(state: BuildState, plan: Plan, matcher: Matcher) -> Iterator[Subject]:
    """Those that are still open: a wrong step, or else the missing ones and then the most promising."""
    if state.best is None:
        wrong = plan.by_name.get((state.verification and state.verification.first_wrong_step) or "")
        needed, optional = [plan.by_source[wrong.source]] if wrong else [], []
    else:
        needed = [plan.by_source[source] for source in missing_sources(plan)]
        optional = sorted(
            _optional(state, plan, matcher), key=lambda x: -x.promise / 2 ** _losses(state, x.group)
        )
    for subject in (*(Subject(_group_of(step), 0.0) for step in needed), *optional):
        is_closed = any(rewrite.closed for rewrite in history(state, subject.group))
        if not is_closed and _misses(state, subject.group) < MAX_MISSES:
            yield subject


def _optional(state: BuildState, plan: Plan, matcher: Matcher) -> Iterator[Subject]:
    proposal = state.proposal
    ideas, merges = (proposal.ideas, proposal.merges) if proposal else ({}, [])
    times = state.times or {step.name: step.floor_us for step in plan.steps}
    first = {step.source: step for step in reversed(plan.steps)}
    for source, room in hot_sources(plan, times).items():
        # The Planner's order is a guess at how much of the room can be had.
        weight = 1 + 1 / (1 + list(ideas).index(source)) if source in ideas else 1
        yield Subject(_group_of(first[source]), weight * room, ideas.get(source, ""))
    for merge in merges if proposal and proposal.tuning.choices == matcher.plan.choices else ():
        groups = matcher.find(matcher.pattern(merge.group))
        taken = replaced_steps(plan, [name for group in groups for name in group])
        us = sum(times.get(step.name, 0.0) for step in taken)
        room = us - len(groups) * matcher.steps.step(merge.group).floor_us
        yield Subject(merge.group, 2 * max(room, 0.05 * us), merge.idea)
    for ranked in rank(plan, state.times).merges[:MAX_RANKED_MERGES] if state.times else ():
        members = sorted(
            (name for step in ranked.steps for name in _group_of(plan.by_name[step])),
            key=matcher.steps.position.__getitem__,
        )
        if not matcher.steps.between(tuple(members)):
            yield Subject(tuple(members), ranked.merging_us)


def _group_of(step: Step) -> Group:
    return step.members or (step.name,)


def _misses(state: BuildState, group: Group) -> int:
    return len(list(takewhile(lambda rewrite: not rewrite.kept, reversed(history(state, group)))))


def _losses(state: BuildState, group: Group) -> int:
    """The misses with a right file that was too slow, which alone say that there is less to gain."""
    rounds = history(state, group)
    return sum(rewrite.was_right for rewrite in rounds[len(rounds) - _misses(state, group) :])

"""Where a plan's time lies above its floor, and which merges would save the most of it."""

from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping
from itertools import groupby

from pydantic import BaseModel

from stitch.planning.merges import Group, StepGraph
from stitch.schedule.plan import Plan

MAX_ROWS = 8
# A merge is listed if it saves this share of its steps' floors.
_LEAST_SAVING = 0.02


class Opportunity(BaseModel):
    """A step or a group, with times for all its `copies` in the model. `us` is None where nothing was timed.

    `merging_us` is the traffic and the launches that a merge does away with, at the roofline.
    """

    steps: list[str]
    what: str
    copies: int
    us: float | None
    floor_us: float
    merging_us: float = 0.0

    @property
    def room_us(self) -> float:
        """The most that a kernel could save. Without times, only a merge is known to save anything."""
        return self.merging_us if self.us is None else max(self.us - self.floor_us, 0.0)


class Ranking(BaseModel):
    """The steps with the most time above their floors, and the merges that save the most, each best first."""

    us: float | None
    floor_us: float
    steps: list[Opportunity]
    merges: list[Opportunity]


def rank(plan: Plan, times: Mapping[str, float]) -> Ranking:
    """`times` are by step, and empty where nothing was timed."""
    graph = StepGraph(plan)
    launch_us = 1e6 * plan.target.calibration.launch.stream_step_seconds

    def opportunity(groups: list[Group]) -> Opportunity:
        first, copies = groups[0], len(groups)
        members = [plan.by_name[name] for name in first]
        floor_us = graph.step(first).floor_us if len(first) > 1 else members[0].floor_us
        apart_us = sum(step.floor_us for step in members) + launch_us * (len(first) - 1)
        kinds = Counter(step.strategy.name for step in members)
        return Opportunity(
            steps=list(first),
            what=members[0].reason
            if len(first) == 1
            else " + ".join(f"{n} {kind}" for kind, n in kinds.items()),
            copies=copies,
            us=sum(times[name] for group in groups for name in group) if times else None,
            floor_us=copies * floor_us,
            merging_us=copies * (apart_us - floor_us),
        )

    steps = [opportunity(x) for x in _alike(plan, ((step.name,) for step in plan.steps))]
    merges = [opportunity(x) for x in _alike(plan, _groups_worth_a_look(graph))]
    steps.sort(key=lambda x: (x.room_us, x.floor_us), reverse=True)
    merges = [x for x in merges if x.merging_us > _LEAST_SAVING * x.floor_us]
    merges.sort(key=lambda x: x.merging_us, reverse=True)
    return Ranking(
        us=sum(times[step.name] for step in plan.steps) if times else None,
        floor_us=plan.floor_us,
        steps=steps[:MAX_ROWS],
        merges=_distinct(merges),
    )


def _distinct(merges: list[Opportunity]) -> list[Opportunity]:
    """The first rows, without those that are mostly an earlier one, shifted by a step."""
    shown: list[Opportunity] = []
    for merge in merges:
        peers = (set(other.steps) for other in shown if len(other.steps) == len(merge.steps))
        if len(shown) < MAX_ROWS and all(len(x.intersection(merge.steps)) < 2 for x in peers):
            shown.append(merge)
    return shown


def _alike(plan: Plan, groups: Iterator[Group]) -> list[list[Group]]:
    """The groups by their members' sources, without those that overlap an earlier one of their kind."""
    kinds: dict[tuple[str, ...], list[Group]] = defaultdict(list)
    taken: dict[tuple[str, ...], set[str]] = defaultdict(set)
    for group in groups:
        sources = tuple(plan.by_name[name].source for name in group)
        if taken[sources].isdisjoint(group):
            kinds[sources].append(group)
            taken[sources].update(group)
    return list(kinds.values())


def _groups_worth_a_look(graph: StepGraph) -> Iterator[Group]:
    """Chains of two and three steps, and each whole run of steps without a matmul's FLOPs."""
    plan, readers = graph.plan, graph.dag.succ
    for step in plan.steps:
        for second in readers[step.name]:
            for chain in [(step.name, second), *((step.name, second, third) for third in readers[second])]:
                if not graph.between(chain):
                    yield chain
    for is_light, run in groupby(plan.steps, lambda step: step.flops == 0):
        if is_light and len(names := tuple(step.name for step in run)) > 3:
            yield names

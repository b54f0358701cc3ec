"""The diagnosis: from measurements to one bottleneck, a strategy for it, and what else is worth trying."""

from collections import defaultdict
from dataclasses import dataclass, field

from stitch.kernels.registry import alternatives
from stitch.profile.results import Bound, Profile, RooflineClass
from stitch.profile.roofline import locate
from stitch.report import wording
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import Strategy
from stitch.tuning.design import Attempt, CodingTask

MAX_ALTERNATIVES = 12
PROFILED_STEPS = 6
# A source is worth tuning from this share of the call.
HOT_SHARE = 0.005
# From this share of idle time on, a call is bound by its launches.
GAP_SHARE = 0.15


@dataclass(frozen=True)
class Observations:
    """What has been measured of the best design: its `times` by step, its profile and the attempts so far.

    `beaten` has, by source, the strategies that earlier builds found no faster.
    """

    times: dict[str, float]
    profile: Profile | None
    attempts: list[Attempt]
    beaten: dict[str, list[Strategy]] = field(default_factory=dict)


@dataclass(frozen=True)
class Diagnosis:
    """The work for a tuning round, and why. `tasks` start with the strategy for the bottleneck."""

    text: str
    tasks: list[CodingTask]


def time_by_source(plan: Plan, times: dict[str, float]) -> dict[str, float]:
    total: dict[str, float] = defaultdict(float)
    for step in plan.steps:
        total[step.source] += times[step.name]
    return dict(total)


def position(seen: Observations, plan: Plan, name: str) -> RooflineClass:
    """Where the step `name` lies under the roofline, and what bounds it."""
    counters = seen.profile.current_counters(name) if seen.profile else None
    return locate(plan.by_name[name], seen.times[name], plan.target, counters)


def dominant_steps(plan: Plan, times: dict[str, float], count: int) -> list[str]:
    """A step for each of the sources that take the most time."""
    by_source = time_by_source(plan, times)
    names = _running_step_names(plan)
    return [names[source] for source in sorted(by_source, key=lambda source: -by_source[source])[:count]]


def hot_sources(plan: Plan, times: dict[str, float]) -> dict[str, float]:
    """The sources worth tuning, with the time that each spends above its floor, the most first."""
    by_source = time_by_source(plan, times)
    floors = time_by_source(plan, {step.name: step.floor_us for step in plan.steps})
    least = HOT_SHARE * sum(by_source.values())
    # The floor comes from a library's rate, which a better algorithm can beat by a little.
    room = {source: max(us - floors[source], 0.05 * us) for source, us in by_source.items() if us >= least}
    return dict(sorted(room.items(), key=lambda item: -item[1]))


def diagnose(seen: Observations, plan: Plan, max_tasks: int) -> Diagnosis | None:
    """What to try next, or None when no hot step has an untried alternative."""
    names = _running_step_names(plan)
    timeline = seen.profile.timeline if seen.profile else None
    launch_bound = timeline is not None and timeline.gap_us > GAP_SHARE * timeline.span_us
    ranked: list[tuple[float, CodingTask]] = []
    for source, room in hot_sources(plan, seen.times).items():
        bounds: set[Bound] = {position(seen, plan, names[source]).bound}
        if launch_bound:
            bounds.add("latency")
        tasks = _untried(seen, plan, source, bounds)
        # A source's later alternatives are ever less likely to gain its room above the floor.
        ranked += [(room / place, task) for place, task in enumerate(tasks, start=1)]
    if not ranked:
        return None
    tasks = [task for _, task in sorted(ranked, key=lambda item: -item[0])]
    above_floor = time_by_source(plan, {s.name: seen.times[s.name] - s.floor_us for s in plan.steps})
    first = max(tasks, key=lambda task: above_floor[task.source])
    tasks = [first, *(task for task in tasks if task is not first)][:max_tasks]
    name = names[first.source]
    where = position(seen, plan, name)
    text = (
        f"The bottleneck is {name}: {wording.time(seen.times[name])} against a floor of "
        f"{wording.time(plan.by_name[name].floor_us)}, bound by {where.bound} ({', '.join(where.evidence)}). "
    )
    if timeline and launch_bound:
        text += f"Launch gaps are {wording.share(timeline.gap_us, timeline.span_us)} of a call. "
    text += f"Try {first.strategy}: {first.why.rstrip('.')}."
    if len(tasks) > 1:
        text += f" The round also measures {wording.count(len(tasks) - 1, 'other alternative')}."
    return Diagnosis(text, tasks)


def _running_step_names(plan: Plan) -> dict[str, str]:
    """The first step of each source that runs in a call. `Plan.by_source` may give a packing step."""
    return {step.source: step.name for step in reversed(plan.steps)}


def _untried(seen: Observations, plan: Plan, source: str, bounds: set[Bound]) -> list[CodingTask]:
    """The alternatives that `source` may still try. Those that help with `bounds` go first."""
    step = plan.by_source[source]
    tried = {attempt.code.strategy for attempt in seen.attempts if attempt.source == source}
    tried |= {step.strategy, *seen.beaten.get(source, ())}
    options = [option for option in alternatives(plan, step) if option.strategy not in tried]
    options.sort(key=lambda option: option.helps not in bounds)
    allowed = max(0, MAX_ALTERNATIVES - (len(tried) - 1))
    return [
        CodingTask(source=source, strategy=option.strategy, why=option.why) for option in options[:allowed]
    ]

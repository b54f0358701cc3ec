"""The diagnosis: from measurements to one bottleneck, a strategy for it, and what else is worth trying."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, field

from stitch.kernels.by_size import Sizes, as_if_example, sizes_label
from stitch.kernels.kernel import KernelCandidate
from stitch.kernels.registry import candidates
from stitch.profile.results import Bound, Profile, RooflineClass
from stitch.profile.roofline import locate
from stitch.report import wording
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import Strategy
from stitch.tuning.design import Attempt, CodingTask
from stitch.tuning.sizes import SizedStep, floors_at

MAX_ALTERNATIVES = 12
PROFILED_STEPS = 6
# A source is worth tuning from this share of the call.
HOT_SHARE = 0.005
# From this share of idle time on, a call is bound by its launches.
GAP_SHARE = 0.15


@dataclass(frozen=True)
class Observations:
    """What has been measured of the best design: its `times` by step, its profile and the attempts so far.

    `beaten` has, by source, the strategies that earlier builds found no faster. `elsewhere` has the other
    sizes that are tuned, each with its times.
    """

    times: dict[str, float]
    profile: Profile | None
    attempts: list[Attempt]
    beaten: dict[str, list[Strategy]] = field(default_factory=dict)
    elsewhere: Sequence[tuple[Sizes, dict[str, float]]] = ()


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


def hot_sources(plan: Plan, times: dict[str, float], sizes: Sizes | None = None) -> dict[str, float]:
    """The sources worth tuning, with the time that each spends above its floor, the most first."""
    by_source = time_by_source(plan, times)
    floors = time_by_source(plan, floors_at(plan, sizes or {}))
    least = HOT_SHARE * sum(by_source.values())
    # The floor comes from a library's rate, which a better algorithm can beat by a little.
    room = {source: max(us - floors[source], 0.05 * us) for source, us in by_source.items() if us >= least}
    return dict(sorted(room.items(), key=lambda item: -item[1]))


def diagnose(seen: Observations, plan: Plan, max_tasks: int) -> Diagnosis | None:
    """What to try next, or None when no hot step has an untried alternative.

    A source's k-th task has its k-th alternative for each of the sizes at which it is hot.
    """
    names, others = _running_step_names(plan), [sizes for sizes, _ in seen.elsewhere]
    timeline = seen.profile.timeline if seen.profile else None
    launch_bound = timeline is not None and timeline.gap_us > GAP_SHARE * timeline.span_us
    options: dict[tuple[str, int], dict[int, KernelCandidate]] = defaultdict(dict)
    worth: dict[tuple[str, int], float] = defaultdict(float)
    for at, (sizes, times) in enumerate([(plan.graph.example_sizes, seen.times), *seen.elsewhere]):
        total = sum(times.values()) or 1.0
        for source, room in hot_sources(plan, times, sizes).items():
            step = as_if_example(plan, plan.by_name[names[source]], sizes)[1]
            where = locate(step, times[step.name], plan.target) if at else position(seen, plan, step.name)
            bounds: set[Bound] = {where.bound, "latency"} if launch_bound and not at else {where.bound}
            for place, option in enumerate(_untried(seen, SizedStep.of(plan, source, others), at, bounds), 1):
                options[source, place][at] = option
                # A source's later alternatives are ever less likely to gain its room above the floor.
                worth[source, place] += room / total / place
    if not worth:
        return None
    ranked = sorted(worth, key=lambda key: -worth[key])
    above_floor = time_by_source(plan, {s.name: seen.times[s.name] - s.floor_us for s in plan.steps})
    first = max(ranked, key=lambda key: above_floor[key[0]])
    tasks = []
    for source, place in [first, *(key for key in ranked if key != first)][:max_tasks]:
        parts = options[source, place]
        strategy = SizedStep.of(plan, source, others).changed({at: x.strategy for at, x in parts.items()})
        tasks.append(CodingTask(source=source, strategy=strategy, why=parts[min(parts)].why))
    name = names[tasks[0].source]
    where = position(seen, plan, name)
    text = (
        f"The bottleneck is {name}: {wording.time(seen.times[name])} against a floor of "
        f"{wording.time(plan.by_name[name].floor_us)}, bound by {where.bound} ({', '.join(where.evidence)}). "
    )
    if timeline and launch_bound:
        text += f"Launch gaps are {wording.share(timeline.gap_us, timeline.span_us)} of a call. "
    text += f"Try {tasks[0].strategy}: {tasks[0].why.rstrip('.')}."
    if len(tasks) > 1:
        text += f" The round also measures {wording.count(len(tasks) - 1, 'other alternative')}."
    if others:
        text += f" Each is also timed at {' and at '.join(map(sizes_label, others))}."
    return Diagnosis(text, tasks)


def _running_step_names(plan: Plan) -> dict[str, str]:
    """The first step of each source that runs in a call. `Plan.by_source` may give a packing step."""
    return {step.source: step.name for step in reversed(plan.steps)}


def _untried(seen: Observations, sized: SizedStep, at: int, bounds: set[Bound]) -> list[KernelCandidate]:
    """The alternatives that a step may still try at one of its sizes. Those that help with `bounds` lead."""
    if at not in sized.places:
        return []
    source = sized.step.source
    known = {attempt.code.strategy for attempt in seen.attempts if attempt.source == source}
    tried = {sized.part_of(each, at) for each in (*known, sized.step.strategy, *seen.beaten.get(source, ()))}
    offered = candidates(*as_if_example(sized.plan, sized.step, sized.sizes[at]))
    options = [option for option in offered if option.strategy not in tried]
    options.sort(key=lambda option: option.helps not in bounds)
    return options[: max(0, MAX_ALTERNATIVES - (len(tried) - 1))]

"""What the author of a kernel is told about a group of steps."""

from collections.abc import Callable, Mapping

from stitch.agents.llm.prompting import HOW_TO_WRITE, ReplacedStep, Situation
from stitch.agents.written.designs import replaced_steps, unnamed
from stitch.agents.written.matching import Matcher
from stitch.ir.symbolic.expr import Size
from stitch.kernels.fallback.fallback import InPyTorch
from stitch.planning.kernel_file import declaration
from stitch.planning.merges import Group, merge_steps
from stitch.schedule.plan import Merge, Plan, Step


def merged(matcher: Matcher, group: Group) -> tuple[Plan, Step]:
    """The generator's plan with `group` merged in every layer, and its step."""
    groups = matcher.find(matcher.pattern(group))
    if group not in groups or matcher.steps.order(groups) is None:
        groups = [group]
    plan = merge_steps(matcher.plan, [Merge(groups=tuple(groups))])
    return plan, next(step for step in plan.by_name.values() if step.members == group)


def situate(
    matcher: Matcher, group: Group, built: Plan, text_of: Callable[[str], str], times: Mapping[str, float]
) -> Situation:
    """`group` as one step, beside the steps of `built` that do its work now. `text_of` gives a source."""
    plan, step = merged(matcher, group)
    current = replaced_steps(built, group)

    def workspace(own: Step) -> Size:
        return built.storages[own.workspace].nbytes if own.workspace else 0

    def as_submitted(own: Step) -> str:
        if own.members:
            return unnamed(built, own, text_of(own.source)).text
        nbytes = workspace(own)
        return (declaration("workspace", nbytes, built.graph) if nbytes != 0 else "") + text_of(own.source)

    is_same_step = len(current) == 1 and (current[0].members or (current[0].name,)) == group
    is_missing = any(own.strategy == InPyTorch() for own in current)
    is_timed = not is_missing and all(own.name in times for own in current)
    return Situation(
        plan,
        step,
        as_submitted(current[0]) if is_same_step else "",
        us=sum(times[own.name] for own in current) if is_timed else None,
        advice=HOW_TO_WRITE if is_missing else "",
        replaced=[]
        if is_same_step
        else [ReplacedStep(x, text_of(x.source), times.get(x.name), workspace(x)) for x in current],
    )

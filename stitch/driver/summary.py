"""The report of a plan, and of a finished loop."""

from collections.abc import Mapping
from typing import Any

from stitch.agents.recall import recalled_sources
from stitch.agents.state import BuildState
from stitch.ir.access import ancestors
from stitch.profile.results import Profile
from stitch.profile.roofline import locate
from stitch.report.fallbacks import fallbacks_of
from stitch.report.model import Report, StepRow
from stitch.schedule.plan import Plan
from stitch.verify.results import Timing


def plan_details(plan: Plan, times: Mapping[str, float], profile: Profile | None = None) -> dict[str, Any]:
    """The fields of a report that describe `plan`. `times` is empty where nothing was timed."""
    rows = []
    for step in plan.steps:
        row = StepRow(
            name=step.name,
            source=step.source,
            strategy=str(step.strategy),
            reason=step.reason,
            flops=step.flops,
            bytes=step.bytes,
            floor_us=step.floor_us,
            us=times.get(step.name),
        )
        if row.us is not None:
            row.position = locate(
                step, row.us, plan.target, profile.current_counters(step.name) if profile else None
            )
        rows.append(row)
    graph, sizes = plan.graph, plan.graph.example_sizes
    return {
        "steps": rows,
        "fallbacks": fallbacks_of(plan, times),
        "machine": plan.target,
        "floor_us": plan.floor_us,
        "sizes": sizes,
        "ignores_inputs": not ancestors(graph, graph.results)
        & {x.name for x in (*graph.inputs, *graph.draws)},
        "profile": profile,
    }


def summarise(state: BuildState, plan: Plan, timing: Timing | None) -> Report:
    """The report of a finished search, whose final design has `plan`."""
    assert state.verification is not None
    report = Report.of(
        state.verification,
        timing,
        rounds=state.rounds,
        tuning=state.current.tuning.model_dump(mode="json"),
        reference_kernels=state.reference_kernels,
        notes=list(dict.fromkeys(state.notes)),
        **plan_details(plan, state.times if state.best else {}, state.profile),
    )
    recalled = set(recalled_sources(state, plan))
    for row in report.steps:
        code = state.current.code[row.source]
        row.strategy, row.author, row.from_database = code.label, code.author, row.source in recalled
    return report

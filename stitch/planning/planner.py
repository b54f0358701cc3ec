"""From a captured graph to a Plan."""

import re
from collections.abc import Collection, Mapping

from stitch.errors import ProgramError
from stitch.ir.access import is_heavy_op, is_source, reach
from stitch.ir.constant_values import find_constants
from stitch.ir.graph import Graph, Node
from stitch.kernels.registry import bind, candidates
from stitch.passes.manager import run_passes
from stitch.passes.pipeline import BY_NAME
from stitch.planning.merges import merge_steps
from stitch.planning.pass_context import pass_context
from stitch.planning.step_names import StepNames
from stitch.schedule.fusion.group import Group, fuse
from stitch.schedule.fusion.inlined_statistics import is_partial_sum
from stitch.schedule.fusion.materialize import choose_materialized
from stitch.schedule.layout.assign import place_values
from stitch.schedule.layout.broadcast_order import order_broadcasts
from stitch.schedule.layout.concat_elimination import eliminate_concatenations
from stitch.schedule.memory.arena import arrange_arena
from stitch.schedule.memory.buffers import assign_buffers
from stitch.schedule.memory.output_reuse import reuse_outputs
from stitch.schedule.plan import Epilogue, FusedPlan, FusedStep, PassOptions, Plan, Step
from stitch.schedule.roofline import roofline
from stitch.schedule.strategy import Strategy, read_strategy
from stitch.schedule.upgrade import upgrade_loops
from stitch.target.spec import Target

MAX_NODES = 200_000


def make_plan(
    graph: Graph, target: Target, choices: PassOptions | None = None, dump_after: Collection[str] = ()
) -> Plan:
    """Runs the passes, fuses and places what is left, and gives each step its most promising kernel."""
    plan = _fused_plan(graph, target, choices or PassOptions(), dump_after)
    strategies = {source: candidates(plan, step)[0].strategy for source, step in plan.by_source.items()}
    return merge_steps(_with_kernels(plan, strategies), plan.choices.merges)


def _fused_plan(graph: Graph, target: Target, choices: PassOptions, dump_after: Collection[str]) -> FusedPlan:
    if len(graph.nodes) > MAX_NODES:
        raise ProgramError(
            f"The captured graph has {len(graph.nodes):,} nodes, and the limit is {MAX_NODES:,}.",
            "A Python loop is captured unrolled: build its body alone, and loop outside.",
        )
    rewritten = run_passes(graph, pass_context(target), choices.disabled, dump_after)
    placement = place_values(rewritten.graph, fuse_epilogues=choices.fuse_epilogues)
    materialized = choose_materialized(placement)
    placement = eliminate_concatenations(order_broadcasts(placement, materialized), materialized)
    groups = fuse(placement, materialized, choices, target)
    names = StepNames()
    fused = [_fused_step(placement.graph, target, group, names) for group in groups]
    packing = tuple(step for step in fused if step.writes[0] in placement.constants)
    steps = tuple(step for step in fused if step.writes[0] not in placement.constants)
    buffers, storages = assign_buffers(placement, packing, steps)
    plan = FusedPlan(
        target=target,
        choices=choices,
        passes=rewritten.applied,
        floor_us=_model_floor(rewritten.simplified, target),
        packing=packing,
        steps=steps,
        buffers=buffers,
        storages=storages,
        graph=placement.graph,
    )
    return _share_sources(reuse_outputs(plan))


def with_strategies(plan: Plan, strategies: Mapping[str, Strategy]) -> Plan:
    """`plan` with other `strategies`, by source file. Variants, reasons, streams and the arena follow.

    Raises UsageError for a kernel that cannot run its step.
    """
    chosen = {
        source: strategy_for(plan, step, strategies[source]) if source in strategies else step.strategy
        for source, step in plan.by_source.items()
    }
    return _with_kernels(FusedPlan(**plan.fields()), chosen)


def strategy_for(plan: FusedPlan, step: FusedStep, stored: Strategy) -> Strategy:
    """What a strategy from a tuning or a data set, which do not record their ops, means on `step`."""
    strategy: Strategy = read_strategy(upgrade_loops(stored.model_dump(), plan.heavy_op(step)))
    return strategy


def _with_kernels(plan: FusedPlan, strategies: Mapping[str, Strategy]) -> Plan:
    """Completes `plan`, given every source's strategy. An unchanged strategy keeps its variants."""
    choices, workspaces = {}, {}
    for source, step in plan.by_source.items():
        kernel, problem = bind(plan, step, strategies[source])
        variants = (
            step.variants if isinstance(step, Step) and step.strategy == kernel else kernel.variants(problem)
        )
        choices[source] = {"strategy": kernel, "variants": variants, "reason": kernel.reason(problem)}
        workspaces[source] = kernel.workspace(problem)
    plan = arrange_arena(plan, workspaces)

    def completed(steps: tuple[FusedStep, ...]) -> list[Step]:
        return [Step.model_validate(dict(step) | choices[step.source]) for step in steps]

    return Plan.model_validate(
        plan.fields() | {"packing": completed(plan.packing), "steps": completed(plan.steps)}
    )


def replans(plan: Plan) -> list[tuple[PassOptions, str]]:
    """Other options that would give another plan, each with what it might gain.

    The lowering passes come first: they choose kernels, so their estimates are the likeliest to be wrong.
    """
    choices = plan.choices
    applied = sorted((BY_NAME[name] for name in plan.passes), key=lambda each: each.stage != "lower")
    found = [(choices.without(each.name), each.gain_without) for each in applied if each.gain_without]
    windowed = (x for x in plan.steps if isinstance(x.domain, Epilogue) and x.domain.column_window > 1)
    # A window that a deferred norm's sums cause goes with that pass.
    if choices.fuse_epilogues and any(
        not is_partial_sum(plan.graph, plan.graph[x.writes[-1]]) for x in windowed
    ):
        unfused = choices.without("defer_norms") if "defer_norms" in plan.passes else choices
        why = "without their epilogues, matmuls are free to use any tile"
        found.insert(1, (unfused.model_copy(update={"fuse_epilogues": False}), why))
    return found


def _model_floor(graph: Graph, target: Target) -> float:
    """The roofline bound of the whole model, as if it were one kernel."""
    constants = find_constants(graph)
    nodes = [node for node in graph.nodes if not is_source(node)]
    per_call = [x.name for x in nodes if not (is_heavy_op(x) and x.name in constants)]
    reads = [x.name for x in graph.nodes if is_source(x) or (is_heavy_op(x) and x.name in constants)]
    return roofline(graph, target, per_call, reads, set(graph.results)).floor_us


def _fused_step(graph: Graph, target: Target, group: Group, names: StepNames) -> FusedStep:
    """A group of nodes as a step, for now with a source file of its own."""
    lead = group.members[0]
    name = names.take(_stem(lead if is_heavy_op(lead) else graph[group.writes[-1]], group))
    cost = roofline(graph, target, group.nodes, group.reads, group.writes)
    return FusedStep(
        name=name,
        source=name,
        nodes=tuple(group.nodes),
        reads=tuple(group.reads),
        writes=tuple(group.writes),
        domain=group.domain,
        flops=cost.flops,
        bytes=cost.bytes,
        floor_us=cost.floor_us,
    )


def _stem(node: Node, group: Group) -> str:
    """A step that lies in one module is named after it, and any other after its result."""
    modules = {member.origin.module for member in group.members}
    is_module = len(modules) == 1 and len(group.members) > 1 and not is_heavy_op(node) and node.origin.module
    stem = re.sub(r"[^A-Za-z0-9]+", "_", node.origin.module if is_module else re.sub(r"_\d+$", "", node.name))
    return f"n{stem}" if stem[0].isdigit() else stem


def _share_sources(plan: FusedPlan) -> FusedPlan:
    """Lets steps that differ only in their buffers, such as those of a model's layers, share one source."""

    def shared(steps: tuple[FusedStep, ...]) -> tuple[FusedStep, ...]:
        sources: dict[str, str] = {}
        return tuple(
            s.model_copy(update={"source": sources.setdefault(form_of(plan, s), s.name)}) for s in steps
        )

    return plan.replace(packing=shared(plan.packing), steps=shared(plan.steps))


def form_of(plan: FusedPlan, step: FusedStep) -> str:
    """All that a step's code depends on, without the names."""
    graph = plan.graph
    nodes = [graph[name] for name in reach(graph, step.writes, step.reads.__contains__)[0]]
    number = {name: position for position, name in enumerate((*step.reads, *(node.name for node in nodes)))}
    buffers = [
        (number[name], graph[name].type, plan.buffers[name].strides, plan.is_weight(name))
        for name in (*step.reads, *step.writes)
    ]
    work = [(node.op, node.type, [number[name] for name in node.inputs]) for node in nodes]
    domain = step.domain and [
        [(number[name], item) for name, item in value.items()] if isinstance(value, dict) else value
        for _, value in step.domain
    ]
    return repr((buffers, work, domain))

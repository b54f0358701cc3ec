"""Checks that a plan agrees with itself."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from stitch.schedule.plan import Plan, Step


def plan_faults(plan: Plan) -> Iterator[str]:
    """What is wrong with `plan`. Each check relies on those before it, so only the first fault is sure."""
    steps = (*plan.packing, *plan.steps)
    if len(plan.by_name) != len(steps):
        yield "two steps have one name"
    yield from _unknown_names(plan, steps)
    yield from _early_reads(steps)
    for step in steps:
        yield from _strategy_faults(step, plan.by_source[step.source])
    yield from _dead_blocks(plan, "pack", plan.packing)
    yield from _dead_blocks(plan, "run", plan.steps)
    positions = {step.name: position for position, step in enumerate(plan.steps)}
    for name, others in plan.waits.items():
        if name not in positions or any(positions.get(x, len(steps)) >= positions[name] for x in others):
            yield f"the waits of {name} are not those of a step for earlier steps"


def _unknown_names(plan: Plan, steps: Sequence[Step]) -> Iterator[str]:
    nodes = {node.name for node in plan.graph.nodes}
    for step in steps:
        values = (*step.reads, *step.writes)
        yield from (f"the graph lacks {x}, of {step.name}" for x in (*step.nodes, *values) if x not in nodes)
        yield from (f"{x}, of {step.name}, has no buffer" for x in values if x not in plan.buffers)
        if step.workspace is not None and step.workspace not in plan.storages:
            yield f"the workspace of {step.name} has no storage"
        packer = plan.by_name.get(step.packer)
        if step.packer and not (packer and packer.writes == step.reads[-1:] and {*packer.reads} <= {*values}):
            yield f"{step.packer} does not pack weights of {step.name}"
    yield from (
        f"{name} has no storage" for name, x in plan.buffers.items() if x.storage not in plan.storages
    )


def _early_reads(steps: Sequence[Step]) -> Iterator[str]:
    writers: dict[str, int] = {}
    for position, step in enumerate(steps):
        yield from (
            f"two steps write {x}" for x in step.writes if writers.setdefault(x, position) != position
        )
    for position, step in enumerate(steps):
        late = (value for value in step.reads if writers.get(value, position) > position)
        yield from (f"{step.name} reads {value} before it is written" for value in late)


def _strategy_faults(step: Step, first_of_source: Step) -> Iterator[str]:
    if (step.strategy, step.variants) != (first_of_source.strategy, first_of_source.variants):
        yield f"{step.name} shares the source of {first_of_source.name}, but not its strategy"
    limits = [variant.up_to for variant in step.variants]
    if limits != sorted(set(limits)):
        yield f"the variants of {step.name} are not in ascending order"
    if step.variants and all(variant.strategy != step.strategy.at_example for variant in step.variants):
        yield f"the variants of {step.name} leave out its strategy"


def _dead_blocks(plan: Plan, phase: str, steps: Sequence[Step]) -> Iterator[str]:
    for position, step in enumerate(steps):
        used = [plan.buffers[value].storage for value in (*step.reads, *step.writes)]
        for name in [*used, step.workspace] if step.workspace else used:
            block = plan.storages[name]
            if block.kind == "arena" and not (block.phase == phase and block.first <= position <= block.last):
                yield f"{step.name} uses {name} outside its lifetime"

"""The steps of a design that are still left in PyTorch."""

from collections.abc import Mapping

from stitch.errors import ProgramError
from stitch.ir import ops
from stitch.kernels.fallback.fallback import InPyTorch
from stitch.report.model import Fallback
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import Plan


def missing_sources(plan: Plan) -> list[str]:
    return [source for source, step in plan.by_source.items() if step.strategy == InPyTorch()]


def has_foreign_ops(plan: Plan) -> bool:
    return any(isinstance(node.op, ops.Foreign) for node in plan.graph.nodes)


def fallbacks_of(plan: Plan, times: Mapping[str, float]) -> list[Fallback]:
    found = []
    for step in (step for step in plan.by_name.values() if step.strategy == InPyTorch()):
        node = heavy_op_of(plan, step)
        assert isinstance(node.op, ops.Foreign)
        found.append(
            Fallback(
                step=step.name,
                op=node.op.function,
                place=str(node.origin),
                bytes=step.bytes,
                us=times.get(step.name),
                in_every_call=step not in plan.packing,
            )
        )
    return found


def unwritten_error(fallbacks: list[Fallback], kept_in: object) -> ProgramError:
    lines = "".join(f"\n  {fallback.op}\n    {fallback.place}" for fallback in fallbacks)
    return ProgramError(
        f"The model uses ops that stitch cannot compile, and the Coder wrote no right file for them:{lines}",
        f"Rewrite them with other ops, try another model, or pass --allow-fallback. See {kept_in}.",
    )

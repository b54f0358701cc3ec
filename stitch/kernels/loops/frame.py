"""The frame: a pointwise step's source with a gap for a scalar device function, which a Coder writes."""

import re
from dataclasses import replace
from typing import cast

from stitch.codegen.formula import Formula
from stitch.ir import ops
from stitch.kernels.loops.loops import Loops
from stitch.kernels.registry import step_source
from stitch.schedule.plan import Plan, Step

_DEFINITION = """\
namespace stitch::op {{
namespace {{

STITCH_DEVICE float f({parameters}) {{
// The Coder's function.
{body}
// The end of the Coder's function.
}}

template <class... Operands>
STITCH_DEVICE auto coded(const Operands&... operands) {{
  return elementwise([](auto... values) {{ return f(values...); }}, operands...);
}}

}}  // namespace
}}  // namespace stitch::op

"""
_BODY = re.compile(r"^// The Coder's function\.\n(.*)\n// The end of the Coder's function\.$", re.S | re.M)


def step_formula(plan: Plan, step: Step) -> Formula | None:
    """The step's arithmetic, or None if that is not one pointwise function."""
    if not isinstance(step.strategy, Loops) or len(step.writes) != 1:
        return None
    return Formula.of(plan.graph, step.nodes, step.writes[0])


def framed(plan: Plan, step: Step, formula: Formula, body: str) -> str:
    """The generator's file for `step`, with its loads, stores and launch, and `body` for its arithmetic."""
    result = formula.operations[-1]
    call = replace(
        result,
        op=ops.Pointwise(cast(ops.PointwiseFunction, "coded")),
        inputs=tuple(node.name for node in formula.operands),
    )
    graph = replace(plan.graph, nodes=tuple(call if x is result else x for x in plan.graph.nodes))
    source = step_source(plan.replace(graph=graph), step)
    parameters = ", ".join(f"float {name}" for name in formula.parameters)
    head, opening, rest = source.partition("\nnamespace {\n")
    return f"{head}\n{_DEFINITION.format(parameters=parameters, body=body)}{opening[1:]}{rest}"


def body_in_frame(source: str) -> str:
    """The Coder's part of a file that `framed` made. Of any other file, nothing."""
    return found[1] if (found := _BODY.search(source)) else ""

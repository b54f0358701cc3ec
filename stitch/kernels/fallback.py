"""A step that hands its op back to PyTorch."""

import json

from stitch.codegen.cpp import indent
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.layout import Strided
from stitch.schedule.operands import heavy_op_of, heavy_operands, heavy_result
from stitch.schedule.plan import Plan, Step


def fallback_source(plan: Plan, step: Step) -> str:
    body, op = Body(plan, step), heavy_op_of(plan, step).op
    assert isinstance(op, ops.Foreign)

    def tensor(view: Strided) -> str:
        shape, strides = (", ".join(map(body.size, sizes)) for sizes in (view.shape, view.strides))
        return f'{{{body.address(view)}, "{plan.graph[view.base].dtype}", {{{shape}}}, {{{strides}}}}},'

    tensors = [tensor(view) for view in (*heavy_operands(plan, step), heavy_result(plan, step))]
    members = [
        f"static constexpr const char* kCode = {json.dumps(op.code)};",
        "// x0, x1, ... and then the result, each with its shape and strides.",
        "std::vector<FallbackTensor> tensors() const {",
        *indent(["return {", *indent(tensors), "};"]),
        "}",
    ]
    return body.source(["fallback.cuh"], members, "FallbackStep<Body>")

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Precision
from stitch.ir.types import DType
from stitch.planning.planner import make_plan
from stitch.target.spec import Target


def gemm_step(m, n, k, itemsize):
    """A plan of one GEMM, and its step."""
    builder, dtype = (
        Builder(precision=Precision(tf32_matmul=True)),
        {2: DType.BFLOAT16, 4: DType.FLOAT32}[itemsize],
    )
    a, b = (builder.add(ops.Input(at), [], (rows, k), dtype, "ab"[at]) for at, rows in enumerate((m, n)))
    plan = make_plan(builder.finish([builder.matmul(a, builder.transpose(b))]), Target())
    return plan, plan.steps[0]

"""The source of a step, by its strategy."""

from stitch.ir import ops
from stitch.kernels.attention.emit import attention_source
from stitch.kernels.configs import (
    DirectConvolution,
    FewRowsMatmul,
    HopperAttention,
    InPyTorch,
    LibraryMatmul,
    Loops,
    PersistentMatmul,
    ResidentRecurrent,
    ShortAttention,
    SlidingConvolution,
    SplitMatmul,
    StreamingMatmul,
    TensorRecurrent,
    WarpAttention,
)
from stitch.kernels.conv.direct import direct_source
from stitch.kernels.fallback import fallback_source
from stitch.kernels.gemm.emit import matmul_source
from stitch.kernels.loops.emit import loops_source
from stitch.kernels.rnn.emit import recurrent_source, sequential_source
from stitch.schedule.plan import Plan, Step


def can_generate(plan: Plan, step: Step) -> bool:
    """The kernel for an op that has no lowering can come only from a Coder."""
    anchor = plan.anchor(step)
    return isinstance(step.strategy, InPyTorch) or not (anchor and isinstance(anchor.op, ops.Foreign))


def step_source(plan: Plan, step: Step) -> str:
    match step.strategy:
        case Loops() if plan.anchor(step):
            return sequential_source(plan, step, step.strategy)
        case ResidentRecurrent() | TensorRecurrent():
            return recurrent_source(plan, step, step.strategy)
        case Loops():
            return loops_source(plan, step, step.strategy)
        case (
            LibraryMatmul()
            | PersistentMatmul()
            | StreamingMatmul()
            | SplitMatmul()
            | SlidingConvolution()
            | FewRowsMatmul()
        ):
            return matmul_source(plan, step, step.strategy)
        case WarpAttention() | HopperAttention() | ShortAttention():
            return attention_source(plan, step, step.strategy)
        case DirectConvolution():
            return direct_source(plan, step, step.strategy)
        case InPyTorch():
            return fallback_source(plan, step)

"""The source of a step, by its strategy."""

from stitch.ir import ops
from stitch.kernels.attention.emit import attention_source
from stitch.kernels.configs import (
    ClusterSplitKGemm,
    CublasLtGemm,
    DirectConvolution,
    InPyTorch,
    Loops,
    PersistentGemm,
    ResidentRecurrent,
    ShortAttention,
    SkinnyGemm,
    SlidingConvolution,
    Sm80FlashAttention,
    Sm90FlashAttention,
    SplitKGemm,
    TensorRecurrent,
)
from stitch.kernels.conv.direct import direct_source
from stitch.kernels.fallback import fallback_source
from stitch.kernels.gemm.emit import matmul_source
from stitch.kernels.loops.emit import loops_source
from stitch.kernels.rnn.emit import recurrent_source, sequential_source
from stitch.schedule.plan import Plan, Step


def can_generate(plan: Plan, step: Step) -> bool:
    """The kernel for an op that has no lowering can come only from a Coder."""
    heavy_op = plan.heavy_op(step)
    return isinstance(step.strategy, InPyTorch) or not (heavy_op and isinstance(heavy_op.op, ops.Foreign))


def step_source(plan: Plan, step: Step) -> str:
    match step.strategy:
        case Loops() if plan.heavy_op(step):
            return sequential_source(plan, step, step.strategy)
        case ResidentRecurrent() | TensorRecurrent():
            return recurrent_source(plan, step, step.strategy)
        case Loops():
            return loops_source(plan, step, step.strategy)
        case (
            CublasLtGemm()
            | PersistentGemm()
            | ClusterSplitKGemm()
            | SplitKGemm()
            | SlidingConvolution()
            | SkinnyGemm()
        ):
            return matmul_source(plan, step, step.strategy)
        case Sm80FlashAttention() | Sm90FlashAttention() | ShortAttention():
            return attention_source(plan, step, step.strategy)
        case DirectConvolution():
            return direct_source(plan, step, step.strategy)
        case InPyTorch():
            return fallback_source(plan, step)

"""The strategies that suit a step, the most promising first."""

from stitch.ir import ops
from stitch.ir.access import is_direct
from stitch.ir.symbolic.expr import Size, product
from stitch.kernels.attention.candidates import attention_options, mask_map_bytes
from stitch.kernels.candidate import KernelCandidate
from stitch.kernels.configs import (
    ClusterSplitKGemm,
    CublasLtGemm,
    InPyTorch,
    Loops,
    Sm80FlashAttention,
    Sm90FlashAttention,
    SplitKGemm,
    Strategy,
    TensorRecurrent,
)
from stitch.kernels.conv.candidates import convolution_options
from stitch.kernels.gemm.candidates import matmul_options, normed_rows_bytes, partials_bytes
from stitch.kernels.gemm.library_epilogue import match_library_epilogue
from stitch.kernels.loops.candidates import loop_options, sequential_options
from stitch.kernels.rnn.candidates import recurrent_options, spilled_state_bytes, wavefront_bytes
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import Plan, Step

LIBRARY_WORKSPACE = 32 * 2**20


def candidates(plan: Plan, step: Step) -> list[KernelCandidate]:
    heavy_op = plan.heavy_op(step)
    if heavy_op is None:
        found = loop_options(plan, step)
    elif isinstance(heavy_op.op, ops.Matmul):
        found = matmul_options(plan, step)
    elif isinstance(heavy_op.op, ops.Convolution):
        found = convolution_options(plan, step)
    elif isinstance(heavy_op.op, ops.Attention):
        found = attention_options(plan, step)
    elif isinstance(heavy_op.op, ops.Recurrent):
        found = recurrent_options(plan, step)
    elif isinstance(heavy_op.op, ops.Foreign):
        found = [KernelCandidate(InPyTorch(), "latency", "the code generator has no kernel for it")]
    else:
        found = sequential_options(plan, step)
    first: dict[Strategy, KernelCandidate] = {}
    for option in found:
        first.setdefault(option.strategy, option)
    return list(first.values())


def alternatives(plan: Plan, step: Step) -> list[KernelCandidate]:
    return [option for option in candidates(plan, step) if option.strategy != step.strategy]


def safest(plan: Plan, step: Step) -> Strategy:
    heavy_op = plan.heavy_op(step)
    if heavy_op and isinstance(heavy_op.op, ops.Matmul):
        return CublasLtGemm()
    if heavy_op and is_direct(heavy_op):
        return convolution_options(plan, step)[-1].strategy
    if heavy_op and isinstance(heavy_op.op, ops.Convolution):
        assert step.domain is not None
        return ClusterSplitKGemm(tile_m=64, tile_n=max(64, step.domain.window), stages=4)
    if heavy_op and isinstance(heavy_op.op, ops.Foreign):
        return InPyTorch()
    return Sm80FlashAttention() if heavy_op and isinstance(heavy_op.op, ops.Attention) else Loops()


def workspace_bytes(plan: Plan, step: Step) -> Size:
    return normed_rows_bytes(plan, step) + _strategy_bytes(plan, step)


def _strategy_bytes(plan: Plan, step: Step) -> Size:
    match step.strategy:
        case CublasLtGemm():
            is_native = match_library_epilogue(plan, step) is not None
            return LIBRARY_WORKSPACE + (0 if is_native else heavy_op_of(plan, step).type.nbytes)
        case SplitKGemm():
            return partials_bytes(plan, step, step.strategy)
        case Sm80FlashAttention(kv_splits=splits, clustered=False) if splits > 1:
            *rows, width = heavy_op_of(plan, step).shape
            return splits * product(rows) * (width + 2) * 4
        case Sm90FlashAttention(maps_mask=True):
            return mask_map_bytes(plan, step, step.strategy)
        case TensorRecurrent():
            return wavefront_bytes(plan, step)
        case Loops() if (heavy_op := plan.heavy_op(step)) and isinstance(heavy_op.op, ops.Recurrent):
            return spilled_state_bytes(plan, step)
    return 0

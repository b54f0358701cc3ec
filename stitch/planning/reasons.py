"""A step's `reason`: what it does, and in how many kernels, under its strategy."""

from stitch.ir import ops
from stitch.ir.access import is_normed, is_product
from stitch.kernels.configs import CublasLtGemm, Sm80FlashAttention, SplitKGemm
from stitch.kernels.gemm.library_epilogue import match_library_epilogue
from stitch.schedule.plan import Plan, Step


def reason_for(plan: Plan, step: Step) -> str:
    heavy_op = plan.heavy_op(step)
    work = (node.op for name in step.nodes if (node := plan.graph[name]) is not heavy_op)
    shown = (op for op in work if not isinstance(op, ops.View | ops.Full | ops.Iota | ops.Cast))
    fused = ", ".join(dict.fromkeys(getattr(op, "function", op.kind) for op in shown))
    if heavy_op is None:
        if not fused:
            return "a copy into the layout needed"
        return f"{fused} in one kernel, so that nothing between them is stored"
    if is_product(heavy_op):
        kind = "RMS norm and matmul" if is_normed(heavy_op) else heavy_op.op.kind
        return f"{kind}, with {fused} done {_place_of_epilogue(plan, step)}" if fused else kind
    if isinstance(heavy_op.op, ops.Attention):
        strategy = step.strategy
        is_merged = (
            isinstance(strategy, Sm80FlashAttention) and strategy.kv_splits > 1 and not strategy.clustered
        )
        merge = "; a second kernel merges the splits" if is_merged else ""
        if not heavy_op.op.softmax:
            return f"two matmuls in one kernel, so that what lies between them stays on chip{merge}"
        return f"attention in one kernel, so that the scores stay on chip{merge}"
    if isinstance(heavy_op.op, ops.Foreign):
        return f"{heavy_op.op.function}, which the code generator has no kernel for"
    return f"{heavy_op.op.kind} in one launch"


def _place_of_epilogue(plan: Plan, step: Step) -> str:
    if isinstance(step.strategy, SplitKGemm):
        return "by a second kernel, which adds up the partial products"
    if isinstance(step.strategy, CublasLtGemm) and match_library_epilogue(plan, step) is None:
        return "by a second kernel, which reads the product from memory"
    return "while the product is on chip"

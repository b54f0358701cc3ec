"""A step's `reason`: what it does, and in how many kernels, under its strategy."""

from stitch.ir import ops
from stitch.ir.access import is_normed, is_product
from stitch.kernels.configs import LibraryMatmul, SplitMatmul, WarpAttention
from stitch.kernels.gemm.library_epilogue import match_library_epilogue
from stitch.schedule.plan import Plan, Step


def reason_for(plan: Plan, step: Step) -> str:
    anchor = plan.anchor(step)
    work = (node.op for name in step.nodes if (node := plan.graph[name]) is not anchor)
    shown = (op for op in work if not isinstance(op, ops.View | ops.Full | ops.Iota | ops.Cast))
    fused = ", ".join(dict.fromkeys(getattr(op, "function", op.kind) for op in shown))
    if anchor is None:
        if not fused:
            return "a copy into the layout needed"
        return f"{fused} in one kernel, so that nothing between them is stored"
    if is_product(anchor):
        kind = "RMS norm and matmul" if is_normed(anchor) else anchor.op.kind
        return f"{kind}, with {fused} done {_place_of_epilogue(plan, step)}" if fused else kind
    if isinstance(anchor.op, ops.Attention):
        strategy = step.strategy
        is_merged = isinstance(strategy, WarpAttention) and strategy.splits > 1 and not strategy.clustered
        merge = "; a second kernel merges the splits" if is_merged else ""
        if not anchor.op.softmax:
            return f"two matmuls in one kernel, so that what lies between them stays on chip{merge}"
        return f"attention in one kernel, so that the scores stay on chip{merge}"
    if isinstance(anchor.op, ops.Foreign):
        return f"{anchor.op.function}, which the code generator has no kernel for"
    return f"{anchor.op.kind} in one launch"


def _place_of_epilogue(plan: Plan, step: Step) -> str:
    if isinstance(step.strategy, SplitMatmul):
        return "by a second kernel, which adds up the partial products"
    if isinstance(step.strategy, LibraryMatmul) and match_library_epilogue(plan, step) is None:
        return "by a second kernel, which reads the product from memory"
    return "while the product is on chip"

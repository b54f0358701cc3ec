"""What the GEMMs of a mixture of experts share, as in `gemm/routing.cuh`."""

from stitch.codegen.cpp import boolean, storage_type
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.symbolic.expr import Size
from stitch.kernels.problem import KernelProblem


def routing_bytes(problem: KernelProblem, least_tile_m: int) -> Size:
    """The count of tiles, the tiles and the order of the rows."""
    m = problem.node.shape[0]
    return 16 * (1 + m // least_tile_m + problem.operands[1].shape[0]) + 4 * m


def top_of(problem: KernelProblem) -> int:
    """The length of the runs in which the groups lie."""
    shape = problem.operands[2].shape
    return problem.at_example(shape)[1] if len(shape) == 2 else 1


def routed_members(problem: KernelProblem, body: Body, weights: str = "") -> list[str]:
    """The members that give the `RoutedMatmul`. `weights` initialises its `b`, if that is not packed."""
    op, (a, b, groups) = problem.node.op, problem.operands
    assert isinstance(op, ops.RoutedMatmul)
    m, n, k = map(body.size, (*problem.node.shape, a.shape[1]))
    return [
        f"using Element = {storage_type(a.dtype)};",
        f"using Group = {storage_type(groups.dtype)};",
        f"static constexpr int kGroups = {b.shape[0]}, kRepeat = {op.repeat}, kTop = {top_of(problem)};",
        "RoutedMatmul<Element, Group> matmul(int32_t* flag = nullptr) const {",
        f"  return {{.a = {body.address(a.layout)}, .a_pitch = {body.size(a.layout.strides[0])},{weights}",
        f"          .groups = {body.address(groups.layout)},",
        f"          .group_stride = {body.size(groups.layout.strides[0])}, .fault = flag,",
        f"          .m = {m}, .n = {n}, .k = {k}, .interleaves = {boolean(op.interleaves)}}};",
        "}",
    ]

"""Decides whether a GEMM's epilogue also reduces runs of neighbouring columns, across the lanes of a warp.

    q = rms_norm(y[:, :4096].view(-1, 32, 128))     a norm over each head, of any number of rows
    s = y.view(-1, 12, 64).sum(-1)                  the partial sums of a deferred norm

A tile must then hold whole runs, so this is only for a GEMM that has enough such tiles, or a short K.
"""

import math
from collections.abc import Callable, Sequence

from stitch.ir import ops
from stitch.ir.access import COL, ROW, is_quantized, work_shape
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Layouts
from stitch.ir.symbolic.expr import divides, dot, evaluate, evaluate_shape
from stitch.schedule.fusion.epilogue import find_epilogue
from stitch.schedule.fusion.inlined_statistics import is_partial_sum, reduces_a_run
from stitch.schedule.plan import GemmEpilogue
from stitch.target.shared_memory import WGMMA_ROWS
from stitch.target.spec import Target

_VECTOR = 8
# The blocks of a cluster that may divide a tile's K.
_MOST_SPLITS = 8
# One block reads so many weights in about the time of the launch that is saved.
_FEW_WEIGHTS = 2**17


def find_reducing_epilogue(
    graph: Graph,
    layouts: Layouts,
    target: Target,
    members: Sequence[Node],
    results: Sequence[Node],
    in_memory: Callable[[Node], bool],
) -> GemmEpilogue | None:
    """The epilogue of the GEMM that leads `members`, some of which are reductions."""
    gemm, reductions = members[0], [member for member in members if isinstance(member.op, ops.Reduce)]
    if not isinstance(gemm.op, ops.MatmulLike) or len(gemm.shape) != 2:
        return None
    if not gemm.dtype.is_half or is_quantized(gemm) or not target.has("wgmma"):
        return None
    if not all(reduces_a_run(graph, x) and _has_tiles(graph, target, gemm, x) for x in reductions):
        return None
    # Those that are not stored must also lie on the grid.
    whole = find_epilogue(graph, gemm, list(dict.fromkeys([*results, *reductions])), in_memory)
    if whole is None or not all(divides(_VECTOR, x) for span in whole.column_ranges.values() for x in span):
        return None
    if not all(_is_row_major(graph, layouts, whole, x) for x in results):
        return None
    names = [result.name for result in results]
    stored = {field: {x: getattr(whole, field)[x] for x in names} for field in ("indices", "column_ranges")}
    return whole.model_copy(update=stored)


def reduced_in_vain(graph: Graph, members: Sequence[Node], writes: Sequence[str]) -> list[str]:
    """The reductions of a GEMM's step, if it stores one: the step that reads that could compute it for free.

    A deferred norm's partial sums are meant to be stored.
    """
    reductions = [x.name for x in members if isinstance(x.op, ops.Reduce) and not is_partial_sum(graph, x)]
    return reductions if isinstance(members[0].op, ops.MatmulLike) and set(reductions) & set(writes) else []


def _has_tiles(graph: Graph, target: Target, gemm: Node, reduction: Node) -> bool:
    """Whether a row has several runs of `reduction`, and tiles that wide can keep the GPU busy."""
    shapes = (*gemm.shape, graph[gemm.inputs[0]].shape[1], work_shape(graph, reduction)[-1])
    m, n, k, run = evaluate_shape(shapes, graph.example_sizes)
    tiles = math.ceil(m / WGMMA_ROWS) * (n // run)
    has_several = run < n or is_partial_sum(graph, reduction)
    return has_several and (tiles * _MOST_SPLITS >= target.sm_count or run * k <= _FEW_WEIGHTS)


def _is_row_major(graph: Graph, layouts: Layouts, epilogue: GemmEpilogue, result: Node) -> bool:
    """Whether neighbouring lanes take neighbouring columns, and not rows."""
    if isinstance(result.op, ops.Reduce | ops.Scatter):
        return True
    address = dot(epilogue.indices[result.name], layouts.strides(result))
    first, second = (evaluate(address, {**graph.example_sizes, ROW: 0, COL: col}) for col in (0, 1))
    return second - first == 1

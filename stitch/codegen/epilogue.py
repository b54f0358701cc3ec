"""The generated epilogue of a GEMM or a convolution."""

from collections.abc import Sequence

from stitch.codegen.cpp import indent, widest_vector
from stitch.codegen.expression import LANE
from stitch.codegen.section import Section
from stitch.codegen.step_struct import Body
from stitch.codegen.warp_section import WarpMembers, WarpSection, works_in_warps
from stitch.ir import ops
from stitch.ir.access import COL, ROW, reach, strided_operands
from stitch.ir.symbolic.expr import Size, names_in, var
from stitch.schedule.access_patterns import columns_between_rows
from stitch.schedule.fusion.inlined_statistics import is_partial_sum
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import Epilogue


def generated_epilogue(body: Body, tile_strides: Sequence[Size] = (), *, held: int = 0) -> list[str]:
    """The members that `gemm/epilogue.cuh` asks of a body: a section for each result, and their visitor.

    A section takes a row and a vector of columns, and works in two halves. For `relu(x @ w + bias)`, it loads
    `bias` at once, and returns a lambda that takes the accumulators, adds, applies `relu` and stores. So a
    kernel can issue an epilogue's loads before its main loop has ended.

    An epilogue that pools needs `tile_strides`: those of the output tile, by image and spatial dimension.
    Where a thread has `held` columns in registers, the lambda takes one vector of those, and not a whole row.
    """
    epilogue, gemm = body.step.epilogue, heavy_op_of(body.plan, body.step)
    edges = [epilogue.cols, *(edge for span in epilogue.column_ranges.values() for edge in span)]
    if isinstance(gemm.op, ops.DirectConv | ops.ImplicitGemmConv) and gemm.op.groups > 1:
        edges.append(gemm.shape[1] // gemm.op.groups)
    width = widest_vector(edges, held or 16 // min(gemm.dtype.itemsize, 4))
    between = columns_between_rows(body.plan, body.step)
    width = min([width, *(columns for columns in between.values() if columns > 1)])
    while epilogue.cropped and not _lanes_are_cropped_alike(body, width):
        width //= 2
    names = {ROW: body.namer.fresh("row"), COL: body.namer.fresh("chunk")}
    # With a thread for each row, or with columns in registers, no lanes can work together.
    is_in_warps = not (between or held) and works_in_warps(body.plan, body.step)
    warps = WarpMembers(body, names[ROW]) if is_in_warps else None
    visits, sections = [], []
    for results in _sections(epilogue, share_work=is_in_warps):
        name, (start, end) = results[0], epilogue.column_ranges[results[0]]
        method = body.namer.fresh(f"write_{name}")
        first = f" - {body.size(start // width)}" if start != 0 else ""
        span = f"{body.size(start // width)}, {body.size(end // width)}"
        section = f"[this](Index row, Index chunk) {{ return {method}(row, chunk{first}); }}"
        order = f", DownColumns<{max(1, between[name] // width)}>()" if name in between else ""
        visits.append(f"visit({span}, {section}{order});")
        bounds = body.graph.bounds.with_indices({ROW: epilogue.rows, COL: (end - start) // width})
        if warps:
            values: Section = WarpSection(body, width, bounds, names, warps, (start, end))
        else:
            values = Section(body, width, bounds, names, tile_strides, is_held=held > 0)
        widened: dict[str, Size] = {COL: var(COL) * width + var(LANE)}
        places = {
            body.graph[x]: tuple(values.bounds.simplify(size, widened) for size in epilogue.indices[x])
            for x in results
        }
        sections += [
            f"STITCH_DEVICE auto {method}(Index {names[ROW]}, Index {names[COL]}) const {{",
            *indent(values.statements(places)),
            "}",
            "",
        ]
    return [
        *(warps.members() if warps else []),
        *sections,
        *([] if held else _prefetched(body)),
        f"static constexpr int kVector = {width}, kRatio = {epilogue.column_ratio};",
        "template <class Visit>",
        "STITCH_DEVICE void sections(Visit visit) const {",
        *indent(visits),
        "}",
    ]


def _prefetched(body: Body) -> list[str]:
    """The members that `gemm/epilogue_prefetch.cuh` looks for."""
    graph, plan, epilogue = body.graph, body.plan, body.step.epilogue
    operands = reach(
        graph,
        [x.name for x in strided_operands(graph, heavy_op_of(plan, body.step))],
        body.step.reads.__contains__,
    )[1]
    found: dict[str, list[str]] = {"vectors": [], "partial_sums": []}
    for node in (graph[name] for name in body.step.reads if name not in operands):
        length = node.type.numel
        if plan.is_weight(node.name) and isinstance(length, int) and length > 1 and length in node.shape:
            found["vectors"].append(f"visit({body.pointers[node.name]}, {length});")
        elif is_partial_sum(graph, node) and node.shape[0] == epilogue.rows:
            found["partial_sums"].append(f"visit({body.pointers[node.name]}, {node.shape[1]});")
    return [
        line
        for name, visits in found.items()
        if visits
        for line in (
            "template <class Visit>",
            f"STITCH_DEVICE void {name}(Visit visit) const {{",
            *indent(visits),
            "}",
        )
    ]


def _sections(epilogue: Epilogue, *, share_work: bool) -> list[list[str]]:
    """The results of each section: one, or where they `share_work` all that have the same columns."""
    found: dict[object, list[str]] = {}
    for name, columns in epilogue.column_ranges.items():
        found.setdefault(columns if share_work else name, []).append(name)
    return list(found.values())


def _lanes_are_cropped_alike(body: Body, width: int) -> bool:
    """Whether every vector of `width` lies wholly inside each result or wholly outside."""
    epilogue = body.step.epilogue
    bounds = body.graph.bounds.with_indices({ROW: epilogue.rows, COL: epilogue.cols // width, LANE: width})
    for name, place in epilogue.indices.items():
        for size, extent in zip(place, body.graph[name].shape, strict=True):
            at = bounds.simplify(size, {COL: var(COL) * width + var(LANE)})
            if LANE in names_in(at) and not bounds.within(at, extent):
                return False
    return True

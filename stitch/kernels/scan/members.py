"""The generated input and epilogue of a scan, a vector of a line at a time."""

from stitch.codegen.cpp import compute_type, indent, widest_vector
from stitch.codegen.expression import LANE, Value, Values
from stitch.codegen.step_struct import Body
from stitch.ir.access import COL, ROW, trace
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, dot, evaluate, names_in, var
from stitch.ir.symbolic.index import Index
from stitch.kernels.conv.input import input_function
from stitch.kernels.problem import KernelProblem
from stitch.schedule.fusion.loop_nest import grid_bounds
from stitch.schedule.fusion.scan_epilogue import scan_grid
from stitch.schedule.plan import LoopNest

# As in scan.cuh.
_ITEMS = 4
SCAN_MEMBER_NAMES = ("groups", "lines", "length", "input", "output", "scanned")


def scan_members(problem: KernelProblem, body: Body, count_name: str) -> list[str]:
    """What `scan.cuh` asks of a body, with the number of lines as `count_name`."""
    grid, scan, graph = _grid(problem), problem.node, problem.graph
    width = widest_vector([grid.cols], _ITEMS)
    extents: dict[str, Size] = {ROW: grid.rows, "_chunk": grid.cols // width}
    names = {variable: body.namer.fresh(variable.lstrip("_")) for variable in extents}
    values = Values(body, width, graph.bounds.with_indices(extents), names)

    def place(node: Node) -> Index:
        along: dict[str, Size] = {COL: var("_chunk") * width + var(LANE)}
        return tuple(values.bounds.simplify(size, along) for size in grid.indices[node.name])

    values.totals[scan.name] = Value("scanned", True) if width > 1 else Value("scanned[0]")
    results = {graph[name]: values.value(graph[name], place(graph[name])) for name in problem.step.writes}
    for result, value in results.items():
        values.write(result, place(result), value)
    return [
        f"static constexpr int kVector = {width};",
        f"STITCH_INLINE int64_t {count_name}() const {{ return {body.size(grid.rows)}; }}",
        f"STITCH_INLINE int64_t length() const {{ return {body.size(grid.cols)}; }}",
        "",
        *input_function(body, graph[scan.inputs[0]], width, extents, place(scan)),
        f"STITCH_DEVICE void output(Index {names[ROW]}, Index {names['_chunk']}, "
        f"const Vec<{compute_type(scan.dtype)}, kVector>& scanned) const {{",
        *indent(values.scope.lines),
        "}",
    ]


def reads_along_lines(problem: KernelProblem) -> bool:
    """Whether the scan finds the elements of a line side by side in its largest buffer."""
    grid, scan, graph, sizes = _grid(problem), problem.node, problem.graph, problem.graph.example_sizes
    bounds = grid_bounds(graph, grid.rows, grid.cols)
    reads = trace(graph, scan, grid.indices[scan.name], bounds, lambda x: x.name in problem.step.reads)
    if not reads:
        return True
    node, index = max(reads, key=lambda read: evaluate(read[0].type.nbytes, sizes))
    address = dot(index, problem.plan.buffers[node.name].strides)
    origin = dict.fromkeys(names_in(address), 0) | sizes
    return abs(evaluate(address, {**origin, COL: 2}) - evaluate(address, {**origin, COL: 1})) <= 1


def _grid(problem: KernelProblem) -> LoopNest:
    return problem.step.loop_nest if problem.step.domain else scan_grid(problem.graph, problem.node)

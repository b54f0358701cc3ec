"""Pointwise work that reads in one order and writes in another, through a tile in shared memory."""

import math
from typing import NamedTuple

from stitch.codegen.cpp import compute_type, indent, widest_vector
from stitch.codegen.expression import LANE, Value, Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import COL, ROW
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import Size, divides, var
from stitch.ir.symbolic.index import Index
from stitch.kernels.conv.input import input_function
from stitch.kernels.kernel import Kernel, KernelCandidate, Priority, register
from stitch.kernels.loops.problem import LoopNestProblem
from stitch.schedule.access_patterns import transposition

_TILE_ELEMENTS, _MIN_RUN, _MAX_VECTOR = 4096, 16, 8
# A run that is written this long may start anywhere in a sector, so a tile takes much of it.
_LONG_RUN, _SHORT_SIDE, _LINE_BYTES = 256, 64, 128
# Within L2 it only tied with a plain loop nest on an H100.
_BYTES_TO_LEAD = 32 * 2**20


class _Matrix(NamedTuple):
    """The nest as a matrix whose columns are read and whose rows are written, in runs of so many elements.

    `steps` say how far a row and a column move the nest's own row.
    """

    shape: tuple[Size, Size]
    steps: tuple[Size, Size]
    runs: tuple[int, int]


@register
class Transpose(Kernel[LoopNestProblem]):
    """A block computes a `tile` in the order in which it reads, and then writes it in the other."""

    name: str = "transpose"
    tile: tuple[int, int]

    problem_type = LoopNestProblem
    header = "loops/transpose.cuh"
    member_names = ("height", "width", "input", "output", "values")

    @classmethod
    def supports(cls, problem: LoopNestProblem) -> bool:
        return super().supports(problem) and _matrix_of(problem) is not None

    @classmethod
    def candidates(cls, problem: LoopNestProblem) -> list[KernelCandidate]:
        matrix = _matrix_of(problem)
        assert matrix
        if min(matrix.runs) < _MIN_RUN:
            return []
        priority = Priority.FIRST if problem.step.bytes >= _BYTES_TO_LEAD else Priority.EARLY
        tile = _tile(*matrix.runs, problem.narrowest)
        return [KernelCandidate(cls(tile=tile), "memory", "reads and writes whole lines", priority)]

    def reason(self, problem: LoopNestProblem) -> str:
        return f"{problem.fused or 'a copy'} in one kernel, which transposes in shared memory"

    def emit(self, problem: LoopNestProblem, body: Body) -> str:
        matrix, result = _matrix_of(problem), problem.graph[problem.step.writes[0]]
        assert matrix
        (height, width), (down, along) = matrix.shape, matrix.steps
        reading, writing = (
            widest_vector([extent, run], min(_MAX_VECTOR, ALIGNMENT // itemsize))
            for extent, run, itemsize in zip(
                matrix.shape, matrix.runs, (problem.narrowest, result.dtype.itemsize), strict=True
            )
        )

        def index_at(row: Size, col: Size, extents: dict[str, Size], lanes: int) -> Index:
            bounds = body.graph.bounds.with_indices(extents | {LANE: lanes})
            place = {ROW: row * down + col * along, COL: 0}
            return tuple(bounds.simplify(size, place) for size in problem.domain.indices[result.name])

        read: dict[str, Size] = {"_chunk": height // reading, "_at": width}
        written: dict[str, Size] = {"_line": height, "_chunk": width // writing}
        names = {variable: body.namer.fresh(variable.lstrip("_")) for variable in written}
        values = Values(body, writing, body.graph.bounds.with_indices(written), names)
        place = index_at(var("_line"), var("_chunk") * writing + var(LANE), written, writing)
        values.write(result, place, Value("values", True) if writing > 1 else Value("values[0]"))
        source = index_at(var("_chunk") * reading + var(LANE), var("_at"), read, reading)
        members = [
            f"using Value = {compute_type(result.dtype)};",
            f"static constexpr int kReadWidth = {reading}, kWriteWidth = {writing};",
            f"STITCH_INLINE Index height() const {{ return {body.size(height)}; }}",
            f"STITCH_INLINE Index width() const {{ return {body.size(width)}; }}",
            "",
            *input_function(body, result, reading, read, source),
            f"STITCH_DEVICE void output(Index {names['_line']}, Index {names['_chunk']}, "
            "const Vec<Value, kWriteWidth>& values) const {",
            *indent(values.scope.lines),
            "}",
        ]
        return body.source([self.header], members, f"TransposeStep<Body, {self.tile[0]}, {self.tile[1]}>")


def _matrix_of(problem: LoopNestProblem) -> _Matrix | None:
    """There is one for a pointwise nest that transposes its one result."""
    nest, (result, *others) = problem.domain, (problem.graph[name] for name in problem.step.writes)
    is_pointwise = not any(isinstance(problem.graph[x].op, ops.Reduce | ops.Scatter) for x in nest.indices)
    if others or not is_pointwise or result.dtype.itemsize > 4:
        return None
    found = transposition(problem.plan, problem.step)
    if found is None or not divides(found.pitch, nest.rows):
        return None
    lines, (pitch,) = nest.rows // found.pitch, problem.at_example((found.pitch,))
    if found.in_reading:
        return _Matrix((lines, found.pitch), (found.pitch, 1), (found.run, pitch))
    return _Matrix((found.pitch, lines), (1, found.pitch), (pitch, found.run))


def _tile(read: int, written: int, itemsize: int) -> tuple[int, int]:
    """One side is an even share of its runs, and the other takes the rest of the tile."""
    is_wide = written >= _LONG_RUN
    run, most = (read, _LINE_BYTES // itemsize) if is_wide else (written, _SHORT_SIDE)
    share = math.ceil(run / math.ceil(run / most) / _MAX_VECTOR) * _MAX_VECTOR
    rest = 1 << (_TILE_ELEMENTS // share).bit_length() - 1
    return (share, rest) if is_wide else (rest, share)

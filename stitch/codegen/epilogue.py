"""The generated epilogue of a GEMM or a convolution."""

from collections.abc import Sequence
from contextlib import ExitStack

from stitch.codegen.cpp import indent, widest_vector
from stitch.codegen.expression import LANE, Scope, Value, Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import COL, ROW, columns_last
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, dot, names_in, var
from stitch.ir.symbolic.index import Index
from stitch.schedule.access_patterns import columns_between_rows
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import PooledEpilogue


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
    visits, sections = [], []
    for name, (start, end) in epilogue.column_ranges.items():
        method = body.namer.fresh(f"write_{name}")
        first = f" - {body.size(start // width)}" if start != 0 else ""
        span = f"{body.size(start // width)}, {body.size(end // width)}"
        section = f"[this](Index row, Index chunk) {{ return {method}(row, chunk{first}); }}"
        order = f", DownColumns<{max(1, between[name] // width)}>()" if name in between else ""
        visits.append(f"visit({span}, {section}{order});")
        bounds = body.graph.bounds.with_indices({ROW: epilogue.rows, COL: (end - start) // width})
        values = _EpilogueValues(body, width, bounds, names, gemm, tile_strides, is_held=held > 0)
        widened: dict[str, Size] = {COL: var(COL) * width + var(LANE)}
        lines = values.section(
            body.graph[name], tuple(values.bounds.simplify(s, widened) for s in epilogue.indices[name])
        )
        sections += [
            f"STITCH_DEVICE auto {method}(Index {names[ROW]}, Index {names[COL]}) const {{",
            *indent(lines),
            "}",
            "",
        ]
    return [
        *sections,
        f"static constexpr int kVector = {width}, kRatio = {epilogue.column_ratio};",
        "template <class Visit>",
        "STITCH_DEVICE void sections(Visit visit) const {",
        *indent(visits),
        "}",
    ]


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


class _EpilogueValues(Values):
    """The emitter of one section. What needs no accumulator goes ahead of the lambda that gets them."""

    def __init__(
        self,
        body: Body,
        width: int,
        bounds: Bounds,
        variables: dict[str, str],
        gemm: Node,
        tile_strides: Sequence[Size],
        *,
        is_held: bool,
    ) -> None:
        super().__init__(body, width, bounds, variables)
        self._gemm, self._tile_strides, self._is_held = gemm, tile_strides, is_held
        self._window_start: list[Size] = []
        self._is_cropped = body.step.epilogue.cropped
        self._early = self.scope
        self._late: Scope | None = None
        self._needs_accumulator = {gemm.name}
        for name in body.step.nodes:
            if self._needs_accumulator.intersection(self.graph[name].inputs):
                self._needs_accumulator.add(name)

    def section(self, result: Node, place: Index) -> list[str]:
        """The statements that write `result` at `place`."""
        tests, place = [], self._with_pooled_variables(result, place)
        if self._is_cropped:
            tests = self.range_tests(result, place)
            place = self.clamped(result, place)
        with self.block("return [=, this](const auto* product) {", "};"):
            self._late = self.scope
            if tests:
                self.emit(f"if (!({' && '.join(map(str, tests))})) return;")
            self.write(result, place)
        return self.scope.lines

    def _with_pooled_variables(self, result: Node, place: Index) -> Index:
        """Each pooled dimension gets a variable, which then cancels from places within its window."""
        if not isinstance(epilogue := self.body.step.epilogue, PooledEpilogue):
            return place
        for dim, (_, stride, padding) in epilogue.pooling:
            if dim is not None:
                place = replaced(
                    place, dim, self.index_variable("at", self.size(place[dim]), result.shape[dim])
                )
            self._window_start.append((0 if dim is None else place[dim] * stride) - padding)
        return place

    def value(self, node: Node, index: Index) -> Value:
        if self.scope is not self._late or node.name in self._needs_accumulator:
            return super().value(node, index)
        late, self.scope = self.scope, self._early
        found = super().value(node, index)
        self.scope = late
        return found

    def compute(self, node: Node, index: Index) -> Value:
        if node is not self._gemm:
            return super().compute(node, index)
        product = self.load(node, "product", self._offset_in_tile(index))
        return self._without_gaps(product, index) if self.body.has_gaps else product

    def _offset_in_tile(self, index: Index) -> Size:
        """Where the accumulator at `index` lies, from the pointer that the lambda gets."""
        if self._is_held:
            return self.bounds.simplify(var(LANE))
        *at, column = columns_last(self._gemm, index)
        if self._window_start:
            inside = [position - start for position, start in zip(at, self._window_start, strict=True)]
            return self.bounds.simplify(dot(inside, self._tile_strides) + column)
        return self.bounds.simplify(var(COL) * self.width + var(LANE)) if self._is_cropped else column

    def _without_gaps(self, product: Value, index: Index) -> Value:
        """A convolution's output, summed again tap by tap if it is a NaN.

        A phase of a transposed convolution may lack a tap. The zero in its place would turn an infinite
        input into a NaN that the model does not have.
        """
        node, op = self._gemm, self._gemm.op
        assert isinstance(op, ops.ConvolutionLike)
        (x, weight), (image, out, *at) = self.graph.operands(node), index
        name, total = self.body.namer.fresh(node.name), self.body.namer.fresh("sum")
        lane = "int" if self.scope.by_lane else "[[maybe_unused]] int element"
        opening = f"const auto {name} = without_gaps({product.code}, [&]({lane}) {{"
        with self.block(opening, "});", by_lane=True):
            self.emit(f"float {total} = 0.0f;")
            with ExitStack() as loops:
                taps = [loops.enter_context(self.loop("tap", n, unrolled=False)) for n in weight.shape[2:]]
                channel = loops.enter_context(self.loop("channel", weight.shape[1], unrolled=False))
                slides = zip(at, taps, op.stride, op.dilation, op.padding, strict=True)
                under = [place * stride + tap * gap - padding for place, tap, stride, gap, padding in slides]
                first = out // (node.shape[1] // op.groups) * weight.shape[1]
                source = tuple(map(self.bounds.simplify, (image, first + channel, *under)))
                factor = self.value(weight, (out, channel, *taps)).code
                tests = [f"!is_gap({factor})", *map(str, self.range_tests(x, source))]
                with self.block(f"if ({' && '.join(tests)}) {{"):
                    self.emit(f"{total} += {factor} * {self.value(x, source).code};")
                    self.emit(f"if ({total} != {total}) return {total};")
            self.emit(f"return {total};")
        return Value(name, product.is_vector)

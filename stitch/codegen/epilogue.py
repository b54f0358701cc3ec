"""The generated epilogue of a matmul or a convolution."""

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


def generated_epilogue(body: Body, tile_strides: Sequence[Size] = ()) -> list[str]:
    """One that pools needs the `tile_strides` of the product, along the images and each spatial dimension."""
    domain, matmul = body.step.epilogue, heavy_op_of(body.plan, body.step)
    edges = [domain.cols, *(edge for span in domain.column_ranges.values() for edge in span)]
    if isinstance(matmul.op, ops.ConvolutionLike) and matmul.op.groups > 1:
        edges.append(matmul.shape[1] // matmul.op.groups)
    width = widest_vector(edges, 16 // min(matmul.dtype.itemsize, 4))
    between = columns_between_rows(body.plan, body.step)
    width = min([width, *(columns for columns in between.values() if columns > 1)])
    while domain.cropped and not _lanes_are_cropped_alike(body, width):
        width //= 2
    names = {ROW: body.namer.fresh("row"), COL: body.namer.fresh("chunk")}
    visits, sections = [], []
    for name, (start, end) in domain.column_ranges.items():
        method = body.namer.fresh(f"write_{name}")
        first = f" - {body.size(start // width)}" if start != 0 else ""
        span = f"{body.size(start // width)}, {body.size(end // width)}"
        section = f"[this](Index row, Index chunk) {{ return {method}(row, chunk{first}); }}"
        order = f", DownColumns<{max(1, between[name] // width)}>()" if name in between else ""
        visits.append(f"visit({span}, {section}{order});")
        bounds = body.graph.bounds.with_indices({ROW: domain.rows, COL: (end - start) // width})
        values = _EpilogueValues(body, width, bounds, names, matmul, tile_strides)
        widened: dict[str, Size] = {COL: var(COL) * width + var(LANE)}
        lines = values.section(
            body.graph[name], tuple(values.bounds.simplify(s, widened) for s in domain.indices[name])
        )
        sections += [
            f"STITCH_DEVICE auto {method}(Index {names[ROW]}, Index {names[COL]}) const {{",
            *indent(lines),
            "}",
            "",
        ]
    return [
        *sections,
        f"static constexpr int kVector = {width}, kRatio = {domain.column_ratio};",
        "template <class Visit>",
        "STITCH_DEVICE void sections(Visit visit) const {",
        *indent(visits),
        "}",
    ]


def _lanes_are_cropped_alike(body: Body, width: int) -> bool:
    domain = body.step.epilogue
    bounds = body.graph.bounds.with_indices({ROW: domain.rows, COL: domain.cols // width, LANE: width})
    for name, place in domain.indices.items():
        for size, extent in zip(place, body.graph[name].shape, strict=True):
            at = bounds.simplify(size, {COL: var(COL) * width + var(LANE)})
            if LANE in names_in(at) and not bounds.within(at, extent):
                return False
    return True


class _EpilogueValues(Values):
    """Computes whatever does not need the product ahead of the function that is handed the product."""

    def __init__(
        self,
        body: Body,
        width: int,
        bounds: Bounds,
        variables: dict[str, str],
        matmul: Node,
        tile_strides: Sequence[Size],
    ) -> None:
        super().__init__(body, width, bounds, variables)
        self._matmul, self._tile_strides = matmul, tile_strides
        self._window_start: list[Size] = []
        self._is_cropped = body.step.epilogue.cropped
        self._early = self.scope
        self._late: Scope | None = None
        self._needs_product = {matmul.name}
        for name in body.step.nodes:
            if self._needs_product.intersection(self.graph[name].inputs):
                self._needs_product.add(name)

    def section(self, result: Node, place: Index) -> list[str]:
        tests, place = [], self._with_named_places(result, place)
        if self._is_cropped:
            tests = self.range_tests(result, place)
            place = self.clamped(result, place)
        with self.block("return [=, this](const auto* product) {", "};"):
            self._late = self.scope
            if tests:
                self.emit(f"if (!({' && '.join(map(str, tests))})) return;")
            self.write(result, place)
        return self.scope.lines

    def _with_named_places(self, result: Node, place: Index) -> Index:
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
        if self.scope is not self._late or node.name in self._needs_product:
            return super().value(node, index)
        late, self.scope = self.scope, self._early
        found = super().value(node, index)
        self.scope = late
        return found

    def compute(self, node: Node, index: Index) -> Value:
        if node is not self._matmul:
            return super().compute(node, index)
        product = self.load(node, "product", self._place_in_tile(index))
        return self._without_gaps(product, index) if self.body.has_gaps else product

    def _place_in_tile(self, index: Index) -> Size:
        *at, column = columns_last(self._matmul, index)
        if self._window_start:
            inside = [position - start for position, start in zip(at, self._window_start, strict=True)]
            return self.bounds.simplify(dot(inside, self._tile_strides) + column)
        return self.bounds.simplify(var(COL) * self.width + var(LANE)) if self._is_cropped else column

    def _without_gaps(self, product: Value, index: Index) -> Value:
        """Sums a convolution's element again, term by term, if it is a NaN."""
        node, op = self._matmul, self._matmul.op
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

"""A section of a generated epilogue: the code for one chunk of a result. See `gemm/epilogue.cuh`."""

from collections.abc import Sequence
from contextlib import ExitStack

from stitch.codegen.expression import LANE, Scope, Value, Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import COL, columns_last, concat_parts, work_shape
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, dot, names_in, var
from stitch.ir.symbolic.index import Index
from stitch.ir.types import DType
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import PooledEpilogue

_WIDEST_HEAD = 256


class Section(Values):
    """The emitter of one section. What needs no accumulator goes ahead of the lambda that gets them."""

    def __init__(
        self,
        body: Body,
        width: int,
        bounds: Bounds,
        variables: dict[str, str],
        tile_strides: Sequence[Size] = (),
        *,
        is_held: bool = False,
    ) -> None:
        super().__init__(body, width, bounds, variables)
        self._gemm = heavy_op_of(body.plan, body.step)
        self._tile_strides, self._is_held = tile_strides, is_held
        self._window_start: list[Size] = []
        self._is_cropped = body.step.epilogue.cropped
        self._early = self.scope
        self._late: Scope | None = None
        self._needs_accumulator = self._computed_from({self._gemm.name})
        # What only the lambda can compute.
        self._waiting = self._needs_accumulator

    def statements(self, places: dict[Node, Index]) -> list[str]:
        """The statements that write the one result in `places`."""
        ((result, place),) = places.items()
        tests, place = [], self._with_pooled_variables(result, place)
        if self._is_cropped:
            tests = self.range_tests(result, place)
            place = self.clamped(result, place)
        with self.block("return [=, this](const auto* product) {", "};"):
            self._late = self.scope
            if tests:
                self.emit(f"if (!({' && '.join(map(str, tests))})) return;")
            if first_chunk := self._first_chunk_of(result):
                self.emit(f"if (!({first_chunk})) return;")
            self.write(result, place)
        return self.scope.lines

    def _computed_from(self, names: set[str]) -> set[str]:
        """`names`, and the step's nodes that depend on them."""
        found = set(names)
        for name in self.body.step.nodes:
            if found.intersection(self.graph[name].inputs):
                found.add(name)
        return found

    def _is_a_run(self, node: Node) -> bool:
        """Whether `node` reduces a run of a GEMM's columns."""
        return isinstance(node.op, ops.Reduce) and not isinstance(self.body.step.epilogue, PooledEpilogue)

    def _first_chunk_of(self, result: Node) -> str:
        """For a reduction over several chunks, the test for the one that stores it."""
        if not self._is_a_run(result):
            return ""
        return f"{self.size(var(COL) % (work_shape(self.graph, result)[-1] // self.width))} == 0"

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
        if self.scope is not self._late or node.name in self._waiting:
            return super().value(node, index)
        late, self.scope = self.scope, self._early
        found = super().value(node, index)
        self.scope = late
        return found

    def compute(self, node: Node, index: Index) -> Value:
        if self._is_a_run(node) and node.name in self._needs_accumulator:
            is_sum = node.op == ops.Reduce("sum", (len(index) - 1,))
            return self._head_sum(node, index) if is_sum else self._reduced(node, index)
        if node is not self._gemm:
            return super().compute(node, index)
        product = self.load(node, "product", self._offset_in_tile(index))
        if isinstance(node.op, ops.ScaledMatmul):
            return self._scaled(product, index)
        return self._without_gaps(product, index) if self.body.has_gaps else product

    def _concat(self, node: Node, index: Index) -> Value:
        """Where parts alternate within a tile, as after a partial RoPE, all are computed and one is chosen.

        A warp may have lanes in each of them, and outside a branch their loads are issued early.
        """
        assert isinstance(node.op, ops.Concat)
        dim, parts = node.op.dim, concat_parts(self.graph, node, index, self.bounds)
        tests = [self._for_all_lanes(index[dim], end) for end, _ in parts[:-1]]
        # An index into a part of static length wraps around, and so is always in range.
        can_wrap = all(
            isinstance(x.shape[dim], int) and x.name in self._needs_accumulator for _, (x, _) in parts
        )
        alternate = COL not in names_in(index[dim]) or self.bounds.at_most(node.shape[dim], _WIDEST_HEAD)
        is_outermost = self.scope is self._late and isinstance(self._gemm.op, ops.MatmulLike)
        if not (can_wrap and alternate and is_outermost and tests) or None in tests:
            return super()._concat(node, index)
        *others, last = (self.value(*access).code for _, access in parts)
        result = self._declare(node, index, last)
        for test, part in reversed(list(zip(tests, others, strict=True))):
            self.emit(f"if ({test}) {result.code} = {part};")
        return result

    def _offset_in_tile(self, index: Index) -> Size:
        """Where the accumulator at `index` lies, from the pointer that the lambda gets."""
        if self._is_held:
            return self.bounds.simplify(var(LANE))
        *at, column = columns_last(self._gemm, index)
        if self._window_start:
            inside = [position - start for position, start in zip(at, self._window_start, strict=True)]
            return self.bounds.simplify(dot(inside, self._tile_strides) + column)
        return self.bounds.simplify(var(COL) * self.width + var(LANE)) if self._is_cropped else column

    def _scaled(self, product: Value, index: Index) -> Value:
        """The result of a `ScaledMatmul`. A product that has overflowed float16 is first summed again."""
        node, (row, column) = self._gemm, index
        a, b, *rest = self.graph.operands(node)
        scale, *shifts = (self.value(x, index).code for x in rest)
        if node.dtype == DType.FLOAT16:
            product = self._declare(node, index, product.code)
            with self.block(f"if (is_any_infinite({product.code})) {{"):
                self.emit(f"{product.code} = 0.0f;")
                with self.loop("term", a.shape[1], unrolled=False) as k:
                    term = f"{self.value(a, (row, k)).code} * {self.value(b, (k, column)).code}"
                    self.emit(f"{product.code} = {product.code} + {term};")
        return self.define(node, " + ".join([f"{product.code} * {scale}", *shifts]), product.is_vector)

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

"""The sections of an epilogue whose lanes work together. See `gemm/warp_epilogue.cuh`."""

from contextlib import nullcontext

from stitch.codegen.cpp import WARP_SIZE, compute_type, indent
from stitch.codegen.expression import LANE, Value, Values
from stitch.codegen.section import Section
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import COL, ROW, Access, trace, work_shape
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, divides, names_in, var
from stitch.ir.symbolic.index import Index
from stitch.ir.types import DType
from stitch.schedule.fusion.inlined_statistics import inlined_statistics
from stitch.schedule.operands import heavy_op_of
from stitch.schedule.plan import FusedPlan, FusedStep

_IN_GROUP = "_in_group"
# The float32 partial sums that one load takes.
_PARTIALS_AT_ONCE = 4
# With more vectors loaded ahead, four chunks at once spill registers.
_FEW_LOADS = 6


def works_in_warps(plan: FusedPlan, step: FusedStep) -> bool:
    """Whether the step is a GEMM whose epilogue has reductions, but for those over a few rows' heads."""
    graph, inlined = plan.graph, plan.graph.analysis(inlined_statistics)
    reductions = (graph[name] for name in step.nodes if isinstance(graph[name].op, ops.Reduce))
    return (
        isinstance(heavy_op_of(plan, step).op, ops.MatmulLike)
        and not step.epilogue.cropped
        and any(isinstance(x.op, ops.InlinedReduce) or x.name not in inlined for x in reductions)
    )


class WarpMembers:
    """What such a body has beside its sections. Those get its `row_values` as the argument named `given`."""

    def __init__(self, body: Body, row: str) -> None:
        self._body, self._row, self.given = body, row, body.namer.fresh("of_row")
        self._positions: dict[Access, int] = {}
        # The most vectors that a section loads ahead.
        self.most_loads = 0

    def row_value(self, node: Node, index: Index) -> Value:
        """`node` at an `index` that has no column in it, as a section reads it."""
        return Value(f"{self.given}[{self._positions.setdefault((node, index), len(self._positions))}]")

    def members(self) -> list[str]:
        """Call this after the sections have been written."""
        body, count = self._body, len(self._positions)
        bounds = body.graph.bounds.with_indices({ROW: body.step.epilogue.rows})
        values = Values(body, _PARTIALS_AT_ONCE, bounds, {ROW: self._row})
        # The sums come first, as a division between them would keep their loads apart.
        for access in self._positions:
            for total in trace(body.graph, *access, bounds, lambda x: isinstance(x.op, ops.Reduce)):
                if isinstance(total[0].op, ops.InlinedReduce):
                    values.value(*total)
        codes = [values.value(*access).code for access in self._positions]
        values.emit(f"RowValues {self.given};", *(f"{self.given}[{at}] = {x};" for at, x in enumerate(codes)))
        return [
            f"static constexpr int kMostInFlight = {2 if self.most_loads > _FEW_LOADS else 4};",
            f"using RowValues = {f'Vec<float, {count}>' if count else 'NoRowValues'};",
            f"STITCH_DEVICE RowValues row_values([[maybe_unused]] Index {self._row}) const {{",
            *indent([*values.scope.lines, f"return {self.given};"]),
            "}",
            "",
        ]


class WarpSection(Section):
    """The emitter of a section whose lanes work together. It covers the grid's `columns`."""

    def __init__(
        self,
        body: Body,
        width: int,
        bounds: Bounds,
        variables: dict[str, str],
        members: WarpMembers,
        columns: tuple[Size, Size],
    ) -> None:
        super().__init__(body, width, bounds, variables)
        self._members, self._columns, self._loads = members, columns, 0
        totals = {x for x in body.step.nodes if isinstance(self.graph[x].op, ops.InlinedReduce)}
        self._waiting = self._computed_from({self._gemm.name, *totals})
        self._of_rows = (self.graph.analysis(inlined_statistics) & self._waiting) - self._needs_accumulator

    def statements(self, places: dict[Node, Index]) -> list[str]:
        """The statements that load for all of `places`, then compute, and then store."""
        arguments = f"const auto* product, [[maybe_unused]] const RowValues& {self._members.given}"
        with self.block(f"return [=, this]({arguments}) {{", "};"):
            self._late = self.scope
            for result, place in places.items():
                self._reduce_ahead(result, place)
                is_scatter = isinstance(result.op, ops.Scatter)
                for node in self.graph.operands(result)[1:] if is_scatter else [result]:
                    self.value(node, place)
            with self.block("return [=, this] {", "};"):
                for result, place in places.items():
                    test = self._first_chunk_of(result)
                    with self.block(f"if ({test}) {{") if test else nullcontext():
                        self.write(result, place)
        return self.scope.lines

    def load(self, node: Node, pointer: str, address: Size) -> Value:
        self._loads += self.scope is self._early and self._varies(address)
        self._members.most_loads = max(self._members.most_loads, self._loads)
        return super().load(node, pointer, address)

    def compute(self, node: Node, index: Index) -> Value:
        is_per_row = names_in(*index) <= {ROW, *self.body.variables}
        if node.name in self._of_rows and is_per_row and node.dtype.accumulator == DType.FLOAT32:
            return self._members.row_value(node, index)
        if not (lanes := self._lanes_that_share(node, index)):
            return super().compute(node, index)
        assert isinstance(node.op, ops.Reduce)
        own = self.bounds.simplify(var(COL) % lanes * self.width + var(LANE))
        terms = self.value(self.graph[node.inputs[0]], (*index[:-1], own))
        element = compute_type(node.dtype)
        self.cite(node)
        function = f"total_of_lanes<{node.op.function.title()}<{element}>, {lanes}, {self.width}>"
        return self.define(node, f"{function}({terms.code})", False)

    def _reduce_ahead(self, node: Node, index: Index) -> None:
        """Computes the reductions that `node` needs. Inside a branch, lanes could not do that together."""

        def stops(x: Node) -> bool:
            return x is self._gemm or x.name not in self._needs_accumulator or isinstance(x.op, ops.Reduce)

        for access in trace(self.graph, node, index, self.bounds, stops):
            if self._lanes_that_share(*access):
                self.value(*access)

    def _lanes_that_share(self, node: Node, index: Index) -> int:
        """How many neighbouring lanes need the reduction `node` at `index`, if each can take a chunk."""
        if not isinstance(node.op, ops.Reduce) or node.name not in self._needs_accumulator:
            return 0
        epilogue, (start, end) = self.body.step.epilogue, self._columns
        terms = work_shape(self.graph, node)[-1]
        if self.scope is not self._late or not isinstance(terms, int) or LANE in names_in(*index):
            return 0
        lanes = terms // self.width
        is_aligned = all(
            divides(terms, x) for x in (start, end, epilogue.column_window // epilogue.column_ratio)
        )
        if not is_aligned or not 0 < lanes <= WARP_SIZE:
            return 0
        # With the chunk as a group and a lane in it, the lane must drop out.
        chunk: dict[str, Size] = {COL: var(COL) * lanes + var(_IN_GROUP)}
        bounds = self.bounds.with_indices({COL: (end - start) // terms, _IN_GROUP: lanes})
        return 0 if _IN_GROUP in names_in(*(bounds.simplify(size, chunk) for size in index)) else lanes

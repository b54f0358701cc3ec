"""The generic kernel: pointwise work, and reductions that a team of threads shares."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from stitch.codegen.cpp import boolean, compute_type, indent
from stitch.codegen.expression import LANE, Value, Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import COL, ROW, reduced_index, work_shape
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, divides, evaluate, maximum, product, var
from stitch.ir.symbolic.index import Index, flatten
from stitch.kernels.configs import Loops
from stitch.schedule.access_patterns import overlapping_windows, transposing_pitch, writes_against_lanes
from stitch.schedule.plan import Plan, Step

# Up to this many vectors apart, a warp in plain order already reads whole sectors.
_COALESCED_PITCH = 4
_LONG_PITCH, _MANY_LINES = 256, 64
_UNROLLED_TURNS = 64
_HELD_TURNS = 16
_WARP, _SECTOR_BYTES = 32, 32
# With more elements in a block's turn, handing them across could outgrow shared memory.
_MOST_HANDED = 2048


def loops_source(plan: Plan, step: Step, strategy: Loops) -> str:
    body = Body(plan, step, spells_every_index=True)
    kernel = _Kernel(body, strategy)
    is_adjacent = not kernel.across_rows or writes_against_lanes(plan, step)
    members = [
        f"static constexpr int kBlock = {strategy.block_size};",
        f"using Threads = Team<kBlock, {strategy.threads_per_row}, {boolean(is_adjacent)}>;",
        f"STITCH_INLINE int64_t teams() const {{ return {body.size(kernel.teams)}; }}",
        *_pitch(body, strategy),
        "",
        "STITCH_DEVICE void operator()(const Threads& team) const {",
        *indent(kernel.statements()),
        "}",
    ]
    return body.source(["loops.cuh"], members, "LoopsStep<Body>")


def _pitch(body: Body, strategy: Loops) -> list[str]:
    pitch = transposing_pitch(body.plan, body.step) if strategy.threads_per_row == 1 else None
    teams = 0 if pitch is None else evaluate(pitch, body.graph.example_sizes) // strategy.vector_width
    if pitch is None or teams <= _COALESCED_PITCH:
        return []
    assert body.step.domain is not None
    apart = body.size(maximum(pitch // strategy.vector_width, 1))
    lines = evaluate(body.step.domain.rows // pitch, body.graph.example_sizes)
    return [
        f"using Tiling = {'LongLines' if teams >= _LONG_PITCH and lines >= _MANY_LINES else 'ShortLines'};",
        f"STITCH_INLINE int64_t pitch() const {{ return {apart}; }}",
    ]


@dataclass(frozen=True)
class _Window:
    """One of a thread's rows, or vectors of rows. The compiler merges the loads that several share."""

    places: dict[str, Index]
    totals: dict[str, Value] = field(default_factory=dict)


class _Kernel:
    """A team walks a row in turns. A vector spans either columns, making a turn a chunk, or rows."""

    def __init__(self, body: Body, strategy: Loops) -> None:
        assert body.step.domain is not None
        self.body, self.graph, self.domain, self.strategy = body, body.graph, body.step.domain, strategy
        lanes, domain = strategy.vector_width, self.domain
        self.across_rows = domain.lanes != "cols"
        if not divides(lanes, domain.rows if self.across_rows else domain.cols):
            raise ValueError(f"{body.step.name} cannot be divided into vectors of {lanes}")
        self.teams = domain.rows // (lanes * strategy.windows) if self.across_rows else domain.rows
        self.turns = domain.cols if self.across_rows else domain.cols // lanes
        spanned, plain = (ROW, COL) if self.across_rows else (COL, ROW)
        self.names = {spanned: body.namer.fresh("chunk"), plain: body.namer.fresh(plain.lstrip("_"))}
        bounds = self.graph.bounds.with_indices({ROW: self.teams, COL: self.turns})
        self.values = Values(body, lanes, bounds, self.names, reads_anywhere=True)
        self.windows = [
            _Window(
                {
                    name: tuple(
                        self.values.bounds.simplify(size, {spanned: start + var(LANE)}) for size in place
                    )
                    for name, place in domain.places.items()
                }
            )
            for start in self._starts(var(spanned))
        ]
        self.places = self.windows[0].places
        # With a thread for every turn, all passes share one scope, and so the values already in registers.
        self.is_resident = bounds.at_most(1, self.turns) and bounds.at_most(
            self.turns, strategy.threads_per_row
        )
        # A thread's few turns are unrolled, and the compiler keeps in registers what the passes share.
        self.own_turns = 0
        if (
            isinstance(self.turns, int)
            and strategy.threads_per_row > 1
            and self.turns <= _HELD_TURNS * strategy.threads_per_row
        ):
            self.own_turns = math.ceil(self.turns / strategy.threads_per_row)

    def _starts(self, chunk: Size) -> list[Size]:
        """Where each of a thread's vectors starts."""
        lanes, count = self.strategy.vector_width, self.strategy.windows
        if count == 1:
            return [chunk * lanes]
        pitch, length = overlapping_windows(self.body.plan, self.body.step) or (1, 1)
        if self.strategy.threads_per_row > 1 or not self.across_rows or pitch % lanes or length % count:
            raise ValueError(f"{self.body.step.name} cannot be divided into runs of {count} windows")
        across = pitch // lanes
        return [(chunk // across * count + own) * pitch + chunk % across * lanes for own in range(count)]

    def _each_window(self) -> Iterator[int]:
        for number, window in enumerate(self.windows):
            self.places, self.values.totals = window.places, window.totals
            yield number

    def statements(self) -> list[str]:
        values, team = self.values, self.strategy.threads_per_row
        members = [self.graph[name] for name in self.places]
        if team == 1:
            values.emit("if (!team.live) return;")
        values.emit(f"[[maybe_unused]] const Index {self.names[ROW]} = assume_nonnegative<Index>(team.row);")
        if self.is_resident and self.turns != 1:
            rank = "team.rank" if self.turns == team else f"min_of(team.rank, {values.size(self.turns - 1)})"
            values.emit(f"const Index {self.names[COL]} = {rank};")
        passes = self._passes()
        for current in range(max(passes.values()) + 1):
            ready = [node for node in members if passes[node.name] == current]
            self._reduce([node for node in ready if isinstance(node.op, ops.Reduce)])
            for _ in self._each_window():
                for node in ready:
                    if self._is_per_row(node) and not isinstance(node.op, ops.Reduce | ops.Scatter):
                        values.value(node, self.places[node.name])
        for _ in self._each_window():
            self._write([self.graph[name] for name in self.body.step.writes])
        return values.scope.lines

    def _passes(self) -> dict[str, int]:
        """How many passes over the row each node has to wait for."""
        passes = dict.fromkeys(self.body.step.reads, 0)
        for node in (self.graph[name] for name in self.body.step.nodes):
            passes[node.name] = max((passes[x] for x in node.inputs), default=0) + isinstance(
                node.op, ops.Reduce
            )
        return passes

    def _is_per_row(self, node: Node) -> bool:
        return isinstance(node.op, ops.Reduce) or product(work_shape(self.graph, node)) == self.domain.rows

    @contextmanager
    def _each_turn(self, rank: str = "team.rank") -> Iterator[str]:
        """Gives the condition, if any, under which the thread's turn is a real one."""
        col, turns, team = self.names[COL], self.values.size(self.turns), self.strategy.threads_per_row
        if self.is_resident:
            yield "" if self.turns == team else f"team.rank < {turns}"
            return
        if self.own_turns:
            own, is_even = f"{rank} + turn * {team}", self.turns == self.own_turns * team
            self.values.emit("#pragma unroll")
            with self.values.block(f"for (int turn = 0; turn < {self.own_turns}; ++turn) {{"):
                place = own if is_even else f"min_of({own}, {self.values.size(self.turns - 1)})"
                self.values.emit(f"[[maybe_unused]] const Index {col} = {place};")
                yield "" if is_even else f"{own} < {turns}"
            return
        is_window = team == 1 and isinstance(self.turns, int) and self.turns <= _UNROLLED_TURNS
        self.values.emit("#pragma unroll" if is_window else "#pragma unroll 4")
        with self.values.block(f"for (Index {col} = team.rank; {col} < {turns}; {col} += {team}) {{"):
            yield ""

    def _reduce(self, reductions: list[Node]) -> None:
        if not reductions:
            return
        values, lanes = self.values, self.strategy.vector_width
        partials = [
            {node: self.body.namer.fresh(f"{node.name}_partial") for node in reductions} for _ in self.windows
        ]
        for node, partial in (item for own in partials for item in own.items()):
            assert isinstance(node.op, ops.Reduce)
            element = compute_type(self.graph[node.inputs[0]].dtype)
            values.emit(f"Partial<{node.op.function.title()}<{element}>, {lanes}> {partial};")
        with self._each_turn() as is_real:
            for window in self._each_window():
                for node, partial in partials[window].items():
                    term = self._term(node)
                    values.cite(node)
                    values.emit(f"{is_real and f'if ({is_real}) '}{partial}.add({term});")
        is_vector = self.across_rows and lanes > 1
        for window in self._each_window():
            for node, partial in partials[window].items():
                code = f"{partial}.{'totals' if is_vector else 'total'}(team)"
                values.totals[node.name] = values.define(node, code, is_vector)

    def _term(self, node: Node) -> str:
        assert isinstance(node.op, ops.Reduce)
        operand, place, values = self.graph[node.inputs[0]], self.places[node.name], self.values
        term = values.value(operand, place).code
        if not node.op.function.startswith("arg"):
            return term
        index, shape = (tuple(sizes[dim] for dim in node.op.dims) for sizes in (place, operand.shape))
        position = values.number(flatten(index, shape, values.bounds), replace(node, name="position"))
        return f"placed({term}, {position.code})"

    def _write(self, results: list[Node]) -> None:
        live = ["team.live"] if self.strategy.threads_per_row > 1 else []
        per_element = [x for x in results if not self._is_per_row(x)]
        if self._is_handed_across(per_element):
            self._write_across(per_element[0])
        elif per_element:
            held = self._hold(per_element) if self.own_turns and not self.is_resident else {}
            with self._each_turn() as is_real:
                self._recall(held)
                self._write_if(per_element, [*live, *[is_real] * bool(is_real)])
        self._write_if([x for x in results if self._is_per_row(x)], live and [*live, "team.rank == 0"])

    def _is_handed_across(self, results: list[Node]) -> bool:
        """Whether each of a warp's stores would otherwise write runs of a sector or less."""
        strategy = self.strategy
        if self.across_rows or self.is_resident or not self.own_turns or len(results) != 1:
            return False
        return (
            not isinstance(results[0].op, ops.Scatter)
            and writes_against_lanes(self.body.plan, self.body.step)
            and _WARP // strategy.threads_per_row * results[0].dtype.itemsize <= _SECTOR_BYTES
            and strategy.threads_per_row <= _WARP < strategy.block_size
            and strategy.block_size * strategy.vector_width <= _MOST_HANDED
        )

    def _write_across(self, result: Node) -> None:
        values = self.values
        held, taker = self._hold([result]), self.body.namer.fresh("taker")
        values.emit(f"const auto {taker} = hand_across(team, teams(), {held[result]});")
        with values.block(f"if ({taker}.live) {{"):
            values.emit(
                f"[[maybe_unused]] const Index {self.names[ROW]} = assume_nonnegative<Index>({taker}.row);"
            )
            with self._each_turn(f"{taker}.rank") as is_real:
                self._recall(held)
                self._write_if([result], [is_real] * bool(is_real))

    def _hold(self, results: list[Node]) -> dict[Node, str]:
        """Computes every turn's results first: after a store, inputs would be read again."""
        values = self.values
        names = {
            x: self.body.namer.fresh(f"{x.name}_held") for x in results if not isinstance(x.op, ops.Scatter)
        }
        for node, name in names.items():
            values.emit(f"Vec<{compute_type(node.dtype)}, {values.lanes}> {name}[{self.own_turns}];")
        with self._each_turn():
            for node, name in names.items():
                result = values.value(node, self.places[node.name])
                values.emit(f"{name}[turn] = {result.code};")
        return names

    def _recall(self, held: dict[Node, str]) -> None:
        """Makes this turn's held results known, from the arrays that `_hold` named."""
        is_vector = self.values.lanes > 1
        for node, name in held.items():
            value = Value(f"{name}[turn]{'' if is_vector else '[0]'}", is_vector)
            self.values.scope.known[node.name, self.places[node.name]] = value

    def _write_if(self, results: list[Node], conditions: list[str]) -> None:
        if not results:
            return
        values = self.values
        places = {
            x.name: reduced_index(x.op, self.places[x.name])
            if isinstance(x.op, ops.Reduce)
            else self.places[x.name]
            for x in results
        }
        # All loads come before any store, which the compiler could not move them across.
        computed: dict[str, Value | None] = {
            x.name: None if isinstance(x.op, ops.Scatter) else values.value(x, places[x.name])
            for x in results
        }
        with values.block(f"if ({' && '.join(conditions)}) {{") if conditions else nullcontext():
            for node in results:
                values.write(node, places[node.name], computed[node.name])

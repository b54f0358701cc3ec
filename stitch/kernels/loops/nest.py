"""Writes the body of a loop nest: pointwise work, and reductions that the threads of a row share."""

import math
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from dataclasses import dataclass, field, replace

from stitch.codegen.cpp import WARP_SIZE, boolean, compute_type, indent
from stitch.codegen.expression import LANE, Value, Values
from stitch.codegen.step_struct import Body
from stitch.ir import ops
from stitch.ir.access import COL, ROW, is_plain_view, reduced_index, trace, work_shape
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, divides, evaluate, maximum, names_in, product, var
from stitch.ir.symbolic.index import Index, flatten
from stitch.schedule.access_patterns import overlapping_windows, transposing_pitch, writes_transposed
from stitch.schedule.plan import FusedPlan, FusedStep

SECTOR_BYTES = 32
# Up to this many iterations of a thread that shares its row are unrolled, with their values in registers.
UNROLLED_PER_THREAD = 16

# A thread that has a row to itself unrolls this many, so that a window's loads are issued together.
_UNROLLED_WINDOW = 64
# Up to this many vectors apart, a warp in plain order already reads whole sectors.
_COALESCED_PITCH = 4
_NARROWEST_PITCH = 8
# A thread keeps this many elements of a row between passes, and still leaves room for other blocks.
_MOST_KEPT = 32
_LONG_PITCH, _MANY_LINES = 256, 64
# With more elements in one iteration of a block, transposing them could outgrow shared memory.
_MOST_TRANSPOSED = 2048


@dataclass(frozen=True)
class ThreadMapping:
    """How a block's threads cover the nest, as the settings of `Loops` say."""

    vector_width: int = 1
    threads_per_row: int = 1
    block_size: int = 256
    windows: int = 1


def nest_members(
    body: Body, mapping: ThreadMapping, shared_bins: str = "", *, threads: str = ""
) -> list[str]:
    """The members that `loops.cuh` asks of a body. `shared_bins` is as in `Values`.

    `threads` names a type to take the place of `RowGroup`, whose kernel has registers for all of a row.
    """
    body.spells_every_index = True
    nest = _Nest(body, mapping, has_registers=bool(threads))
    nest.values.shared_bins = shared_bins
    is_adjacent = not nest.across_rows or writes_transposed(body.plan, body.step)
    threads = threads or f"RowGroup<kBlock, {mapping.threads_per_row}, {boolean(is_adjacent)}>"
    return [
        f"static constexpr int kBlock = {mapping.block_size};",
        f"using Threads = {threads};",
        f"STITCH_INLINE int64_t groups() const {{ return {body.size(nest.rows)}; }}",
        *_transposing_members(body, mapping),
        "",
        "STITCH_DEVICE void operator()(const Threads& group) const {",
        *indent(nest.statements()),
        "}",
    ]


def shared_windows(plan: FusedPlan, step: FusedStep) -> tuple[int, int] | None:
    """`overlapping_windows`, if a thread can take several and a warp's accesses still fill their sectors."""
    line = overlapping_windows(plan, step)
    return line if line and line[0] >= _NARROWEST_PITCH else None


def _transposing_members(body: Body, mapping: ThreadMapping) -> list[str]:
    """For a transpose, the 2-D order of threads in which both the reads and the writes coalesce."""
    pitch = transposing_pitch(body.plan, body.step) if mapping.threads_per_row == 1 else None
    vectors = 0 if pitch is None else evaluate(pitch, body.graph.example_sizes) // mapping.vector_width
    if pitch is None or vectors <= _COALESCED_PITCH:
        return []
    apart = body.size(maximum(pitch // mapping.vector_width, 1))
    lines = evaluate(body.step.loop_nest.rows // pitch, body.graph.example_sizes)
    return [
        f"using Tiling = {'LongLines' if vectors >= _LONG_PITCH and lines >= _MANY_LINES else 'ShortLines'};",
        f"STITCH_INLINE int64_t pitch() const {{ return {apart}; }}",
    ]


def _is_chosen(node: Node) -> bool:
    """Whether a test or an index decides which element of an operand `node` reads."""
    is_padded = isinstance(node.op, ops.View) and not is_plain_view(node)
    return is_padded or isinstance(node.op, ops.Concat | ops.Gather)


@dataclass(frozen=True)
class _Window:
    """One of a thread's rows, or vectors of rows. The compiler merges the loads that several share."""

    places: dict[str, Index]
    totals: dict[str, Value] = field(default_factory=dict)


class _Nest:
    """The statements of one thread. It makes a pass over its row for each level of reductions, then writes.

    A softmax, for example, becomes:

        for (chunk of mine) max_partial.add(load(x));          // the first pass
        const auto max = max_partial.total(group);
        for (chunk of mine) sum_partial.add(exp(load(x) - max));   // the second
        const auto sum = sum_partial.total(group);
        for (chunk of mine) store(y, exp(load(x) - max) / sum);

    A vector spans columns where those are contiguous, and else neighbouring rows. `rows` and `iterations`
    count in vectors.
    """

    def __init__(self, body: Body, mapping: ThreadMapping, *, has_registers: bool) -> None:
        self.body, self.graph, self.domain, self.mapping = body, body.graph, body.step.loop_nest, mapping
        width, threads, domain = mapping.vector_width, mapping.threads_per_row, self.domain
        self.across_rows = domain.contiguous != "cols"
        if not divides(width, domain.rows if self.across_rows else domain.cols):
            raise ValueError(f"{body.step.name} cannot be divided into vectors of {width}")
        self.rows = domain.rows // (width * mapping.windows) if self.across_rows else domain.rows
        self.iterations = domain.cols if self.across_rows else domain.cols // width
        spanned, plain = (ROW, COL) if self.across_rows else (COL, ROW)
        self.names = {spanned: body.namer.fresh("chunk"), plain: body.namer.fresh(plain.lstrip("_"))}
        bounds = self.graph.bounds.with_indices({ROW: self.rows, COL: self.iterations})
        self.values = Values(body, width, bounds, self.names, reads_anywhere=True)
        self.windows = [self._window({spanned: start + var(LANE)}) for start in self._starts(var(spanned))]
        self.places = self.windows[0].places
        # With a thread for every iteration, all passes share one scope, and so the values in registers.
        self.is_resident = bounds.at_most(1, self.iterations) and bounds.at_most(self.iterations, threads)
        # A thread's few iterations are unrolled.
        self.unrolled = 0
        if (
            isinstance(self.iterations, int)
            and threads > 1
            and self.iterations <= UNROLLED_PER_THREAD * threads
        ):
            self.unrolled = math.ceil(self.iterations / threads)
        # The compiler moves no load across a barrier. So loads are written ahead of those, and only once.
        self.has_barriers = threads > (1 if self.across_rows else WARP_SIZE)
        self.keeps_loads = self.has_barriers and (has_registers or self.unrolled * width <= _MOST_KEPT)
        self.kept: dict[tuple[str, Index], Value] = {}

    def statements(self) -> list[str]:
        values, threads = self.values, self.mapping.threads_per_row
        members = [self.graph[name] for name in self.places]
        if threads == 1:
            values.emit("if (!group.live) return;")
        self._define_row("group")
        if self.is_resident and self.iterations != 1:
            rank = "group.rank" if self.iterations == threads else self._clamped("group.rank")
            values.emit(f"const Index {self.names[COL]} = {rank};")
        if self.has_barriers:
            self._load_early(members)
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

    def _window(self, start: dict[str, Size]) -> _Window:
        simplify, places = self.values.bounds.simplify, self.domain.indices
        return _Window(
            {name: tuple(simplify(size, start) for size in place) for name, place in places.items()}
        )

    def _starts(self, chunk: Size) -> list[Size]:
        """Where each of a thread's vectors starts."""
        width, count = self.mapping.vector_width, self.mapping.windows
        if count == 1:
            return [chunk * width]
        line = shared_windows(self.body.plan, self.body.step)
        is_even = (
            line[0] % width == line[1] % count == 0 if line else divides(width * count, self.domain.rows)
        )
        if self.mapping.threads_per_row > 1 or not self.across_rows or not is_even:
            raise ValueError(f"{self.body.step.name} cannot be divided into runs of {count} windows")
        if line is None:
            # Far apart, they differ only in the outer indices, and share the arithmetic of the rest.
            return [chunk * width + own * (self.domain.rows // count) for own in range(count)]
        pitch, across = line[0], line[0] // width
        return [(chunk // across * count + own) * pitch + chunk % across * width for own in range(count)]

    def _each_window(self) -> Iterator[int]:
        """Makes each window in turn the one that statements are written for."""
        for number, window in enumerate(self.windows):
            self.places, self.values.totals = window.places, window.totals
            yield number

    def _define_row(self, group: str) -> None:
        row = f"assume_nonnegative<Index>({group}.row)"
        self.values.emit(f"[[maybe_unused]] const Index {self.names[ROW]} = {row};")

    def _clamped(self, iteration: str) -> str:
        """A thread past the end of the row repeats the last iteration, so that its loads need no branch."""
        return f"min_of({iteration}, {self.values.size(self.iterations - 1)})"

    def _passes(self) -> dict[str, int]:
        """How many passes over the row each node has to wait for."""
        passes = dict.fromkeys(self.body.step.reads, 0)
        for node in (self.graph[name] for name in self.body.step.nodes):
            ready = max((passes[name] for name in node.inputs), default=0)
            passes[node.name] = ready + 1 if isinstance(node.op, ops.Reduce) else ready
        return passes

    def _is_per_row(self, node: Node) -> bool:
        return isinstance(node.op, ops.Reduce) or product(work_shape(self.graph, node)) == self.domain.rows

    @contextmanager
    def _each_iteration(self, rank: str = "group.rank") -> Iterator[list[str]]:
        """Opens the loop over a thread's part of the row. Gives the conditions for being within the row."""
        col, end, threads = self.names[COL], self.values.size(self.iterations), self.mapping.threads_per_row
        if self.is_resident:
            yield [] if self.iterations == threads else [f"group.rank < {end}"]
        elif self.unrolled:
            own, is_even = f"{rank} + iteration * {threads}", self.iterations == self.unrolled * threads
            self.values.emit("#pragma unroll")
            with self.values.block(f"for (int iteration = 0; iteration < {self.unrolled}; ++iteration) {{"):
                self.values.emit(
                    f"[[maybe_unused]] const Index {col} = {own if is_even else self._clamped(own)};"
                )
                self.values.scope.known |= self.kept
                yield [] if is_even else [f"{own} < {end}"]
        else:
            is_window = (
                threads == 1 and isinstance(self.iterations, int) and self.iterations <= _UNROLLED_WINDOW
            )
            self.values.emit("#pragma unroll" if is_window else "#pragma unroll 4")
            with self.values.block(f"for (Index {col} = group.rank; {col} < {end}; {col} += {threads}) {{"):
                yield []

    def _reduce(self, reductions: list[Node]) -> None:
        """One pass over the row, for all of `reductions`."""
        if not reductions:
            return
        values, width = self.values, self.mapping.vector_width
        partials = [
            {node: self.body.namer.fresh(f"{node.name}_partial") for node in reductions} for _ in self.windows
        ]
        for node, partial in (item for own in partials for item in own.items()):
            assert isinstance(node.op, ops.Reduce)
            element = compute_type(self.graph[node.inputs[0]].dtype)
            values.emit(f"Partial<{node.op.function.title()}<{element}>, {width}> {partial};")
        with self._each_iteration() as within_row:
            guard = "".join(f"if ({condition}) " for condition in within_row)
            for window in self._each_window():
                for node, partial in partials[window].items():
                    term = self._term(node)
                    values.cite(node)
                    values.emit(f"{guard}{partial}.add({term});")
            if self.keeps_loads and self.unrolled and not self.is_resident:
                self._keep_loads()
        is_vector = self.across_rows and width > 1
        for window in self._each_window():
            for node, partial in partials[window].items():
                code = f"{partial}.{'totals' if is_vector else 'total'}(group)"
                values.totals[node.name] = values.define(node, code, is_vector)

    def _load_early(self, members: list[Node]) -> None:
        """Starts the loads that depend on the row alone, such as those of a channel's gain."""
        bounds, reads = self.values.bounds, self.body.step.reads
        known = {ROW, LANE, *self.graph.example_sizes}

        def stops(node: Node) -> bool:
            return node.name in reads or node.name in self.places or _is_chosen(node)

        for member in (member for member in members if not _is_chosen(member)):
            for node, at in trace(self.graph, member, self.places[member.name], bounds, stops):
                if node.name in reads and names_in(*at) <= known:
                    self.values.value(node, at)

    def _keep_loads(self) -> None:
        """Copies what this iteration has loaded to arrays, where later passes find it."""
        scope = self.values.scope
        assert scope.parent
        for (name, index), value in scope.known.items():
            node = self.graph[name]
            is_loaded = name in self.body.step.reads or isinstance(node.op, ops.Concat)
            if is_loaded and (name, index) not in self.kept:
                array, element = self.body.namer.fresh(f"{name}_kept"), compute_type(node.dtype)
                kind = f"Vec<{element}, {self.values.width}>" if value.is_vector else element
                # The loop's own lines follow its pragma, which is the last of those before it.
                scope.parent.lines.insert(-1, f"[[maybe_unused]] {kind} {array}[{self.unrolled}];")
                self.values.emit(f"{array}[iteration] = {value.code};")
                self.kept[name, index] = Value(f"{array}[iteration]", value.is_vector)

    def _term(self, node: Node) -> str:
        """What a reduction takes in at this iteration. An argmax or an argmin takes the position too."""
        assert isinstance(node.op, ops.Reduce)
        operand, place, values = self.graph[node.inputs[0]], self.places[node.name], self.values
        term = values.value(operand, place).code
        if not node.op.function.startswith("arg"):
            return term
        index, shape = (tuple(sizes[dim] for dim in node.op.dims) for sizes in (place, operand.shape))
        position = values.number(flatten(index, shape, values.bounds), replace(node, name="position"))
        return f"with_index({term}, {position.code})"

    def _write(self, results: list[Node]) -> None:
        is_shared = self.mapping.threads_per_row > 1
        live = ["group.live"] if is_shared else []
        per_element = [x for x in results if not self._is_per_row(x)]
        if self._is_transposed(per_element):
            self._write_transposed(per_element[0])
        elif per_element:
            held = self._hold(per_element) if self.unrolled and not self.is_resident else {}
            with self._each_iteration() as within_row:
                self._recall(held)
                self._write_if(per_element, [*live, *within_row])
        per_row = [x for x in results if self._is_per_row(x)]
        self._write_if(per_row, [*live, "group.rank == 0"] if is_shared else [])

    def _is_transposed(self, results: list[Node]) -> bool:
        """Whether to store through shared memory, as a warp would else write runs of a sector or less."""
        mapping = self.mapping
        if self.across_rows or self.is_resident or not self.unrolled or len(results) != 1:
            return False
        return (
            not isinstance(results[0].op, ops.Scatter)
            and writes_transposed(self.body.plan, self.body.step)
            and WARP_SIZE // mapping.threads_per_row * results[0].dtype.itemsize <= SECTOR_BYTES
            and mapping.threads_per_row <= WARP_SIZE < mapping.block_size
            and mapping.block_size * mapping.vector_width <= _MOST_TRANSPOSED
        )

    def _write_transposed(self, result: Node) -> None:
        values = self.values
        held, taker = self._hold([result]), self.body.namer.fresh("taker")
        values.emit(f"const auto {taker} = transpose_rows(group, groups(), {held[result]});")
        with values.block(f"if ({taker}.live) {{"):
            self._define_row(taker)
            with self._each_iteration(f"{taker}.rank") as within_row:
                self._recall(held)
                self._write_if([result], within_row)

    def _hold(self, results: list[Node]) -> dict[Node, str]:
        """Computes every iteration's results into arrays first: after a store, inputs would be read again."""
        values = self.values
        names = {
            x: self.body.namer.fresh(f"{x.name}_held") for x in results if not isinstance(x.op, ops.Scatter)
        }
        for node, name in names.items():
            values.emit(f"Vec<{compute_type(node.dtype)}, {values.width}> {name}[{self.unrolled}];")
        with self._each_iteration():
            for node, name in names.items():
                result = values.value(node, self.places[node.name])
                values.emit(f"{name}[iteration] = {result.code};")
        return names

    def _recall(self, held: dict[Node, str]) -> None:
        """Makes this iteration's results known, from the arrays that `_hold` named."""
        is_vector = self.values.width > 1
        for node, name in held.items():
            value = Value(f"{name}[iteration]{'' if is_vector else '[0]'}", is_vector)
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

"""Writes the statements that compute a node at an index, from the step's buffers.

A thread takes a vector of neighbouring elements at a time. Here a lane is an element of that vector, as in
SIMD code, and never a thread of a warp. An index that holds `LANE` stands for the whole vector, and its value
is a `Vec`. Whatever cannot be done for all lanes at once is done in a loop over them, with scalars.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from stitch.codegen.cpp import (
    boolean,
    comment,
    compute_type,
    indent,
    literal,
    power_of_two,
    size_expression,
    storage_type,
    widest_vector,
)
from stitch.codegen.scalar import cpp_call
from stitch.codegen.step_struct import MAX_SPELT, Body, last_offset
from stitch.ir import ops
from stitch.ir.access import concat_parts
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, divides, dot, evaluate, names_in, terms_of, var
from stitch.ir.symbolic.index import Index, compose
from stitch.ir.types import DType
from stitch.schedule.plan import PooledEpilogue

LANE = "_lane"
_COMBINERS = {"sum": "add", "prod": "mul", "max": "maximum", "min": "minimum"}


@dataclass(frozen=True)
class Value:
    """A C++ variable or literal that holds a node's element, or a vector of them."""

    code: str
    is_vector: bool = False


@dataclass
class Scope:
    """A C++ block being written, with the values that it has defined. One `by_lane` handles a single lane."""

    parent: Scope | None = None
    by_lane: bool = False
    lines: list[str] = field(default_factory=list)
    known: dict[tuple[str, Index], Value] = field(default_factory=dict)

    def find(self, name: str, index: Index) -> Value | None:
        return self.known.get((name, index)) or (self.parent.find(name, index) if self.parent else None)


class Values:
    """The emitter of one device function: it defines each node at each index once, when first asked.

    For `y = relu(x + bias)` with vectors of 4, `write(y, (row, 4*chunk + LANE))` emits:

        const auto x = load<4>(x_ptr + (64*row + 4*chunk));
        const auto bias = load<4>(bias_ptr + 4*chunk);
        const auto add = x + bias;
        const auto y = op::relu(add);
        store<4>(y_ptr + (64*row + 4*chunk), y);

    `variables` gives the C++ names of the loop indices in `bounds`. `reads_anywhere` says that every operand
    is in global memory and none is an on-chip tile, so that an index out of range may be clamped.
    """

    def __init__(
        self, body: Body, width: int, bounds: Bounds, variables: dict[str, str], reads_anywhere: bool = False
    ) -> None:
        self._reads_anywhere = reads_anywhere
        self.body, self.graph, self.width = body, body.graph, width
        self.bounds = bounds.with_indices({LANE: width})
        self.variables = {**body.variables, **variables, LANE: "element"}
        self.scope = Scope()
        # The finished reductions. By name alone: fusion takes in only those read at the thread's own row.
        self.totals: dict[str, Value] = {}
        # The pointer that takes a combining scatter's updates in place of its result, if there is one.
        self.shared_bins = ""
        self._last_origin = ""

    def emit(self, *lines: str) -> None:
        self.scope.lines += lines

    def size(self, size: Size) -> str:
        """`size` as a C++ expression of the dynamic sizes and the loop indices."""
        self.body.spelt.append((size, self.bounds))
        is_wide = self.bounds.magnitude(size) > MAX_SPELT
        names = {**self.variables, LANE: "Index(element)"} if is_wide else self.variables
        return size_expression(size, names, self.bounds)

    @contextmanager
    def block(self, opening: str, closing: str = "}", *, by_lane: bool = False) -> Iterator[None]:
        """Writes what is emitted inside it as a nested scope."""
        outer = self.scope
        self.scope = Scope(outer, by_lane or outer.by_lane)
        yield
        outer.lines += [opening, *indent(self.scope.lines)]
        if closing:
            outer.lines.append(closing)
        self.scope = outer

    @contextmanager
    def loop(self, wish: str, extent: Size, *, unrolled: bool = True) -> Iterator[Size]:
        """Opens a `for` loop, and gives its index."""
        name = self.body.namer.fresh(wish)
        self.emit("#pragma unroll" if unrolled else "#pragma unroll 1")
        with self.block(f"for (Index {name} = 0; {name} < {self.size(extent)}; ++{name}) {{"):
            yield self._ranging(name, name, extent)

    def define(self, node: Node, code: str, is_vector: bool) -> Value:
        """Emits a variable that holds `code`, named after `node`."""
        name = self.body.namer.fresh(node.name)
        self.emit(f"const auto {name} = {code};")
        return Value(name, is_vector)

    def cite(self, node: Node) -> None:
        """Quotes the model's line, unless it was the last one quoted."""
        if node.origin.file and str(node.origin) != self._last_origin:
            self._last_origin = str(node.origin)
            self.emit(comment(self._last_origin))

    def value(self, node: Node, index: Index) -> Value:
        """The element of `node` at `index`, computed now unless an enclosing scope has it."""
        found = self.totals.get(node.name) or self.scope.find(node.name, index)
        if found is None:
            found = self.scope.known[node.name, index] = self.compute(node, index)
        return Value(f"{found.code}[element]") if found.is_vector and self.scope.by_lane else found

    def compute(self, node: Node, index: Index) -> Value:
        """Emits the load or the arithmetic for `node` at `index`, after those of its operands."""
        if node.name in self.body.step.reads:
            return self.load(node, self.body.pointers[node.name], self._address(node, index))
        operands = self.graph.operands(node)
        match node.op:
            case ops.Full(value=value):
                return Value(literal(value, node.dtype))
            case ops.Iota(value=size):
                return self.number(compose([size], index, self.bounds)[0], node)
            case ops.View(index=mapping, fill=None):
                return self.value(operands[0], compose(mapping, index, self.bounds))
            case ops.View(index=mapping, fill=fill) if fill is not None:
                return self._padded(node, index, compose(mapping, index, self.bounds), fill)
            case ops.Concat():
                return self._concat(node, index)
            case ops.Gather():
                return self._gather(node, index)
            case ops.Reduce() if isinstance(self.body.step.domain, PooledEpilogue):
                return self._reduced(node, index)
            case ops.Reduce() if self.body.step.domain and node.name not in self.body.step.domain.indices:
                return self._head_sum(node, index)
            case ops.Cast():
                return self._cast(node, operands[0], self.value(operands[0], index))
            case ops.Pointwise(function=function):
                return self._pointwise(node, function, [self.value(x, index) for x in operands])
        raise AssertionError(f"{node.name} is not at hand at {index} in {self.body.step.name}")

    def number(self, size: Size, like: Node) -> Value:
        """An index expression as a value of the type of `like`."""
        code = f"{compute_type(like.dtype)}({self.size(size)})"
        return self._by_lane(like, lambda: Value(code)) if self._varies(size) else Value(code)

    def load(self, node: Node, pointer: str, address: Size) -> Value:
        """Loads a scalar, a whole vector, or else a vector lane by lane."""
        if not self._varies(address):
            return self.define(node, f"load({self._at(pointer, address)})", False)
        if wide := self._wide_access(pointer, address):
            return self.define(node, f"load{wide})", True)
        picked = self._picked(node, pointer, address)
        return self._by_lane(node, lambda: Value(picked or f"load({self._at(pointer, address)})"))

    def write(self, node: Node, place: Index, value: Value | None = None) -> None:
        """Stores `node`, or the `value` given for it. For a scatter, `place` is that of the update."""
        if not isinstance(node.op, ops.Scatter):
            self._store(node, place, value or self.value(node, place))
            return
        operands = [self.value(x, place) for x in self.graph.operands(node)[1:]]
        if (
            not self.scope.by_lane
            and self._varies(*place)
            and (node.op.combine or any(x.is_vector for x in operands[1:]))
        ):
            with self.block(f"for (int element = 0; element < {self.width}; ++element) {{", by_lane=True):
                self.write(node, place)
            return
        self.cite(node)
        target, checked = self._data_index(node, node, place, operands[1:])
        with self.block(f"if ({' && '.join(f'{name}.valid' for name in checked)}) {{" if checked else "{"):
            if node.op.combine:
                address = self._at(
                    self.shared_bins or self.body.pointers[node.name], self._address(node, target)
                )
                combine = "combine_in_shared" if self.shared_bins else "combine_atomically"
                combiner = f"{node.op.combine.title()}<{compute_type(node.dtype)}>"
                self.emit(f"{combine}<{combiner}>({address}, {operands[0].code});")
            else:
                self._store(node, target, operands[0])

    def _store(self, node: Node, index: Index, value: Value) -> None:
        pointer, address = self.body.pointers[node.name], self._address(node, index)
        if not self._varies(address) and not value.is_vector:
            self.emit(f"store({self._at(pointer, address)}, {value.code});")
        elif wide := self._wide_access(pointer, address):
            self.emit(f"store{wide}, {value.code});")
        else:
            loop = f"for (int element = 0; element < {self.width}; ++element)"
            element = f"{value.code}[element]" if value.is_vector else value.code
            self.emit(f"{loop} store({self._at(pointer, address)}, {element});")

    def _address(self, node: Node, index: Index) -> Size:
        return self.bounds.simplify(dot(index, self.body.plan.buffers[node.name].strides))

    def _at(self, pointer: str, address: Size) -> str:
        text = self.size(address)
        return pointer if address == 0 else f"{pointer} + ({text})" if " " in text else f"{pointer} + {text}"

    def _varies(self, *sizes: Size) -> bool:
        """Whether any of `sizes` differs between the lanes."""
        return not self.scope.by_lane and LANE in names_in(*sizes)

    def _wide_access(self, pointer: str, address: Size) -> str | None:
        """The start of a vector load or store, if the lanes are neighbours in memory."""
        first = address - var(LANE)
        if LANE in names_in(first):
            return None
        aligned = widest_vector([first], self.width)
        arguments = f"{self.width}, {aligned}" if aligned < self.width else str(self.width)
        return f"<{arguments}>({self._at(pointer, first)}"

    def _picked(self, node: Node, pointer: str, address: Size) -> str | None:
        """Loads the aligned run in which all lanes lie, as RoPE's pairs do. Gives a lane's element of it."""
        first = self.bounds.simplify(address, {LANE: 0})
        base = first - terms_of(first).get((), 0)
        if names_in(offset := address - base) != {LANE}:
            return None
        offsets = {evaluate(offset, {LANE: lane}) for lane in range(self.width)}
        piece = widest_vector([base], min(self.width, power_of_two(max(offsets) + 1 - min(offsets))))
        start, end = min(offsets) // piece * piece, (max(offsets) // piece + 1) * piece
        # The pieces may hold elements that no lane wants, but none that the buffer lacks.
        is_inside = (start, end - 1) == (min(offsets), max(offsets)) or (
            node.name in self.body.step.reads and divides(piece, last_offset(self.body.plan, node.name) + 1)
        )
        if not is_inside or end - start > 2 * self.width or (end - start) // piece >= len(offsets):
            return None
        run = self.define(node, f"load<{end - start}, {piece}>({self._at(pointer, base + start)})", True)
        return f"{run.code}[{self.size(offset - start)}]"

    def _by_lane(self, node: Node, scalar: Callable[[], Value]) -> Value:
        """A vector whose lanes are each computed by what `scalar` emits."""
        name = self.body.namer.fresh(node.name)
        opening = f"const auto {name} = per_element<{self.width}>([&]([[maybe_unused]] int element) {{"
        with self.block(opening, "});", by_lane=True):
            result = scalar()
            self.emit(f"return {result.code};")
        return Value(name, True)

    def _cast(self, node: Node, source: Node, value: Value) -> Value:
        if source.dtype.accumulator == node.dtype == DType.FLOAT32:
            return value
        if node.dtype.is_fp8 and source.dtype.accumulator == DType.FLOAT32 and self._is_only_stored(node):
            return value
        return self.define(node, f"op::cast<{storage_type(node.dtype)}>({value.code})", value.is_vector)

    def _is_only_stored(self, node: Node) -> bool:
        """Whether the step computes nothing from `node`, so that rounding it can be left to its store."""
        users = (user for user in self.graph.users[node.name] if user.name in self.body.step.nodes)
        return all(isinstance(x.op, ops.View | ops.Concat) and self._is_only_stored(x) for x in users)

    def _is_quantized_next(self, node: Node) -> bool:
        """Whether `node` is only clamped and rounded, to FP8 or a whole number."""
        clamps = (ops.Pointwise("minimum"), ops.Pointwise("maximum"))
        return node.name not in self.graph.results and all(
            x.dtype.is_fp8
            or x.op == ops.Pointwise("round")
            or (x.op in clamps and self._is_quantized_next(x))
            for x in self.graph.users[node.name]
        )

    def _pointwise(self, node: Node, function: str, operands: list[Value]) -> Value:
        self.cite(node)
        if function == "sub" and node.dtype.is_float and self._is_extreme(self.graph[node.inputs[1]]):
            function = "sub_unfused"
        shares_divisor = function == "div" and [x.is_vector for x in operands] == [True, False]
        if shares_divisor and node.dtype.accumulator == DType.FLOAT32 and self._is_quantized_next(node):
            function = "div_by_scale"
            # Codes must be made with the very scale that is stored beside them.
            scale = self.graph[node.inputs[1]]
            while (
                isinstance(scale.op, ops.View | ops.Cast)
                and not scale.dtype.is_half
                and scale.name not in self.body.step.reads
            ):
                scale = self.graph[scale.inputs[0]]
            if scale.dtype.is_half:
                operands[1] = Value(f"op::cast<{storage_type(scale.dtype)}>({operands[1].code})")
        code = cpp_call(function, [x.code for x in operands], infix=node.dtype.is_float)
        return self.define(node, code, any(x.is_vector for x in operands))

    def _is_extreme(self, node: Node) -> bool:
        """Whether `node` shows a maximum or a minimum, such as the one that a softmax subtracts."""
        if isinstance(node.op, ops.View | ops.Cast) or node.op == ops.Pointwise("where"):
            return any(self._is_extreme(x) for x in self.graph.operands(node) if x.dtype.is_float)
        return isinstance(node.op, ops.Reduce) and node.op.function in ("max", "min")

    def _for_all_lanes(self, left: Size, right: Size) -> str | None:
        """`left < right` as one test, unless the lanes can disagree."""
        if self._varies(left, right):
            if self._varies(self.bounds.simplify((left - right) // self.width)):
                return None
            left, right = (self.bounds.simplify(side, {LANE: 0}) for side in (left, right))
        return f"{self.size(right)} >= 0" if left == -1 else f"{self.size(left)} < {self.size(right)}"

    def _declare(self, node: Node, index: Index, start: str = "") -> Value:
        """Emits a variable that branches or a loop will assign."""
        name, element = self.body.namer.fresh(node.name), compute_type(node.dtype)
        is_vector = self._varies(*index)
        kind = f"Vec<{element}, {self.width}>" if is_vector else element
        self.emit(f"{kind} {name} = {start};" if start else f"{kind} {name};")
        return Value(name, is_vector)

    def range_tests(self, node: Node, index: Index) -> list[str | None]:
        """What must hold for `index` to lie in `node`. None stands for a test on which lanes can disagree."""
        return [
            self._for_all_lanes(left, right)
            for left, right in _limits(node, index)
            if not self.bounds.at_most(left + 1, right)
        ]

    def clamped(self, node: Node, index: Index) -> Index:
        """The nearest place in `node`. All lanes must stray alike."""
        for dim in self._strays(node, index):
            nearest = f"min_of(max_of({self.size(index[dim])}, 0), {self.size(node.shape[dim] - 1)})"
            index = replaced(index, dim, self.index_variable("at", nearest, node.shape[dim]))
        return index

    def index_variable(self, wish: str, code: str, extent: Size) -> Size:
        """Emits an index that holds `code`, which is below `extent`, and gives it as a variable."""
        name = self.body.namer.fresh(wish)
        self.emit(f"[[maybe_unused]] const Index {name} = {code};")
        return self._ranging(name, name, extent)

    def _ranging(self, name: str, code: str, extent: Size) -> Size:
        """Makes `code` known to the index algebra, as a variable below `extent`."""
        self.variables[f"_{name}"] = code
        self.bounds = self.bounds.with_indices({f"_{name}": extent})
        return self.bounds.simplify(var(f"_{name}"))

    def _strays(self, node: Node, index: Index) -> list[int]:
        """The dimensions along which `index` may lie outside `node`."""
        return [dim for dim, at in enumerate(index) if not self.bounds.within(at, node.shape[dim])]

    def _padded(self, node: Node, index: Index, inner: Index, fill: ops.Scalar) -> Value:
        """A padded view: its operand at `inner`, or `fill` where that lies outside."""
        source = self.graph[node.inputs[0]]
        if any(self.bounds.at_most(right, left) for left, right in _limits(source, inner)):
            return Value(literal(fill, node.dtype))
        tests = self.range_tests(source, inner)
        if not tests:
            return self.value(source, inner)
        if None in tests:
            return self._by_lane(node, lambda: self._padded(node, index, inner, fill))
        if self._can_clamp(source, inner):
            # With no branch around them, a window's loads are issued together and share what repeats.
            nearest, is_inside = self.clamped(source, inner), " && ".join(map(str, tests))
            if str(fill) in ("0", "0.0") and (wide := self._plain_vector(source, nearest)):
                return self.define(node, f"load{wide}, {is_inside})", True)
            inside = self.value(source, nearest)
            return self.define(
                node, f"{is_inside} ? {inside.code} : {literal(fill, node.dtype)}", inside.is_vector
            )
        result = self._declare(node, index, literal(fill, node.dtype))
        with self.block(f"if ({' && '.join(map(str, tests))}) {{"):
            inside = self.value(source, inner)
            self.emit(f"{result.code} = {inside.code};")
        return result

    def _plain_vector(self, node: Node, index: Index) -> str | None:
        """The start of a vector load, if `node` is that and no more."""
        if node.name in self.body.step.reads:
            address = self._address(node, index)
            return (
                self._wide_access(self.body.pointers[node.name], address) if self._varies(address) else None
            )
        if isinstance(node.op, ops.Cast) and node.dtype == DType.FLOAT32:
            source = self.graph[node.inputs[0]]
            return self._plain_vector(source, index) if source.dtype.is_half else None
        return None

    def _can_clamp(self, source: Node, index: Index) -> bool:
        """Whether the nearest element may be read in the place of one outside."""
        return (self._reads_anywhere and not self.body.checks_indices) and all(
            not self._varies(index[dim]) and self.bounds.at_most(1, source.shape[dim])
            for dim in self._strays(source, index)
        )

    def _concat(self, node: Node, index: Index) -> Value:
        """A concatenation: a branch for each part that `index` may fall in."""
        assert isinstance(node.op, ops.Concat)
        parts = concat_parts(self.graph, node, index, self.bounds)
        if len(parts) < 2:
            return self.value(*parts[0][1]) if parts else Value(literal(0, node.dtype))
        tests = [self._for_all_lanes(index[node.op.dim], end) for end, _ in parts[:-1]]
        if None in tests and self._is_interleaving(node, index):
            # The compiler drops the lanes of each part that are not picked.
            vectors = [self.value(*access) for _, access in parts]
            picks = [f"{x.code}[element]" if x.is_vector else x.code for x in vectors]
            at = self.size(index[node.op.dim])
            choices = (f"{at} < {end} ? {pick} : " for (end, _), pick in zip(parts, picks[:-1], strict=False))
            return self._by_lane(node, lambda: Value("".join(choices) + picks[-1]))
        if None in tests:
            return self._by_lane(node, lambda: self._concat(node, index))
        result = self._declare(node, index)
        openings = [f"if ({tests[0]}) {{", *(f"}} else if ({test}) {{" for test in tests[1:]), "} else {"]
        for opening, (_, access) in zip(openings, parts, strict=True):
            with self.block(opening, ""):
                part = self.value(*access)
                self.emit(f"{result.code} = {part.code};")
        self.emit("}")
        return result

    def _is_interleaving(self, node: Node, index: Index) -> bool:
        """Whether the lane alone decides the part of a concatenation, and every lane may read every part."""
        assert isinstance(node.op, ops.Concat)
        is_static = all(isinstance(part.shape[node.op.dim], int) for part in self.graph.operands(node))
        return is_static and names_in(index[node.op.dim]) == {LANE} and not self.body.checks_indices

    def _reduced(self, node: Node, index: Index) -> Value:
        """A short reduction, in loops of the thread's own."""
        assert isinstance(node.op, ops.Reduce)
        operand, combiner = (
            self.graph[node.inputs[0]],
            f"{node.op.function.title()}<{compute_type(node.dtype)}>",
        )
        total = self._declare(node, index, f"{combiner}::identity()")
        with ExitStack() as loops:
            for dim in (dim for dim in node.op.dims if operand.shape[dim] != 1):
                index = replaced(index, dim, loops.enter_context(self.loop("term", operand.shape[dim])))
            term = self.value(operand, index)
            self.cite(node)
            self.emit(f"{total.code} = op::{_COMBINERS[node.op.function]}({total.code}, {term.code});")
        return total

    def _head_sum(self, node: Node, index: Index) -> Value:
        """A sum over the last dimension that fusion has inlined, a vector of terms at a time."""
        operand = self.graph[node.inputs[0]]
        if self.scope.by_lane or self._varies(*index) or not divides(self.width, operand.shape[-1]):
            return self._reduced(node, index)
        parts = self._declare(node, (var(LANE),), literal(0, node.dtype))
        with self.loop("terms", operand.shape[-1] // self.width) as terms:
            term = self.value(operand, (*index[:-1], self.bounds.simplify(terms * self.width + var(LANE))))
            self.emit(f"{parts.code} = {parts.code} + {term.code};")
        return self.define(node, " + ".join(f"{parts.code}[{lane}]" for lane in range(self.width)), False)

    def _gather(self, node: Node, index: Index) -> Value:
        source, *indices = self.graph.operands(node)
        values = [self.value(x, index) for x in indices]
        if any(value.is_vector for value in values):
            return self._by_lane(node, lambda: self._gather(node, index))
        self.cite(node)
        return self.value(source, self._data_index(node, source, index, values)[0])

    def _data_index(
        self, node: Node, table: Node, index: Index, values: Sequence[Value]
    ) -> tuple[Index, list[str]]:
        """The place in `table` that a gather or a scatter names, and the checked indices in it."""
        assert isinstance(node.op, ops.Gather | ops.Scatter)
        place: list[Size] = []
        checked: list[str] = []
        for size, extent in zip(node.op.index, table.shape, strict=True):
            if size is not None:
                place += compose([size], index, self.bounds)
                continue
            name = self.body.namer.fresh("at")
            arguments = f"{values[len(checked)].code}, {self.size(extent)}, fault"
            self.emit(f"const auto {name} = check_index<{boolean(node.op.wrap)}, Index>({arguments});")
            place.append(self._ranging(name, f"{name}.value", extent))
            checked.append(name)
        return tuple(place), checked


def _limits(node: Node, index: Index) -> list[tuple[Size, Size]]:
    """Pairs of which each first is less than its second where `index` lies in `node`."""
    return [pair for at, extent in zip(index, node.shape, strict=True) for pair in ((-1, at), (at, extent))]

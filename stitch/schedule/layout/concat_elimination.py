"""Concat elimination: each part is written straight into its slot in the whole, which no step computes.

    a = f(x);  b = g(x);  c = cat([a, b])       two steps write c[:n] and c[n:], and nothing is copied

A part that cannot move, such as an input, is copied into its slot. A concatenation that is a run of another's
parts, as in a DenseNet, lies inside that other one.
"""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_product, is_source, reach, strided_operands
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.layout import ALIGNMENT
from stitch.ir.pattern import ANY
from stitch.ir.symbolic.expr import Size, divides, evaluate
from stitch.ir.symbolic.index import axes
from stitch.passes.idioms import linear
from stitch.schedule.layout.assign import ConcatSlot, Placement

# With more parts than this, a reader is better off with one buffer than with a branch for each.
_FEW_PARTS = 4


def eliminate_concatenations(placement: Placement, materialized: set[str]) -> Placement:
    """`placement`, with slots for the parts of each concatenation that is worth eliminating."""
    if not any(isinstance(node.op, ops.Concat) for node in placement.graph.nodes):
        return placement
    return _ConcatEliminator(placement, materialized).run()


class _ConcatEliminator:
    def __init__(self, placement: Placement, materialized: set[str]) -> None:
        self.placement, self.graph, self.materialized = placement, placement.graph, materialized
        self.layouts = placement.layouts.copy()
        self.builder = Builder(self.graph.symbols)
        self.builder.reserved |= self.graph.by_name.keys()
        self.slots: dict[str, ConcatSlot] = {}
        # For each eliminated concatenation, the values in its slots: its parts, or copies of them.
        self.parts: dict[str, tuple[str, ...]] = {}
        # For each part, its copies, and the eliminated concatenations that it is in.
        self.copies: dict[str, list[Node]] = {}
        self.wholes_of: dict[str, list[Node]] = {}
        self.in_place = {
            *placement.overwrites,
            *placement.overwrites.values(),
            *self.graph.mutations.values(),
        }
        # Values whose buffer or layout is already decided.
        self.fixed = self.in_place | {*self.graph.outputs, *placement.constants}
        for heavy_op in filter(is_heavy_op, self.graph.nodes):
            for operand in strided_operands(self.graph, heavy_op):
                self.fixed |= {operand.name, *(operand.inputs if isinstance(operand.op, ops.View) else ())}

    def run(self) -> Placement:
        # The last comes first, so that a concatenation which grows is held once, at its full size.
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, ops.Concat) and not self._place_in_a_larger_one(node) and self._pays(node):
                self._eliminate(node)
        nodes = []
        for node in self.graph.nodes:
            nodes.append(replace(node, inputs=self.parts[node.name]) if node.name in self.parts else node)
            nodes += self.copies.get(node.name, [])
        return replace(
            self.placement,
            graph=replace(self.graph, nodes=tuple(nodes)),
            layouts=self.layouts,
            forced=self.placement.forced | {*self.slots, *self.parts},
            concat_slots=self.slots,
            eliminated_concats=frozenset(self.parts),
        )

    def _own_slot(self, whole: Node) -> ConcatSlot:
        return self.slots.get(whole.name, ConcatSlot(whole.name, 0))

    def _offsets(self, whole: Node) -> list[Size]:
        """Where each part of `whole` starts, in the outermost concatenation."""
        assert isinstance(whole.op, ops.Concat)
        stride, offsets = self.layouts.strides(whole)[whole.op.dim], [self._own_slot(whole).offset]
        for part in self.graph.operands(whole)[:-1]:
            offsets.append(offsets[-1] + part.shape[whole.op.dim] * stride)
        return offsets

    def _place_in_a_larger_one(self, concat: Node) -> bool:
        """Gives `concat` a slot in a concatenation that has its parts in a row. Says whether one has."""
        if not self._can_move(concat):
            return False
        for whole in self.wholes_of.get(concat.inputs[0], []):
            first = whole.inputs.index(concat.inputs[0])
            run = slice(first, first + len(concat.inputs))
            if whole.op == concat.op and whole.inputs[run] == concat.inputs:
                self._give_slot(concat, whole, self._offsets(whole)[first])
                self.parts[concat.name] = self.parts[whole.name][run]
                return True
        return False

    def _pays(self, whole: Node) -> bool:
        """Whether `whole` can be eliminated, and enough of its parts get into their slots for nothing."""
        parts, unit = self.graph.operands(whole), ALIGNMENT // whole.dtype.itemsize
        if whole.name in self.in_place or whole.name in self.placement.constants:
            return False
        if not all(divides(unit, offset) for offset in self._offsets(whole)):
            return False
        if not all(self.graph.bounds.at_most(1, part.type.numel) for part in parts):
            return False
        free = [part for part in parts if self._can_move(part) and self._is_written_anyway(part, whole)]
        is_inlined = whole.name not in self.materialized and whole.name not in self.slots
        if is_inlined:
            return len(free) > _FEW_PARTS and len(free) >= len(parts) - 1
        return 3 * sum(map(self._numel, free)) >= self._numel(whole) and 2 * len(free) >= len(parts)

    def _eliminate(self, whole: Node) -> None:
        names = []
        for part, offset in zip(self.graph.operands(whole), self._offsets(whole), strict=True):
            self.wholes_of.setdefault(part.name, []).append(whole)
            written = part if self._can_move(part) else self._copy(part, whole)
            self._give_slot(written, whole, offset)
            names.append(written.name)
        self.parts[whole.name] = tuple(names)

    def _copy(self, part: Node, whole: Node) -> Node:
        self.builder.origin = whole.origin
        copy = self.builder.add(ops.View(axes(part.shape)), [part], part.shape, part.dtype, part.name)
        self.copies.setdefault(part.name, []).append(copy)
        return copy

    def _give_slot(self, part: Node, whole: Node, offset: Size) -> None:
        self.slots[part.name] = ConcatSlot(self._own_slot(whole).whole, offset)
        self.layouts.place_within(part, whole)

    def _can_move(self, node: Node) -> bool:
        """Whether the step that computes `node` could write it anywhere, with any strides."""
        is_taken = node.name in self.fixed or node.name in self.slots
        return not is_taken and not is_source(node) and (is_product(node) or not is_heavy_op(node))

    def _is_written_anyway(self, part: Node, whole: Node) -> bool:
        """Whether it is in memory, or could be stored by a step that has its one large operand at hand."""
        if part.name in self.materialized or isinstance(part.op, ops.Concat):
            return True
        graph = self.graph
        reads = reach(graph, part.inputs, lambda x: x in self.materialized or is_source(graph[x]))[1]
        large = [graph[x] for x in reads if 2 * self._numel(graph[x]) > self._numel(part)]
        if len(large) != 1:
            return False
        (source,) = large
        if any(self._is_statistic_of(graph[name], part) for name in reads):
            return True
        if self._numel(source) >= 2 * self._numel(part):
            # Some columns of a merged projection, such as V. An epilogue cannot store a part of each head.
            if part.shape[-1] != whole.shape[-1]:
                return False
            is_projection = linear(ANY, ops.MatmulLike).match(graph, source) and len(source.shape) == 2
            return bool(is_projection) and divides(source.shape[0], part.type.numel)
        return len(graph.users[source.name]) == 1 and (
            is_product(source) or isinstance(source.op, ops.Reduce)
        )

    def _is_statistic_of(self, node: Node, part: Node) -> bool:
        """Whether `node` comes from a reduction over the last dimension of `part`, like a norm's scale."""
        if not part.shape or node.shape != (*part.shape[:-1], 1):
            return False
        if isinstance(node.op, ops.Reduce):
            return self.graph[node.inputs[0]].shape == part.shape
        is_pointwise = isinstance(node.op, ops.Pointwise | ops.Cast)
        return is_pointwise and any(self._is_statistic_of(x, part) for x in self.graph.operands(node))

    def _numel(self, node: Node) -> int:
        return evaluate(node.type.numel, self.graph.example_sizes)

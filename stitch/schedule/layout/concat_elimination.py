"""Concatenation by placement: each part is written where it belongs in the whole, which no step computes."""

from dataclasses import replace

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_product, is_source, reach, strided_operands
from stitch.ir.builder import Builder
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import ALIGNMENT
from stitch.ir.symbolic.expr import Size, divides, evaluate
from stitch.ir.symbolic.index import axes
from stitch.schedule.layout.assign import Placement

# With more parts than this, a reader is better off with one buffer than with a branch for each.
_FEW_PARTS = 4


def eliminate_concatenations(placement: Placement, roots: set[str]) -> Placement:
    if not any(isinstance(node.op, ops.Concat) for node in placement.graph.nodes):
        return placement
    return _Assembler(placement, roots).run()


class _Assembler:
    def __init__(self, placement: Placement, roots: set[str]) -> None:
        self.placement, self.graph, self.roots = placement, placement.graph, roots
        self.layouts = placement.layouts
        self.namer = Builder(self.graph.symbols)
        self.namer.reserved |= self.graph.by_name.keys()
        self.within: dict[str, tuple[str, Size]] = {}
        self.parts: dict[str, tuple[str, ...]] = {}
        self.copies: dict[str, list[Node]] = {}
        self.hosts_of: dict[str, list[Node]] = {}
        self.in_place = {*placement.inside, *placement.inside.values(), *self.graph.mutations.values()}
        self.fixed = self.in_place | {*self.graph.outputs, *placement.constants}
        for heavy_op in filter(is_heavy_op, self.graph.nodes):
            for operand in strided_operands(self.graph, heavy_op):
                self.fixed |= {operand.name, *(operand.inputs if isinstance(operand.op, ops.View) else ())}

    def run(self) -> Placement:
        # The last comes first, so that a concatenation which grows is held once, at its full size.
        for node in reversed(self.graph.nodes):
            if isinstance(node.op, ops.Concat) and not self._found_in_another(node) and self._pays(node):
                self._assemble(node)
        nodes = []
        for node in self.graph.nodes:
            nodes.append(replace(node, inputs=self.parts[node.name]) if node.name in self.parts else node)
            nodes += self.copies.get(node.name, [])
        graph = replace(self.graph, nodes=tuple(nodes))
        pinned = self.placement.pinned | {*self.within, *self.parts}
        return replace(
            self.placement, graph=graph, pinned=pinned, within=self.within, assembled=set(self.parts)
        )

    def _offsets(self, whole: Node) -> list[Size]:
        assert isinstance(whole.op, ops.Concat)
        stride, offsets = self.layouts.strides(whole)[whole.op.dim], [self.within.get(whole.name, ("", 0))[1]]
        for part in self.graph.operands(whole)[:-1]:
            offsets.append(offsets[-1] + part.shape[whole.op.dim] * stride)
        return offsets

    def _found_in_another(self, node: Node) -> bool:
        if not self._can_move(node):
            return False
        for host in self.hosts_of.get(node.inputs[0], []):
            first = host.inputs.index(node.inputs[0])
            run = slice(first, first + len(node.inputs))
            if host.op == node.op and host.inputs[run] == node.inputs:
                self._put(node, host, self._offsets(host)[first])
                self.parts[node.name] = self.parts[host.name][run]
                return True
        return False

    def _pays(self, whole: Node) -> bool:
        parts, unit = self.graph.operands(whole), ALIGNMENT // whole.dtype.itemsize
        if whole.name in self.in_place or whole.name in self.placement.constants:
            return False
        if not all(divides(unit, offset) for offset in self._offsets(whole)):
            return False
        if not all(self.graph.bounds.at_most(1, part.type.numel) for part in parts):
            return False
        free = [part for part in parts if self._can_move(part) and self._is_written_anyway(part)]
        if whole.name not in self.roots and whole.name not in self.within:
            return len(free) > _FEW_PARTS and len(free) >= len(parts) - 1
        return 3 * sum(map(self._numel, free)) >= self._numel(whole) and 2 * len(free) >= len(parts)

    def _assemble(self, whole: Node) -> None:
        names = []
        for part, offset in zip(self.graph.operands(whole), self._offsets(whole), strict=True):
            self.hosts_of.setdefault(part.name, []).append(whole)
            placed = part
            if not self._can_move(part):
                self.namer.origin = whole.origin
                placed = self.namer.add(ops.View(axes(part.shape)), [part], part.shape, part.dtype, part.name)
                self.copies.setdefault(part.name, []).append(placed)
            self._put(placed, whole, offset)
            names.append(placed.name)
        self.parts[whole.name] = tuple(names)

    def _put(self, part: Node, whole: Node, offset: Size) -> None:
        self.within[part.name] = self.within.get(whole.name, (whole.name, 0))[0], offset
        self.layouts.place_within(part, whole)

    def _can_move(self, node: Node) -> bool:
        is_taken = node.name in self.fixed or node.name in self.within
        return not is_taken and not is_source(node) and (is_product(node) or not is_heavy_op(node))

    def _is_written_anyway(self, part: Node) -> bool:
        """Whether it is in memory, or else could be stored in place of the one value that it is made from."""
        if part.name in self.roots or isinstance(part.op, ops.Concat):
            return True
        graph = self.graph
        reads = reach(graph, part.inputs, lambda x: x in self.roots or is_source(graph[x]))[1]
        large = [graph[x] for x in reads if 2 * self._numel(graph[x]) > self._numel(part)]
        if len(large) != 1 or self._numel(large[0]) >= 2 * self._numel(part):
            return False
        return len(graph.users[large[0].name]) == 1 and (
            is_product(large[0]) or isinstance(large[0].op, ops.Reduce)
        )

    def _numel(self, node: Node) -> int:
        return evaluate(node.type.numel, self.graph.example_sizes)


def written_parts(graph: Graph, assembled: set[str], name: str) -> list[str]:
    """The values that steps write to make `name`."""
    return reach(graph, [name], lambda x: x not in assembled)[1]

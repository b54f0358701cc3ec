"""Decides what must be in memory whatever is fused, and in which layout.

It adds the copies that make this possible: for an operand that an anchor cannot read where it lies, for a
scatter that cannot work in place, and for results that need a buffer of their own.
"""

from collections import Counter
from dataclasses import dataclass, field

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_source, stored_positions
from stitch.ir.builder import Builder
from stitch.ir.constant_values import find_constants, find_weight_values
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import Layouts, Order, channels_last, row_major, strided
from stitch.ir.symbolic.expr import Size, evaluate
from stitch.ir.symbolic.index import dense_strides
from stitch.passes.canonical.dce import remove_dead_code


@dataclass(frozen=True)
class Placement:
    """`pinned` values are in memory. `inside` maps a value to the one whose storage it takes over.

    `within` gives a concatenation that a value lies in, and its offset there. One that is `assembled` is
    whole once its parts have been written.
    """

    graph: Graph
    layouts: Layouts
    pinned: set[str]
    inside: dict[str, str]
    constants: set[str]
    within: dict[str, tuple[str, Size]] = field(default_factory=dict)
    assembled: set[str] = field(default_factory=set)


def place_values(graph: Graph, *, fuse_epilogues: bool) -> Placement:
    return _Placer(graph, fuse_epilogues).run()


class _Placer:
    def __init__(self, graph: Graph, fuse_epilogues: bool) -> None:
        self.old = graph
        self.fuse_epilogues = fuse_epilogues
        self.builder = Builder(graph.symbols, graph.precision)
        self.builder.reserved |= graph.by_name.keys()
        self.layouts = Layouts(graph.example_sizes)
        self.constants = find_constants(graph)
        self.weight_values = find_weight_values(graph)
        self.pinned: set[str] = set()
        self.inside: dict[str, str] = {}
        self.per_call: set[str] = set()
        self.copies: dict[tuple[str, Order | None], Node] = {}
        self.uses = Counter([*(name for node in graph.nodes for name in node.inputs), *graph.results])

    def run(self) -> Placement:
        for node in self.old.nodes:
            self.builder.origin, self.builder.hint = node.origin, node.name
            operands = [self.builder.nodes[name] for name in node.inputs]
            if is_heavy_op(node):
                for position in stored_positions(node):
                    operands[position] = self._anchor_operand(node, position, operands[position])
            elif isinstance(node.op, ops.Scatter):
                operands[0] = self._scatter_base(node, operands[0])
            elif node.op == ops.Cast(stored=True):
                self.pinned.add(node.name)
            is_output = node.name in self.old.outputs and not isinstance(node.op, ops.Scatter)
            kept = self.builder.keep(node, operands)
            self.layouts.place(kept, operands, row_major(node) if is_output else None)
        outputs = [self._output(position) for position in range(len(self.old.outputs))]
        staged = {target: self._staged(target, value) for target, value in self.old.mutations.items()}
        # The copies home come last, so that every reader of an old value stands before them.
        mutations = {target: self._copy_home(target, value) for target, value in staged.items()}
        graph = remove_dead_code(self.builder.finish(outputs, mutations))
        constants = find_constants(graph) - self.per_call
        return Placement(graph, self.layouts, self.pinned & graph.by_name.keys(), self.inside, constants)

    def _twin(self, node: Node, order: Order | None = None) -> Node:
        """A new node with the same values. That of a view reads the view's source."""
        self.builder.hint = node.name
        if isinstance(node.op, ops.View) and node.name not in self.pinned:
            twin = self.builder.add(node.op, self.builder.operands(node), node.shape, node.dtype)
        else:
            twin = self.builder.copy(node)
        self.layouts.place(twin, self.builder.operands(twin), order)
        return twin

    def _copy(self, node: Node, order: Order | None = None) -> Node:
        copy = self._twin(node, order)
        self.pinned.add(copy.name)
        return copy

    def _anchor_operand(self, heavy_op: Node, position: int, operand: Node) -> Node:
        wants_depth_last = self._is_matmul_weight(heavy_op, position, operand)
        base = self.builder.operands(operand)[0] if isinstance(operand.op, ops.View) else operand
        # Transposing a weight pays only if it is done once.
        must_be_depth_last = wants_depth_last and operand.name in self.constants
        if self._readable(heavy_op, operand, base, must_be_depth_last) and not self._is_share(operand, base):
            self.pinned.add(base.name)
            # A private view, so that nothing else can put it in memory in another layout.
            return operand if operand is base else self._twin(operand)
        order: Order | None = (1, 0) if wants_depth_last else row_major(operand)
        if isinstance(heavy_op.op, ops.Attention) and self.layouts.orders[operand.name][-1] == 3:
            order = None
        elif isinstance(heavy_op.op, ops.Convolution):
            order = channels_last(operand)
        if (operand.name, order) not in self.copies:
            self.copies[operand.name, order] = self._copy(operand, order)
        return self.copies[operand.name, order]

    def _is_matmul_weight(self, heavy_op: Node, position: int, operand: Node) -> bool:
        is_second = isinstance(heavy_op.op, ops.Matmul) and position == 1
        return is_second and len(operand.shape) == 2 and operand.name in self.weight_values

    def _readable(self, heavy_op: Node, operand: Node, base: Node, depth_last: bool) -> bool:
        bounds = self.builder.bounds
        is_matmul = isinstance(heavy_op.op, ops.Matmul)
        view = strided(operand, base, self.layouts.strides(base), bounds, matrix=is_matmul)
        if view is None:
            return False
        if is_matmul:
            forms = [view.transposed] if depth_last else [view, view.transposed]
            return any(form.row_pitch(bounds) is not None for form in forms)
        if isinstance(heavy_op.op, ops.Convolution):
            dense = dense_strides(operand.shape, channels_last(operand))
            moves = zip(operand.shape, view.strides, dense, strict=True)
            return view.offset == 0 and all(extent == 1 or found == wanted for extent, found, wanted in moves)
        return view.is_aligned if isinstance(heavy_op.op, ops.Attention) else True

    def _is_share(self, operand: Node, base: Node) -> bool:
        """Whether `operand` is part of a product whose other parts an epilogue will work on."""
        sizes = self.old.example_sizes
        if not self.fuse_epilogues or evaluate(operand.type.numel, sizes) >= evaluate(base.type.numel, sizes):
            return False
        source = self.old[base.name]
        is_biased = isinstance(source.op, ops.Pointwise) and source.op.function == "add"
        if not any(
            isinstance(x.op, ops.Matmul) for x in (self.old.operands(source) if is_biased else [source])
        ):
            return False
        parts = self.old.users[base.name]
        return any(not is_heavy_op(user) for part in parts for user in self.old.users[part.name])

    def _scatter_base(self, scatter: Node, base: Node) -> Node:
        if not self._can_overwrite(scatter, base):
            base = self._copy(base, row_major(base))
            self.per_call |= set() if scatter.name in self.constants else {base.name}
        self.pinned.add(base.name)
        self.inside[scatter.name] = base.name
        return base

    def _can_overwrite(self, scatter: Node, base: Node) -> bool:
        if self.uses[base.name] > 1:
            return False
        if not is_source(base):
            return base.name not in self.constants
        # A source may be overwritten only by a chain of scatters that ends in its own new value.
        while scatter.name != self.old.mutations.get(base.name):
            users = self.old.users[scatter.name]
            if self.uses[scatter.name] != 1 or not users:
                return False
            if not isinstance(users[0].op, ops.Scatter) or users[0].inputs[0] != scatter.name:
                return False
            scatter = users[0]
        return True

    def _home(self, name: str) -> Node:
        while name in self.inside:
            name = self.inside[name]
        return self.builder.nodes[name]

    def _staged(self, target: str, value: str) -> Node:
        """The new value of `target`, in memory that no other mutation will overwrite."""
        new, home = self.builder.nodes[value], self._home(value)
        if self._updates_in_place(target, new):
            self.inside[value] = target
        staged = self._copy(new) if is_source(home) and home.name != target else new
        if not is_source(staged):
            self.pinned.add(staged.name)
        return staged

    def _updates_in_place(self, target: str, new: Node) -> bool:
        """Whether `target` is read only on the way to its new value, each element for its own place."""
        node = self.old[target]
        while node.name != new.name:
            users = self.old.users[node.name]
            if (
                self.uses[node.name] != 1
                or not users
                or not isinstance(users[0].op, ops.Pointwise | ops.Cast)
            ):
                return False
            node = users[0]
        is_private = new.name != target and self.uses[new.name] == 1
        return is_private and self.layouts.orders[new.name] == row_major(new)

    def _copy_home(self, target: str, staged: Node) -> Node:
        if self._home(staged.name).name == target:
            return staged
        final = self._copy(staged, row_major(staged))
        self.per_call.add(final.name)
        self.inside[final.name] = target
        return final

    def _output(self, position: int) -> Node:
        name = self.old.outputs[position]
        node = self.builder.nodes[name]
        is_shared = (
            name in self.old.outputs[:position] or name in self.constants or is_source(self._home(name))
        )
        if is_shared or self.layouts.orders[name] != row_major(node):
            node = self._copy(node, row_major(node))
            self.per_call.add(node.name)
        self.pinned.add(node.name)
        return node

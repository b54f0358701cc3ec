"""Decides what must be in memory whatever is fused, and in which layout.

It adds the copies that make this possible: for an operand that a heavy op cannot read where it lies, for a
scatter that cannot work in place, and for results that need a buffer of their own.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from stitch.ir import ops
from stitch.ir.access import (
    gives_states,
    is_heavy_op,
    is_quantized,
    is_source,
    stateful_twin,
    stored_positions,
)
from stitch.ir.builder import Builder
from stitch.ir.constant_values import find_constants, find_weight_values
from stitch.ir.graph import Graph, Node
from stitch.ir.layout import ALIGNMENT, Layouts, Order, channels_last, row_major, strided
from stitch.ir.pattern import ANY
from stitch.ir.symbolic.expr import Size, divides, evaluate
from stitch.ir.symbolic.index import dense_strides
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.idioms import linear
from stitch.schedule.fusion.scan_epilogue import is_fusing_scan


class ConcatSlot(NamedTuple):
    """Where a value lies in an eliminated concatenation: at `offset` elements in the outermost `whole`."""

    whole: str
    offset: Size


@dataclass(frozen=True)
class Placement:
    """A graph with its copies, and all that is decided about its values' memory before fusion."""

    graph: Graph
    layouts: Layouts
    # The values that get a buffer, whatever is fused.
    forced: frozenset[str]
    # For each value that is computed in place, the one whose storage it takes over.
    overwrites: Mapping[str, str]
    # The values that are computed when weights are set, and not in each call.
    constants: frozenset[str]
    concat_slots: Mapping[str, ConcatSlot] = field(default_factory=dict)
    # These are whole once their parts have been written.
    eliminated_concats: frozenset[str] = frozenset()


def place_values(graph: Graph, *, fuse_epilogues: bool) -> Placement:
    """Gives every value a memory order, and forces buffers for heavy ops' operands and for results."""
    return _Placer(graph, fuse_epilogues).run()


def _convolution_order(convolution: Node, position: int, operand: Node) -> Order:
    """Channels last. A depthwise convolution's filters are its channels."""
    if isinstance(convolution.op, ops.DepthwiseConv) and position == 1:
        return (*range(1, len(operand.shape)), 0)
    return channels_last(operand)


class _Placer:
    """Rebuilds the graph `old` node by node, with the copies that it needs."""

    def __init__(self, graph: Graph, fuse_epilogues: bool) -> None:
        self.old = graph
        self.fuse_epilogues = fuse_epilogues
        self.builder = Builder(graph.symbols, graph.precision)
        self.builder.reserved |= graph.by_name.keys()
        self.layouts = Layouts(graph.example_sizes)
        self.constants = find_constants(graph)
        self.weight_values = find_weight_values(graph)
        self.forced: set[str] = set()
        self.overwrites: dict[str, str] = {}
        # Copies of constants that each call must make anew, as it hands them out or overwrites them.
        self.per_call: set[str] = set()
        self.copies: dict[tuple[str, Order | None], Node] = {}
        # Stateful twins run as one step, and so are one use of their operands.
        readers = (x for x in graph.nodes if gives_states(x) or not stateful_twin(graph, x))
        self.uses = Counter([*(name for node in readers for name in node.inputs), *graph.results])

    def run(self) -> Placement:
        for node in self.old.nodes:
            self.builder.origin, self.builder.hint = node.origin, node.name
            operands = [self.builder.nodes[name] for name in node.inputs]
            if isinstance(node.op, ops.Stateful):
                operands = self._stateful_operands(node, operands, node.op.leading)
            elif is_heavy_op(node) and not is_fusing_scan(self.old, node):
                for position in stored_positions(node):
                    operands[position] = self._heavy_operand(node, position, operands[position])
            elif isinstance(node.op, ops.Scatter):
                operands[0] = self._scatter_base(node, operands[0])
            is_row_major = node.name in self.old.outputs and not isinstance(node.op, ops.Scatter)
            if isinstance(node.op, ops.Materialize):
                # From here on the request is plan data, and the node a cast that changes nothing.
                node, is_row_major = replace(node, op=ops.Cast()), True
                self.forced.add(node.name)
            kept = self.builder.keep(node, operands)
            self.layouts.place(kept, operands, row_major(node) if is_row_major else None)
        outputs = [self._output(position) for position in range(len(self.old.outputs))]
        staged = {mutated: self._staged(mutated, value) for mutated, value in self.old.mutations.items()}
        # The copies back come last, so that every reader of an old value stands before them.
        mutations = {mutated: self._copy_back(mutated, value) for mutated, value in staged.items()}
        graph = remove_dead_code(self.builder.finish(outputs, mutations))
        constants = frozenset(find_constants(graph) - self.per_call)
        forced = frozenset(x.name for x in graph.nodes if x.name in self.forced and not is_source(x))
        return Placement(graph, self.layouts, forced, self.overwrites, constants)

    def _duplicate(self, node: Node, order: Order | None = None) -> Node:
        """A new node with the same values. That of a view reads the view's source."""
        self.builder.hint = node.name
        if isinstance(node.op, ops.View) and node.name not in self.forced:
            duplicate = self.builder.add(node.op, self.builder.operands(node), node.shape, node.dtype)
        else:
            duplicate = self.builder.copy(node)
        self.layouts.place(duplicate, self.builder.operands(duplicate), order)
        return duplicate

    def _copy(self, node: Node, order: Order | None = None) -> Node:
        """A duplicate of `node` with a buffer of its own."""
        copy = self._duplicate(node, order)
        self.forced.add(copy.name)
        return copy

    def _heavy_operand(self, heavy_op: Node, position: int, operand: Node) -> Node:
        """What `heavy_op` reads for `operand`: the value where it lies, or a copy in a layout that suits."""
        wants_k_major = self._is_matmul_weight(heavy_op, position, operand)
        base = self.builder.operands(operand)[0] if isinstance(operand.op, ops.View) else operand
        # Transposing a weight pays only if it is done once.
        must_be_k_major = wants_k_major and operand.name in self.constants
        if isinstance(heavy_op.op, ops.NarrowMatmul):
            wants_k_major = must_be_k_major = position == 1
        # The gate beside a recurrence's input is read from the GEMM's output, which is so stored in any case.
        is_split_off = not isinstance(heavy_op.op, ops.Stateful) and self._is_slice_for_an_epilogue(
            operand, base
        )
        if self._readable(heavy_op, position, operand, base, must_be_k_major) and not is_split_off:
            self.forced.add(base.name)
            # A private view, so that nothing else can put it in memory in another layout.
            return operand if operand is base else self._duplicate(operand)
        order: Order | None = (1, 0) if wants_k_major else row_major(operand)
        if isinstance(heavy_op.op, ops.AttentionLike) and self.layouts.orders[operand.name][-1] == 3:
            order = None
        elif isinstance(heavy_op.op, ops.RoutedMatmul) and position == 1:
            order = (0, 2, 1)
        elif isinstance(heavy_op.op, ops.ConvolutionLike):
            order = _convolution_order(heavy_op, position, operand)
        if (operand.name, order) not in self.copies:
            self.copies[operand.name, order] = self._copy(operand, order)
        return self.copies[operand.name, order]

    def _stateful_operands(self, node: Node, operands: list[Node], at: int) -> list[Node]:
        """The operands that `node` shares with its twin. Its states, `at` that position, are row-major."""
        twin = stateful_twin(self.old, node)
        if twin and twin.name in self.builder.nodes:
            return self.builder.operands(self.builder.nodes[twin.name])
        placed = [x if n == at else self._heavy_operand(node, n, x) for n, x in enumerate(operands)]
        if len(placed) > at:
            states, update = placed[at], node if gives_states(node) else twin
            if isinstance(states.op, ops.View) or self.layouts.orders[states.name] != row_major(states):
                states = self._copy(states, row_major(states))
                self.per_call.add(states.name)
            # Packed sequences leave the other rows as they are.
            if update and (len(placed) > at + 1 or self._can_overwrite(update, states)):
                states = self._scatter_base(update, states)
            self.forced.add(states.name)
            placed[at] = states
        return placed

    def _is_matmul_weight(self, heavy_op: Node, position: int, operand: Node) -> bool:
        is_second = isinstance(heavy_op.op, ops.MatmulLike) and position == 1
        return is_second and len(operand.shape) == 2 and operand.name in self.weight_values

    def _readable(self, heavy_op: Node, position: int, operand: Node, base: Node, k_major: bool) -> bool:
        """Whether the kernels of `heavy_op` can read `operand` through strides into the buffer of `base`."""
        bounds = self.builder.bounds
        is_matmul = isinstance(heavy_op.op, ops.MatmulLike)
        view = strided(operand, base, self.layouts.strides(base), bounds, matrix=is_matmul)
        if view is None:
            return False
        if is_quantized(heavy_op):
            # No kernel of the library's stands behind these, to take any other layout.
            form = view.transposed if k_major else view
            pitch = form.row_pitch(bounds)
            is_table = (
                operand is base and operand.name in self.forced and not k_major and operand.dtype.bits > 16
            )
            return pitch is not None and (
                is_table or (form.is_aligned and divides(ALIGNMENT // form.itemsize, pitch))
            )
        if is_matmul:
            forms = [view.transposed] if k_major else [view, view.transposed]
            return any(form.row_pitch(bounds) is not None for form in forms)
        if isinstance(heavy_op.op, ops.ConvolutionLike):
            order = _convolution_order(heavy_op, position, operand)
            if isinstance(heavy_op.op, ops.DepthwiseConv) and position == 0:
                return replace(view, strides=tuple(view.strides[dim] for dim in order)).is_aligned
            dense = dense_strides(operand.shape, order)
            moves = zip(operand.shape, view.strides, dense, strict=True)
            return view.offset == 0 and all(extent == 1 or found == wanted for extent, found, wanted in moves)
        if isinstance(heavy_op.op, ops.RoutedMatmul) and len(operand.shape) in (2, 3):
            rows = view.transposed if len(operand.shape) == 3 else view
            follow = (
                len(operand.shape) == 2
                or rows.shape[0] == 1
                or rows.strides[0] == rows.shape[1] * rows.strides[1]
            )
            return rows.is_aligned and follow and rows.row_pitch(bounds) is not None
        is_heads = isinstance(heavy_op.op, ops.AttentionLike) and len(operand.shape) == 4
        return view.is_aligned or not is_heads

    def _is_slice_for_an_epilogue(self, operand: Node, base: Node) -> bool:
        """Whether `operand` is a slice of a GEMM's output, whose other parts an epilogue will work on."""
        sizes = self.old.example_sizes
        if not self.fuse_epilogues or evaluate(operand.type.numel, sizes) >= evaluate(base.type.numel, sizes):
            return False
        if not linear(ANY, ops.MatmulLike).match(self.old, self.old[base.name]):
            return False
        parts = self.old.users[base.name]
        return any(not is_heavy_op(user) for part in parts for user in self.old.users[part.name])

    def _scatter_base(self, scatter: Node, base: Node) -> Node:
        """The buffer that `scatter` updates in place: that of `base`, or a copy if `base` is needed again."""
        if not self._can_overwrite(scatter, base):
            base = self._copy(base, row_major(base))
            if scatter.name not in self.constants:
                self.per_call.add(base.name)
        self.forced.add(base.name)
        self.overwrites[scatter.name] = base.name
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

    def _storage_owner(self, name: str) -> Node:
        """The first value in the chain of updates in place that leads to `name`."""
        while name in self.overwrites:
            name = self.overwrites[name]
        return self.builder.nodes[name]

    def _staged(self, mutated: str, value: str) -> Node:
        """The new value of `mutated`, in memory that no other mutation will overwrite."""
        new, owner = self.builder.nodes[value], self._storage_owner(value)
        if self._updates_in_place(mutated, new):
            self.overwrites[value] = mutated
        staged = self._copy(new) if is_source(owner) and owner.name != mutated else new
        if not is_source(staged):
            self.forced.add(staged.name)
        return staged

    def _updates_in_place(self, mutated: str, new: Node) -> bool:
        """Whether `mutated` is read only on the way to its new value, each element for its own index."""
        node = self.old[mutated]
        while node.name != new.name:
            users = self.old.users[node.name]
            if (
                self.uses[node.name] != 1
                or not users
                or not isinstance(users[0].op, ops.Pointwise | ops.Cast)
            ):
                return False
            node = users[0]
        is_private = new.name != mutated and self.uses[new.name] == 1
        return is_private and self.layouts.orders[new.name] == row_major(new)

    def _copy_back(self, mutated: str, staged: Node) -> Node:
        """The new value of `mutated`, in the storage of `mutated`."""
        if self._storage_owner(staged.name).name == mutated:
            return staged
        final = self._copy(staged, row_major(staged))
        self.per_call.add(final.name)
        self.overwrites[final.name] = mutated
        return final

    def _output(self, position: int) -> Node:
        """An output in a row-major buffer that nothing else shares."""
        name = self.old.outputs[position]
        node = self.builder.nodes[name]
        is_shared = (
            name in self.old.outputs[:position]
            or name in self.constants
            or is_source(self._storage_owner(name))
        )
        if is_shared or self.layouts.orders[name] != row_major(node):
            node = self._copy(node, row_major(node))
            self.per_call.add(node.name)
        self.forced.add(node.name)
        return node

"""Adds up the weights of linear layers that read one input and whose results are added.

    x @ w + (x @ a) @ b * s            ->  x @ (w + a @ b * s)      a LoRA adapter
    bn(conv3x3(x)) + bn(conv1x1(x))    ->  conv3x3(x) + shift       a RepVGG block

The sum is taken in float32 when the weights are packed, and rounded once.
"""

from dataclasses import dataclass, replace
from functools import partial, reduce
from itertools import product

from stitch.ir import ops
from stitch.ir.access import Access, is_plain_view, look_through
from stitch.ir.constant_values import is_private_weight
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape, names_in
from stitch.ir.symbolic.index import axes, over, reshaped
from stitch.passes.reassociate.rewriting import RewriteRule, varying_dims
from stitch.target.spec import Target

# How far below an addition its terms are looked for.
_DEEPEST_SUM = 2


@dataclass(frozen=True)
class _Branch:
    """A matmul or a convolution, and the `steps` by which constants then scale and shift its channels."""

    layer: Node
    steps: tuple[tuple[ops.PointwiseFunction, Node], ...] = ()

    @property
    def channel_dim(self) -> int:
        return 1 if isinstance(self.layer.op, ops.Convolution) else -1


class ParallelBranches(RewriteRule):
    """Matches an addition that has such a branch on each side."""

    def __init__(self, graph: Graph, target: Target) -> None:
        super().__init__(graph, target)
        # For each summed weight, its value before rounding, to which a further branch is added.
        self._unrounded: dict[str, Node] = {}

    def replace(self, node: Node, operands: list[Node]) -> Node | None:
        if node.op != ops.Pointwise("add") or not node.dtype.is_float or self.is_constant(node):
            return None
        sides = [self._terms(x, _DEEPEST_SUM) for x in operands]
        for left, right in product(*sides):
            if not (first := self._branch(left)) or not (second := self._branch(right)):
                continue
            if total := self._merged(first, second, node) or self._merged(second, first, node):
                others = (x for side in sides for x in side if x not in (left, right))
                return reduce(partial(self.builder.pointwise, "add"), others, total)
        return None

    def _terms(self, x: Node, depth: int) -> list[Node]:
        parts = self.builder.operands(x)
        if (
            not depth
            or x.op != ops.Pointwise("add")
            or not self.is_private(x)
            or any(map(self._repeats_a_constant, parts))
        ):
            return [x]
        return [term for part in parts for term in self._terms(part, depth - 1)]

    def _branch(self, x: Node) -> _Branch | None:
        if not self.is_private(x) or self.is_constant(x) or not x.dtype.is_float or x.dtype.is_fp8:
            return None
        operands = self.builder.operands(x)
        match x.op:
            case ops.Matmul() | ops.Convolution(transposed=False):
                is_batched = isinstance(x.op, ops.Matmul) and len(x.shape) > 2
                return _Branch(x) if not is_batched and self._is_plain_weight(operands[1]) else None
            case ops.Cast():
                return self._branch(operands[0])
            case ops.View() if self._keeps_rows(x):
                found = self._branch(operands[0])
                return found if found and isinstance(found.layer.op, ops.Matmul) else None
            case ops.Pointwise("add" | "sub" | "mul" | "div" as function):
                swaps = function in ops.COMMUTATIVE and self._repeats_a_constant(operands[0])
                value, constant = operands[::-1] if swaps else operands
                found = self._branch(value) if self._repeats_a_constant(constant) else None
                if found and varying_dims(constant) <= {found.channel_dim % len(x.shape)}:
                    return replace(found, steps=(*found.steps, (function, constant)))
        return None

    def _repeats_a_constant(self, x: Node) -> bool:
        """Whether `x` is a constant, but for how often a dynamic size repeats it."""
        return isinstance(x.op, ops.Full) or (
            self.is_constant(self.unwrapped(x)[0]) and self.is_constant(self.compact(x))
        )

    def _keeps_rows(self, view: Node) -> bool:
        """Whether `view` only reshapes the dimensions before the last."""
        (source,), bounds = self.builder.operands(view), over(self.builder.bounds, view.shape)
        is_alike = view.shape[-1:] == source.shape[-1:] and view.type.numel == source.type.numel
        return is_alike and view.op == ops.View(reshaped(source.shape, view.shape, bounds))

    def _is_plain_weight(self, x: Node) -> bool:
        """A quantised weight would lose its codes, and a shared one would be stored twice."""
        if x.name in self._unrounded:
            return True
        if x.name not in self.graph.by_name or not self.is_constant(x) or names_in(*x.shape):
            return False
        stored, _ = look_through(self.builder, x, axes(x.shape), over(self.builder.bounds, x.shape))
        is_wide = isinstance(stored.op, ops.Weight) and stored.dtype.is_float and not stored.dtype.is_fp8
        return is_wide and is_private_weight(self.graph, x.name)

    def _merged(self, main: _Branch, other: _Branch, like: Node) -> Node | None:
        """The sum of both, computed by a layer like that of `main`."""
        builder, (x, weight) = self.builder, self.builder.operands(main.layer)
        added = self._as_weight_of(main.layer, other.layer)
        if added is None:
            return None
        (own, own_shift), (added, shift) = self._scaled(main, self._wide(weight)), self._scaled(other, added)
        total = builder.pointwise("add", own, builder.cast(added, own.dtype))
        weight = builder.cast(total, weight.dtype)
        self._unrounded[weight.name] = total
        result = builder.reshape(
            builder.add(main.layer.op, [x, weight], main.layer.shape, x.dtype), like.shape
        )
        if own_shift and shift:
            shift = builder.pointwise("add", own_shift, builder.cast(shift, own_shift.dtype))
        if shift := shift or own_shift:
            shift = self._along(shift, main.channel_dim, len(like.shape))
            # A linear layer's bias keeps its type, in which the library's epilogue takes it.
            dtype = like.dtype if main.channel_dim == -1 else shift.dtype
            result = builder.pointwise("add", builder.cast(result, dtype), builder.cast(shift, dtype))
        return builder.cast(result, like.dtype)

    def _as_weight_of(self, main: Node, other: Node) -> Node | None:
        """The weight with which the layer `main` would give the result of `other`."""
        builder = self.builder
        (x, weight), (other_x, other_weight) = builder.operands(main), builder.operands(other)
        if type(main.op) is not type(other.op) or main.shape != other.shape:
            return None
        if self._shown(x) == self._shown(other_x) and x.shape == other_x.shape and x.dtype == other_x.dtype:
            return (
                self._among_taps(main, other)
                if isinstance(main.op, ops.Convolution)
                else self._wide(other_weight)
            )
        down = self._branch(other_x) if isinstance(other.op, ops.Matmul) else None
        if down is None or down.steps or not isinstance(down.layer.op, ops.Matmul):
            return None
        other_x, first = builder.operands(down.layer)
        if self._shown(x) != self._shown(other_x) or x.shape != other_x.shape:
            return None
        return builder.matmul(*(builder.cast(y, weight.dtype.accumulator) for y in (first, other_weight)))

    def _among_taps(self, main: Node, other: Node) -> Node | None:
        """The filters of `other`, padded to those of `main`, if they lie within them."""
        assert isinstance(main.op, ops.Convolution)
        assert isinstance(other.op, ops.Convolution)
        large, small = (self.builder.operands(layer)[1] for layer in (main, other))
        if replace(other.op, padding=main.op.padding) != main.op:
            return None
        place = list(axes(large.shape))
        for dim, (taps, own) in enumerate(
            zip(*(evaluate_shape(w.shape[2:], {}) for w in (large, small)), strict=True)
        ):
            start, rest = divmod(main.op.padding[dim] - other.op.padding[dim], main.op.dilation[dim])
            if rest or not 0 <= start <= taps - own:
                return None
            place[2 + dim] -= start
        return self.builder.view(self._wide(small), large.shape, place, 0.0)

    def _shown(self, x: Node) -> Access:
        """The elements that `x` shows, behind views and casts that lose nothing."""

        def is_exact(node: Node) -> bool:
            (source,) = self.builder.operands(node)
            return is_plain_view(node) or (source.dtype.is_half and node.dtype == source.dtype.accumulator)

        return look_through(self.builder, x, axes(x.shape), over(self.builder.bounds, x.shape), is_exact)

    def _scaled(self, branch: _Branch, weight: Node) -> tuple[Node, Node | None]:
        """`weight` times the scales of `branch`, and the shift of each channel that is left."""
        apply, shift = self.builder.pointwise, None
        for function, constant in branch.steps:
            constant = self.compact(constant)
            constant = self._wide(self.builder.reshape(constant, (constant.type.numel,)), weight)
            if function in ("mul", "div"):
                dim = 0 if branch.channel_dim == 1 else -1
                weight = apply(function, weight, self._along(constant, dim, len(weight.shape)))
                shift = shift and apply(function, shift, constant)
            else:
                shift = apply(function, shift or 0.0, constant)
        return weight, shift

    def _along(self, vector: Node, dim: int, rank: int) -> Node:
        return self.builder.reshape(vector, (*vector.shape, *(1,) * (rank - 1 - dim % rank)))

    def _wide(self, x: Node, like: Node | None = None) -> Node:
        dtype = (like or x).dtype.accumulator
        if isinstance(x.op, ops.Full):
            return self.builder.full(x.op.value, x.shape, dtype)
        return self._unrounded.get(x.name) or self.builder.cast(x, dtype)

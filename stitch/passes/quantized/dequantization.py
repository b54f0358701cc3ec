"""Reads a matmul's operand back to its codes and scales, through any views, casts and concatenations.

    (cast(w >> 4 & 15) - z) * s  ->  codes = w >> 4 & 15, zero = z, scale = s

Roundings on the way are ignored, as in the float64 reference.
"""

from collections.abc import Callable
from dataclasses import dataclass, replace

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_plain_view, operand_accesses
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, evaluate, names_in, var
from stitch.ir.symbolic.index import Index
from stitch.ir.types import DType
from stitch.passes.quantized.ranges import may_wrap, range_of

FREE = ("_free_0", "_free_1")


@dataclass(frozen=True)
class Dequantization:
    """`(codes - zero) * scale + offset`. All have one shape, and a part that is None does nothing."""

    codes: Node
    zero: Node | None = None
    scale: Node | None = None
    offset: Node | None = None

    @property
    def is_bare(self) -> bool:
        return self == Dequantization(self.codes)

    def each(self, change: Callable[[Node], Node]) -> "Dequantization":
        zero, scale, offset = (x and change(x) for x in (self.zero, self.scale, self.offset))
        return Dequantization(change(self.codes), zero, scale, offset)


class Reader:
    """Finds dequantisations among the nodes of `builder`, to which it adds their parts."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self._sizes = {symbol.name: symbol.example for symbol in builder.symbols}

    def read(self, node: Node, depth: int = 8) -> Dequantization | None:
        """What the float `node` is made of, within `depth` arithmetic ops."""
        operands = self.builder.operands(node)
        if node.dtype.is_fp8:
            return Dequantization(node)
        match op := node.op:
            case ops.Cast() if not operands[0].dtype.is_float:
                return self._integers(operands[0])
            case ops.Cast():
                return self.read(operands[0], depth)
            case ops.View(fill=None):
                found = self.read(operands[0], depth)
                return found and found.each(lambda x: self.builder.view(x, node.shape, op.index))
            case ops.Concat():
                return self._joined([self.read(x, depth) for x in operands], op.dim)
            case ops.Pointwise(function="mul" | "div" | "add" | "sub" as function) if depth:
                # A scale may be made of codes too, but of fewer.
                if function in ops.COMMUTATIVE and self.distinct(operands[1]) > self.distinct(operands[0]):
                    operands.reverse()
                found = self.read(operands[0], depth - 1)
                return found and self._applied(found, function, operands[1])
        return None

    def distinct(self, node: Node) -> int:
        """At most how many elements of `node` are not repeats made by a broadcast."""
        count = evaluate(node.type.numel, self._sizes)
        if isinstance(node.op, ops.Full):
            return 1
        if isinstance(node.op, ops.View | ops.Cast | ops.Pointwise):
            inner = max(map(self.distinct, self.builder.operands(node)))
            # Unpacking spreads one word over several codes.
            return count if self._unpacks(node) else min(count, inner)
        return count

    def _unpacks(self, node: Node) -> bool:
        return node.op == ops.Pointwise("shift_right") and not isinstance(
            self.builder.operands(node)[1].op, ops.Full
        )

    def varies(self, node: Node, index: Index, bounds: Bounds) -> bool:
        """Whether `node` at `index` may depend on the `FREE` variables."""
        index = tuple(map(bounds.simplify, index))
        if names_in(*index).isdisjoint(FREE) or isinstance(node.op, ops.Full):
            return False
        if not node.inputs or is_heavy_op(node) or isinstance(node.op, ops.Reduce | ops.Scatter):
            return True
        if isinstance(node.op, ops.View) and not is_plain_view(node):
            return True
        accesses = operand_accesses(self.builder, node, index, bounds)
        if isinstance(node.op, ops.Concat) and len(accesses) > 1 and self._picks_by_free(node, index, bounds):
            return True
        return any(self.varies(x, at, bounds) for x, at in accesses)

    def _picks_by_free(self, concat: Node, index: Index, bounds: Bounds) -> bool:
        assert isinstance(concat.op, ops.Concat)
        position, end = index[concat.op.dim], 0
        for part in self.builder.operands(concat)[:-1]:
            extent = part.shape[concat.op.dim]
            if not isinstance(extent, int):
                return True
            end += extent
            if not names_in(bounds.simplify(position // end)).isdisjoint(FREE):
                return True
        return False

    def is_even_in_runs(self, matrix: Node, dim: int, run: int) -> bool:
        """Whether `matrix` holds one value in each aligned `run` of elements along `dim`."""
        extents: dict[str, Size] = {"_other": matrix.shape[1 - dim], FREE[0]: run}
        bounds = self.builder.bounds.with_indices(extents | {"_run": -(-matrix.shape[dim] // run)})
        along, other = var("_run") * run + var(FREE[0]), var("_other")
        return not self.varies(matrix, (other, along) if dim else (along, other), bounds)

    def wide(self, x: Node) -> Node:
        return self.builder.cast(x, DType.FLOAT32)

    def _integers(self, node: Node) -> Dequantization | None:
        """The codes in the integer `node`, and any zero point that it has taken from them."""
        if node.dtype == DType.BOOL:
            return None
        operands = self.builder.operands(node)
        match op := node.op:
            case ops.Cast() if not may_wrap(self.builder, node):
                return self._integers(operands[0])
            case ops.View(fill=None):
                found = self._integers(operands[0])
                return found and found.each(lambda x: self.builder.view(x, node.shape, op.index))
            case ops.Pointwise(function="sub") if not (
                may_wrap(self.builder, node) or isinstance(operands[1].op, ops.Full)
            ):
                found = self._integers(operands[0])
                return found and self._applied(found, "sub", operands[1])
        return Dequantization(node)

    def _applied(self, found: Dequantization, function: ops.PointwiseFunction, other: Node) -> Dequantization:
        """`found`, followed by `function` with `other`."""

        def combined(part: Node | None, identity: float) -> Node:
            if part is None and function in ops.COMMUTATIVE:
                return other
            return self.builder.pointwise(function, self.wide(part) if part else identity, self.wide(other))

        if function in ("mul", "div"):
            offset = found.offset and combined(found.offset, 0.0)
            return replace(found, scale=combined(found.scale, 1.0), offset=offset)
        if function == "sub" and found.is_bare:
            return replace(found, zero=other)
        return replace(found, offset=combined(found.offset, 0.0))

    def _joined(self, parts: list[Dequantization | None], dim: int) -> Dequantization | None:
        """The concatenation of `parts`, if all are made of one type of codes."""
        found = [part for part in parts if part]
        if len(found) < len(parts) or len({part.codes.dtype for part in found}) > 1:
            return None

        def joined(nodes: list[Node | None], identity: int) -> Node | None:
            if not (dtypes := {x.dtype for x in nodes if x}):
                return None
            dtype = dtypes.pop() if len(dtypes) == 1 else DType.FLOAT32
            whole = [
                self.builder.cast(x, dtype) if x else self.builder.full(identity, part.codes.shape, dtype)
                for x, part in zip(nodes, found, strict=True)
            ]
            return self.builder.concat(whole, dim)

        return Dequantization(
            self.builder.concat([part.codes for part in found], dim),
            joined([part.zero for part in found], 0),
            joined([part.scale for part in found], 1),
            joined([part.offset for part in found], 0),
        )

    def integers_behind(self, node: Node) -> tuple[int, int] | None:
        """The range of `node`, if its elements are whole numbers."""
        if not node.dtype.is_float:
            return range_of(self.builder, node)
        if isinstance(node.op, ops.Full):
            return (int(node.op.value),) * 2 if float(node.op.value).is_integer() else None
        if not (is_plain_view(node) or isinstance(node.op, ops.Cast | ops.Concat)):
            return None
        ranges = [self.integers_behind(x) for x in self.builder.operands(node)]
        known = [x for x in ranges if x]
        return (min(x[0] for x in known), max(x[1] for x in known)) if len(known) == len(ranges) else None

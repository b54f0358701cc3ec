"""The operands of a step's heavy op: what their elements are, and where they lie in the plan's buffers."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal

from stitch.ir import ops
from stitch.ir.access import strided_operands
from stitch.ir.graph import Node
from stitch.ir.layout import Strided, strided
from stitch.ir.symbolic.expr import Shape
from stitch.ir.types import DType
from stitch.schedule.plan import FusedPlan, FusedStep


@dataclass(frozen=True)
class OperandScales:
    """What turns a quantised operand's elements into values: `(element - zero point) * scale`.

    One scale covers a `block` of the operand. For weights of shape `[n, k]`, `(n, k)` is one scale for the
    tensor, `(1, k)` one for each channel, `(1, 128)` int4's groups, and `(128, 128)` FP8's blocks.
    """

    values: Operand
    block: Shape
    zero_points: Operand | None = None


@dataclass(frozen=True)
class OperandIndex:
    """A tensor of integers that says where the slices of an operand along `dim` lie.

    - `rows`: slice `i` is slice `table[i]` of the memory, as for the tokens that an expert gets.
    - `groups`: slices `table[g]` to `table[g + 1]` are group `g`, as in a grouped GEMM.
    - `pages`: slice `i` lies in page `table[..., i // page_size]`, as in a paged KV cache.
    """

    kind: Literal["rows", "groups", "pages"]
    table: Operand
    dim: int
    page_size: int = 1


@dataclass(frozen=True)
class Operand:
    """A tensor as a kernel reads it.

    `dtype` is the type of its memory, and `layout` counts in that type. An element has `bits`, which are
    fewer where several are packed into one: int4 weights are `uint8` with 4 bits.
    """

    dtype: DType
    bits: int
    layout: Strided
    scales: OperandScales | None = None
    index: OperandIndex | None = None

    @classmethod
    def plain(cls, dtype: DType, layout: Strided) -> Operand:
        return cls(dtype, 8 * dtype.itemsize, layout)

    @property
    def is_plain(self) -> bool:
        """Whether it is an ordinary strided tensor: not packed, scaled or indexed."""
        return self == Operand.plain(self.dtype, self.layout)

    @property
    def shape(self) -> Shape:
        return self.layout.shape


def heavy_op_of(plan: FusedPlan, step: FusedStep) -> Node:
    heavy_op = plan.heavy_op(step)
    assert heavy_op is not None, f"{step.name} is a loop nest"
    return heavy_op


def heavy_operands(plan: FusedPlan, step: FusedStep) -> tuple[Operand, ...]:
    """The operands that the heavy op reads from memory. Those of a matmul are `[batch, rows, columns]`."""
    graph, heavy_op = plan.graph, heavy_op_of(plan, step)
    operands = []
    for node in strided_operands(graph, heavy_op):
        base = node if node.name in step.reads else graph[node.inputs[0]]
        strides = plan.buffers[base.name].strides
        layout = strided(node, base, strides, graph.bounds, matrix=isinstance(heavy_op.op, ops.MatmulLike))
        assert layout is not None, f"{node.name} was placed where {heavy_op.name} cannot read it"
        operands.append(Operand.plain(node.dtype, layout))
    return tuple(operands)


def whole_buffer(plan: FusedPlan, value: str) -> Operand:
    """A stored value, as it lies in its buffer."""
    node = plan.graph[value]
    layout = Strided(value, 0, node.shape, plan.buffers[value].strides, node.dtype.itemsize)
    return Operand.plain(node.dtype, layout)

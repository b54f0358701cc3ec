"""Computes what an unrolled loop makes a step at a time as one tensor, whose first axis is the step."""

from collections.abc import Sequence
from dataclasses import replace

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Node
from stitch.ir.symbolic.index import axes, compose, over

_MAX_DEPTH = 40
_LIGHT = ops.Full | ops.View | ops.Pointwise | ops.Cast | ops.Concat | ops.Reduce


class Stacker:
    """Turns one node for each step into one node for all steps. It takes and gives nodes of `builder`."""

    def __init__(self, builder: Builder) -> None:
        self.builder = builder
        self.known: dict[tuple[str, ...], Node | None] = {}

    def stack(self, steps: Sequence[Node], depth: int = 0) -> Node | None:
        """The stack, if every step does the same work on evenly spaced parts of the same tensors."""
        names, first = tuple(x.name for x in steps), steps[0]
        if names not in self.known:
            is_alike = depth < _MAX_DEPTH and all(x.type == first.type for x in steps)
            self.known[names] = self._stack(steps, depth + 1) if is_alike else None
        return self.known[names]

    def stack_or_copy(self, steps: Sequence[Node]) -> Node:
        builder = self.builder
        return self.stack(steps) or builder.concat([builder.reshape(x, (1, *x.shape)) for x in steps], 0)

    def _stack(self, steps: Sequence[Node], depth: int) -> Node | None:
        builder, first = self.builder, steps[0]
        shape = (len(steps), *first.shape)
        if all(x.name == first.name for x in steps):
            return builder.expand(first, shape)
        if isinstance(first.op, ops.View) and all(x.inputs == first.inputs for x in steps):
            return self._spaced_views(steps)
        if any(x.op != first.op or len(x.inputs) != len(first.inputs) for x in steps):
            return None
        columns = list(zip(*map(builder.operands, steps), strict=True))
        if isinstance(first.op, ops.Matmul) and len(first.shape) == 2 and len(set(columns[1])) == 1:
            rows = self.stack(columns[0], depth)
            return rows and project_steps(builder, rows, columns[1][0])
        is_batched = isinstance(first.op, ops.Matmul) and len(first.shape) > 2
        if not is_batched and not isinstance(first.op, _LIGHT):
            return None
        operands = []
        for column in columns:
            if (stacked := self.stack(column, depth)) is None:
                return None
            operands.append(stacked)
        match op := first.op:
            case ops.View():
                step, *inner = axes(shape)
                index = compose(op.index, tuple(inner), over(builder.bounds, shape))
                return builder.view(operands[0], shape, (step, *index), op.fill)
            case ops.Concat():
                op = replace(op, dim=op.dim + 1)
            case ops.Reduce():
                op = replace(op, dims=tuple(dim + 1 for dim in op.dims))
        return builder.add(op, operands, shape, first.dtype)

    def _spaced_views(self, steps: Sequence[Node]) -> Node | None:
        maps = [x.op.index for x in steps if isinstance(x.op, ops.View) and x.op.fill is None]
        if len(maps) < len(steps):
            return None
        strides = [after - before for before, after in zip(maps[0], maps[1], strict=True)]
        is_even = all(isinstance(stride, int) for stride in strides) and all(
            at - start == step * stride
            for step, index in enumerate(maps)
            for at, start, stride in zip(index, maps[0], strides, strict=True)
        )
        if not is_even:
            return None
        shape = (len(steps), *steps[0].shape)
        step, *inner = axes(shape)
        starts = compose(maps[0], tuple(inner), over(self.builder.bounds, shape))
        index = [start + step * stride for start, stride in zip(starts, strides, strict=True)]
        return self.builder.view(self.builder.operands(steps[0])[0], shape, index)


def project_steps(builder: Builder, x: Node, weight: Node) -> Node:
    """`[steps, rows, depth] @ [depth, columns]`, as one matmul."""
    steps, rows, depth = x.shape
    product = builder.matmul(builder.reshape(x, (steps * rows, depth)), weight)
    return builder.reshape(product, (steps, rows, weight.shape[1]))

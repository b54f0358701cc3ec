"""Writes a tensor that is filled slice by slice as a concatenation, which fuses where a scatter cannot.

y = empty(...);  y[..., :4] = a;  y[..., 4:] = b        ->  concat(a, b)
y = empty(...);  y[..., 0::2] = a;  y[..., 1::2] = b    ->  stack(a, b), flattened
y = zeros(...);  y[..., 1:-1] = a                       ->  pad(a)
"""

from dataclasses import dataclass
from itertools import pairwise

from stitch.ir import ops
from stitch.ir.access import is_source
from stitch.ir.builder import Builder, replaced, rewrite
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import Size, evaluate, names_in, split_multiples
from stitch.ir.symbolic.index import axes


@dataclass(frozen=True)
class _Assignment:
    """`length` places along `dim`, from `start` and `step` apart, get the scatter's `values`."""

    dim: int
    start: Size
    step: int
    length: Size
    values: Node


def concatenate_assignments(graph: Graph) -> Graph:
    def rule(builder: Builder, node: Node, operands: list[Node]) -> Node | None:
        last = _assignment(node, operands)
        if last is None or _is_continued(graph, node, last.dim):
            return None
        parts, base = [last], operands[0]
        while base.name in graph.by_name and _is_continued(graph, graph[base.name], last.dim):
            earlier = _assignment(base, builder.operands(base))
            if earlier is None or earlier.dim != last.dim:
                break
            parts.append(earlier)
            base = builder.operands(base)[0]
        if is_source(base):  # It may be updated in place.
            return None
        parts.sort(key=lambda part: evaluate(part.start, graph.example_sizes))
        return _interleaved(builder, node, parts) if last.step > 1 else _in_a_row(builder, node, base, parts)

    return rewrite(graph, rule)


def _assignment(node: Node, operands: list[Node]) -> _Assignment | None:
    """What `node` does, if it replaces a slice along one dimension."""
    if not isinstance(node.op, ops.Scatter) or node.op.combine or len(operands) > 2:
        return None
    values, index = operands[1], tuple(at for at in node.op.index if at is not None)
    own = axes(values.shape)
    for dim, at in enumerate(index):
        # A selection's values lack the dimension.
        is_slice = len(values.shape) == len(node.shape)
        length, axis = (values.shape[dim], own[dim]) if is_slice else (1, 0)
        rest = slice(dim + is_slice, None)
        if (*values.shape[:dim], length, *values.shape[rest]) != replaced(node.shape, dim, length):
            continue
        if index != (*own[:dim], at, *own[rest]) or (length == node.shape[dim] and at == axis):
            continue
        step, start = split_multiples(at, axis) if axis != 0 else (1, at)
        if isinstance(step, int) and step > 0 and not names_in(start) & names_in(*own):
            return _Assignment(dim, start, step, length, values)
    return None


def _is_continued(graph: Graph, node: Node, dim: int) -> bool:
    """Whether all that reads `node` is a further assignment to it along `dim`."""
    users = graph.users[node.name]
    if len(users) != 1 or node.name in graph.results or users[0].inputs[1:].count(node.name):
        return False
    following = _assignment(users[0], graph.operands(users[0]))
    return following is not None and following.dim == dim


def _in_a_row(builder: Builder, node: Node, base: Node, parts: list[_Assignment]) -> Node | None:
    """Parts that follow each other. What lies before and after them must be nothing, or a constant."""
    dim, start, end = parts[0].dim, parts[0].start, parts[-1].start + parts[-1].length
    if any(x.step != 1 for x in parts) or any(a.start + a.length != b.start for a, b in pairwise(parts)):
        return None
    fill = base.op.value if isinstance(base.op, ops.Full) else None
    if fill is None and (start, end) != (0, node.shape[dim]):
        return None
    whole = builder.concat(
        [builder.reshape(x.values, replaced(node.shape, dim, x.length)) for x in parts], dim
    )
    place = axes(node.shape)
    return builder.view(whole, node.shape, replaced(place, dim, place[dim] - start), fill)


def _interleaved(builder: Builder, node: Node, parts: list[_Assignment]) -> Node | None:
    """Parts that take turns, and leave no place out."""
    dim, count = parts[0].dim, len(parts)
    if any((x.start, x.step, x.length * count) != (n, count, node.shape[dim]) for n, x in enumerate(parts)):
        return None
    shape = (*node.shape[:dim], parts[0].length, 1, *node.shape[dim + 1 :])
    return builder.reshape(
        builder.concat([builder.reshape(x.values, shape) for x in parts], dim + 1), node.shape
    )

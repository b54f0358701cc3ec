"""Where a graph rounds values to the codes of a quantised type, and where it multiplies FP8 codes."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, replace

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.types import DType, TensorType

_CLAMPS = (ops.Pointwise("minimum"), ops.Pointwise("maximum"))
_SHIFTS = (ops.Pointwise("add"), ops.Pointwise("sub"))
_ROUND = ops.Pointwise("round")


def quantizers(graph: Graph) -> set[str]:
    """The casts to FP8, and each `round` of values that are clamped to a range, before or after."""

    def is_clamped(name: str) -> bool:
        for user in graph.users[name]:
            if user.op in _CLAMPS or (user.dtype.itemsize == 1 and isinstance(user.op, ops.Cast)):
                return True
            if (user.op in _SHIFTS or isinstance(user.op, ops.View | ops.Cast)) and is_clamped(user.name):
                return True
        return False

    return {
        node.name
        for node in graph.nodes
        if (isinstance(node.op, ops.Cast) and node.dtype.is_fp8)
        or (node.op == _ROUND and (graph[node.inputs[0]].op in _CLAMPS or is_clamped(node.name)))
    }


def tipped(graph: Graph, names: Collection[str], factor: float) -> tuple[Graph, list[str]]:
    """`graph` with the operands of the quantisers `names` times `factor`, and the nodes that this adds.

    With a factor near 1, only the values on a boundary get another code.
    """
    nodes, added = [], []
    for node in graph.nodes:
        if node.name in names:
            (operand,) = graph.operands(node)
            wide = TensorType(node.shape, DType.FLOAT64 if operand.dtype == DType.FLOAT64 else DType.FLOAT32)
            x, by, moved = (f"{node.name}__{part}" for part in ("wide", "factor", "moved"))
            new = [
                Node(x, ops.Cast(), node.inputs, wide),
                Node(by, ops.Full(factor), (), wide),
                Node(moved, ops.Pointwise("mul"), (x, by), wide),
            ]
            nodes += new
            added += [each.name for each in new]
            node = replace(node, inputs=(moved,))
        nodes.append(node)
    return replace(graph, nodes=tuple(nodes)), added


@dataclass(frozen=True)
class Unrounded:
    """A `graph` in which some codes are float32, and are the values that they were rounded from.

    `widened` are the given nodes that it takes as float32. `roundings` counts the integer ones left out.
    """

    graph: Graph
    widened: set[str]
    roundings: int


def unrounded(graph: Graph, name: str, given: Collection[str]) -> Unrounded | None:
    """None unless `name` holds FP8, or integers from a quantiser, with perhaps a zero point and a clamp."""
    is_fp8, rounds = graph[name].dtype.is_fp8, graph.analysis(quantizers)
    if not is_fp8 and (graph[name].dtype.is_float or not rounds):
        return None
    path: dict[str, Node] = {}
    pending = [name]
    while pending:
        node = graph[pending.pop()]
        if node.name in path or (is_fp8 and not node.dtype.is_fp8):
            continue
        if node.name in given or (not is_fp8 and node.name in rounds):
            path[node.name] = node
        elif operands := _carried(node, is_fp8):
            path[node.name] = node
            pending += operands
        elif is_fp8 or not (node.dtype.is_float or isinstance(node.op, ops.Full)):
            return None
    left_out = {x for x, node in path.items() if node.op == _ROUND and x not in given}
    if not is_fp8 and not left_out:
        return None

    def relaxed(node: Node) -> Node:
        is_code = node.name in path and (is_fp8 or not node.dtype.is_float)
        node = replace(node, type=TensorType(node.shape, DType.FLOAT32)) if is_code else node
        return replace(node, op=ops.Cast()) if node.name in left_out else node

    widened = {x for x, node in path.items() if x in given and (is_fp8 or not node.dtype.is_float)}
    return Unrounded(replace(graph, nodes=tuple(map(relaxed, graph.nodes))), widened, len(left_out))


def _carried(node: Node, is_fp8: bool) -> tuple[str, ...]:
    """The operands whose values `node` passes on."""
    match node.op:
        case ops.Gather():
            return node.inputs[:1]
        case ops.Scatter(combine=None):
            return node.inputs[:2]
        case ops.View() | ops.Cast() | ops.Concat() | ops.Materialize():
            return node.inputs
    return node.inputs if not is_fp8 and node.op in (*_CLAMPS, *_SHIFTS) else ()


def fp8_products(graph: Graph, names: Iterable[str]) -> list[Node]:
    """The matmuls among `names` whose two operands are FP8 codes, which block scales may multiply."""

    def holds_fp8(name: str) -> bool:
        node = graph[name]
        passes_on = isinstance(node.op, ops.View | ops.Cast | ops.Concat) or node.op == ops.Pointwise("mul")
        return node.dtype.is_fp8 or (passes_on and any(map(holds_fp8, node.inputs)))

    products = (graph[name] for name in names if isinstance(graph[name].op, ops.MatmulLike))
    return [node for node in products if all(map(holds_fp8, node.inputs[:2]))]

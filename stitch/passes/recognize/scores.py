"""Reads the pointwise work between two matmuls as a function of one score."""

from dataclasses import dataclass, field

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.pattern import capture, constant, pointwise, value_of
from stitch.ir.symbolic.index import over, reshaped
from stitch.passes.canonical.constant_fold import computed
from stitch.reference.interpreter import explicit_roundings

_MAX_NODES = 48

# A bool tensor, and the value at which it lets a score through.
Condition = tuple[Node, bool]


def is_glue(graph: Graph, node: Node, kept: int = 2) -> bool:
    """Whether `node` is a cast between floats, or a reshape of all but the last `kept` dimensions."""
    if not isinstance(node.op, ops.Cast | ops.View):
        return False
    (source,) = graph.operands(node)
    if not source.dtype.is_float or not node.dtype.is_float or source.shape[-kept:] != node.shape[-kept:]:
        return False
    if isinstance(node.op, ops.Cast):
        widens = node.dtype.itemsize >= source.dtype.itemsize
        # Attention would leave out a rounding that the model asks for.
        return widens or node.name not in graph.analysis(explicit_roundings)
    is_whole = node.op.fill is None and source.type.numel == node.type.numel
    return is_whole and node.op.index == reshaped(source.shape, node.shape, over(graph.bounds, node.shape))


def products_behind(graph: Graph, node: Node, kept: int = 2) -> list[Node]:
    """The matmuls of which `node` is a pointwise function, as far back as a score function may reach."""
    seen = [node]
    for current in seen:
        if len(seen) <= _MAX_NODES and (
            isinstance(current.op, ops.Pointwise) or is_glue(graph, current, kept)
        ):
            seen += [x for x in {x.name: x for x in graph.operands(current)}.values() if x not in seen]
    return [x for x in seen if isinstance(x.op, ops.Matmul)]


@dataclass
class ScoreFunction:
    """A function of one score: `terms` where all `conditions` hold, and zero elsewhere.

    `nodes` are those that it replaces, with the matmul last.
    """

    terms: list[ops.Term] = field(default_factory=list)
    conditions: list[Condition] = field(default_factory=list)
    nodes: list[Node] = field(default_factory=list)


def read_score_function(
    graph: Graph, result: Node, argument: Node | None = None, kept_dims: int = 2
) -> ScoreFunction | None:
    """`result` as a function of one matmul, if it needs nothing else but constants and masks that zero it.

    An `argument` takes the matmul's place.
    """
    products = [argument] if argument else products_behind(graph, result)
    if len(products) != 1:
        return None
    found, numbers = ScoreFunction(), {products[0].name: 0}

    def number(node: Node) -> int | None:
        if node.name not in numbers:
            if len(found.nodes) >= _MAX_NODES or (made := add(node)) is None:
                return None
            numbers[node.name] = made
        return numbers[node.name]

    def add(node: Node) -> int | None:
        if isinstance(node.op, ops.Full) and node.dtype.is_float:
            found.terms.append(ops.Term("constant", value=float(node.op.value)))
            return len(found.terms)
        found.nodes.append(node)
        if is_glue(graph, node, kept_dims):
            return number(graph[node.inputs[0]])
        if masked := _masked(graph, node):
            found.conditions.append(masked.condition)
            return number(masked.kept) if _value_given(graph, result, {node.name: masked.fill}) == 0 else None
        if not isinstance(node.op, ops.Pointwise):
            return None
        operands = tuple(n for x in graph.operands(node) if (n := number(x)) is not None)
        found.terms.append(ops.Term(node.op.function, operands))
        return len(found.terms) if len(operands) == len(node.inputs) else None

    if number(result) != len(found.terms):
        return None
    found.nodes += products
    return found


@dataclass(frozen=True)
class MaskedFill:
    """`kept` where `condition` lets it through, and the number `fill` elsewhere."""

    condition: Condition
    kept: Node
    fill: ops.Scalar


def masked_fill(graph: Graph, node: Node) -> MaskedFill | None:
    condition, kept, fill = capture("condition"), capture("kept"), constant("fill")
    for attends, branches in ((True, (kept, fill)), (False, (fill, kept))):
        if found := pointwise("where", condition, *branches).match(graph, node):
            return MaskedFill((found["condition"], attends), found["kept"], value_of(found["fill"]))
    return None


def _masked(graph: Graph, node: Node) -> MaskedFill | None:
    """A masked fill whose condition does not depend on the scores."""
    found = masked_fill(graph, node)
    return found if found and not products_behind(graph, found.condition[0]) else None


def _value_given(graph: Graph, node: Node, known: dict[str, ops.Scalar | None]) -> ops.Scalar | None:
    """The constant that `node` holds where the `known` nodes hold theirs, and no other mask applies."""
    if node.name not in known:
        operands, value = graph.operands(node), None
        if isinstance(node.op, ops.Full):
            value = node.op.value
        elif is_glue(graph, node):
            value = _value_given(graph, operands[0], known)
        elif masked := _masked(graph, node):
            value = _value_given(graph, masked.kept, known)
        elif isinstance(node.op, ops.Pointwise) and len(known) < _MAX_NODES:
            known[node.name] = None
            values = [v for x in operands if (v := _value_given(graph, x, known)) is not None]
            value = computed(node, operands, values) if len(values) == len(operands) else None
        known[node.name] = value
    return known[node.name]

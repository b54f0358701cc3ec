"""Chooses the values to materialise: those that are computed once. All others are inlined into each user.

    y = exp(x);  a = y.sum(1);  b = y / a       y is costly and has two users, so it is materialised
    y = x + 1;   a = y.sum(1);  b = y / a       y is cheap, so a and b each compute it from x

The choice affects speed only. A materialised value whose users all join its step never reaches memory.
Costs are counts of one-instruction functions, for one element. The thresholds are rules of thumb.
"""

from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.access import is_heavy_op, is_product, is_source
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate
from stitch.ir.types import DType
from stitch.schedule.fusion.inlined_statistics import inlined_statistics
from stitch.schedule.layout.assign import Placement
from stitch.schedule.roofline import ONE_INSTRUCTION

_CHEAP_FUNCTIONS = ONE_INSTRUCTION | {"bitwise_and", "bitwise_or", "bitwise_xor", "bitwise_not"}
_COSTLY_FUNCTION = 8
# Work of up to this cost is repeated for each use without a second thought.
_MAX_REPEATED_COST = 6
# A gather of shorter rows than this pays for its index at nearly every element.
_SHORT_ROW = 64
# It bounds the size of a generated expression.
_MAX_INLINED_NODES = 96
# A value of this many elements outgrows L2, and storing it then costs about this much.
_BEYOND_CACHE, _COST_OF_STORING = 2**23, 14
# A pooling or convolution window reads each element between this few and this many times.
_FEW_REREADS, _MANY_REREADS = 4, 256
# A launch, and writing an element and reading it again.
_COST_OF_A_STEP, _COST_OF_A_PASS = 4e7, 40


@dataclass(frozen=True)
class _Expression:
    """What it takes to compute one element of a value from the values in memory that it `reads`."""

    cost: int
    nodes: int
    reads: frozenset[str]


def choose_materialized(placement: Placement) -> set[str]:
    """The names of the values to compute once. Each is decided in turn, given those before it."""
    graph = placement.graph
    materialized: set[str] = set()
    inlined: dict[str, _Expression] = {}
    statistics = graph.analysis(inlined_statistics) - placement.forced
    for node in graph.nodes:
        operands = [inlined[name] for name in dict.fromkeys(node.inputs)]
        expression = _Expression(
            _own_cost(graph, node) + sum(operand.cost for operand in operands),
            1 + sum(operand.nodes for operand in operands),
            frozenset[str]().union(*(operand.reads for operand in operands)),
        )
        may_store = not is_source(node) and node.name not in statistics
        if may_store and _Value(placement, node, expression).should_materialize():
            materialized.add(node.name)
        in_memory = is_source(node) or node.name in materialized
        inlined[node.name] = _Expression(0, 0, frozenset([node.name])) if in_memory else expression
    return materialized


class _Value:
    """One value, with the expression that each of its users would repeat if it were inlined."""

    def __init__(self, placement: Placement, node: Node, expression: _Expression) -> None:
        self.placement, self.graph, self.node, self.expression = placement, placement.graph, node, expression
        self.users = self.graph.users[node.name]
        self.numel = _numel(self.graph, node)

    def should_materialize(self) -> bool:
        node = self.node
        if node.name in self.placement.forced or not _can_inline(node):
            return True
        if isinstance(node.op, ops.View) or self.expression.cost == 0 or self._is_only_rounded():
            return False
        if self.expression.nodes > _MAX_INLINED_NODES:
            return not self._only_feeds_a_cast()
        if node.name in self.placement.constants and _is_used_per_call(self.placement, node):
            return self._pays_as_a_packed_weight()
        if (expanded := _expanded_numel(self.graph, node)) > self.numel:
            return self._pays_before_expanding(expanded)
        return self._has_separate_uses() and self._pays_to_share()

    def _only_feeds_a_cast(self) -> bool:
        """Then the cast is materialised in its place, and may have fewer bytes to store."""
        return len(self.users) <= 1 and all(isinstance(user.op, ops.Cast) for user in self.users)

    def _is_only_rounded(self) -> bool:
        """Whether nothing reads it but a cast to 16 bits, which has half the bytes to store."""
        casts = [x for x in self.users if isinstance(x.op, ops.Cast) and x.dtype.is_half]
        return self.node.dtype == DType.FLOAT32 and len(casts) == len(self.users) == 1

    def _pays_as_a_packed_weight(self) -> bool:
        """A constant is computed when weights are set, unless it is cheap and larger than what it reads.

        So `gamma * rsqrt(variance)` is packed, and the outer sum `u[:, None] + v` is not.
        """
        read = sum(_numel(self.graph, self.graph[name]) for name in self.expression.reads)
        return self.numel <= read or self._is_costly()

    def _pays_before_expanding(self, expanded: int) -> bool:
        """A broadcast, a window or a gather would repeat the work for each of `expanded` elements.

        Cheap work is worth a buffer only under a window, as in `max_pool(relu(x))`: if a GEMM's epilogue
        does it for nothing, or if repeating it costs more than another step.
        """
        if self._is_costly():
            return True
        is_under_window = _FEW_REREADS * self.numel <= expanded <= _MANY_REREADS * self.numel
        is_free = self._follows_a_gemm() and not self._reads_a_statistic()
        repeating, storing = self.expression.cost * expanded, _COST_OF_A_STEP + _COST_OF_A_PASS * self.numel
        return is_under_window and (is_free or repeating > storing)

    def _has_separate_uses(self) -> bool:
        """Whether it would be computed more than once."""
        if _use_count(self.graph, self.node) < 2:
            return False
        return bool(self._large_reads()) or not _uses_meet(self.graph, self.node)

    def _pays_to_share(self) -> bool:
        """Whether storing it for several users beats computing it in each."""
        large = self._large_reads()
        if len(large) > 1:
            # Each user would read several tensors in place of one, as with a residual sum.
            return True
        if self._follows_a_gemm():
            # The epilogue stores it in place of the GEMM's output, unless a reduction needs that anyway.
            feeds_a_reduction = any(isinstance(user.op, ops.Reduce) for user in self.users)
            return self._is_costly() or not (self._reads_a_statistic() or feeds_a_reduction)
        if large and self.numel >= _BEYOND_CACHE and _use_count(self.graph, self.node) == 2:
            return self.expression.cost > _COST_OF_STORING
        return self._is_costly()

    def _is_costly(self) -> bool:
        return self.expression.cost > _MAX_REPEATED_COST

    def _large_reads(self) -> list[Node]:
        """What it reads that has over half its own elements: not biases, scales and statistics."""
        reads = (self.graph[name] for name in self.expression.reads)
        return [read for read in reads if 2 * _numel(self.graph, read) > self.numel]

    def _follows_a_gemm(self) -> bool:
        return any(map(is_product, self._large_reads()))

    def _reads_a_statistic(self) -> bool:
        """Whether it reads a small value that each call computes, such as a mean. No epilogue has that."""
        small = self.expression.reads - {read.name for read in self._large_reads()}
        return any(not is_source(self.graph[name]) and name not in self.placement.constants for name in small)


def _can_inline(node: Node) -> bool:
    return not (is_heavy_op(node) or isinstance(node.op, ops.Reduce | ops.Scatter))


def _own_cost(graph: Graph, node: Node) -> int:
    """The cost of one element of `node`, given its operands."""
    if isinstance(node.op, ops.Gather):
        indices = (graph[x.inputs[0]] if isinstance(x.op, ops.View) else x for x in graph.operands(node)[1:])
        has_short_rows = _SHORT_ROW * max(_numel(graph, x) for x in indices) > _numel(graph, node)
        return _COSTLY_FUNCTION if has_short_rows else 1
    if isinstance(node.op, ops.Pointwise):
        return 1 if node.op.function in _CHEAP_FUNCTIONS else _COSTLY_FUNCTION
    return 1 if isinstance(node.op, ops.Concat) else 0


def _numel(graph: Graph, node: Node) -> int:
    return evaluate(node.type.numel, graph.example_sizes)


def _use_count(graph: Graph, node: Node) -> int:
    """Counts the users, looking through the views and casts that are inlined into each of theirs."""
    return sum(
        max(1, _use_count(graph, user)) if isinstance(user.op, ops.View | ops.Cast) else 1
        for user in graph.users[node.name]
    )


def _expanded_numel(graph: Graph, node: Node) -> int:
    """The most elements that a view or a gather makes of `node`, also after it has been padded or widened."""
    found = 0
    for user in graph.users[node.name]:
        if isinstance(user.op, ops.View | ops.Gather):
            found = max(found, _numel(graph, user))
        widens = isinstance(user.op, ops.Cast) and user.dtype.itemsize > node.dtype.itemsize
        if widens or isinstance(user.op, ops.View):
            found = max(found, _expanded_numel(graph, user))
    return found


def _uses_meet(graph: Graph, node: Node) -> bool:
    """Whether the users lie on one pointwise chain, as in `a + t * (b - a)`, and so share a thread."""
    users = graph.users[node.name]
    chain = [users[0]]
    while len(chain) < _MAX_REPEATED_COST and len(after := graph.users[chain[-1].name]) == 1:
        if not isinstance(after[0].op, ops.Pointwise):
            break
        chain.append(after[0])
    return isinstance(chain[0].op, ops.Pointwise) and all(user in chain for user in users)


def _is_used_per_call(placement: Placement, node: Node) -> bool:
    """Whether a call reads the constant `node`, directly or through inlined views and casts."""
    for user in placement.graph.users[node.name]:
        is_inlined = isinstance(user.op, ops.View | ops.Cast) and user.name not in placement.forced
        if user.name not in placement.constants or (is_inlined and _is_used_per_call(placement, user)):
            return True
    return False

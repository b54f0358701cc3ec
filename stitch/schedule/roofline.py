"""The roofline: how much arithmetic and traffic a set of nodes needs, and their time at best."""

from collections import Counter
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass

from stitch.ir import ops
from stitch.ir.access import gives_states, is_heavy_op, is_product, work_shape
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate, product
from stitch.ir.traits import is_tf32, matmul_flops
from stitch.ir.types import DType
from stitch.schedule.memory.arena import arena_offsets
from stitch.schedule.plan import Plan
from stitch.target.spec import Target

ONE_INSTRUCTION = ops.COMPARISONS | {"add", "sub", "mul", "neg", "abs", "relu", "maximum", "minimum", "where"}
_FUNCTION_INSTRUCTIONS = 14


@dataclass(frozen=True)
class Cost:
    """The work of some nodes, and their roofline bound."""

    flops: int
    bytes: int
    floor_us: float


def roofline(
    graph: Graph, target: Target, nodes: Sequence[str], reads: Collection[str], writes: Collection[str]
) -> Cost:
    """The cost at the example sizes. Only matmul work counts as FLOPs, and a value is moved once at most."""
    flops = [(matmul_flops(graph, graph[name]), graph[name]) for name in nodes]
    compute = sum(count / matmul_rate(graph, target, node) for count, node in flops)
    touched = _touched_elements(graph, nodes, writes)
    nbytes = sum(touched[name] * graph[name].dtype.itemsize for name in reads)
    for node in (graph[name] for name in writes):
        shapes = (node.shape, work_shape(graph, node)) if isinstance(node.op, ops.Scatter) else (node.shape,)
        written = min(evaluate(product(x), graph.example_sizes) for x in shapes)
        nbytes += (_live_states(graph, node) if gives_states(node) else written) * node.dtype.itemsize
    return Cost(sum(count for count, _ in flops), nbytes, 1e6 * max(compute, nbytes / target.bandwidth))


def pointwise_instructions(graph: Graph, nodes: Sequence[str]) -> int:
    """About how many instructions the pointwise ones of `nodes` take in all, at the example sizes."""
    return sum(
        evaluate(node.type.numel, graph.example_sizes)
        * (1 if node.op.function in ONE_INSTRUCTION else _FUNCTION_INSTRUCTIONS)
        for node in map(graph.__getitem__, nodes)
        if isinstance(node.op, ops.Pointwise)
    )


def matmul_rate(graph: Graph, target: Target, node: Node) -> float:
    """The FLOPs a second at which `target` multiplies in the precision of `node`."""
    if (
        isinstance(node.op, ops.NarrowMatmul)
        or getattr(node.op, "fp8_probabilities", False)
        or _multiplies_bytes(graph, node)
    ):
        return 2 * target.half_flops
    if node.dtype.is_half or isinstance(node.op, ops.PackedMatmul):
        return target.half_flops
    if is_tf32(graph, node):
        return target.tf32_flops
    # Emulated float32 takes three TF32 MMAs for a product of attention, and at best two for a GEMM's.
    if node.dtype == DType.FLOAT32 and isinstance(node.op, ops.Attention):
        return max(target.fp32_flops, target.tf32_flops / 3)
    if node.dtype == DType.FLOAT32 and is_product(node) and target.has("wgmma"):
        return max(target.fp32_flops, target.tf32_flops / 2)
    return target.fp32_flops


def _multiplies_bytes(graph: Graph, node: Node) -> bool:
    """Whether `node` is a matmul of two operands that were widened from 8 bits, and perhaps scaled."""

    def is_byte(x: Node, depth: int = 4) -> bool:
        passes_on = isinstance(x.op, ops.View | ops.Cast) or x.op == ops.Pointwise("mul")
        is_stored = x.dtype.is_fp8 or x.dtype == DType.INT8
        return is_stored or (
            passes_on and depth > 0 and any(is_byte(y, depth - 1) for y in graph.operands(x))
        )

    return isinstance(node.op, ops.Matmul) and all(map(is_byte, graph.operands(node)))


def chosen_groups(rows: int, groups: int) -> float:
    """How many of a grouped matmul's matrices are read, on average, if its rows choose at random."""
    return groups * (1 - (1 - 1 / groups) ** rows) if groups else 0


def peak_bytes(plan: Plan, sizes: Mapping[str, int] | None = None) -> int:
    """A call's device memory at `sizes` or else the example's: weights, state, arguments, results, arena."""
    sizes = sizes or plan.graph.example_sizes
    used = {plan.buffers[value].storage for step in plan.steps for value in (*step.reads, *step.writes)}
    held = sum(
        evaluate(plan.storages[name].nbytes, sizes) for name in used if plan.storages[name].kind != "arena"
    )
    return held + max((end for _, end in arena_offsets(plan, sizes).values()), default=0)


def _live_states(graph: Graph, node: Node) -> int:
    """The elements of a stateful op's states that a call needs. Packed tokens may all be of one row."""
    assert isinstance(node.op, ops.Stateful)
    states, *spans = graph.operands(node)[node.op.leading :] or [node]
    return evaluate(product(states.shape[len(spans) :]), graph.example_sizes)


def _touched_elements(graph: Graph, nodes: Sequence[str], writes: Collection[str]) -> Counter[str]:
    """At most how many elements of each value are needed, so that a slice of a table costs little."""

    def numel(node: Node) -> int:
        return evaluate(node.type.numel, graph.example_sizes)

    touched = Counter(
        {name: numel(graph[name]) for name in writes if not isinstance(graph[name].op, ops.Scatter)}
    )
    for node in (graph[name] for name in reversed(nodes)):
        needs_all = is_heavy_op(node) or isinstance(node.op, ops.Reduce | ops.Scatter)
        for position, operand in enumerate(graph.operands(node)):
            is_base = isinstance(node.op, ops.Scatter) and position == 0
            wanted = numel(operand) if needs_all and not is_base else touched[node.name]
            if isinstance(node.op, ops.PagedAttention) and (position in (1, 2) or position > 5):
                wanted = 0  # How much of a cache is live is data, and a prefetch is a later step's read.
            if isinstance(node.op, ops.GroupedMatmul) and position in (1, 3):
                rows, groups = (evaluate(x.shape[0], graph.example_sizes) for x in (node, operand))
                wanted = int(wanted * chosen_groups(rows, groups) / max(groups, 1))
            if isinstance(node.op, ops.Stateful) and position == node.op.leading:
                wanted = max(_live_states(graph, node) - touched[operand.name], 0)
            touched[operand.name] = min(numel(operand), touched[operand.name] + wanted)
    return touched

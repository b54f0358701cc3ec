"""What a `GroupedMatmul` means, in plain PyTorch."""

from collections.abc import Callable, Collection, Mapping, Sequence

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.access import is_plain_view
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate
from stitch.reference.quantized import unpacked


def grouped_matmul(
    rows: Tensor, shape: Sequence[int], groups: Tensor, matrix: Callable[[int], Tensor]
) -> Tensor:
    """`rows[i] @ matrix(groups[i])`, for matrices that together have this `shape`. Each is asked for once."""
    result = rows.new_empty(rows.shape[0], shape[2])
    in_order, order = groups.flatten().sort(stable=True)
    chosen, counts = (x.tolist() for x in torch.unique_consecutive(in_order, return_counts=True))
    for group, members in zip(chosen, order.split(counts), strict=True):
        if group not in range(shape[0]):
            raise UsageError(f"Index {group} is out of range for a dimension of size {shape[0]}.")
        result[members] = rows[members] @ matrix(group)
    return result


def read_by_matrix(graph: Graph, nodes: Sequence[Node], wanted: Collection[str]) -> set[str]:
    """The given values, and views of them, that only grouped matmuls read, and so never need cutting up."""
    computed = {node.name for node in nodes}

    def is_spared(name: str) -> bool:
        readers = [user for user in graph.users[name] if user.name in computed]
        return name not in wanted and all(
            is_spared(x.name)
            if is_plain_view(x)
            else isinstance(x.op, ops.GroupedMatmul) and x.inputs[0] != name
            for x in readers
        )

    given = {name for node in nodes for name in node.inputs if name not in computed}
    found = set(filter(is_spared, given))
    return found | {x.name for x in nodes if is_plain_view(x) and x.inputs[0] in found}


def read_in_part(
    graph: Graph, nodes: Sequence[Node], wanted: Collection[str], sizes: Mapping[str, int]
) -> set[str]:
    """What `read_by_matrix` gives, if no grouped matmul has rows enough to choose all its matrices."""
    products = (node for node in nodes if isinstance(node.op, ops.GroupedMatmul))
    has_few_rows = [evaluate(x.shape[0] - graph[x.inputs[1]].shape[0], sizes) < 0 for x in products]
    return read_by_matrix(graph, nodes, wanted) if has_few_rows and all(has_few_rows) else set()


def packed_routed_matmul(
    op: ops.PackedRoutedMatmul, n: int, x: Tensor, codes: Tensor, groups: Tensor, *table: Tensor
) -> Tensor:
    wide, k = torch.promote_types(x.dtype, torch.float32), x.shape[1]

    def matrix(group: int) -> Tensor:
        weights = unpacked(op.weights, k, wide, codes[group], *(each[group] for each in table))
        # The model rounds its weights to the type of its activations.
        return weights[:, :n].to(x.dtype).to(wide)

    return grouped_matmul(x.to(wide).repeat_interleave(op.repeat, 0), (len(codes), k, n), groups, matrix)

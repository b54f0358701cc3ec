"""What a `GroupedMatmul` means, in plain PyTorch."""

from collections.abc import Callable

import torch
from torch import Tensor

from stitch.errors import UsageError


def grouped_matmul(
    rows: Tensor, weights: Tensor, groups: Tensor, prepared: Callable[[Tensor], Tensor]
) -> Tensor:
    """`rows[i] @ weights[groups[i]]`. `prepared` converts one matrix at a time to the type of `rows`."""
    result = rows.new_empty(rows.shape[0], weights.shape[2])
    in_order, order = groups.sort(stable=True)
    chosen, counts = (x.tolist() for x in torch.unique_consecutive(in_order, return_counts=True))
    for group, members in zip(chosen, order.split(counts), strict=True):
        if group not in range(len(weights)):
            raise UsageError(f"Index {group} is out of range for a dimension of size {len(weights)}.")
        result[members] = rows[members] @ prepared(weights[group])
    return result

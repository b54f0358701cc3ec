"""`ops.PagedAttention` as a PyTorch operator, which a capture keeps whole."""

import torch
from torch import Tensor

from stitch.frontend.lowering.context import Lowering, lowers
from stitch.ir import ops
from stitch.ir.graph import Node
from stitch.reference import paged_attention as reference


@torch.library.custom_op("stitch::paged_attention", mutates_args=())
def paged_attention(
    q: Tensor, k: Tensor, v: Tensor, table: Tensor, rows: Tensor, positions: Tensor, sinks: Tensor | None,
    scale: float, page_size: int, window: int | None, soft_cap: float | None,
) -> Tensor:  # fmt: skip
    op = ops.PagedAttention(scale, page_size, window, soft_cap)
    wide = q.to(torch.promote_types(q.dtype, torch.float32))
    return reference.paged_attention(op, lambda x: x, wide, k, v, table, rows, positions, sinks).to(q.dtype)


@paged_attention.register_fake
def _result(q: Tensor, k: Tensor, v: Tensor, *_: object) -> Tensor:
    return q.new_empty(*q.shape[:2], v.shape[2])


@lowers(torch.ops.stitch.paged_attention.default)
def _lowered(
    b: Lowering, q: Node, k: Node, v: Node, table: Node, rows: Node, positions: Node, sinks: Node | None,
    scale: float, page_size: int, window: int | None, soft_cap: float | None,
) -> Node:  # fmt: skip
    operands = [q, k, v, table, rows, positions, *([sinks] if sinks else [])]
    return b.add(ops.PagedAttention(scale, page_size, window, soft_cap), operands, b.result.shape, q.dtype)

"""Writes out `flex_attention` during export, as attention with a mask that is computed from positions.

As in eager PyTorch, a `BlockMask` counts through its `mask_mod` alone.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from typing import Any

import torch
from torch import Tensor, fx
from torch._export.utils import _maybe_find_pre_dispatch_tf_mode_for_export
from torch.nn.attention import flex_attention as flex
from torch.overrides import TorchFunctionMode


@contextmanager
def plain_flex_attention() -> Iterator[None]:
    # With this switch, `flex_attention` calls its operator itself and not through Dynamo, so a mode sees it.
    before, flex._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = flex._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG, True
    try:
        with _FlexAttention():
            yield
    finally:
        flex._FLEX_ATTENTION_DISABLE_COMPILE_DEBUG = before


class _FlexAttention(TorchFunctionMode):
    def __init__(self) -> None:
        super().__init__()
        self._tracer: Any = _maybe_find_pre_dispatch_tf_mode_for_export()

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is not torch.ops.higher_order.flex_attention or torch.compiler.is_dynamo_compiling():
            return func(*args, **(kwargs or {}))
        # `flex_attention` takes away the mode through which export follows `vmap`.
        is_traced = not self._tracer or _maybe_find_pre_dispatch_tf_mode_for_export()
        with nullcontext() if is_traced else self._tracer:
            return _attention(*args, **(kwargs or {}))


def _attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    score_mod: Callable[..., Tensor],
    block_mask: Sequence[Any],
    scale: float,
    kernel_options: object,
    score_buffers: Sequence[Any] = (),
    mask_buffers: Sequence[Any] = (),
) -> tuple[Tensor, Tensor, Tensor]:
    """The result, and each query's log-sum-exp and largest score in base 2. Unused ones are dropped later."""
    if torch.is_autocast_enabled(q.device.type) and q.dtype != torch.float64:
        q, k, v = (x.to(torch.get_autocast_dtype(q.device.type)) for x in (q, k, v))
    group, wide = q.shape[1] // k.shape[1], torch.promote_types(q.dtype, torch.float32)
    k, v = (x.expand(q.shape[0], -1, -1, -1) for x in (k, v))
    all_k, all_v = (x[:, :, None].expand(-1, -1, group, -1, -1).flatten(1, 2) for x in (k, v))
    places = [torch.arange(extent, device=q.device) for extent in (*q.shape[:3], k.shape[2])]
    with torch.autocast(q.device.type, enabled=False):
        scores = (q.to(wide) @ all_k.to(wide).mT) * scale
        mask = _at_each_place(block_mask[-1], mask_buffers, 0)(*places)
        if not _is_identity(score_mod):
            scores = _at_each_place(score_mod, score_buffers, 1)(scores, *places).to(wide)
        scores = torch.where(mask, scores, -math.inf)
        largest = scores.amax(-1, keepdim=True)
        if _is_identity(score_mod):
            result = torch.nn.functional.scaled_dot_product_attention(
                q, k, v, mask, scale=scale, enable_gqa=group > 1
            )
        else:
            # A pass finds the attention in this, if the kernels take its score function.
            result = torch.where(largest == -math.inf, 0, scores.softmax(-1)).to(q.dtype) @ all_v
        return result, scores.logsumexp(-1) / math.log(2), largest[..., 0] / math.log(2)


def _at_each_place(
    function: Callable[..., Tensor], buffers: Sequence[Any], scores: int
) -> Callable[..., Tensor]:
    """A function of scalars, as one of vectors of batches, heads, queries and keys."""

    def mapped(*scalars: Tensor) -> Tensor:
        return function(*scalars, *buffers)

    for dim in reversed(range(4)):
        mapped = torch.vmap(mapped, (*(0,) * scores, *(0 if d == dim else None for d in range(4))))
    return mapped


def _is_identity(score_mod: Callable[..., Tensor]) -> bool:
    if isinstance(score_mod, fx.GraphModule):
        return (
            score_mod.graph.output_node().all_input_nodes == score_mod.graph.find_nodes(op="placeholder")[:1]
        )
    return score_mod is flex._identity

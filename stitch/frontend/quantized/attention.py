"""`--quantize fp8-attention`: rounds the queries, keys and values of attention to FP8, head by head."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.overrides import TorchFunctionMode

# The width of the heads that the FP8 kernel takes. Others would lose precision and gain nothing.
HEAD_WIDTH = 128
_FP8 = torch.float8_e4m3fn


@torch.library.custom_op("stitch::fp8_attention", mutates_args=())
def fp8_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: Tensor | None,
    is_causal: bool,
    scale: float | None,
    enable_gqa: bool,
) -> Tensor:
    """Attention whose softmax weights a build may round to FP8."""
    return F.scaled_dot_product_attention(
        q, k, v, mask, is_causal=is_causal, scale=scale, enable_gqa=enable_gqa
    ).contiguous()


@fp8_attention.register_fake
def _(q: Tensor, *others: object) -> Tensor:
    return q.new_empty(q.shape)


class NarrowAttention(TorchFunctionMode):
    """Narrows each `F.scaled_dot_product_attention` that suits, and counts those `calls`."""

    def __init__(self) -> None:
        super().__init__()
        self.calls = 0

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        run = self._attention if func is F.scaled_dot_product_attention else func
        return run(*args, **(kwargs or {}))

    def _attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        attn_mask: Tensor | None = None,
        dropout_p: float = 0.0,
        is_causal: bool = False,
        *,
        scale: float | None = None,
        enable_gqa: bool = False,
    ) -> Tensor:
        operands = (query, key, value)
        suits = all(x.dim() == 4 and x.shape[3] == HEAD_WIDTH and x.itemsize == 2 for x in operands)
        if dropout_p or not suits or query.shape[0] != key.shape[0] or query.shape[1] < key.shape[1]:
            return F.scaled_dot_product_attention(
                *operands, attn_mask, dropout_p, is_causal, scale=scale, enable_gqa=enable_gqa
            )
        self.calls += 1
        result: Tensor = fp8_attention(*map(_rounded, operands), attn_mask, is_causal, scale, enable_gqa)
        return result


def narrow_attention(model: nn.Module) -> None:
    """Makes each call of `model` run under `NarrowAttention`."""
    base = type(model)

    @functools.wraps(base.forward)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        with NarrowAttention():
            return base.forward(self, *args, **kwargs)

    model.__class__ = type(base.__name__, (base,), {"forward": forward, "__module__": base.__module__})


def _rounded(x: Tensor) -> Tensor:
    limit = torch.finfo(_FP8).max
    scale = x.abs().amax((2, 3), keepdim=True).float().clamp_min(1e-12) / limit
    return ((x / scale).clamp(-limit, limit).to(_FP8).float() * scale).to(x.dtype)

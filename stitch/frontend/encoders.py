"""Runs PyTorch's transformer layers as plain ops, with the results of their fused inference paths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode


@contextmanager
def unfused_transformers(model: nn.Module) -> Iterator[None]:
    """For the trace and for the reference alike. It changes no global switch."""
    with ExitStack() as stack:
        if any(isinstance(module, nn.MultiheadAttention) for module in model.modules()):
            stack.enter_context(_Unfused())
        for module in model.modules():
            if isinstance(module, nn.TransformerEncoder) and not isinstance(module, _DropsPadding):
                stack.callback(setattr, module, "__class__", type(module))
                module.__class__ = _dropping_padding(type(module))
        yield


class _Unfused(TorchFunctionMode):
    """PyTorch takes no fused path while a mode is on."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return func(*args, **(kwargs or {}))


class _DropsPadding(nn.TransformerEncoder):
    """In inference, the encoder packs its tokens into a nested tensor, and fills the padding with zeros."""

    def forward(
        self,
        src: Tensor,
        mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool | None = None,
    ) -> Tensor:
        padding = src_key_padding_mask
        if padding is None or mask is not None or src.dim() != 3 or not self._packs():
            return super().forward(src, mask, padding, is_causal)
        # Packing takes the padding to be at the end of each row. If it is not, `mask_check` packs no row.
        lengths = (padding == 0).sum(1, keepdim=True)
        dropped = torch.arange(src.shape[1], device=src.device) >= lengths
        if self.mask_check:
            dropped = dropped & (dropped == (padding != 0)).all()
            padding = padding.masked_fill(dropped, -torch.inf if padding.is_floating_point() else True)
        else:
            padding = dropped
        output = src.masked_fill(dropped[..., None], 0)
        for layer in self.layers:
            output = layer(output, src_mask=None, is_causal=False, src_key_padding_mask=padding)
        output = output.masked_fill(dropped[..., None], 0)
        return output if self.norm is None else self.norm(output)

    def _packs(self) -> bool:
        is_allowed = torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled()
        return is_allowed and getattr(self, "use_nested_tensor", False) and not self.layers[0].training


@cache
def _dropping_padding(kind: type) -> type:
    """A subclass keeps its own `forward`, and reaches ours through `super()`."""
    bases = (_DropsPadding,) if kind is nn.TransformerEncoder else (kind, _DropsPadding)
    return type(kind.__name__, bases, {"__module__": kind.__module__})

"""Runs PyTorch's transformer layers as plain ops, with the results of their fused inference paths."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from stitch.errors import ProgramError

# The fused layer reads the weights of these, and calls none of them.
_PARTS: dict[str, type[nn.Module]] = {
    "self_attn": nn.MultiheadAttention,
    "linear1": nn.Linear,
    "linear2": nn.Linear,
    "norm1": nn.LayerNorm,
    "norm2": nn.LayerNorm,
}


@contextmanager
def unfused_transformers(model: nn.Module) -> Iterator[None]:
    """Turns the fused paths off for a model, in trace and reference alike, with no global switch."""
    with ExitStack() as stack:
        if any(isinstance(module, nn.MultiheadAttention) for module in model.modules()):
            stack.enter_context(_Unfused())
        for module in model.modules():
            for stock, stand_in in _STAND_INS.items():
                if isinstance(module, stock) and not isinstance(module, stand_in):
                    stack.callback(setattr, module, "__class__", type(module))
                    kind: type = type(module)
                    module.__class__ = _with_stand_in(kind, stock)
        yield


class _Unfused(TorchFunctionMode):
    """A mode that does nothing: PyTorch takes no fused path while one is on."""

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
        return _allows_fusion(self.layers[0]) and getattr(self, "use_nested_tensor", False)


class _MasksAsBooleans(nn.TransformerEncoderLayer):
    """In inference, the layer hides every position at which a float mask is not zero."""

    def forward(
        self,
        src: Tensor,
        src_mask: Tensor | None = None,
        src_key_padding_mask: Tensor | None = None,
        is_causal: bool = False,
    ) -> Tensor:
        masks = [src_mask, src_key_padding_mask]
        if src.dim() == 3 and self._is_fused():
            self._refuse_skipped_code()
            masks = [x != 0 if x is not None and x.is_floating_point() else x for x in masks]
            is_causal = is_causal and src_mask is not None
        return super().forward(src, masks[0], masks[1], is_causal)

    def _is_fused(self) -> bool:
        attention = self.self_attn
        return bool(
            _allows_fusion(self)
            and attention.batch_first
            and attention.in_proj_bias is not None
            and attention._qkv_same_embed_dim
            and attention.num_heads % 2 == 0
            and self.activation_relu_or_gelu
            and self.norm1.eps == self.norm2.eps
            and not any(part._forward_hooks or part._forward_pre_hooks for part in self.modules())
        )

    def _refuse_skipped_code(self) -> None:
        stock = nn.TransformerEncoderLayer
        own = [
            name for name in ("_sa_block", "_ff_block") if getattr(type(self), name) is not vars(stock)[name]
        ]
        own += [
            name for name, kind in _PARTS.items() if type(getattr(self, name)).forward is not kind.forward
        ]
        if own:
            raise ProgramError(
                f"{type(self).__name__} has its own {own[0]}, which PyTorch skips under torch.no_grad() and "
                "runs otherwise.",
                "Call torch.backends.mha.set_fastpath_enabled(False) first, so that it always runs.",
            )


_STAND_INS: dict[type, type] = {
    nn.TransformerEncoder: _DropsPadding,
    nn.TransformerEncoderLayer: _MasksAsBooleans,
}


def _allows_fusion(layer: nn.Module) -> bool:
    return (
        torch.backends.mha.get_fastpath_enabled() and not torch.is_autocast_enabled() and not layer.training
    )


@cache
def _with_stand_in(kind: type, stock: type) -> type:
    """A subclass keeps its own `forward`, and reaches ours through `super()`."""
    bases = (_STAND_INS[stock],) if kind is stock else (kind, _STAND_INS[stock])
    return type(kind.__name__, bases, {"__module__": kind.__module__})

"""torchao's tensor subclasses, taken apart into plain parameters and put together again on each use.

So torchao's own code is what is traced, and what runs as the reference. Only where that calls a kernel
that cannot be traced, or that a CPU lacks, does a formula stand in for it.
"""

import dataclasses
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor, nn
from torch._subclasses import FakeTensor
from torch.nn import functional as F

from stitch.errors import ProgramError
from stitch.frontend.program.state import Held, Slot
from stitch.frontend.quantized.formulas import block_scaled_product, spread, tinygemm_weight
from stitch.runtime.quantization import part_key, parts_of, tile_unpacked, unpacked

Linear = Callable[[Tensor, Any, Tensor | None], Tensor]

_TRACED_AS_THEY_ARE = ("Float8Tensor", "PrototypeFloat8Tensor", "Int8Tensor", "IntxUnpackedToInt8Tensor")


def take_apart(held: Held) -> None:
    """Replaces a torchao tensor, in every module that holds it, with its parts and a property."""
    tensor: Any = held.tensor
    kind, (_, settings), shape, strides = (
        type(tensor),
        tensor.__tensor_flatten__(),
        tensor.shape,
        tensor.stride(),
    )
    traceable = _traceable(tensor.__class__, _formula_for(tensor, held.key))
    settings = {name: _without_mslk(name, value) for name, value in settings.items()}
    parts = {name: nn.Parameter(part, requires_grad=False) for name, part in parts_of(tensor).items()}
    names = list(parts)

    def install(slot: Slot) -> None:
        def put_together(module: nn.Module) -> Any:
            now = {name: getattr(module, part_key(slot.name, name)) for name in names}
            # On a GPU, the reference runs the real kernel, and so checks the formula.
            is_real = all(x.is_cuda and not isinstance(x, FakeTensor) for x in now.values())
            return (kind if is_real else traceable).__tensor_unflatten__(now, settings, shape, strides)

        module, base = slot.module, type(slot.module)
        delattr(module, slot.name)
        for name, part in parts.items():
            module.register_parameter(part_key(slot.name, name), part)
        members = {slot.name: property(put_together), "__module__": base.__module__}
        module.__class__ = type(base.__name__, (base,), members)

    for slot in {(id(slot.module), slot.name): slot for slot in held.slots}.values():
        install(slot)


def _formula_for(tensor: Any, key: str) -> Linear | None:
    """What stands in for `F.linear` with this weight, if anything has to."""
    name = type(tensor).__name__
    activations = getattr(tensor, "act_quant_kwargs", None)
    if name == "Int4TilePackedTo4dTensor":
        return _tile_packed_linear
    if name == "Int4Tensor" and tensor.activation_dtype == torch.bfloat16:
        return _plain_int4_linear
    if name == "Int8Tensor" and activations:
        return _int8_linear
    if name == "Float8Tensor" and activations and list(tensor.block_size) == [128, 128]:
        return _block_scaled_linear
    if name in _TRACED_AS_THEY_ARE or (name == "Int4OpaqueTensor" and tensor.act_mapping_type is None):
        return None
    raise ProgramError(
        f"The tensor {key} is torchao's {name}, in a form that stitch cannot compile.",
        "Quantise it to FP8, to int8, or to int4 weights in the plain or the tile-packed format.",
    )


@cache
def _traceable(kind: Any, formula: Linear | None) -> Any:
    """A subclass whose layers are torch functions. Export does not reach ops that only ATen dispatches."""

    def embedding(input: Tensor, weight: Any, *args: Any, **kwargs: Any) -> Tensor:
        return F.embedding(input, weight.dequantize(), *args, **kwargs)

    def linear(input: Tensor, weight: Tensor, bias: Tensor | None = None) -> Tensor:
        assert formula is not None
        smoothing = getattr(weight, "act_pre_scale", None)
        rows = input if smoothing is None else input * smoothing
        return formula(rows, weight, bias).to(input.dtype)

    subclass: Any = type(kind.__name__, (kind,), {})
    subclass.implements_torch_function(F.embedding)(lambda _, __, args, kwargs: embedding(*args, **kwargs))
    if formula:
        subclass.implements_torch_function(F.linear)(lambda _, __, args, kwargs: linear(*args, **kwargs))
    return subclass


def _without_mslk(name: str, setting: Any) -> Any:
    """A tensor's setting, with PyTorch's kernels preferred to MSLK's, which compute the same."""
    if name == "kernel_preference":
        return type(setting).TORCH
    if hasattr(setting, "kernel_preference"):
        return dataclasses.replace(setting, kernel_preference=type(setting.kernel_preference).TORCH)
    return setting


def _quantized(x: Tensor, weight: Any, **static: Tensor | None) -> Any:
    from torchao.quantization.quantize_.common import _choose_quant_func_and_quantize_tensor

    return _choose_quant_func_and_quantize_tensor(x, weight.act_quant_kwargs, **static)


def _tile_packed_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    rows, depth = weight.shape
    padded = tinygemm_weight(tile_unpacked(weight.qdata), weight.block_size[-1], weight.scale_and_zero)
    return F.linear(x.bfloat16(), padded[:rows, :depth], None if bias is None else bias.bfloat16())


def _plain_int4_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    codes = (unpacked(weight.qdata, 4) ^ 8).to(x.dtype) - 8  # They are in two's complement.
    scales, zeros = (
        spread(x.t(), weight.block_size, weight.shape) for x in (weight.scale, weight.zero_point)
    )
    return F.linear(x, codes * scales + zeros, bias)


def _int8_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    narrow = _quantized(x, weight, scale=weight.act_quant_scale, zero_point=weight.act_quant_zero_point)
    sums = torch._int_mm(narrow.qdata.reshape(-1, x.shape[-1]), weight.qdata.t()).float()
    if weight.act_quant_kwargs.mapping_type.name == "ASYMMETRIC":
        sums = sums - narrow.zero_point.reshape(-1, 1).float() * weight.qdata.sum(-1).float()
    y = (sums * narrow.scale.reshape(-1, 1) * weight.scale.flatten()).view(*x.shape[:-1], weight.shape[0])
    return y if bias is None else y + bias


def _block_scaled_linear(x: Tensor, weight: Any, bias: Tensor | None) -> Tensor:
    narrow = _quantized(x.reshape(-1, x.shape[-1]), weight)
    y = block_scaled_product(narrow.qdata, narrow.scale, weight.qdata, weight.scale, weight.block_size)
    y = y.bfloat16().view(*x.shape[:-1], weight.shape[0])
    return y if bias is None else y + bias

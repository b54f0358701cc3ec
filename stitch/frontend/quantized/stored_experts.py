"""Brings a checkpoint's experts to the stacked form: from a layer for each, or from MXFP4's blocks."""

from collections.abc import Mapping, Sequence

import torch
from torch import Tensor

from stitch.frontend.quantized.experts import ExpertProjection
from stitch.frontend.quantized.formulas import spread
from stitch.frontend.quantized.layers import MisfitError, QuantizedLinear
from stitch.runtime.quantization import as_nibbles

MX_BLOCK = 32
# The exponent of a scale of 1, and one more, since the codes count twice their value.
_MX_BIAS = 127 + 1


def stacked(experts: Sequence[Sequence[QuantizedLinear]]) -> ExpertProjection:
    """Each expert has one layer, or a gate's and an up projection's, whose outputs follow each other."""
    first = experts[0][0]
    grid, activations = first.weights, first.activations
    if len({(x.shape, x.weights, x.activations) for layers in experts for x in layers}) > 1:
        raise MisfitError("the experts differ in their shapes or their formats")
    if activations and activations.is_dynamic and not activations.block[0]:
        raise MisfitError("the activations have one dynamic scale for all of an expert's tokens")
    is_nibble = not grid.is_fp8 and grid.bits <= 4 and first.in_features % 2 == 0
    each = [_joined([_parts(layer, is_nibble) for layer in layers]) for layers in experts]
    if any(parts.keys() != each[0].keys() for parts in each):
        raise MisfitError("only some of the experts reorder their inputs")
    parts = {name: torch.stack([parts.pop(name) for parts in each]) for name in list(each[0])}
    # GPTQ stores the zero points of symmetric weights too.
    if "zeros" in parts and not parts["zeros"].any():
        del parts["zeros"]
    return ExpertProjection(parts, "int4" if is_nibble else "bytes", grid.block[1], activations)


def from_mxfp4(blocks: Tensor, exponents: Tensor | None, dtype: torch.dtype) -> ExpertProjection:
    """`blocks` is `[experts, out, in / 32, 16]` bytes of E2M1, and each has a power of two in E8M0."""
    if (
        blocks.dtype != torch.uint8
        or blocks.dim() != 4
        or blocks.shape[3] != MX_BLOCK // 2
        or not blocks.numel()
    ):
        raise MisfitError(f"the blocks are not uint8[experts, outputs, inputs / {MX_BLOCK}, {MX_BLOCK // 2}]")
    if exponents is None or (exponents.dtype, exponents.shape) != (torch.uint8, blocks.shape[:3]):
        raise MisfitError(f"the scales are not uint8{list(blocks.shape[:3])}")
    if int(exponents.max()) == 255:
        raise MisfitError("a scale is NaN")
    scales = (exponents.float() - _MX_BIAS).exp2()
    parts = {"codes": blocks.flatten(2), "scales": scales.bfloat16() if dtype == torch.bfloat16 else scales}
    return ExpertProjection(parts, "e2m1", MX_BLOCK)


def _parts(layer: QuantizedLinear, is_nibble: bool) -> dict[str, Tensor]:
    """A layer's tensors, with a row of scales for each output. Only those of its inputs are no matrices."""
    grid, (codes, scales, zeros) = layer.weights, layer.unpack()

    def by_row(x: Tensor) -> Tensor:
        return spread(x, (grid.block[0], 1), (layer.out_features, x.shape[1])).expand(layer.out_features, -1)

    parts = {"codes": codes, "scales": by_row(scales), **layer.input_parts()}
    if not grid.is_fp8:
        centre = 0 if layer.is_signed else 2 ** (grid.bits - 1)
        parts["codes"] = (
            as_nibbles(codes.int() - centre + 8) if is_nibble else (codes.int() - centre).to(torch.int8)
        )
        if zeros is not None:
            parts["zeros"] = by_row((zeros.int() - centre).to(torch.int8))
    return {name: x.detach() for name, x in parts.items()}


def _joined(layers: Sequence[Mapping[str, Tensor]]) -> dict[str, Tensor]:
    first = layers[0]
    for name in {name for parts in layers for name, x in parts.items() if x.dim() < 2}:
        if not all(name in parts and torch.equal(parts[name], first[name]) for parts in layers):
            raise MisfitError(f"an expert's gate and up projections differ in their {name.replace('_', ' ')}")
    return {
        name: x if x.dim() < 2 else torch.cat([parts[name] for parts in layers]) for name, x in first.items()
    }

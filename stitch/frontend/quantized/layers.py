"""The linear layers of quantised checkpoints, in plain PyTorch. Each keeps its tensors as they are stored."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from stitch.frontend.quantized.formulas import block_scaled_product, spread
from stitch.runtime.quantization import unpacked

FP8 = torch.float8_e4m3fn
_FLOATS = (torch.bfloat16, torch.float16, torch.float32)
# The scale of a row of zeros.
_LEAST_SCALE = 1e-30


class MisfitError(Exception):
    """A layer's tensors are not what its format says. The message starts with the tensor's name."""


@dataclass(frozen=True)
class Grid:
    """The values that a tensor is rounded to: FP8 (E4M3), or signed integers of `bits`.

    A `block` of rows and columns shares a scale. An extent of 0 stands for all of them.
    """

    is_fp8: bool = False
    bits: int = 8
    block: tuple[int, int] = (1, 0)
    is_symmetric: bool = True
    is_dynamic: bool = False

    @property
    def limits(self) -> tuple[float, float]:
        return (-448.0, 448.0) if self.is_fp8 else (-(2.0 ** (self.bits - 1)), 2.0 ** (self.bits - 1) - 1)

    def block_of(self, shape: Sequence[int]) -> list[int]:
        return [step or extent for step, extent in zip(self.block, shape, strict=True)]

    def scales_of(self, shape: Sequence[int]) -> tuple[int, ...]:
        """The shape of the scales of a matrix."""
        return tuple(-(-extent // step) for step, extent in zip(self.block_of(shape), shape, strict=True))

    def fit(self, x: Tensor) -> tuple[Tensor, Tensor | None]:
        """The scales and zero points that cover a float32 matrix, by tensor, by row or by groups in a row."""
        (low, high), (height, width) = self.limits, self.block
        if width:
            x = F.pad(x, (0, -x.shape[1] % width)) if x.shape[1] % width else x
        groups = x.unflatten(1, (-1, width or x.shape[1])) if height else x.reshape(1, 1, -1)
        if self.is_symmetric:
            return (groups.abs().amax(-1) / ((high - low) / 2)).clamp_min(_LEAST_SCALE), None
        least, most = groups.amin(-1).clamp_max(0), groups.amax(-1).clamp_min(0)
        scales = ((most - least) / (high - low)).clamp_min(_LEAST_SCALE)
        return scales, (low - least / scales).clamp(low, high).round()

    def codes_of(self, x: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        scaled = x / spread(scales, self.block, x.shape)
        scaled = (scaled if zeros is None else scaled + spread(zeros, self.block, x.shape)).clamp(
            *self.limits
        )
        return scaled.to(FP8) if self.is_fp8 else scaled.round().to(torch.int8)

    def values_of(self, codes: Tensor, scales: Tensor, zeros: Tensor | None) -> Tensor:
        values = codes.to(scales.dtype)
        if zeros is not None:
            values = values - spread(zeros.to(scales.dtype), self.block, codes.shape)
        return values * spread(scales, self.block, codes.shape)


class QuantizedLinear(nn.Module):
    """`F.linear` with the weight `(codes - zeros) * scales`, on inputs that it may quantise first.

    A subclass is one way to store those three. It `take`s its tensors, and ignores any others.
    """

    bias: Tensor | None
    # Otherwise its codes and zero points count from 0.
    is_signed = True

    def __init__(self, shape: Sequence[int], weights: Grid, activations: Grid | None = None) -> None:
        super().__init__()
        self.out_features, self.in_features = shape
        self.weights, self.activations = weights, activations
        self._groups_name: str | None = None
        self.register_parameter("bias", None)

    @property
    def shape(self) -> tuple[int, int]:
        return self.out_features, self.in_features

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        """The codes `[out, in]`, then the scales and the zero points with an element for each block."""
        raise NotImplementedError

    def take(
        self, tensors: Mapping[str, Tensor], name: str, shape: Sequence[int], *dtypes: torch.dtype
    ) -> None:
        if (tensor := tensors.get(name)) is None:
            raise MisfitError(f"{name} is missing")
        # Writers differ on the dimensions of size 1, such as those of a scalar.
        is_alike = [n for n in tensor.shape if n != 1] == [n for n in shape if n != 1]
        if not is_alike or tensor.dtype not in dtypes:
            expected = tensor.dtype if tensor.dtype in dtypes else dtypes[0]
            found, wanted = (str(x).removeprefix("torch.") for x in (tensor.dtype, expected))
            raise MisfitError(f"{name} is {found}{list(tensor.shape)}, and should be {wanted}{list(shape)}")
        self.register_parameter(name, nn.Parameter(tensor.detach(), requires_grad=False))

    def take_static_input(self, tensors: Mapping[str, Tensor], scale: str = "input_scale") -> None:
        if self.activations and not self.activations.is_dynamic:
            self.take(tensors, scale, (), *_FLOATS)
            self._input_scale_name = scale
            if not self.activations.is_symmetric:
                self.take(tensors, "input_zero_point", (), torch.int8)

    def take_groups(self, tensors: Mapping[str, Tensor], name: str) -> None:
        """Takes the group of each input, if activation ordering has scattered them."""
        if (groups := tensors.get(name)) is None:
            return
        size = self.weights.block_of(self.shape)[1]
        in_order = torch.arange(self.in_features, device=groups.device) // size
        # compressed-tensors leaves -1 in those of a layer that is not ordered.
        if groups.shape == in_order.shape and bool((groups == in_order).all() or (groups == -1).all()):
            return
        self.take(tensors, name, in_order.shape, torch.int32, torch.int64)
        if not bool((groups.sort().values == in_order).all()):
            raise MisfitError(f"{name} does not put the inputs in groups of {size}")
        self._groups_name = name

    def input_parts(self) -> dict[str, Tensor]:
        """What it has of these: the `order` of its inputs, and their static scale and zero point."""
        parts: dict[str, Tensor | None] = {}
        if self._groups_name:
            parts["order"] = self.get_parameter(self._groups_name).argsort(stable=True).int()
        if self.activations and not self.activations.is_dynamic:
            parts |= zip(("input_scale", "input_zero_point"), self._static_input(), strict=True)
        return {name: x.squeeze() for name, x in parts.items() if x is not None}

    def by_group(self, x: Tensor) -> Tensor:
        """`x` with each group's columns together, so that kernels see plain groups."""
        if self._groups_name is None:
            return x
        return x.index_select(-1, self.get_parameter(self._groups_name).argsort(stable=True))

    def forward(self, input: Tensor) -> Tensor:
        input = self.by_group(input)
        if self.activations is None:
            return F.linear(input, self._weight_as(input.dtype), self.bias)
        grid, rows = self.activations, input.reshape(-1, self.in_features).float()
        scales, zeros = grid.fit(rows) if grid.is_dynamic else self._static_input()
        codes = grid.codes_of(rows, scales, zeros)
        if self._multiplies_codes(grid):
            y = self._product(codes, scales, zeros)
            y = y if self.bias is None else y + self.bias
        else:
            rounded = grid.values_of(codes, scales, zeros).to(input.dtype)
            y = F.linear(rounded, self._weight_as(input.dtype), self.bias)
        return y.to(input.dtype).view(*input.shape[:-1], self.out_features)

    def extra_repr(self) -> str:
        return f"{self.in_features} to {self.out_features}, {self.weights}, activations={self.activations}"

    def _static_input(self) -> tuple[Tensor, Tensor | None]:
        scale, zero = getattr(self, self._input_scale_name), getattr(self, "input_zero_point", None)
        return scale.float().view(1, 1), None if zero is None else zero.float().view(1, 1)

    def _weight_as(self, dtype: torch.dtype) -> Tensor:
        codes, scales, zeros = self.unpack()
        return self.weights.values_of(codes, scales if scales.dtype == dtype else scales.float(), zeros).to(
            dtype
        )

    def _multiplies_codes(self, activations: Grid) -> bool:
        """Whether both sides' codes are of one 8-bit type, with scales that tensor cores can apply."""
        weights = self.weights
        is_alike = (weights.is_fp8, weights.bits) == (activations.is_fp8, activations.bits)
        groups_fit = weights.block[1] == activations.block[1] and (weights.is_fp8 or not weights.block[1])
        return is_alike and weights.bits == 8 and weights.is_symmetric and groups_fit

    def _product(self, x: Tensor, x_scales: Tensor, x_zeros: Tensor | None) -> Tensor:
        codes, scales, _ = self.unpack()
        if self.weights.block[1]:
            return block_scaled_product(x, x_scales, codes, scales.float(), self.weights.block)
        sums = F.linear(x.float(), codes.float())
        if x_zeros is not None:
            sums = sums - x_zeros * codes.float().sum(1)
        return sums * x_scales * scales.float().flatten()


class UnpackedLinear(QuantizedLinear):
    """A `weight` of FP8 or int8 codes: fine-grained FP8, and compressed-tensors' formats of a code a byte."""

    def __init__(
        self, tensors: Mapping[str, Tensor], shape: Sequence[int], weights: Grid, activations: Grid | None
    ) -> None:
        super().__init__(shape, weights, activations)
        # In spite of its name, transformers' `weight_scale_inv` multiplies the codes.
        self._scale_name = "weight_scale_inv" if "weight_scale_inv" in tensors else "weight_scale"
        self.take(tensors, "weight", shape, FP8 if weights.is_fp8 else torch.int8)
        self.take(tensors, self._scale_name, weights.scales_of(shape), *_FLOATS)
        if not weights.is_symmetric:
            self.take(tensors, "weight_zero_point", weights.scales_of(shape), torch.int8)
        self.take_static_input(
            tensors, "activation_scale" if "activation_scale" in tensors else "input_scale"
        )

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        blocks = self.weights.scales_of(self.shape)
        zeros = None if self.weights.is_symmetric else self.get_parameter("weight_zero_point").view(blocks)
        return (
            self.get_parameter("weight").view(self.shape),
            getattr(self, self._scale_name).view(blocks),
            zeros,
        )


class PackedLinear(QuantizedLinear):
    """compressed-tensors' `pack-quantized`: codes along the inputs, and zero points along the outputs.

    Both are stored unsigned, with half their range added.
    """

    weight_packed: Tensor
    weight_scale: Tensor
    weight_zero_point: Tensor

    def __init__(
        self, tensors: Mapping[str, Tensor], shape: Sequence[int], weights: Grid, activations: Grid | None
    ) -> None:
        super().__init__(shape, weights, activations)
        (rows, depth), blocks = shape, weights.scales_of(shape)
        self.take(tensors, "weight_packed", (rows, _words(depth, weights.bits)), torch.int32)
        self.take(tensors, "weight_scale", blocks, *_FLOATS)
        if not weights.is_symmetric:
            is_packed = weights.block[0] == 1
            zeros = (_words(rows, weights.bits), blocks[1]) if is_packed else blocks
            self.take(tensors, "weight_zero_point", zeros, torch.int32 if is_packed else torch.int8)
        self.take_static_input(tensors)
        self.take_groups(tensors, "weight_g_idx")

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        bits, blocks = self.weights.bits, self.weights.scales_of(self.shape)
        codes = _fields(self.weight_packed, bits, self.in_features) - 2 ** (bits - 1)
        zeros = None
        if not self.weights.is_symmetric and self.weights.block[0] == 1:
            zeros = _fields(self.weight_zero_point.view(-1, blocks[1]).t(), bits, blocks[0]).t() - 2 ** (
                bits - 1
            )
        elif not self.weights.is_symmetric:
            zeros = self.weight_zero_point.view(blocks)
        return self.by_group(codes), self.weight_scale.view(blocks), zeros


class GptqLinear(QuantizedLinear):
    """GPTQ: codes along the inputs, and zero points along the outputs, which version 1 stores less 1."""

    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    is_signed = False

    def __init__(
        self, tensors: Mapping[str, Tensor], shape: Sequence[int], weights: Grid, version: int
    ) -> None:
        super().__init__(shape, weights)
        (rows, depth), groups, self._version = shape, weights.scales_of(shape)[1], version
        self.take(tensors, "qweight", (_words(depth, weights.bits), rows), torch.int32)
        self.take(tensors, "qzeros", (groups, _words(rows, weights.bits)), torch.int32)
        self.take(tensors, "scales", (groups, rows), *_FLOATS)
        self.take_groups(tensors, "g_idx")

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        bits = self.weights.bits
        zeros = _fields(self.qzeros, bits, self.out_features).t()
        zeros = (zeros + 1) & (2**bits - 1) if self._version == 1 else zeros
        return self.by_group(_fields(self.qweight.t(), bits, self.in_features)), self.scales.t(), zeros


class AwqLinear(QuantizedLinear):
    """AWQ's GEMM format: 4 bits along the outputs, with the even ones in a word's low half."""

    qweight: Tensor
    qzeros: Tensor
    scales: Tensor
    is_signed = False

    def __init__(self, tensors: Mapping[str, Tensor], shape: Sequence[int], weights: Grid) -> None:
        super().__init__(shape, weights)
        (rows, depth), groups = shape, weights.scales_of(shape)[1]
        self.take(tensors, "qweight", (depth, _words(rows, 4)), torch.int32)
        self.take(tensors, "qzeros", (groups, _words(rows, 4)), torch.int32)
        self.take(tensors, "scales", (groups, rows), *_FLOATS)

    def unpack(self) -> tuple[Tensor, Tensor, Tensor | None]:
        codes, zeros = (
            unpacked(x, 4).unflatten(1, (-1, 2, 4)).transpose(2, 3).flatten(1).t()
            for x in (self.qweight, self.qzeros)
        )
        return codes, self.scales.t(), zeros


def _words(count: int, bits: int) -> int:
    return math.ceil(count * bits / 32)


def _fields(words: Tensor, bits: int, count: int) -> Tensor:
    """The first `count` fields of each row of int32 words, which is a stream of bits from the lowest on."""
    if 32 % bits == 0:
        return unpacked(words, bits)[:, :count]
    starts = torch.arange(count, device=words.device) * bits
    wide = words.long() & (2**32 - 1)
    with_next = wide | (wide.roll(-1, 1) << 32)
    return ((with_next[:, starts // 32] >> starts % 32) & (2**bits - 1)).int()

"""A checkpoint's `quantization_config`, and the layer that it makes of some stored tensors."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

import torch
from pydantic import (
    AfterValidator,
    AliasChoices,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    PositiveInt,
    ValidationError,
    model_validator,
)
from torch import Tensor

from stitch.errors import ProgramError, shortened
from stitch.frontend.quantized.experts import ExpertProjection
from stitch.frontend.quantized.layers import (
    AwqLinear,
    GptqLinear,
    Grid,
    MisfitError,
    PackedLinear,
    QuantizedLinear,
    UnpackedLinear,
)
from stitch.frontend.quantized.stored_experts import from_mxfp4, stacked

Tensors = Mapping[str, Tensor]


def _group_size(size: int) -> int:
    if size < 1 and size != -1:
        raise ValueError("Input should be positive, or -1 for whole rows")
    return size


def _nothing(value: object) -> None:
    if value and not (isinstance(value, dict) and value.get("format") == "dense"):
        raise ValueError("stitch does not support this, and needs it to be empty")


def _target(text: str) -> str:
    try:
        re.compile(text.removeprefix("re:") if text.startswith("re:") else "")
    except re.error as error:
        raise ValueError(f"It is not a regular expression: {error}") from None
    return text


_LOWER = BeforeValidator(lambda x: x.lower() if isinstance(x, str) else x)
_Whole = Annotated[int, Field(strict=True)]
_GroupSize = Annotated[_Whole, AfterValidator(_group_size)]
_Empty = Annotated[None, BeforeValidator(_nothing)]


class _Section(BaseModel):
    # Other fields tell how the weights were calibrated, or which kernel to prefer.
    model_config = ConfigDict(frozen=True, extra="ignore")


class Format(_Section):
    """One method's config. A layer is quantised if it has one of the `MARKS`. `SIZES` decide its shapes."""

    MARKS: ClassVar[tuple[str, ...]]
    SIZES: ClassVar[str]

    def layer(self, path: str, tensors: Tensors) -> QuantizedLinear:
        """The layer at `path`, from its tensors by their last names. Raises MisfitError."""
        raise NotImplementedError

    def experts(self, tensors: Tensors, name: str, dtype: torch.dtype) -> ExpertProjection | None:
        """The projection `name` of a model in `dtype`, if `tensors` hold it for all the experts at once."""
        return None


class Fp8(Format):
    """transformers' fine-grained FP8, and vLLM's FP8 by tensor, which has the same method's name."""

    MARKS = ("weight_scale_inv", "weight_scale")
    SIZES = "weight_block_size and activation_scheme"

    activation_scheme: Annotated[Literal["dynamic", "static"], _LOWER] = "dynamic"
    weight_block_size: tuple[PositiveInt, PositiveInt] | None = (128, 128)
    fmt: Literal["e4m3"] = "e4m3"
    scale_fmt: Literal["float"] | None = None
    kv_cache_scheme: _Empty = None

    def layer(self, path: str, tensors: Tensors) -> QuantizedLinear:
        is_by_tensor = "weight_scale" in tensors and "weight_block_size" not in self.model_fields_set
        block = (0, 0) if is_by_tensor or not self.weight_block_size else self.weight_block_size
        is_dynamic = self.activation_scheme == "dynamic"
        activations = Grid(True, block=(1, block[1]) if is_dynamic else (0, 0), is_dynamic=is_dynamic)
        return UnpackedLinear(tensors, _matrix(tensors, "weight"), Grid(True, block=block), activations)

    def experts(self, tensors: Tensors, name: str, dtype: torch.dtype) -> ExpertProjection | None:
        if f"{name}_scale_inv" not in tensors:
            return None
        keys = {
            "weight": name,
            "weight_scale_inv": f"{name}_scale_inv",
            "activation_scale": f"{name}_activation_scale",
        }
        parts = {part: tensors[key] for part, key in keys.items() if key in tensors}
        if len({x.shape[:1] for x in parts.values()}) > 1 or not parts["weight_scale_inv"].shape[:1].numel():
            raise MisfitError(f"{name} and its scales are for different numbers of experts")
        each = zip(*(x.unbind() for x in parts.values()), strict=True)
        return stacked([[self.layer("", dict(zip(parts, own, strict=True)))] for own in each])


class Gptq(Format):
    MARKS = ("qweight",)
    SIZES = "bits and group_size"

    bits: Literal[2, 3, 4, 8]
    group_size: _GroupSize
    checkpoint_format: Annotated[Literal["gptq", "gptq_v2"], _LOWER] = Field(
        default="gptq", validation_alias=AliasChoices("checkpoint_format", "format")
    )
    is_marlin_format: Literal[False] = False
    pack_dtype: Literal["int32"] = "int32"
    rotation: _Empty = None

    def layer(self, path: str, tensors: Tensors) -> QuantizedLinear:
        words, rows = _matrix(tensors, "qweight")
        depth = tensors["g_idx"].numel() if "g_idx" in tensors else words * 32 // self.bits
        grid = Grid(False, self.bits, (1, max(self.group_size, 0)), is_symmetric=False)
        return GptqLinear(tensors, (rows, depth), grid, 2 if self.checkpoint_format == "gptq_v2" else 1)


class Awq(Format):
    MARKS = ("qweight",)
    SIZES = "group_size and version"

    bits: Literal[4] = 4
    group_size: _GroupSize = 128
    version: Annotated[Literal["gemm"], _LOWER] = Field(
        default="gemm", validation_alias=AliasChoices("version", "checkpoint_format", "format")
    )
    zero_point: Literal[True] = True

    def layer(self, path: str, tensors: Tensors) -> QuantizedLinear:
        depth, words = _matrix(tensors, "qweight")
        return AwqLinear(tensors, (words * 8, depth), Grid(False, 4, (1, max(self.group_size, 0)), False))


class Mxfp4(Format):
    """gpt-oss's. Only experts are quantised, and they are stored stacked."""

    MARKS = ("down_proj_blocks",)
    SIZES = "quant_method"

    def experts(self, tensors: Tensors, name: str, dtype: torch.dtype) -> ExpertProjection | None:
        blocks = tensors.get(f"{name}_blocks")
        return None if blocks is None else from_mxfp4(blocks, tensors.get(f"{name}_scales"), dtype)


class _Arguments(_Section):
    """compressed-tensors' `QuantizationArgs`."""

    type: Annotated[Literal["int", "float"], _LOWER] = "int"
    num_bits: Annotated[_Whole, Field(ge=2, le=8)] = 8
    symmetric: Annotated[bool, Field(strict=True)] = True
    strategy: Annotated[Literal["tensor", "channel", "token", "group", "block"] | None, _LOWER] = None
    group_size: _GroupSize | None = None
    block_structure: tuple[PositiveInt, PositiveInt] | None = None
    dynamic: Annotated[bool, Field(strict=True)] = False
    scale_dtype: Literal["torch.float32", "torch.float16", "torch.bfloat16"] | None = None

    @model_validator(mode="after")
    def _is_whole(self) -> Self:
        if self.type == "float" and (self.num_bits != 8 or not self.symmetric):
            raise ValueError("A float type needs a num_bits of 8, and symmetric to be true")
        if self.strategy == "group" and (self.group_size or 0) < 1:
            raise ValueError("The strategy group needs a positive group_size")
        if self.strategy == "block" and not self.block_structure:
            raise ValueError("The strategy block needs a block_structure")
        return self

    @property
    def grid(self) -> Grid:
        size = max(self.group_size or 0, 0)
        blocks = {"tensor": (0, 0), "group": (1, size), "block": self.block_structure}
        strategy = self.strategy or ("group" if self.group_size else "tensor")
        return Grid(
            self.type == "float", self.num_bits, blocks.get(strategy) or (1, 0), self.symmetric, self.dynamic
        )


class _Weights(_Arguments):
    strategy: Annotated[Literal["tensor", "channel", "group", "block"] | None, _LOWER] = None
    dynamic: Literal[False] = False


class _Activations(_Arguments):
    strategy: Annotated[Literal["tensor", "token", "group"] | None, _LOWER] = None

    @model_validator(mode="after")
    def _has_scales(self) -> Self:
        if not self.dynamic and self.grid.block != (0, 0):
            raise ValueError("Unless dynamic is true, the strategy has to be tensor")
        return self


_Stored = Literal[
    "pack-quantized", "float-quantized", "int-quantized", "naive-quantized", "mixed-precision", "dense"
]


class Scheme(_Section):
    """One of compressed-tensors' `config_groups`."""

    targets: list[Annotated[str, AfterValidator(_target)]]
    format: _Stored | None = None
    weights: _Weights
    input_activations: _Activations | None = None
    output_activations: _Empty = None

    def layer(self, tensors: Tensors) -> QuantizedLinear:
        weights, activations = (
            self.weights.grid,
            self.input_activations.grid if self.input_activations else None,
        )
        if "weight_packed" in tensors:
            stated = tensors.get("weight_shape")
            if stated is None or stated.shape != (2,) or not bool((stated > 0).all()):
                raise MisfitError("weight_shape is not the shape of a matrix")
            return PackedLinear(tensors, stated.tolist(), weights, activations)
        shape = _matrix(tensors, "weight")
        if bool((tensors.get("weight_g_idx", torch.zeros(1)).diff() < 0).any()):
            raise MisfitError("weight_g_idx reorders the inputs, which only a packed weight may")
        if tensors["weight"].itemsize > 1:
            tensors = {**tensors, "weight": _rounded(tensors, weights)}
        return UnpackedLinear(tensors, shape, weights, activations)


class CompressedTensors(Format):
    MARKS = ("weight_scale",)
    SIZES = "config_groups (type, num_bits, strategy, group_size, symmetric and dynamic)"

    format: _Stored = "dense"
    config_groups: Annotated[dict[str, Scheme], Field(min_length=1)]
    kv_cache_scheme: _Empty = None
    sparsity_config: _Empty = None
    transform_config: _Empty = None

    def layer(self, path: str, tensors: Tensors) -> QuantizedLinear:
        def rank(target: str) -> int | None:
            """As in the library, a name goes before a pattern, and that before a class."""
            if target.startswith("re:"):
                return 1 if re.match(target.removeprefix("re:"), path) else None
            return {path: 0, "Linear": 2}.get(target)

        ranked = [(rank(x), x, scheme) for scheme in self.config_groups.values() for x in scheme.targets]
        if not (found := [each for each in ranked if each[0] is not None]):
            raise MisfitError("weight_scale is stored, and none of the targets is this layer")
        return min(found, key=lambda each: each[:2])[2].layer(tensors)


FORMATS: dict[str, type[Format]] = {
    "fp8": Fp8,
    "gptq": Gptq,
    "awq": Awq,
    "mxfp4": Mxfp4,
    "compressed-tensors": CompressedTensors,
}


class _Method(_Section):
    quant_method: Annotated[Literal["fp8", "gptq", "awq", "mxfp4", "compressed-tensors"], _LOWER]


def read_format(config: object, source: object) -> Format:
    """Raises ProgramError, which names the field, for a config that is damaged or not supported."""
    method = read_section(_Method, config, source).quant_method
    found: Format = read_section(FORMATS[method], config, source)
    return found


def read_section(
    kind: type[BaseModel], data: object, source: object, name: str = "quantization_config"
) -> Any:
    try:
        return kind.model_validate(data)
    except ValidationError as error:
        first = error.errors()[0]
        field = ".".join(map(str, (name, *first["loc"])))
        fault = (
            "is missing" if first["type"] == "missing" else f"cannot be {shortened(repr(first['input']), 80)}"
        )
        reason = "" if first["type"] == "missing" else f" {first['msg'].removeprefix('Value error, ')}."
        raise ProgramError(
            f"In {source}, {field} {fault}.{reason}",
            "Copy the config again if it was changed. Otherwise use the unquantised model, with `quantize`.",
        ) from None


def _matrix(tensors: Tensors, name: str) -> torch.Size:
    if name not in tensors or tensors[name].dim() != 2 or not tensors[name].numel():
        raise MisfitError(f"{name} is not a matrix" if name in tensors else f"{name} is missing")
    return tensors[name].shape


def _rounded(tensors: Tensors, grid: Grid) -> Tensor:
    """The codes of a weight that is calibrated and not compressed, or was decompressed."""
    weight, scales, zeros = tensors["weight"], tensors["weight_scale"], tensors.get("weight_zero_point")
    blocks = torch.Size(grid.scales_of(weight.shape))
    if not weight.is_floating_point() or any(
        x is not None and x.numel() != blocks.numel() for x in (scales, zeros)
    ):
        raise MisfitError(f"weight_scale is {list(scales.shape)}, and should be {list(blocks)} beside floats")
    zeros = None if zeros is None or grid.is_symmetric else zeros.float().view(blocks)
    return grid.codes_of(weight.detach().float(), scales.detach().float().view(blocks), zeros)

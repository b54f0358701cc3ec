"""Quantised weights as a build stores them: torchao's recipes, and the plain tensors inside its subclasses.

The parts of `q_proj.weight` are `q_proj._weight_qdata`, `q_proj._weight_scale` and so on, as in the
safetensors files that torchao writes.
"""

import importlib
import logging
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache
from types import ModuleType
from typing import Any, Self

import torch
from torch import Tensor
from torch.nn import functional as F

from stitch.artifact.manifest import Manifest
from stitch.errors import HarnessError, UsageError
from stitch.runtime.weight_files import StoredTensor, Weight, values_of

INT4_GROUP = 128
# What each recipe needs of a weight's shape. torchao leaves the others as they are.
MULTIPLES: dict[str, tuple[int, int]] = {"fp8": (16, 16), "int8": (1, 1), "int4": (1, INT4_GROUP)}
# Without a lower bound on its largest magnitude, a row of zeros gets a scale of 0 and turns into NaN.
_LEAST_AMAX = 1e-12
# tinygemm's kernel takes multiples of these.
_TILE_ROWS, _TILE_DEPTH = 8, 1024


@dataclass(frozen=True)
class Recipes:
    """What `quantize` asks for: the recipe for `linear` layers, FP8 attention, and an FP8 KV cache."""

    linear: str | None = None
    attention: bool = False
    kv_cache: bool = False

    @classmethod
    def parse(cls, text: object) -> Self:
        """Reads names between commas, such as `fp8,fp8-attention`. None asks for nothing."""
        if text is None:
            return cls()
        names = {name.strip() for name in text.split(",")} if isinstance(text, str) else {""}
        linear = names & MULTIPLES.keys()
        if len(linear) > 1 or names - linear - {"fp8-attention", "fp8-kv-cache"}:
            raise UsageError(
                f"quantize cannot be {text!r}.",
                "Use fp8, int8 or int4, and fp8-attention or fp8-kv-cache, with commas between several.",
            )
        return cls(min(linear, default=None), "fp8-attention" in names, "fp8-kv-cache" in names)


def is_torchao(tensor: object) -> bool:
    """Whether it is one of torchao's tensor subclasses. This does not import torchao."""
    return any(base.__name__ == "TorchAOBaseTensor" for base in type(tensor).__mro__)


def part_key(key: str, part: str) -> str:
    module, dot, name = key.rpartition(".")
    return f"{module}{dot}_{name}_{part}"


def parts_of(tensor: Any) -> dict[str, Tensor]:
    """The plain tensors inside a torchao tensor, by their attributes' names."""
    return {name: getattr(tensor, name).detach() for name in tensor.__tensor_flatten__()[0]}


def fits(recipe: str, shape: torch.Size) -> bool:
    return len(shape) == 2 and all(n and n % m == 0 for n, m in zip(shape, MULTIPLES[recipe], strict=True))


def quantize_weight(weight: Tensor, recipe: str) -> Tensor:
    """A linear layer's weight as the tensor that `torchao.quantize_` makes of it, on any device.

    `quantize_` itself wants a GPU for two of the recipes, and changes Inductor's settings and TF32's.
    """
    with torch.no_grad():
        return _RECIPES[recipe](_torchao(), weight.detach().contiguous())


def narrowed_experts(weights: Tensor, recipe: str, is_transposed: bool) -> dict[str, Tensor]:
    """The parts that stand for `[experts, out, in]`, or its transpose, each narrowed as a linear layer is."""
    each = [
        _expert_parts(quantize_weight(x.mT if is_transposed else x, recipe), recipe) for x in weights.detach()
    ]
    names = (codes_name(is_transposed), "scales", "offsets")
    return {name: torch.stack(parts) for name, parts in zip(names, zip(*each, strict=True), strict=False)}


def codes_name(is_transposed: bool) -> str:
    """Codes are always `[experts, out, in]`. Their name says whether the model's own weight is not."""
    return "transposed_codes" if is_transposed else "codes"


def as_nibbles(codes: Tensor) -> Tensor:
    """Codes from 0 to 15, two to a byte along the last dimension, the lower first."""
    return (codes[..., ::2] | codes[..., 1::2] << 4).to(torch.uint8)


def _expert_parts(narrow: Any, recipe: str) -> tuple[Tensor, ...]:
    if recipe != "int4":
        return narrow.qdata, narrow.scale
    rows, depth = narrow.shape
    table = narrow.scale_and_zero[: depth // narrow.block_size[-1], :rows].transpose(0, 1)
    return as_nibbles(tile_unpacked(narrow.qdata)[:rows, :depth]), *table.unbind(-1)


def as_stored(weights: Mapping[str, Weight], manifest: Manifest | None = None) -> dict[str, Weight]:
    """`weights` with each torchao tensor as its parts.

    For a build that was made with a recipe, the weights that it narrowed are narrowed again.
    """
    recipe = Recipes.parse(manifest.options.get("quantize")).linear if manifest else None
    specs = manifest.weights if manifest and recipe else ()
    stored = {name for spec in specs for name in (spec.key, *spec.tied_keys)}
    plain: dict[str, Weight] = {}
    for key, weight in weights.items():
        if recipe and (sides := [x for x in (False, True) if f"{key}.{codes_name(x)}" in stored]):
            parts = narrowed_experts(_unquantised(key, weight, recipe, manifest, *sides), recipe, *sides)
            plain |= {f"{key}.{name}": part for name, part in parts.items()}
            continue
        if recipe and part_key(key, "qdata") in stored and not is_torchao(weight):
            weight = quantize_weight(_unquantised(key, weight, recipe, manifest), recipe)
        if is_torchao(weight):
            plain |= {part_key(key, name): part for name, part in parts_of(weight).items()}
        else:
            plain[key] = weight
    return plain


def _unquantised(
    key: str, weight: Weight, recipe: str, manifest: Any, is_transposed: bool | None = None
) -> Tensor:
    """A weight that is about to be narrowed, in the dtype that the build's own had.

    Only the stacked weight of experts `is_transposed`, or is not.
    """
    matrix = {None: slice(None), False: slice(1, None), True: slice(None, 0, -1)}[is_transposed]
    is_dense = isinstance(weight, StoredTensor) or (isinstance(weight, Tensor) and not weight.is_meta)
    if not (is_dense and is_wide(weight.dtype) and fits(recipe, weight.shape[matrix])):
        raise UsageError(
            f"{key} is not a weight that {recipe} can narrow.", "Give weights of the compiled model."
        )
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
    return values_of(weight).to(dtype.get(manifest.options.get("dtype"), weight.dtype))


def is_wide(dtype: torch.dtype) -> bool:
    """Whether it is a float type that a recipe can start from."""
    return dtype in (torch.bfloat16, torch.float16, torch.float32)


@cache
def _torchao() -> ModuleType:
    # Its import logs a warning for each optional kernel library that does not load.
    disabled = logging.root.manager.disable
    logging.disable(logging.WARNING)
    try:
        return importlib.import_module("torchao.quantization")
    except ModuleNotFoundError as error:
        raise HarnessError(
            f"Quantising needs torchao, and {error.name} is not installed.", "Install the `quantize` extra."
        ) from None
    finally:
        logging.disable(disabled)


def _fp8(ao: Any, weight: Tensor) -> Tensor:
    """`Float8DynamicActivationFloat8WeightConfig(granularity=PerRow())`."""
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    by_row = {"granularity": ao.PerRow(), "hp_value_lb": _LEAST_AMAX}
    if weight.dtype == torch.float16:
        by_row["hp_value_lb"] = torch.finfo(torch.float16).tiny  # The scale is computed in the model's dtype.
    narrow: Tensor = ao.Float8Tensor.from_hp(
        weight,
        mm_config=Float8MMConfig(use_fast_accum=True),
        act_quant_kwargs=QuantizeTensorToFloat8Kwargs(**by_row),
        **by_row,
    )
    return narrow


def _int8(ao: Any, weight: Tensor) -> Tensor:
    """`Int8WeightOnlyConfig()`."""
    narrow: Tensor = ao.Int8Tensor.from_hp(weight, granularity=ao.PerRow())
    return narrow


def _int4(ao: Any, weight: Tensor) -> Tensor:
    """`Int4WeightOnlyConfig(group_size=128, int4_packing_format="tile_packed_to_4d")`."""
    from torchao.quantization import quant_primitives as primitives
    from torchao.quantization.utils import pack_tinygemm_scales_and_zeros

    (rows, depth), block = weight.shape, (1, INT4_GROUP)
    padded = F.pad(weight.bfloat16(), (0, -depth % _TILE_DEPTH, 0, -rows % _TILE_ROWS))
    scale, zero = primitives._choose_qparams_affine_tinygemm(
        padded, ao.MappingType.ASYMMETRIC, block, torch.int32, 0, 15
    )
    codes = primitives._quantize_affine_tinygemm(padded, block, scale, zero, torch.int32, 0, 15)
    table = pack_tinygemm_scales_and_zeros(scale.view(len(padded), -1), zero.view(len(padded), -1))
    narrow: Tensor = ao.Int4TilePackedTo4dTensor(tile_packed(codes), table, list(block), weight.shape)
    return narrow


_RECIPES: dict[str, Callable[[Any, Tensor], Tensor]] = {"fp8": _fp8, "int8": _int8, "int4": _int4}

# A matrix of codes as [row tile, row, k-tile, word, pair, lane, odd], and the order in which
# `aten._convert_weight_to_int4pack` stores those on an NVIDIA GPU. The last two are the nibbles of a word.
_TILE_ORDER = (0, 2, 1, 5, 3, 6, 4)


def tile_packed(codes: Tensor, words: int = 4) -> Tensor:
    """int32 codes `[n, k]` of 4 bits as `[n / 8, k / (32 * words), 32, words]`."""
    rows, depth = codes.shape
    tiles = codes.view(rows // 8, 8, -1, words, 4, 4, 2).permute(_TILE_ORDER).flatten(-2)
    shifts = torch.arange(0, 32, 4, dtype=torch.int32, device=codes.device)
    return (tiles << shifts).sum(-1, dtype=torch.int32).reshape(rows // 8, depth // (32 * words), 32, words)


def tile_unpacked(packed: Tensor) -> Tensor:
    """The inverse of `tile_packed`."""
    row_tiles, k_tiles, _, words = packed.shape
    tiles = unpacked(packed, 4).view(row_tiles, k_tiles, 8, 4, words, 2, 4)
    return tiles.permute([_TILE_ORDER.index(dim) for dim in range(7)]).reshape(row_tiles * 8, -1)


def unpacked(words: Tensor, bits: int) -> Tensor:
    """The fields of integer words, lowest first, along the last dimension."""
    shifts = torch.arange(0, 8 * words.itemsize, bits, dtype=words.dtype, device=words.device)
    return ((words.unsqueeze(-1) >> shifts) & (2**bits - 1)).flatten(-2)

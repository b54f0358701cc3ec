"""The quantised layers of a model that transformers or another library has loaded, as stitch's own."""

import copy
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import torch
from torch import Tensor, nn

from stitch.errors import ProgramError
from stitch.frontend.quantized.configs import Awq, Format, Fp8, Gptq, Scheme, read_section
from stitch.frontend.quantized.experts import install, projections_of
from stitch.frontend.quantized.layers import Grid, MisfitError, QuantizedLinear, UnpackedLinear

_PACKING_LIBRARIES = ("gptqmodel", "auto_gptq", "awq")
_PASS_THE_FOLDER = "Pass the checkpoint's folder to `stitch.compile_causal_lm`, or use the unquantised model."
# Far above the rounding of 16 bits, and far below a zero point that is off by one in 8 bits.
_PROBE_TOLERANCE = 5e-3


def is_library_layer(module: nn.Module) -> bool:
    """Whether it is a quantised layer whose own `forward` cannot be traced."""
    kind = type(module)
    if kind.__name__ in ("FP8Linear", "CompressedTensorsFP8Linear") and _library(module) == "transformers":
        return bool(module.get_parameter("weight").itemsize == 1)
    if kind.__name__ in ("FP8Experts", "Mxfp4GptOssExperts") and _library(module) == "transformers":
        return True
    is_packed = _library(module) in _PACKING_LIBRARIES and hasattr(module, "qweight")
    return is_packed or getattr(module, "quantization_scheme", None) is not None


def own_layer(path: str, module: Any) -> nn.Module:
    """A layer that computes what `module` does, from the same tensors."""
    tensors = dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))
    try:
        if type(module).__name__ == "FP8Experts":
            return _fp8_experts(module, tensors)
        layer = _packed(module, tensors) if "qweight" in tensors else _described(path, module, tensors)
    except MisfitError as error:
        raise ProgramError(f"The model's {path}.{error}.", _PASS_THE_FOLDER) from None
    if layer is None:
        raise ProgramError(
            f"{path or 'The model'} is a quantised {type(module).__name__}, which stitch cannot read.",
            _PASS_THE_FOLDER,
        )
    return _with_bias(layer, module).train(module.training)


def _fp8_experts(module: Any, tensors: dict[str, Tensor]) -> nn.Module:
    config = Fp8(activation_scheme=module.activation_scheme, weight_block_size=module.block_size)
    own = copy.copy(module)
    own._parameters, own._modules = dict(module._parameters), dict(module._modules)
    found = {name: config.experts(tensors, name, torch.bfloat16) for name in projections_of(module)}
    install(own, {name: projection for name, projection in found.items() if projection})
    return own


def _library(module: nn.Module) -> str:
    return type(module).__module__.partition(".")[0]


def _with_bias(layer: QuantizedLinear, module: Any) -> QuantizedLinear:
    bias = module.bias
    layer.bias = bias if isinstance(bias, nn.Parameter | None) else nn.Parameter(bias, requires_grad=False)
    return layer


def _described(path: str, module: Any, tensors: dict[str, Tensor]) -> QuantizedLinear | None:
    name = type(module).__name__
    if name == "FP8Linear":
        config = Fp8(activation_scheme=module.activation_scheme, weight_block_size=module.block_size)
        return config.layer(path, tensors)
    if name == "CompressedTensorsFP8Linear":
        return UnpackedLinear(tensors, module.weight.shape, Grid(True), Grid(True, is_dynamic=True))
    if type(module).forward is not nn.Linear.forward:
        return None
    scheme: Scheme = read_section(
        Scheme, module.quantization_scheme.model_dump(mode="json"), "the model", f"{path}.quantization_scheme"
    )
    return scheme.layer(tensors)


@torch.no_grad()
def _packed(module: Any, tensors: dict[str, Tensor]) -> QuantizedLinear | None:
    """These libraries repack a layer for the kernel that they choose. So a layout has to give its results."""
    scales = tensors.get("scales", tensors["qweight"])
    for stored_as in _layouts(module):
        with suppress(MisfitError):
            layer = _with_bias(stored_as.layer("", tensors), module)
            # Of one sign, so that a wrong zero point adds up.
            probe = torch.rand(4, layer.in_features, generator=torch.Generator().manual_seed(0), device="cpu")
            own, ours = (x(probe.to(scales)).float() for x in (module, layer))
            if (ours - own).norm() <= _PROBE_TOLERANCE * own.norm():
                return layer
    return None


def _layouts(module: Any) -> Iterator[Format]:
    bits, size = getattr(module, "bits", getattr(module, "w_bit", None)), getattr(module, "group_size", -1)
    if bits in (2, 3, 4, 8):
        yield from (Gptq(bits=bits, group_size=size, checkpoint_format=x) for x in ("gptq", "gptq_v2"))
    if bits == 4:
        yield Awq(group_size=size)

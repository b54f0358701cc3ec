"""Small models, and each of torchao's ways to quantise them. On a GPU they go through `quantize_` itself."""

import torch
from torch import nn
from torch.nn import functional as F

from stitch.ir.precision import current_precision, using_precision
from stitch.runtime.quantization import _torchao, quantize_weight

ao = _torchao()


class Block(nn.Module):
    """A gated MLP with a norm and a residual."""

    def __init__(self, width=128, hidden=256):
        super().__init__()
        self.norm = nn.RMSNorm(width)
        self.gate, self.up = (nn.Linear(width, hidden, bias=False) for _ in range(2))
        self.down = nn.Linear(hidden, width)

    def forward(self, x):
        h = self.norm(x)
        return x + self.down(F.silu(self.gate(h)) * self.up(h))


def block(device="cpu", dtype=torch.bfloat16, seed=0, **sizes):
    torch.manual_seed(seed)
    model = Block(**sizes).to(device, dtype).eval()
    return model, torch.randn(2, 9, model.norm.weight.numel(), device=device, dtype=dtype)


def by_config(config):
    def apply(model):
        with using_precision(current_precision()):
            ao.quantize_(model, config() if callable(config) else config)

    return apply


def by_weight(convert):
    def apply(model):
        for layer in (x for x in model.modules() if isinstance(x, nn.Linear)):
            layer.weight = nn.Parameter(convert(layer.weight.detach()), requires_grad=False)

    return apply


def on_device(cpu, cuda):
    return lambda model: (cuda if next(model.parameters()).is_cuda else cpu)(model)


def fp8(activations, weights):
    from torchao.float8.inference import Float8MMConfig
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    options = {
        "mm_config": Float8MMConfig(),
        "act_quant_kwargs": QuantizeTensorToFloat8Kwargs(granularity=activations),
    }
    return on_device(
        by_weight(lambda x: ao.Float8Tensor.from_hp(x, granularity=weights, **options)),
        by_config(ao.Float8DynamicActivationFloat8WeightConfig(granularity=[activations, weights], **QUIET)),
    )


def static_fp8(weight):
    from torchao.float8.inference import Float8MMConfig
    from torchao.prototype.quantization.float8_static_quant.prototype_float8_tensor import (
        PrototypeFloat8Tensor,
    )
    from torchao.quantization.quantize_.workflows import QuantizeTensorToFloat8Kwargs

    return PrototypeFloat8Tensor.from_hp(
        weight,
        granularity=ao.PerTensor(),
        mm_config=Float8MMConfig(),
        act_quant_kwargs=QuantizeTensorToFloat8Kwargs(granularity=ao.PerTensor()),
        act_quant_scale=torch.full((1, 1, 1), 2 / 448, device=weight.device),
    )


def static_int8(weight):
    from torchao.quantization.quantize_.workflows import QuantizeTensorToInt8Kwargs

    return ao.Int8Tensor.from_hp(
        weight,
        granularity=ao.PerRow(),
        act_quant_kwargs=QuantizeTensorToInt8Kwargs(granularity=ao.PerTensor()),
        act_quant_scale=torch.full((1, 1, 1), 3 / 127, device=weight.device),
    )


QUIET = {"set_inductor_config": False}
ASYMMETRIC = ao.MappingType.ASYMMETRIC
TILE_PACKED = ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", **QUIET)

SCHEMES = {
    "fp8 by tensor": fp8(ao.PerTensor(), ao.PerTensor()),
    "fp8 by row": fp8(ao.PerRow(), ao.PerRow()),
    "fp8 by block": fp8(ao.PerBlock([1, 128]), ao.PerBlock([128, 128])),
    "fp8 static": by_weight(static_fp8),
    "fp8 weights": by_config(ao.Float8WeightOnlyConfig(**QUIET)),
    "int8 weights": by_config(ao.Int8WeightOnlyConfig(**QUIET)),
    "int8 weights in groups": by_config(ao.Int8WeightOnlyConfig(granularity=ao.PerGroup(32), **QUIET)),
    "int8": by_config(ao.Int8DynamicActivationInt8WeightConfig(**QUIET)),
    "int8 asymmetric": by_config(ao.Int8DynamicActivationInt8WeightConfig(ASYMMETRIC, **QUIET)),
    "int8 static": by_weight(static_int8),
    "int4 unpacked": by_config(ao.IntxWeightOnlyConfig(torch.int4, ao.PerGroup(32), ASYMMETRIC)),
    "int4 with int8 activations": by_config(ao.Int8DynamicActivationIntxWeightConfig(torch.int4)),
    "int4 tile-packed": on_device(by_weight(lambda x: quantize_weight(x, "int4")), by_config(TILE_PACKED)),
}
# torchao has only GPU kernels for these.
GPU_ONLY = ("fp8 by block", "int4 tile-packed")

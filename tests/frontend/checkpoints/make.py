"""Writes the checkpoints beside this file: a tiny Llama, packed by AutoGPTQ 0.7.1 and AutoAWQ 0.2.9.

    pip install --no-deps --target LIBS auto-gptq==0.7.1 autoawq==0.2.9
    python -m tests.frontend.checkpoints.make LIBS

Each `logits.safetensors` is what the library's own layers give for `PROMPTS`.
"""

import importlib
import sys
import types
from pathlib import Path

import torch
import transformers
from safetensors.torch import save_file
from torch import nn

from tests.decoders import PROMPTS, tiny

SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 1, "head_dim": 16}
GROUP = 32


def library_module(libraries, name):
    """Imports one module without its packages' own code, which needs an older transformers."""
    parts = name.split(".")
    for end in range(1, len(parts)):
        package = sys.modules.setdefault(".".join(parts[:end]), types.ModuleType(parts[end - 1]))
        package.__path__ = [str(Path(libraries, *parts[:end]))]
    return importlib.import_module(name)


def by_group(layer, groups, bits):
    """Each group's scale and zero point by its range, and the layer with its weights on that grid."""
    weight, most = layer.weight.detach().float(), 2**bits - 1
    grouped = weight[:, groups.argsort(stable=True)].unflatten(1, (-1, GROUP))
    scales = ((grouped.amax(-1) - grouped.amin(-1)) / most).half().float()
    zeros = (-grouped.amin(-1) / scales).round().clamp(1, most)
    codes = (weight / scales[:, groups] + zeros[:, groups]).round().clamp(0, most)
    layer.weight.data = ((codes - zeros[:, groups]) * scales[:, groups]).half()
    return scales, zeros


def gptq(libraries, bits, desc_act):
    kind = library_module(libraries, "auto_gptq.nn_modules.qlinear.qlinear_cuda").QuantLinear

    def pack(layer):
        order = torch.randperm(layer.in_features) if desc_act else torch.arange(layer.in_features)
        # As in AutoGPTQ's own checkpoints, every layer has a bias.
        packed, groups = kind(bits, GROUP, layer.in_features, layer.out_features, True), order // GROUP
        packed.pack(layer, *by_group(layer, groups, bits), groups.int())
        return packed

    return pack, transformers.GPTQConfig(bits, group_size=GROUP, desc_act=desc_act, sym=False)


def awq(libraries):
    kind = library_module(libraries, "awq.modules.linear.gemm").WQLinear_GEMM

    def pack(layer):
        scales, zeros = by_group(layer, torch.arange(layer.in_features) // GROUP, 4)
        return kind.from_linear(layer, 4, GROUP, False, scales.t().contiguous(), zeros.t().contiguous())

    return pack, transformers.AwqConfig(4, GROUP)


@torch.no_grad()
def write(name, pack, config):
    model = tiny("llama", tie_word_embeddings=True, initializer_range=0.15, **SIZES).half()
    for path, layer in list(model.model.named_modules()):
        if isinstance(layer, nn.Linear):
            model.model.set_submodule(path, pack(layer))
    model.config.quantization_config = config
    model.save_pretrained(folder := Path(__file__).parent / name)
    save_file({"logits": model(PROMPTS).logits}, folder / "logits.safetensors")


if __name__ == "__main__":
    write("gptq", *gptq(sys.argv[1], 4, desc_act=False))
    write("gptq_act_order", *gptq(sys.argv[1], 4, desc_act=True))
    write("gptq_3_bits", *gptq(sys.argv[1], 3, desc_act=False))
    write("awq", *awq(sys.argv[1]))

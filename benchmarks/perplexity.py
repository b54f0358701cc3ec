"""The perplexity of SmolLM2's published weights under each `quantize`, in a build and in torchao's own model.

    python benchmarks/perplexity.py [--device cuda] [--recipe fp8 ...] [--tokens 512] [--window 32]

The text is the start of Python's language reference, in windows that are scored apart. It exits with 1 if a
build is more than 1% from torchao.
"""

import argparse
import copy
import math
import sys
from collections.abc import Callable
from pydoc_data.topics import topics

import torch
import transformers
from torch import Tensor, nn
from torch.nn import functional as F

import stitch
from stitch.frontend.program.load import Program, ProgramOptions

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
RECIPES = ("fp8", "int8", "int4")
TOPICS = ("execmodel", "objects", "naming", "exceptions", "types")


class Logits(nn.Module):
    def __init__(self, model: nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, tokens: Tensor) -> Tensor:
        return self.model(tokens, use_cache=False).logits


def in_torchao(model: nn.Module, recipe: str, example: Tensor) -> nn.Module:
    from torchao import quantization as ao
    from torchao.prototype.quantization.int4 import PrototypeInt4WeightOnlyConfig

    quiet = {"set_inductor_config": False}
    if recipe == "fp8" and not example.is_cuda:
        # `quantize_` refuses FP8 without a GPU, though its tensors run on a CPU.
        return Program.from_module(model, example, options=ProgramOptions(quantize=recipe)).peer
    if recipe == "fp8":
        config = ao.Float8DynamicActivationFloat8WeightConfig(granularity=ao.PerRow(), **quiet)
    elif recipe == "int8":
        config = ao.Int8WeightOnlyConfig(**quiet)
    elif example.is_cuda:
        config = ao.Int4WeightOnlyConfig(int4_packing_format="tile_packed_to_4d", **quiet)
    else:
        config = PrototypeInt4WeightOnlyConfig(**quiet)  # The same codes, packed for a CPU's kernel.
    ao.quantize_(narrow := copy.deepcopy(model), config)
    return narrow


def perplexity(model: Callable[[Tensor], Tensor], windows: Tensor) -> float:
    losses = [float(F.cross_entropy(model(x[None, :-1])[0].float(), x[1:])) for x in windows]
    return math.exp(sum(losses) / len(losses))


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", choices=["cpu", "cuda"], default="cpu")
    parser.add_argument("--recipe", choices=RECIPES, nargs="+", default=RECIPES)
    parser.add_argument("--tokens", type=int, default=512)
    parser.add_argument("--window", type=int, default=32)
    arguments = parser.parse_args()
    text = " ".join(" ".join(topics[name] for name in TOPICS).split())
    tokens = transformers.AutoTokenizer.from_pretrained(MODEL)(
        text, return_tensors="pt", verbose=False
    ).input_ids[0]
    windows = (
        tokens[: arguments.tokens + 1].unfold(0, arguments.window + 1, arguments.window).to(arguments.device)
    )
    loaded = transformers.AutoModelForCausalLM.from_pretrained(MODEL, dtype=torch.bfloat16)
    model, example = Logits(loaded).to(arguments.device).eval(), windows[:1, :-1].contiguous()
    print(f"bf16 | {perplexity(model, windows):.3f}", flush=True)
    gaps = []
    for recipe in arguments.recipe:
        theirs = perplexity(in_torchao(model, recipe, example), windows)
        fast = stitch.compile(model, (example,), quantize=recipe, budget=0, timing=False, verbose=True)
        ours, layers = perplexity(fast, windows), fast.report["quantization"]["layers"]
        gaps.append(ours / theirs - 1)
        print(
            f"{recipe} | {layers} layers | torchao {theirs:.3f} | build {ours:.3f} | {gaps[-1]:+.2%}",
            flush=True,
        )
        del fast
    sys.exit(max(map(abs, gaps)) > 0.01)


if __name__ == "__main__":
    main()

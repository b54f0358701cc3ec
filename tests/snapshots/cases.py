"""The graphs that the snapshots start from. `python -m tests.snapshots.cases [NAME ...]` captures them again.

They are stored, so that a snapshot costs no export and does not move with the libraries' versions.
"""

import gzip
import sys
from dataclasses import replace
from functools import cache
from pathlib import Path

import torch
from pydantic import TypeAdapter
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.frontend.capture import capture
from stitch.frontend.causal_lm_program import decoder_program
from stitch.frontend.program.load import Program, ProgramOptions, load_program
from stitch.ir.graph import Graph, Origin
from tests.decoders import tiny
from tests.hybrids import hybrid
from tests.kernels.checks import Function
from tests.kernels.quantized import Gated, Narrow, Side, WeightOnly, attend, attention_inputs, declared_fp8
from tests.kernels.test_routed_gemm import Experts, QuantizedExperts
from tests.kernels.test_routed_gemm import call as expert_inputs

GRAPHS = Path(__file__).parent / "graphs"
PROGRAMS = Path(__file__).parents[2] / "programs"
NAMES = sorted(path.name.removesuffix(".json.gz") for path in GRAPHS.glob("*.json.gz"))


@cache
def stored_graph(name):
    return TypeAdapter(Graph).validate_json(gzip.decompress((GRAPHS / f"{name}.json.gz").read_bytes()))


def program(name, **overrides):
    return lambda: load_program(PROGRAMS / f"{name}.py", ProgramOptions(device="cpu", overrides=overrides))


def module(make, *shapes, dtype=torch.bfloat16, dynamic=None, tf32=True, mode="eval"):
    def load():
        inputs = tuple(torch.empty(shape, dtype=dtype) for shape in shapes)
        options = ProgramOptions(device="cpu", tf32=tf32, mode="as-is")
        return Program.from_module(make().to(dtype).train(mode == "train"), inputs, {}, dynamic, options)

    return load


def function(body):
    return lambda: Function(body)


def paged_decoder():
    sizes = {"hidden_size": 1024, "intermediate_size": 3072, "num_attention_heads": 16, "head_dim": 128}
    model = tiny("qwen3", num_hidden_layers=1, num_key_value_heads=8, initializer_range=0.02, **sizes)
    decoder, args, shapes = decoder_program(model.bfloat16(), 4, 1024)
    return Program.from_module(decoder, args, {}, shapes, ProgramOptions(device="cpu"))


def mamba2_block():
    sizes = {"hidden_size": 768, "num_heads": 24, "head_dim": 64, "state_size": 128, "n_groups": 1}
    return hybrid("mamba2", **sizes).backbone.layers[0]


def over_a_vocabulary(x):
    return x.sort(1).values.cumsum(1), x.topk(50).indices


def masked_attention(q, k, v, scores):
    return F.scaled_dot_product_attention(q, k, v, scores > 0)


def quantized():
    """Each kind of quantised step, for few rows and for many."""
    layers = [WeightOnly(4096, 4096), Gated(lambda: WeightOnly(2048, 4096, "int8", None, None))]
    layers += [
        Narrow(4096, 4096, bias=True),
        Narrow(2048, 1024, "block"),
        Narrow(1024, 1024, codes=torch.int8),
    ]
    inputs = [(torch.empty(1, 4096).bfloat16(),), (torch.empty(512, 2048).bfloat16(),)]
    inputs += [layer.inputs(rows) for layer, rows in zip(layers[2:], (2048, 8, 128), strict=True)]
    model = Side([*layers, Function(attend)])
    return Program.from_module(
        model, (*inputs, tuple(attention_inputs(256, 256))), {}, None, ProgramOptions(device="cpu")
    )


class MobileBlock(nn.Module):
    """Narrow groups, then a depthwise convolution with squeeze-and-excite."""

    def __init__(self):
        super().__init__()
        self.spatial = nn.Sequential(
            nn.Conv2d(16, 96, 1), nn.Conv2d(96, 96, 3, groups=6), nn.Conv2d(96, 96, 3, groups=96), nn.SiLU()
        )
        self.project = nn.Conv2d(96, 24, 1)

    def forward(self, x):
        x = self.spatial(x)
        return self.project(x * x.mean((2, 3), keepdim=True).sigmoid())


def indexing(x, y):
    index = y.argmax(1)
    counts = torch.zeros(64, dtype=x.dtype).index_add(0, index, x.sum(1))
    return counts, x.cumsum(1), x.sort(1).values, torch.cat([x[index].relu(), y.flip(0) * 2], 1), x.t() + 1


def reductions(x):
    return x.sum(), x.var(0), x.softmax(1), x.amax((0, 2))


CASES = {
    "paged_decoder": paged_decoder,
    "mamba2_block": module(mamba2_block, (1, 2048, 768), dynamic=({1: Dim("tokens", max=4096)},)),
    "mlp": program("mlp"),
    "gpt2_block": program("gpt2_block"),
    "llama_prefill_2048": program("llama_block"),
    "llama_prefill_128": program("llama_block", seq_len=128),
    "llama_decode_1": program("llama_decode"),
    "llama_decode_16": program("llama_decode", batch_size=16),
    "resnet50": program("resnet50", depths=[2, 1, 1, 1]),
    **{
        name: program(name, layers=2)
        for name in ("bert", "minilm", "gpt2", "llama_1b", "vit", "whisper_encoder")
    },
    "narrow_mlp": module(
        lambda: nn.Sequential(nn.Linear(128, 512), nn.GELU(), nn.Linear(512, 128)), (16384, 128)
    ),
    "long_k": module(lambda: nn.Linear(16384, 512), (512, 16384)),
    "convolutions": module(
        lambda: nn.Sequential(
            nn.Conv2d(3, 32, 3), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(32, 32, 5, padding=2, groups=32),
            nn.Conv2d(32, 64, 3, dilation=2), nn.GroupNorm(8, 64), nn.ConvTranspose2d(64, 32, 4, 2, 1),
        ),
        (16, 3, 128, 128), dtype=torch.float32,
    ),
    "mobile_block": module(MobileBlock, (16, 16, 28, 28)),
    "large_window": module(
        lambda: nn.Sequential(
            nn.Conv2d(96, 96, 7, padding=3, groups=96), nn.Conv2d(96, 384, 1), nn.GELU(),
            nn.Conv2d(384, 96, 1),
        ),
        (8, 96, 56, 56),
    ),
    "float32_convolution": module(
        lambda: nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.Mish()),
        (8, 64, 32, 32), dtype=torch.float32, tf32=False, mode="train",
    ),
    "stacked_lstm": module(
        lambda: nn.LSTM(64, 128, 3), (50, 8, 64), dtype=torch.float32, dynamic=({0: Dim("steps", max=200)},)
    ),
    "float32_gru": module(
        lambda: nn.GRU(32, 96, bidirectional=True), (20, 4, 32), dtype=torch.float32, tf32=False
    ),
    "masked_attention": module(function(masked_attention), *[(2, 8, 1024, 64)] * 3, (2, 1, 1024, 1024)),
    "short_attention": module(function(F.scaled_dot_product_attention), *[(512, 4, 6, 32)] * 3),
    "float32_attention": module(
        function(F.scaled_dot_product_attention), *[(2, 4, 256, 64)] * 3, dtype=torch.float32, tf32=False
    ),
    "experts": lambda: Program.from_module(
        Experts().bfloat16(), tuple(expert_inputs(64)), options=ProgramOptions(device="cpu")
    ),
    "decoding_experts": lambda: Program.from_module(
        Experts().bfloat16(), tuple(expert_inputs(1)), options=ProgramOptions(device="cpu")
    ),
    "quantized_experts": lambda: Program.from_module(
        QuantizedExperts("e2m1", torch.bfloat16), tuple(expert_inputs(64)),
        options=ProgramOptions(device="cpu"),
    ),
    "quantized": quantized,
    "indexing": module(function(indexing), (4096, 64), (4096, 64), dtype=torch.float32),
    "euler_curve": program("euler_curve", size=128),
    "vocabulary": module(function(over_a_vocabulary), (4, 128256), dtype=torch.float32),
    "reductions": module(function(reductions), (64, 48, 4096), dtype=torch.float32),
}  # fmt: skip


def store(name):
    graph = capture(CASES[name]()).graph
    graph = declared_fp8(graph) if name == "quantized" else graph
    # Only the lines of our own programs are kept.
    nodes = [
        node if (PROGRAMS / node.origin.file).is_file() else replace(node, origin=Origin(node.origin.module))
        for node in graph.nodes
    ]
    text = TypeAdapter(Graph).dump_json(replace(graph, nodes=tuple(nodes)))
    (GRAPHS / f"{name}.json.gz").write_bytes(gzip.compress(text, mtime=0))


if __name__ == "__main__":
    for chosen in sys.argv[1:] or CASES:
        store(chosen)

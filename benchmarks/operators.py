"""Times single matmuls, convolutions and attention, untuned, beside PyTorch's libraries in a CUDA graph.

    python benchmarks/operators.py float32      # full float32, beside cuBLAS, cuDNN and PyTorch's attention
    python benchmarks/operators.py attention    # bfloat16, beside cuDNN's attention

Each line also gives both sides' relative error against float64. It needs a GPU.
"""

import argparse
import tempfile
from collections.abc import Callable
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.nn.attention import SDPBackend, sdpa_kernel

from stitch.artifact.manifest import describe
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.planning.planner import make_plan
from stitch.planning.sources import source_files, write_files
from stitch.runtime.extension import Extension
from stitch.target.spec import Target
from stitch.timing.rounds import median_times, on_one_stream
from stitch.toolchain.library import compile_library
from stitch.workers.gpu_lock import GpuLock

Case = tuple[nn.Module, list[Tensor]]
CALLS_IN_A_GRAPH, ROUNDS = 4, 15


class Attention(nn.Module):
    def __init__(self, causal: bool) -> None:
        super().__init__()
        self.causal = causal

    def forward(self, q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None = None) -> Tensor:
        return F.scaled_dot_product_attention(q, k, v, mask, is_causal=self.causal)


class Bmm(nn.Module):
    def forward(self, a: Tensor, b: Tensor) -> Tensor:
        return a @ b


def linear(m: int, n: int, k: int) -> Case:
    return nn.Linear(k, n), [torch.randn(m, k)]


def convolution(batch: int, channels: int, side: int) -> Case:
    return nn.Conv2d(channels, channels, 3, padding=1), [torch.randn(batch, channels, side, side)]


def attention(*shape: int, dtype: torch.dtype, causal: bool = False, mask: Tensor | None = None) -> Case:
    heads = [torch.randn(shape, dtype=dtype) for _ in range(3)]
    return Attention(causal), heads if mask is None else [*heads, mask]


def padding(batch: int, length: int) -> Tensor:
    """A bool mask whose samples are from half to wholly full."""
    return (torch.arange(length) < torch.linspace(length // 2 + 1, length, batch)[:, None])[:, None, None]


def bias(heads: int, length: int) -> Tensor:
    return torch.randn(1, heads, length, length).bfloat16()


def window(length: int, width: int) -> Tensor:
    """An additive mask for a causal sliding window."""
    behind = torch.arange(length)[:, None] - torch.arange(length)
    return torch.zeros(length, length).masked_fill((behind < 0) | (behind >= width), -torch.inf).bfloat16()


SUITES: dict[str, dict[str, Callable[[], Case]]] = {
    "float32": {
        "linear 4096×3072×768": lambda: linear(4096, 3072, 768),
        "linear 4096×4096×4096": lambda: linear(4096, 4096, 4096),
        "linear 128×4096×4096": lambda: linear(128, 4096, 4096),
        "64 matmuls 512×512×1024": lambda: (Bmm(), [torch.randn(64, 512, 1024), torch.randn(64, 1024, 512)]),
        "3×3 convolution 32×64×56×56": lambda: convolution(32, 64, 56),
        "3×3 convolution 32×256×14×14": lambda: convolution(32, 256, 14),
        "attention 8×12×512×64": lambda: attention(8, 12, 512, 64, dtype=torch.float32),
        "causal attention 4×16×1024×64": lambda: attention(4, 16, 1024, 64, dtype=torch.float32, causal=True),
        "causal attention 1×32×2048×128": lambda: attention(
            1, 32, 2048, 128, dtype=torch.float32, causal=True
        ),
    },
    "attention": {
        "BERT": lambda: attention(8, 12, 512, 64, dtype=torch.bfloat16),
        "BERT, padded": lambda: attention(8, 12, 512, 64, dtype=torch.bfloat16, mask=padding(8, 512)),
        "ViT": lambda: attention(32, 12, 197, 64, dtype=torch.bfloat16),
        "Whisper": lambda: attention(4, 20, 1500, 64, dtype=torch.bfloat16),
        "FLUX": lambda: attention(1, 24, 4608, 128, dtype=torch.bfloat16),
        "CLIP's text": lambda: attention(64, 8, 77, 64, dtype=torch.bfloat16, causal=True),
        "Swin": lambda: attention(64, 12, 49, 32, dtype=torch.bfloat16, mask=bias(12, 49)),
        "a bias": lambda: attention(8, 12, 512, 64, dtype=torch.bfloat16, mask=bias(12, 512)),
        "AST": lambda: attention(4, 12, 1214, 64, dtype=torch.bfloat16),
        "window": lambda: attention(1, 16, 4096, 128, dtype=torch.bfloat16, mask=window(4096, 1024)),
    },
}


def untuned(model: nn.Module, inputs: list[Tensor]) -> Extension:
    captured = capture(Program.from_module(model, tuple(inputs), options=ProgramOptions(tf32=False)))
    gpu = torch.cuda.get_device_properties()
    target = Target(name=gpu.name, arch=f"sm_{gpu.major}{gpu.minor}", sm_count=gpu.multi_processor_count)
    with tempfile.TemporaryDirectory() as scratch:
        src = write_files(source_files(make_plan(captured.graph, target)), Path(scratch))
        library = compile_library(src, None, target.arch, "gpu")
    extension = Extension(library.path, describe(captured.graph, captured.signature, target.arch), "cuda")
    extension.set_weights(captured.weights)
    return extension


def graphed(call: Callable[[], object]) -> torch.cuda.CUDAGraph:
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    torch.cuda.synchronize()
    with torch.cuda.stream(stream):
        call()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(CALLS_IN_A_GRAPH):
            call()
    return graph


def in_float64(model: nn.Module, inputs: list[Tensor]) -> Tensor:
    """Attention goes a head at a time, so that its scores fit."""
    wide = [x.double() if x.is_floating_point() else x for x in inputs]
    if isinstance(model, Attention):
        wide[3:] = (mask.expand(*wide[0].shape[:3], -1) for mask in wide[3:])
        return torch.cat([model(*head) for head in zip(*(x.split(1, 1) for x in wide), strict=True)], 1)
    weights = {name: x.double() for name, x in model.state_dict().items()}
    return torch.func.functional_call(model, weights, tuple(wide))


def compare(model: nn.Module, inputs: list[Tensor]) -> str:
    model, inputs = model.cuda(), [x.cuda() for x in inputs]
    extension, exact = untuned(model, inputs), in_float64(model, inputs)
    backend = (
        SDPBackend.EFFICIENT_ATTENTION if inputs[0].dtype == torch.float32 else SDPBackend.CUDNN_ATTENTION
    )
    sides = [lambda: extension.run(inputs)[0], lambda: model(*inputs)]
    with GpuLock.of(inputs[0].device).exclusive(), sdpa_kernel(backend):
        errors = [((side() - exact).norm() / exact.norm()).item() for side in sides]
        run = on_one_stream([graphed(side).replay for side in sides])
        ours, theirs = (us / CALLS_IN_A_GRAPH for us in median_times(run, [1, 1], ROUNDS, warm_up=3))
    times = f"{ours:.1f} µs against {theirs:.1f}, {theirs / ours:.2f}×"
    return f"{times}; error {errors[0]:.1e} against {errors[1]:.1e}"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("suites", nargs="+", choices=SUITES)
    torch.backends.cudnn.allow_tf32, torch.backends.cudnn.benchmark = False, True
    torch.set_grad_enabled(False)
    for suite in parser.parse_args().suites:
        for name, case in SUITES[suite].items():
            print(f"{name}: {compare(*case())}", flush=True)


if __name__ == "__main__":
    main()

"""Times sorts, top-k and scans over a vocabulary, beside PyTorch's. Both sides run in a CUDA graph.

python benchmarks/sorts.py
"""

import statistics
from collections.abc import Callable

import torch
from torch import Tensor, nn

import stitch
from stitch.workers.gpu_lock import GpuLock

VOCABULARY = 128256
FUNCTIONS: dict[str, Callable[[Tensor], object]] = {
    "sort": lambda x: tuple(x.sort(dim=1, descending=True, stable=True)),
    "top 50": lambda x: x.topk(50).values,
    "cumsum": lambda x: x.cumsum(1),
}
CASES = [(name, rows) for name in FUNCTIONS for rows in (1, 64)]


class Function(nn.Module):
    def __init__(self, name: str) -> None:
        super().__init__()
        self.name = name

    def forward(self, x: Tensor) -> object:
        return FUNCTIONS[self.name](x)


def microseconds(function: Callable[[Tensor], object], x: Tensor, calls: int = 10) -> float:
    function(x)
    graph, times = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        for _ in range(calls):
            function(x)
    for _ in range(9):
        start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        times.append(start.elapsed_time(end) * 1e3 / calls)
    return statistics.median(times)


def main() -> None:
    for name, rows in CASES:
        model, x = Function(name).eval(), torch.randn(rows, VOCABULARY, device="cuda")
        fast = stitch.compile(model, (x,), budget=0, timing=False, profile=False)
        with GpuLock.of(x.device).exclusive():
            ours, theirs = microseconds(fast, x), microseconds(model, x)
        print(
            f"{name} of {rows} rows: {ours:.1f} µs, PyTorch {theirs:.1f} µs, {theirs / ours:.2f}x", flush=True
        )


if __name__ == "__main__":
    main()

"""Times a chain of int4 GEMMs beside the same chain in humming-kernels, which must be installed.

python benchmarks/int4_gemms.py ROWS [--budget SECONDS]

Both have bfloat16 activations, and a scale and a zero point for each 128 weights, which do not fit in L2.
"""

import argparse
import itertools
import statistics

import torch
from humming.layer import HummingLayer
from torch import nn

import stitch
from stitch.timing.rounds import interleave, on_one_stream, ratio
from stitch.workers.gpu_lock import GpuLock

# Two of Llama-3-8B's output projections, each followed by an up and a down projection.
WIDTHS = [4096, 4096, 14336, 4096, 4096, 14336, 4096]


def in_humming(linear: nn.Linear) -> HummingLayer:
    config = {"dtype": "uint4", "group_size": 128, "has_zero_point": True}
    layer = HummingLayer(
        shape_n=linear.out_features,
        shape_k=linear.in_features,
        weight_config=config,
        torch_dtype=torch.bfloat16,
    ).cuda()
    layer.load_from_unquantized(linear.weight.detach())
    layer.transform()
    return layer


def in_a_graph(model: nn.Module, x: torch.Tensor) -> torch.cuda.CUDAGraph:
    model(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        model(x)
    return graph


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("rows", type=int)
    parser.add_argument("--budget", type=float, default=5, help="seconds of tuning")
    given = parser.parse_args()
    with torch.device("cuda"):
        model = nn.Sequential(
            *(nn.Linear(k, n, False, dtype=torch.bfloat16) for k, n in itertools.pairwise(WIDTHS))
        )
        x = torch.randn(given.rows, WIDTHS[0], dtype=torch.bfloat16)
    sides = {
        "humming": nn.Sequential(*map(in_humming, model)),
        "stitch": stitch.compile(
            model.eval(), (x,), quantize="int4", budget=given.budget, peers=False, profile=False
        ),
    }
    exact = model(x).float()
    errors = [((side(x) - exact).norm() / exact.norm()).item() for side in sides.values()]
    graphs = [in_a_graph(side, x) for side in sides.values()]
    with GpuLock.of(x.device).exclusive():
        times = interleave(on_one_stream([graph.replay for graph in graphs]), 2, 0.005, 1)
    for name, each, error in zip(sides, times, errors, strict=True):
        print(f"{given.rows} rows, {name}: {statistics.median(each):.1f} us, {error:.3f} error against bf16")
    print(f"Speedup: {ratio(*times).median:.2f}")


if __name__ == "__main__":
    main()

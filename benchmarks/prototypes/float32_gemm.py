"""Checks float32_gemm.cuh against float64, and times it beside cuBLAS in float32 on BERT-base's shapes."""

from functools import partial

import torch
from harness import Launcher, compile_launchers, race, relative_error
from torch import Tensor

ROWS = 8 * 512
BERT = {"qkv": (2304, 768), "o": (768, 768), "up": (3072, 768), "down": (768, 3072)}
# Columns of a wgmma, wgmmas a tile, stages.
TILES = [(128, 2, 4), (192, 1, 5), (128, 1, 7), (96, 1, 8)]
SPLIT = "sm90::launch_split_halves((float*)p[0], (fp16*)p[1], (float*)p[2], n[0], n[2], stream)"
GEMM = "(p[1], p[3], {(float*)p[2], (float*)p[4]}, p[5], n[0], n[1], 4 * n[2], n[3], stream)"
STATEMENTS = [
    SPLIT,
    *(
        f"{SPLIT}; sm90::launch_scaled_gemm<sm90::SplitHalvesLoop<{a}, {b}, {c}, Multicast::kB>>{GEMM}"
        for a, b, c in TILES
    ),
]


def sides_for(
    launchers: list[Launcher], x: Tensor, weight: Tensor, out: Tensor
) -> dict[str, partial[object]]:
    """Each of ours splits `x` and multiplies. The weight is split beforehand."""
    (m, k), n, (split, *gemms) = x.shape, len(weight), launchers
    halves, scales = torch.empty_like(weight), torch.empty(n)
    split([weight, halves, scales], [n, 0, k])
    torch.cuda.synchronize()
    tensors = [x, torch.empty_like(x), torch.empty(m), halves, scales, out]
    sizes = [m, n, k, torch.cuda.get_device_properties().multi_processor_count]
    ours = {str(tile): partial(gemm, tensors, sizes) for tile, gemm in zip(TILES, gemms, strict=True)}
    return {"cuBLAS": partial(torch.mm, x, weight.T, out=out), **ours}


if __name__ == "__main__":
    compiled = compile_launchers(["float32_gemm.cuh"], STATEMENTS)
    torch.set_default_device("cuda")
    for layer, (cols, depth) in BERT.items():
        a, b, result = torch.randn(ROWS, depth), torch.randn(cols, depth), torch.empty(ROWS, cols)
        times = race({name: [call] * 8 for name, call in sides_for(compiled, a, b, result).items()})
        print(layer, *(f"{name} {us:.1f} us;" for name, us in times.items()))
    spread = torch.logspace(-3, 3, depth)
    draws = {
        "normal": (a, b),
        "positive": (a.abs(), b.abs()),
        "1e-30 by 1e30": (a * 1e-30, b * 1e30),
        "K spread over 1e6": (a * spread, b / spread),
        "K spread over 1e12": (a * spread**2, b / spread**2),
    }
    for draw, (left, right) in draws.items():
        errors = []
        for name, call in sides_for(compiled, left, right, result).items():
            result.fill_(torch.nan)
            call()
            errors.append(f"{name} {relative_error(result, left.double() @ right.double().T):.1e};")
        print(draw, *errors)

"""Checks mixed_input_gemm.cuh against float64, and times it beside cuBLAS on bf16 weights."""

import itertools
from functools import partial

import torch
from harness import LLAMA, Launcher, compile_launchers, race, relative_error
from quantized_gemv import GEMM, Problem, pack
from torch import Tensor

# Rows of a tile, and stages.
TILES = {
    "Int4Groups": [(256, 3), (192, 3), (128, 5), (64, 8), (32, 12)],
    "Int8Rows": [(256, 2), (192, 3), (128, 4), (64, 7), (32, 9)],
}


def pack_for_wgmma(format: str, problem: Problem) -> Tensor:
    """Undoes `pack`'s permutation of K, and makes neighbouring columns a strip's rows g and g + 8."""
    codes, groups = (
        x.unflatten(0, (-1, 8, 2)).transpose(1, 2).flatten(0, 2)
        for x in (problem.codes, problem.scale_and_zero)
    )
    codes = codes.unflatten(1, (-1, 4, 4, 2)).transpose(2, 3).flatten(1)
    return pack(format, codes, groups, strips=8)


def measure(launchers: dict[tuple[int, int], Launcher], format: str, m: int, n: int, k: int) -> str:
    problem, out = Problem.draw(format, m, n, k), torch.empty(m, n, dtype=torch.bfloat16)
    sizes = [m, n, k, 0, torch.cuda.get_device_properties().multi_processor_count]
    copies, packed = max(4, 2**28 // (n * k)), pack_for_wgmma(format, problem)
    weights = [packed.clone() for _ in range(copies)]
    sides = {"bf16": [partial(torch.mm, problem.x, torch.randn(n, k).bfloat16().T) for _ in range(copies)]}
    for tile, launch in launchers.items():
        calls = sides[str(tile)] = [
            partial(launch, [problem.x, w, *problem.scales, out], sizes) for w in weights
        ]
        out.fill_(torch.nan)
        calls[0]()
        assert (error := relative_error(out, problem.exact)) < 2e-3, (tile, error)
    return "; ".join(f"{name} {us:.1f} us" for name, us in race(sides).items())


if __name__ == "__main__":
    torch.set_default_device("cuda")
    for name, tiles in TILES.items():
        statements = [
            f"sm90::launch_mixed_input_gemm<{name}, {m}, {s}>({GEMM}, n[4], stream)" for m, s in tiles
        ]
        compiled = dict(zip(tiles, compile_launchers(["mixed_input_gemm.cuh"], statements), strict=True))
        for rows, (layer, shape) in itertools.product((2048, 128), LLAMA.items()):
            print(name, rows, layer, measure(compiled, name, rows, *shape), flush=True)

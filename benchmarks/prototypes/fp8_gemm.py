"""Checks fp8_gemm.cuh against float64, and times it beside `torch._scaled_mm` on Llama-3-8B's shapes."""

from functools import partial

import torch
from harness import LLAMA, Launcher, compile_launchers, race, relative_error

# Columns of a wgmma, wgmmas a tile, stages, multicast, accumulation.
CONFIGS = [
    (*tile, share, mode)
    for mode, tiles in {
        "Fast": [(256, 1, 4), (192, 1, 4)],
        "Promoted": [(128, 2, 4), (192, 1, 4), (128, 1, 6), (64, 1, 8)],
        "BlockScaled": [(128, 2, 4), (128, 1, 5)],
    }.items()
    for tile in tiles
    for share in ("None", "B")
]


def statement(part_n: int, parts: int, stages: int, share: str, mode: str) -> str:
    loop = f"sm90::Fp8Loop<{part_n}, {parts}, {stages}, Multicast::k{share}, sm90::Accumulation::k{mode}>"
    arguments = "p[0], p[1], {(float*)p[2], (float*)p[3]}, p[4], n[0], n[1], n[2], n[3], stream"
    return f"sm90::launch_scaled_gemm<{loop}>({arguments})"


def measure(launchers: list[Launcher], m: int, n: int, k: int) -> None:
    copies = max(4, 2**27 // (n * k))  # More weights than L2 holds.
    a = torch.randn(m, k, device="cuda").to(torch.float8_e4m3fn)
    weights = [torch.randn(n, k, device="cuda").to(torch.float8_e4m3fn) for _ in range(copies)]
    by_row = torch.rand(m, 1, device="cuda") + 0.5, torch.rand(1, n, device="cuda") + 0.5
    by_block = (
        torch.rand(k // 128, m, device="cuda") + 0.5,
        torch.rand(n // 128, k // 128, device="cuda") + 0.5,
    )
    exact_rows = a.double() @ weights[0].double().T * by_row[0] * by_row[1]
    spread = by_block[1].repeat_interleave(128, 0).repeat_interleave(128, 1)
    exact_blocks = (a.double() * by_block[0].T.repeat_interleave(128, 1)) @ (weights[0].double() * spread).T
    out = torch.empty(m, n, device="cuda", dtype=torch.bfloat16)
    sizes = [m, n, k, torch.cuda.get_device_properties().multi_processor_count]
    sides, errors = {}, {}
    for config, launch in zip(CONFIGS, launchers, strict=True):
        scales, exact = (by_block, exact_blocks) if "BlockScaled" in config else (by_row, exact_rows)
        calls = sides[str(config)] = [partial(launch, [a, w, *scales, out], sizes) for w in weights]
        out.fill_(torch.nan)
        calls[0]()
        errors[str(config)] = relative_error(out, exact)
    for fast in (False, True):
        scaled_mm = partial(torch._scaled_mm, out_dtype=torch.bfloat16, use_fast_accum=fast)
        calls = sides[f"_scaled_mm, fast={fast}"] = [partial(scaled_mm, a, w.T, *by_row) for w in weights]
        errors[f"_scaled_mm, fast={fast}"] = relative_error(calls[0](), exact_rows)
    for name, us in race(sides).items():
        print(f"  {name:40} {us:8.1f} us {2e-6 * m * n * k / us:6.0f} TFLOP/s  error {errors[name]:.2e}")


if __name__ == "__main__":
    compiled = compile_launchers(["fp8_gemm.cuh"], [statement(*config) for config in CONFIGS])
    for rows in (2048, 128):
        for layer, shape in LLAMA.items():
            print(layer, rows, *shape, flush=True)
            measure(compiled, rows, *shape)

"""Checks quantized_gemv.cuh against float64, and times it beside PyTorch's kernels on Llama-3-8B's shapes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from harness import LLAMA, Launcher, compile_launchers, race, relative_error
from torch import Tensor

STRIP_BYTES = {"Int4Groups": 1088, "Int8Rows": 2048, "Fp8Rows": 2048}
ROWS = (1, 16)
# Half of an SM's shared memory, less the barriers and what CUDA reserves.
PIPELINE_BYTES = 111 * 1024
# Strips a warp, warps along N, warps along K, blocks along K.
SHAPES = [
    (2, 1, 8, 1), (1, 2, 8, 1), (1, 1, 8, 1), (3, 1, 8, 1), (1, 3, 4, 1), (2, 2, 4, 2), (4, 1, 8, 2),
    (3, 2, 4, 2), (2, 7, 1, 1), (2, 7, 2, 1), (1, 14, 1, 1), (7, 1, 4, 1), (2, 4, 2, 1),
]  # fmt: skip


class Config(NamedTuple):
    format: str
    tile_m: int
    strips: int
    warps_n: int
    warps_k: int
    stages: int
    split_k: int
    bulk: int

    def statement(self) -> str:
        gemm = "{p[0], (char*)p[1], (float*)p[2], (float*)p[3], (bf16*)p[4], n[0], n[1], n[2]}"
        kernel = f"QuantizedGemv<{', '.join(map(str, self))}>"
        return f"launch_quantized_gemv<{kernel}>({gemm}, {self.split_k}, stream)"

    def suits(self, m: int, n: int) -> bool:
        tiles, rest = divmod(n, 16 * self.strips * self.warps_n)
        return self.tile_m == max(8, m) and rest == 0 and 120 <= tiles * self.split_k <= 264


def configs() -> list[Config]:
    found = []
    for format, m, (strips, warps_n, warps_k, split_k), bulk in itertools.product(
        STRIP_BYTES, ROWS, SHAPES, (0, 1)
    ):
        stages = min(16, PIPELINE_BYTES // (warps_n * warps_k * strips * STRIP_BYTES[format]))
        if stages >= 2 and (m <= 8 or warps_n * warps_k <= 8):
            found.append(Config(format, max(8, m), strips, warps_n, warps_k, stages, split_k, bulk))
    return found


def pack(format: str, codes: Tensor, scale_and_zero: Tensor, strips: int) -> Tensor:
    """[n, k] bytes to [n / 16 / strips, k / 128, strips] strips, in the order of mma's A fragments."""
    n, k = codes.shape
    # Strip, upper rows, lane / 4; then k-tile, load of x, lane % 4, mma, B register, element.
    loads, elements = (2, 4) if format == "Fp8Rows" else (4, 2)
    split = codes.view(n // 16, 2, 8, k // 128, loads, 4, 2, 2, elements)
    if format == "Fp8Rows":
        packed = split.permute(0, 3, 4, 6, 2, 5, 7, 1, 8)
    elif format == "Int8Rows":
        packed = split.permute(0, 3, 4, 2, 5, 6, 7, 8, 1)
    else:
        nibbles = split.unflatten(4, (2, 2)).permute(0, 3, 4, 2, 6, 5, 7, 9, 8, 1)
        packed = nibbles[..., 0] | nibbles[..., 1] << 4
    packed = packed.reshape(n // 16, k // 128, -1)
    if format == "Int4Groups":
        pairs = scale_and_zero.view(n // 16, 2, 8, k // 128, 2).permute(0, 3, 2, 1, 4).flatten(2)
        packed = torch.cat([packed, pairs.view(torch.uint8)], 2)
    return packed.unflatten(0, (-1, strips)).transpose(1, 2).contiguous()


@dataclass
class Problem:
    """Random operands in one format, their exact product, and PyTorch's kernel for them."""

    x: Tensor
    codes: Tensor
    scale_and_zero: Tensor
    scales: list[Tensor | None]
    exact: Tensor
    baseline: Callable[[Tensor], Tensor]
    baseline_weight: Tensor

    @staticmethod
    def draw(format: str, m: int, n: int, k: int) -> "Problem":
        x, groups = torch.randn(m, k).bfloat16(), (torch.rand(n, k // 128, 2) + 0.5).bfloat16()
        by_row, by_col = torch.rand(m, 1) + 0.5, torch.rand(1, n) + 0.5
        if format == "Int4Groups":
            codes = torch.randint(16, (n, k), dtype=torch.uint8)
            scale, zero = groups.float().repeat_interleave(128, 1).unbind(2)
            exact = x.double() @ ((codes - 8.0) * scale + zero).bfloat16().double().T
            tiled = torch._convert_weight_to_int4pack(codes[:, ::2] << 4 | codes[:, 1::2], 8)
            table = groups.transpose(0, 1).contiguous()
            return Problem(
                x,
                codes,
                groups,
                [None, None],
                exact,
                lambda w: torch._weight_int4pack_mm(x, w, 128, table),
                tiled,
            )
        if format == "Int8Rows":
            weight = torch.randint(-128, 128, (n, k), dtype=torch.int8)
            exact = x.double() @ weight.double().T * by_col
            widened = (weight * by_col.T).bfloat16()
            return Problem(
                x, weight.view(torch.uint8), groups, [None, by_col], exact, lambda w: x @ w.T, widened
            )
        x, weight = x.to(torch.float8_e4m3fn), torch.randn(n, k).to(torch.float8_e4m3fn)
        exact = x.double() @ weight.double().T * by_row * by_col
        scaled_mm = partial(torch._scaled_mm, scale_a=by_row, scale_b=by_col, out_dtype=torch.bfloat16)
        return Problem(
            x, weight.view(torch.uint8), groups, [by_row, by_col], exact, lambda w: scaled_mm(x, w.T), weight
        )


def measure(launchers: dict[Config, Launcher], format: str, m: int) -> None:
    """Each GEMM in a chain of its own kind, and then the fastest of each in the block's order."""
    ours, theirs = [], []
    for layer, (n, k) in LLAMA.items():
        problem, copies = Problem.draw(format, m, n, k), max(8, 2**29 // (n * k))
        out = torch.empty(m, n, dtype=torch.bfloat16)
        packed: dict[int, list[Tensor]] = {}
        sides = {
            "PyTorch": [partial(problem.baseline, problem.baseline_weight.clone()) for _ in range(copies)]
        }
        for config, launch in launchers.items():
            if config.format != format or not config.suits(m, n):
                continue
            if config.strips not in packed:
                one = pack(format, problem.codes, problem.scale_and_zero, config.strips)
                packed[config.strips] = [one.clone() for _ in range(copies)]
            calls = [
                partial(launch, [problem.x, w, *problem.scales, out], [m, n, k])
                for w in packed[config.strips]
            ]
            out.fill_(torch.nan)
            calls[0]()
            assert (error := relative_error(out, problem.exact)) < 2e-3, (config, error)
            sides[",".join(map(str, config[2:]))] = calls
        times = dict(sorted(race(sides).items(), key=lambda item: item[1]))
        print(f"  {layer}:", *(f"{name} {us:.1f};" for name, us in times.items()))
        ours.append(sides[next(name for name in times if name != "PyTorch")][:8])
        theirs.append(sides["PyTorch"][:8])
    chains = {"ours": ours, "PyTorch": theirs}
    times = race({name: list(itertools.chain(*zip(*x, strict=True))) for name, x in chains.items()})
    nbytes = sum(n * k for n, k in LLAMA.values()) * STRIP_BYTES[format] / 2048
    print(f"  all four: {4 * times['ours']:.1f} us, {nbytes / 4e6 / times['ours']:.2f} TB/s;", end=" ")
    print(f"PyTorch {4 * times['PyTorch']:.1f} us", flush=True)


if __name__ == "__main__":
    chosen = configs()
    compiled = compile_launchers("quantized_gemv.cuh", [config.statement() for config in chosen])
    torch.set_default_device("cuda")
    for name, rows in itertools.product(STRIP_BYTES, ROWS):
        print(name, rows)
        measure(dict(zip(chosen, compiled, strict=True)), name, rows)

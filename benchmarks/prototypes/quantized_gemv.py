"""Checks the quantised GEMV and skinny GEMM against float64, and times them on Llama-3-8B's shapes."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

import torch
from harness import LLAMA, Launcher, compile_launchers, race, relative_error
from torch import Tensor

Calls = list[Callable[[], object]]
STRIP_BYTES = {"Int4Groups": 1088, "Int8Rows": 2048, "Fp8Rows": 2048}
ROWS = (1, 16)
# Half of an SM's shared memory, less the barriers and what CUDA reserves.
PIPELINE_BYTES = 111 * 1024
# Strips a warp, warps along N, warps along K, blocks along K.
SKINNY_SHAPES = [
    (2, 1, 8, 1),
    (1, 1, 8, 1),
    (3, 1, 8, 1),
    (2, 2, 4, 2),
    (4, 1, 8, 2),
    (2, 7, 1, 1),
    (7, 1, 4, 1),
    (2, 4, 2, 1),
]
RELEASE_LEADS = (1, 2, 4, 7, 11, 999)
GEMM = "{p[0], (char*)p[1], (float*)p[2], (float*)p[3], (bf16*)p[4], n[0], n[1], n[2], n[3]}"
BLOCKS = 6  # Copies of the weights, which together are far more than L2 holds.


class Skinny(NamedTuple):
    """The template arguments of `QuantizedSkinny`."""

    format: str
    tile_m: int
    strips: int
    warps_n: int
    warps_k: int
    stages: int
    split_k: int
    bulk: int

    def statement(self) -> str:
        kernel = f"QuantizedSkinny<{', '.join(map(str, self))}>"
        return f"launch_quantized_skinny<{kernel}>({GEMM}, {self.split_k}, stream)"

    def suits(self, m: int, n: int) -> bool:
        tiles, rest = divmod(n, 16 * self.strips * self.warps_n)
        return self.tile_m == max(8, m) and rest == 0 and 120 <= tiles * self.split_k <= 264


class Gemv(NamedTuple):
    """The template arguments of `QuantizedGemv`."""

    format: str
    warps: int
    tiles: int

    @property
    def strips(self) -> int:
        return 1

    def statement(self) -> str:
        return f"launch_quantized_gemv<QuantizedGemv<{', '.join(map(str, self))}>>({GEMM}, n[4], stream)"

    def suits(self, m: int, n: int) -> bool:
        return m == 1


def configs() -> list[Skinny | Gemv]:
    found: list[Skinny | Gemv] = []
    for format, strip_bytes in STRIP_BYTES.items():
        for m, (strips, warps_n, warps_k, split_k), bulk in itertools.product(ROWS, SKINNY_SHAPES, (0, 1)):
            if (stages := PIPELINE_BYTES // (warps_n * warps_k * strips * strip_bytes)) >= 2:
                found.append(Skinny(format, max(8, m), strips, warps_n, warps_k, stages, split_k, bulk))
        for warps, tiles in itertools.product((8, 16), (1, 2, 4)):
            if warps * tiles * strip_bytes <= 36 * 1024:
                found.append(Gemv(format, warps, tiles))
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


def candidates(
    launchers: dict[Skinny | Gemv, Launcher], format: str, m: int, n: int, k: int
) -> dict[str, Calls]:
    """Each kernel for one GEMM, once checked, as a call for each copy of the weights."""
    problem, out = Problem.draw(format, m, n, k), torch.empty(m, n, dtype=torch.bfloat16)
    sm_count = torch.cuda.get_device_properties().multi_processor_count
    packed: dict[int, list[Tensor]] = {}
    found: dict[str, Calls] = {
        "PyTorch": [partial(problem.baseline, problem.baseline_weight.clone()) for _ in range(BLOCKS)]
    }
    for (config, launch), lead in itertools.product(launchers.items(), RELEASE_LEADS):
        if config.format != format or not config.suits(m, n):
            continue
        if config.strips not in packed:
            one = pack(format, problem.codes, problem.scale_and_zero, config.strips)
            packed[config.strips] = [one.clone() for _ in range(BLOCKS)]
        calls = found[f"{type(config).__name__}{config[1:]} lead {lead}"] = [
            partial(launch, [problem.x, weights, *problem.scales, out], [m, n, k, lead, sm_count])
            for weights in packed[config.strips]
        ]
        out.fill_(torch.nan)
        calls[0]()
        assert (error := relative_error(out, problem.exact)) < 2e-3, (config, error)
    return found


def measure(launchers: dict[Skinny | Gemv, Launcher], format: str, m: int) -> None:
    """Times the block's four GEMMs as a chain, and tunes one at a time, since neighbours overlap."""
    kernels = {layer: candidates(launchers, format, m, *shape) for layer, shape in LLAMA.items()}

    def chain(choice: dict[str, str]) -> Calls:
        return [kernels[layer][name][copy] for copy in range(BLOCKS) for layer, name in choice.items()]

    best = {layer: list(each)[-1] for layer, each in kernels.items()}
    for layer in [*LLAMA, *LLAMA]:
        times = race({name: chain(best | {layer: name}) for name in kernels[layer] if name != "PyTorch"}, 3)
        best[layer] = min(times, key=times.__getitem__)
    times = race({"ours": chain(best), "PyTorch": chain(dict.fromkeys(LLAMA, "PyTorch"))}, 21)
    nbytes = sum(n * k for n, k in LLAMA.values()) * STRIP_BYTES[format] / 2048
    ours, theirs = (len(LLAMA) * us for us in times.values())
    print(
        f"{format}, {m} rows: {ours:.1f} us, {nbytes / 1e6 / ours:.2f} TB/s; PyTorch {theirs:.1f} us",
        flush=True,
    )
    print(*(f"  {layer}: {name}" for layer, name in best.items()), sep="\n")


if __name__ == "__main__":
    chosen = configs()
    headers = ["quantized_gemv.cuh", "quantized_skinny.cuh"]
    compiled = compile_launchers(headers, [config.statement() for config in chosen])
    torch.set_default_device("cuda")
    for name, rows in itertools.product(STRIP_BYTES, ROWS):
        measure(dict(zip(chosen, compiled, strict=True)), name, rows)

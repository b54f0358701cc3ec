"""Checks fp8_attention.cuh against float64, and times it beside PyTorch's bf16 attention."""

from functools import partial

import torch
from harness import Launcher, compile_launchers, race, relative_error
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

HEADS, GROUP = 32, 4
# Consumer warpgroups, keys a tile, overlap.
CONFIGS = [(2, 128, 1), (3, 128, 0), (2, 256, 0)]


def statement(config: tuple[int, int, int], causal: bool) -> str:
    kernel = f"sm90::Fp8Attention<{', '.join(map(str, config))}, {int(causal)}>"
    arguments = f"p[0], p[1], p[2], (bf16*)p[3], n[0], n[1], n[2], {128**-0.5}f, 1, stream"
    return f"sm90::launch_fp8_attention<{kernel}>({arguments})"


def measure(launchers: list[Launcher], length: int, causal: bool) -> None:
    q, k, v = (
        torch.randn(1, heads, length, 128).bfloat16() for heads in (HEADS, HEADS // GROUP, HEADS // GROUP)
    )
    q8, k8, v8 = (x.to(torch.float8_e4m3fn) for x in (q, k, v))
    transposed = v8.mT.unflatten(3, (-1, 2, 4, 2)).transpose(4, 5).contiguous()
    attend = partial(scaled_dot_product_attention, is_causal=causal, enable_gqa=True)
    exact, unquantised = (attend(*(x[:, -1:].double() for x in xs)) for xs in ((q8, k8, v8), (q, k, v)))

    def baseline(backend: SDPBackend) -> Tensor:
        with sdpa_kernel(backend):
            return attend(q, k, v)

    out, errors = torch.empty_like(q), {}
    sides = {
        x.name: [partial(baseline, x)] * 8 for x in (SDPBackend.CUDNN_ATTENTION, SDPBackend.FLASH_ATTENTION)
    }
    for config, launch in zip(CONFIGS, launchers, strict=True):
        calls = sides[str(config)] = [partial(launch, [q8, k8, transposed, out], [HEADS, GROUP, length])] * 8
        out.fill_(torch.nan)
        calls[0]()
        own, whole = (relative_error(out[:, -1:], x) for x in (exact, unquantised))
        errors[str(config)] = f"error {own:.3f} given FP8 inputs, {whole:.3f} in all"
    flops = 4 * HEADS * length**2 * 128 / (1 + causal)
    print(f"{length} tokens, causal={causal}")
    for name, us in race(sides).items():
        print(f"  {name:16} {us:8.1f} us {flops / us / 1e6:6.0f} TFLOP/s  {errors.get(name, '')}")


if __name__ == "__main__":
    torch.set_default_device("cuda")
    for is_causal in (True, False):
        compiled = compile_launchers(["fp8_attention.cuh"], [statement(x, is_causal) for x in CONFIGS])
        for tokens in (2048, 8192):
            measure(compiled, tokens, is_causal)

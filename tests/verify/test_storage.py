"""Every usual 8-bit format holds the two weights of the storage check as the same numbers."""

import pytest
import torch

from stitch.verify.exact.storage import twins
from stitch.verify.inputs.randomness import Randomness


def largest(groups):
    return groups.abs().amax(1, keepdim=True)


def on_grid(groups, step, zero=0):
    return ((groups - zero) / step).round() * step + zero


def with_zero_point(groups):
    low, high = groups.aminmax(dim=1, keepdim=True)
    return on_grid(groups, (high - low) / 255, low)


def in_fp8(groups, dtype):
    step = largest(groups) / torch.finfo(dtype).max
    return (groups / step).to(dtype).float() * step


FORMATS = {
    "int8": lambda x: on_grid(x, largest(x) / 127),
    "int8 with a bf16 scale": lambda x: on_grid(x, (largest(x) / 127).bfloat16().float()),
    "int8 with a power of two": lambda x: on_grid(x, 2 ** largest(x).log2().floor() / 64),
    "int8 with a zero point": with_zero_point,
    "e4m3": lambda x: in_fp8(x, torch.float8_e4m3fn),
    "e5m2": lambda x: in_fp8(x, torch.float8_e5m2),
    "e4m3 with no scale": lambda x: x.to(torch.float8_e4m3fn).float(),
}


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", FORMATS)
def test_eight_bits_lose_the_difference_in_groups_of_any_size_along_either_dimension(name, dtype):
    first, second = twins(torch.full((64, 128), 0.02, dtype=dtype), Randomness(torch.device("cpu"), 0))
    assert (first != second).float().mean() == 0.5
    for group in (4, 32, 128, first.numel()):
        for pair in ((first, second), (first.T, second.T)):
            assert torch.equal(*(FORMATS[name](x.float().reshape(-1, group)) for x in pair))

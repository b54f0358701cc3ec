"""Sorts, top-k and scans of lines that several blocks share."""

import pytest
import torch
from torch.export import Dim

from stitch.kernels.sort.radix import RadixSort
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, build_module

pytestmark = pytest.mark.parametrize("device", DEVICES)
OTHER_TYPES = [torch.bfloat16, torch.float16, torch.float64, torch.int64, torch.int8, torch.uint8, torch.bool]


def with_ties(lines, length, dtype=torch.float32):
    x = (torch.randn(lines, length, generator=torch.Generator().manual_seed(length)) * 40).round()
    if not dtype.is_floating_point:
        return (x.long() * (2**40 if dtype == torch.int64 else 1)).to(dtype)
    x = (x / 7).to(dtype)
    # A cast to bfloat16 would set NaN's sign, and eager's radix sort then takes it for the least value.
    x[0, :5] = torch.tensor([torch.nan, -torch.inf, torch.inf, -0.0, torch.nan], dtype=dtype)
    return x


def kernels_of(plan):
    return {step.strategy.name for step in plan.steps} - {"loops"}


@pytest.mark.parametrize(
    "dtype", [torch.float32, *(pytest.param(x, marks=pytest.mark.slow) for x in OTHER_TYPES)]
)
def test_a_sort_is_stable_through_no_merge_and_through_several(device, dtype):
    model = Function(lambda x: x.argsort(dim=1, descending=dtype != torch.float16, stable=True))
    calls = [[with_ties(2, length, dtype)] for length in (4500, 9, 256, 1024, 1025)]
    dynamic = [{1: Dim("length", min=5, max=5000)}]
    check(model, *calls, device=device, dynamic=dynamic, strategies=everywhere(RadixSort(tile=256)))


@pytest.mark.parametrize(
    ("dtype", "count", "largest"),
    [
        (torch.float32, 50, True),
        pytest.param(torch.bfloat16, 2000, False, marks=pytest.mark.slow),
        pytest.param(torch.int64, 3, True, marks=pytest.mark.slow),
        pytest.param(torch.float32, 2500, True, marks=pytest.mark.slow),
    ],
)
def test_top_k_takes_the_first_of_equal_values(device, dtype, count, largest):
    model, dynamic = (
        Function(lambda x: x.topk(count, 0, largest)),
        ({0: Dim("length", min=count, max=20000)},),
    )
    fast = build_module(model, [with_ties(2, 17000, dtype).T.contiguous().to(device)], dynamic, device=device)
    assert kernels_of(fast.plan) == {"radix_sort"}
    for length in (17000, 8193, max(count, 5)):
        x = with_ties(2, length, dtype).T.contiguous().to(device)
        expected = [each[:count] for each in x.sort(dim=0, descending=largest, stable=True)]
        torch.testing.assert_close(list(fast(x)), expected, rtol=0, atol=0, equal_nan=True)


def test_blocks_share_the_scan_of_a_long_line(device):
    torch.manual_seed(0)
    model = Function(lambda x: (x.cumsum(1), (x > 0).cumsum(1)))
    calls = [[torch.randn(2, length)] for length in (9001, 3)]
    plan = check(model, *calls, device=device, dynamic=[{1: Dim("length", max=9100)}])
    assert kernels_of(plan) == {"split_scan"}

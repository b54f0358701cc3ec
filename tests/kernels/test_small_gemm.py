import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.gemm.small import SmallGemm
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, capture_module


def on_tiles(rows, cols):
    return everywhere(SmallGemm(tile_m=rows, tile_n=cols))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("tile", [(16, 16), (32, 32)])
def test_a_gated_layer_of_any_number_of_rows(device, tile):
    def gated(x, gate, up):
        return nn.functional.silu(x @ gate.T) * (x @ up.T)

    model = Function(gated, gate=torch.randn(40, 300), up=torch.randn(40, 300))
    calls = [[torch.randn(rows, 300)] for rows in (37, 1)]
    check(model, *calls, device=device, dynamic=[{0: Dim("rows", max=99)}], strategies=on_tiles(*tile))


@pytest.mark.parametrize("device", DEVICES)
def test_a_batch_in_any_layout_with_an_odd_depth_and_extreme_values(device):
    a, b = torch.randn(3, 49, 21), torch.randn(3, 49, 35)
    a[0, 5, 2], b[1, 48, 34], a[2], b[2] = torch.nan, torch.inf, a[2] * 1e-30, b[2] * 1e30
    model = Function(lambda a, b: (a.mT @ b).mT.contiguous())
    check(model, [a, b], device=device, strategies=on_tiles(8, 8))


@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
@pytest.mark.parametrize(("most_rows", "is_small"), [(64, True), (64_000, False)])
def test_it_leads_where_every_size_is_small(arch, most_rows, is_small):
    model, dynamic = nn.Sequential(nn.Linear(256, 512), nn.Hardswish()), ({0: Dim("rows", max=most_rows)},)
    plan = make_plan(capture_module(model, [torch.randn(49, 256)], dynamic).graph, Target(arch=arch))
    assert (plan.steps[0].strategy.name == "small") == is_small

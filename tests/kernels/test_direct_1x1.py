import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.conv.direct_1x1 import Direct1x1
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import check
from tests.support import DEVICES, capture_module

pytestmark = pytest.mark.usefixtures("tf32_convolutions")
slow = pytest.mark.slow


class Gated(nn.Module):
    """The end of a block with squeeze-and-excite."""

    def __init__(self, channels, filters):
        super().__init__()
        self.project = nn.Conv2d(channels, filters, 1)

    def forward(self, x):
        x = x.movedim(-1, 1)
        return self.project(x * x.mean((2, 3), keepdim=True).sigmoid()).relu()


def computing_its_input(plan):
    return [step for step in plan.steps if step.strategy.name.startswith("direct")]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("strategy", "dtype"),
    [
        (Direct1x1(tile_n=24, row_tiles=2, warps=(2, 2)), torch.bfloat16),
        pytest.param(Direct1x1(tile_n=48, row_tiles=1, warps=(1, 8)), torch.float32, marks=slow),
        pytest.param(Direct1x1(tile_n=8, row_tiles=1, warps=(4, 1)), torch.float16, marks=slow),
    ],
    ids=str,
)
def test_a_gate_is_applied_on_the_way_in(device, strategy, dtype):
    calls = [[torch.randn(batch, 5, 7, 232).to(dtype)] for batch in (3, 1)]
    plan = check(
        Gated(232, 42).to(dtype),
        *calls,
        device=device,
        dynamic=[{0: Dim("batch", min=1, max=8)}],
        strategies=lambda plan: {step.source: strategy for step in computing_its_input(plan)},
        tolerance=3e-3 if dtype == torch.float32 else None,
    )
    assert [step.strategy.name for step in plan.steps] == ["loops", "direct_1x1"]


@pytest.mark.parametrize(
    ("model", "is_fused"),
    [
        (lambda: Gated(2048, 64), True),
        (lambda: Gated(64, 1024), False),
        (lambda: nn.Sequential(nn.Conv2d(64, 64, 3), nn.ReLU(), nn.Conv2d(64, 64, 1)), False),
    ],
    ids=["beyond the other direct kernel", "many filters", "an epilogue does it"],
)
def test_which_inputs_are_computed(model, is_fused):
    model = model().half()
    shape = (8, 14, 14, model.project.in_channels) if isinstance(model, Gated) else (8, 64, 14, 14)
    plan = make_plan(capture_module(model, [torch.randn(shape).half()]).graph, Target())
    assert bool(computing_its_input(plan)) == is_fused


@pytest.mark.parametrize(
    ("images", "filters", "is_fused"), [(64, 32, True), (64, 128, False), (2, 32, False)]
)
def test_a_norm_is_applied_on_the_way_in_only_to_a_large_image_with_few_filters(images, filters, is_fused):
    model = nn.Sequential(nn.Conv2d(64, 64, 3), nn.BatchNorm2d(64), nn.ReLU(), nn.Conv2d(64, filters, 1))
    plan = make_plan(capture_module(model, [torch.empty(images, 64, 34, 34)]).graph, Target())
    assert bool(computing_its_input(plan)) == is_fused


@pytest.mark.parametrize(
    ("model", "shape", "kernel"),
    [(Gated(32, 16), (2, 9, 9, 32), "direct_1x1"), (nn.Conv2d(8, 16, 1), (2, 8, 9, 9), "direct")],
)
def test_the_layout_chooses_between_the_direct_kernels(model, shape, kernel):
    plan = make_plan(capture_module(model, [torch.randn(shape)]).graph, Target())
    assert [step.strategy.name for step in computing_its_input(plan)] == [kernel]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("bias", "dtype", "kernel"),
    [(False, torch.float16, "cublaslt"), pytest.param(True, torch.float32, "direct_1x1", marks=slow)],
)
def test_channels_first_need_no_transpose(device, bias, dtype, kernel):
    model, x = nn.Conv2d(40, 12, 1, bias=bias).to(dtype), torch.randn(2, 40, 32, 33).to(dtype)
    assert [step.strategy.name for step in check(model, [x], device=device, tolerance=3e-3).steps] == [kernel]

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from tests.frontend.helpers import assert_matches_eager, captured
from tests.frontend.op_cases import FAMILIES, model_and_inputs

TOLERANCES = {torch.float32: {"atol": 2e-5, "rtol": 2e-5}, torch.bfloat16: {"atol": 0.04, "rtol": 0.03}}


@pytest.mark.parametrize(
    "dtype", [torch.float32, pytest.param(torch.bfloat16, marks=pytest.mark.slow)], ids=str
)
@pytest.mark.parametrize("family", FAMILIES)
def test_a_family_of_ops_matches_eager(family, dtype):
    model, inputs = model_and_inputs(family, dtype)
    assert_matches_eager(captured(model, *inputs), **TOLERANCES[dtype])


def test_numbers_meet_16_bit_tensors_as_they_do_in_eager():
    def uses(x):
        return x > 0.1, x == 0.1, x * 1e5, x * 0.1, x.masked_fill(x > 0, 0.1).float(), x * x.shape[0]

    x = torch.tensor([0.1, 1e-3, -0.3] * 683, dtype=torch.float16)
    assert_matches_eager(captured(uses, x, dynamic_shapes=[{0: Dim("n", max=4096)}]), atol=0, rtol=0)


def test_nearest_resampling_follows_pytorch_where_its_float32_misses_the_exact_source():
    def resample(x):
        return [
            F.interpolate(x[..., :taken], made) for taken, made in [(14, 46), (26, 22), (6, 74), (10, 20)]
        ]

    assert_matches_eager(captured(resample, torch.arange(30.0).view(1, 1, 30)), atol=0, rtol=0)


@pytest.mark.slow
def test_ops_hold_across_a_dynamic_image_size():
    def uses(x):
        return {
            "pools": (F.max_pool2d(x, 3, 2, 1), F.avg_pool2d(x, 3, 2, 1, count_include_pad=False)),
            "adaptive": F.adaptive_avg_pool2d(x, (3, 2)),
            "convolution": F.conv2d(x, torch.arange(18.0).view(1, 2, 3, 3) / 9, stride=2),
            "resampled": (F.interpolate(x, scale_factor=2.0), F.interpolate(x, (5, 5), mode="bilinear")),
            "moved": (
                F.pad(x, (1, 2, 2, 1), "reflect"),
                x.roll(1, 2),
                x[:, :, ::2, -2:],
                x.flatten(1).flip(1),
            ),
            "reduced": (x.var((2, 3)), x.flatten(2).cumsum(2), x.topk(2, 2).values),
        }

    sizes = {2: Dim("height", min=6, max=40), 3: Dim("width", min=6, max=40)}
    capture = captured(uses, torch.randn(1, 2, 13, 17), dynamic_shapes=[sizes])
    for height, width in [(6, 6), (7, 40), (40, 9)]:
        assert_matches_eager(capture, {"height": height, "width": width}, atol=1e-4, rtol=1e-4)


def test_a_pooling_window_far_larger_than_the_image_has_only_the_taps_that_reach_it():
    def model(x):
        ragged = F.max_pool2d(
            x, (20, 6), padding=(7, 3), dilation=(1, 2), ceil_mode=True, return_indices=True
        )
        return F.avg_pool2d(x, 1280, ceil_mode=True), F.avg_pool2d(x, 12, padding=3), *ragged

    graph = assert_matches_eager(captured(model, torch.randn(2, 8, 7, 7)), **TOLERANCES[torch.float32])
    assert max(node.type.numel for node in graph.nodes) < 10_000

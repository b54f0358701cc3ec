"""A step's indices have 64 bits where its range of sizes needs them."""

import pytest
import torch
import torch.nn.functional as F
from torch.export import Dim

from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.frontend.helpers import plain
from tests.support import DEVICES, build_module, capture_module


def joined(x):
    """The first part is narrow, and is written with the pitch of the whole."""
    wide = x.view(-1, 1, 16)[..., :2].expand(-1, 3008, 2).amax(2)
    return torch.cat([x + 1, wide], 1)


def resized(x):
    """Small tensors, and a large product on the way to an index."""
    return F.interpolate(x.double().T[None], 4001)


@pytest.mark.parametrize(("function", "steps"), [(joined, 2), (resized, 1)])
@pytest.mark.parametrize(("rows", "index"), [(1000, "int"), (720_000, "int64_t")])
def test_the_range_decides_the_width(function, steps, rows, index):
    capture = capture_module(plain(function), [torch.randn(8, 16)], ({0: Dim("n", max=rows)},))
    plan = make_plan(capture.graph, Target())
    assert [f"using Index = {index};" in step_source(plan, step) for step in plan.steps] == [True] * steps


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_concatenation_of_over_two_billion_elements(device):
    x = torch.randint(0, 100, (720_000, 16), dtype=torch.uint8, device=device)
    fast = build_module(plain(joined), [x[:8]], ({0: Dim("n", max=len(x))},), device=device)
    assert fast.plan.eliminated_concats
    assert fast(x)[-3:].equal(joined(x[-3:]))

"""A step's indices have 64 bits exactly where its range of sizes needs them."""

import pytest
import torch
from torch.export import Dim

from stitch.codegen.steps import step_source
from stitch.planning.machine import Machine
from stitch.planning.planner import make_plan
from tests.frontend.helpers import plain
from tests.support import DEVICES, build_module, capture_module


def widened(x):
    """The first part is narrow, and is written with the pitch of the whole."""
    return torch.cat([x.cumsum(1, dtype=x.dtype), x.amax(1, keepdim=True), x.repeat(1, 188)], 1)


def joined(x):
    return torch.cat([(x @ x.new_ones(16, 16)).relu(), x.repeat(1, 188)], 1)


def squared_positions(x):
    """Small tensors, and a large value on the way to an index."""
    return torch.nn.functional.adaptive_avg_pool1d(x.T, 4001)


@pytest.mark.parametrize("function", [joined, squared_positions])
@pytest.mark.parametrize(("rows", "index"), [(1000, "int"), (800_000, "int64_t")])
def test_the_range_decides_the_width(function, rows, index):
    capture = capture_module(plain(function), [torch.randn(8, 16)], ({0: Dim("n", max=rows)},))
    plan = make_plan(capture.graph, Machine())
    writers = [
        step
        for step in plan.steps
        if set(step.writes) & {*plan.graph.outputs, *plan.graph[plan.graph.outputs[0]].inputs}
    ]
    assert writers
    assert all(f"using Index = {index};" in step_source(plan, step) for step in writers)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_concatenation_of_over_two_billion_elements(device):
    x = torch.randint(0, 100, (720_000, 16), dtype=torch.uint8, device=device)
    fast = build_module(plain(widened), [x[:8]], ({0: Dim("n", max=len(x))},), device=device)
    assert fast(x)[-3:].equal(widened(x[-3:]))

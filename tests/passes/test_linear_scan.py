"""Linear recurrences in unrolled loops become scans, whose kernel then runs them."""

import pytest
import torch

from stitch.ir import ops
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of, plain
from tests.support import DEVICES, build_module


def selective_scan(u, dt, b, c, h):
    outputs = []
    for t in range(u.shape[1]):
        h = (-dt[:, t, :, None]).exp() * h + (dt[:, t] * u[:, t])[..., None] * b[:, t, None]
        outputs.append((h * c[:, t, None]).sum(-1))
    return torch.stack(outputs, 1), h


def operands(length, device="cpu"):
    shapes = [(2, length, 3), (2, length, 3), (2, length, 4), (2, length, 4), (2, 3, 4)]
    return [torch.rand(shape, device=device) for shape in shapes]


def scans_in(model, *args):
    return nodes_of(assert_matches_eager(captured(model, *args), atol=1e-5, rtol=1e-5), ops.Scan)


def test_a_selective_scan_is_one_scan_and_one_sum():
    graph = assert_matches_eager(captured(selective_scan, *operands(9)), atol=1e-5, rtol=1e-5)
    assert len(nodes_of(graph, ops.Scan)) == len(nodes_of(graph, ops.Reduce)) == 1


def test_a_moving_average_with_a_fixed_gain():
    def average(x, h):
        for row in x:
            h = h * 0.9 + row * 0.1
        return h

    assert len(scans_in(average, torch.randn(8, 5), torch.randn(5))) == 1


def test_a_gain_that_reads_the_state_is_no_linear_recurrence():
    def gated(x, h):
        for row in x:
            h = (h + row).sigmoid() * h + row
        return h

    assert not scans_in(gated, torch.randn(8, 5), torch.randn(5))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("threads", [1, 4, 64])
def test_the_kernel_with_one_thread_a_line_and_with_several(device, threads):
    def strategies(plan):
        steps = (step for step in plan.steps if step.strategy.name == "scan")
        return {x.source: x.strategy.model_copy(update={"threads_per_row": threads}) for x in steps}

    model, args = plain(selective_scan), operands(37, device)
    fast = build_module(model, args, strategies=strategies, device=device)
    assert len(strategies(fast.plan)) == 1 and len(fast.plan.steps) <= 5
    torch.testing.assert_close(fast(*args), model(*args), atol=1e-5, rtol=1e-5)

"""Linear recurrences in unrolled loops become scans, whose kernel then runs them."""

import importlib

import pytest
import torch

from stitch.ir import ops
from stitch.schedule.plan import PassOptions
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of, plain
from tests.support import DEVICES, build_module

scans = importlib.import_module("torch._higher_order_ops.associative_scan")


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
    fast = build_module(
        model, args, strategies=strategies, device=device, choices=PassOptions(disabled=("selective_scan",))
    )
    assert len(strategies(fast.plan)) == 1 and len(fast.plan.steps) <= 5
    torch.testing.assert_close(fast(*args), model(*args), atol=1e-5, rtol=1e-5)


def stepwise(x, dt, b, c, a, h):
    outputs = []
    for t in range(x.shape[1]):
        h = (dt[:, t, :, None] * -a).exp() * h + dt[:, t, :, None] * b[:, t, None] * x[:, t, :, None]
        outputs.append(torch.einsum("bdn,bn->bd", h, c[:, t]))
    return torch.stack(outputs, 1), h


def associative(x, dt, b, c, a, h):
    pair = (dt[..., None] * -a).exp(), (dt * x)[..., None] * b[:, :, None]
    states = scans.associative_scan(
        lambda p, q: (p[0] * q[0], q[0] * p[1] + q[1]), pair, 1, combine_mode="generic"
    )[1]
    return (states @ c[..., None])[..., 0], states[:, -1]


def by_heads(x, dt, b, c, a, h):
    """Mamba-2: three heads of five values, each with one decay."""
    x, h, outputs = x[..., None] * torch.arange(5), torch.zeros(2, 3, 5, 4), []
    for t in range(x.shape[1]):
        step = dt[:, t, :, None, None]
        h = h * (step * -a[:, :1, None]).exp() + step * x[:, t, ..., None] * b[:, t, None, None]
        outputs.append((h * c[:, t, None, None]).sum(-1))
    return torch.stack(outputs)


def fused_graph(model, length=9):
    x, dt, b, c, h = operands(length)
    return assert_matches_eager(captured(model, x, dt, b, c, torch.rand(3, 4), h), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("model", "values"), [(stepwise, 1), (associative, 1), (by_heads, 5)])
def test_a_state_space_model_keeps_its_states_out_of_memory(model, values):
    graph = fused_graph(model)
    assert not nodes_of(graph, ops.Scan)
    assert nodes_of(graph, ops.LinearAttention)[0].shape == (2, 9, 3, values)


def test_states_that_have_another_reader_stay_a_scan():
    def model(x, dt, b, c, a, h):
        states = []
        for t in range(x.shape[1]):
            states.append(h := (-dt[:, t, :, None]).exp() * h + x[:, t, :, None] * b[:, t, None])
        return (torch.stack(states, 1) * c[:, :, None]).sum(-1), states[3]

    graph = fused_graph(model)
    assert nodes_of(graph, ops.Scan) and not nodes_of(graph, ops.LinearAttention)


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_selective_scan_builds_as_one_recurrence(device):
    model, args = plain(selective_scan), operands(37, device)
    fast = build_module(model, args, device=device)
    assert "recurrent_linear_attention" in [step.strategy.name for step in fast.plan.steps]
    torch.testing.assert_close(fast(*args), model(*args), atol=1e-5, rtol=1e-5)


@pytest.mark.parametrize(("has_other_reader", "is_by_head"), [(False, True), (True, True), (False, False)])
def test_a_gate_joins_a_recurrence_that_only_it_reads(has_other_reader, is_by_head):
    def model(x, dt, b, c, a, h):
        y, last = stepwise(x, dt, b, c, a, h)
        gated = (y + x * (a[:, 0] if is_by_head else dt)) * torch.nn.functional.silu(x - dt)
        return gated, last, y if has_other_reader else x

    assert {x.op.gated for x in nodes_of(fused_graph(model), ops.LinearAttention)} == {
        is_by_head and not has_other_reader
    }

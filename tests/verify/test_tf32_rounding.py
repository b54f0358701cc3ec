"""Two honest ways to round to TF32 err differently, and a narrower type errs more than any."""

import pytest
import torch
from torch import nn

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.reference import interpreter
from stitch.reference.interpreter import Tf32Grid
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.numerics import oracle as oracles
from stitch.verify.numerics.oracle import Oracle
from tests.support import DEVICES, capture_module


class Amplifier(nn.Module):
    """The error of one sum decides that of the whole result."""

    def forward(self, x, y):
        return (x @ y[:, :1]) * y[:, 1]


class Product(nn.Module):
    def forward(self, x, y):
        return x @ y


def margins(model, rows, candidate, device, draws):
    random = Randomness(torch.device(device), 0)
    shapes = [(rows, 64), (64, 64)]
    with using_precision(Precision(True, True)):
        graph = capture_module(model, [torch.ones(x, device=device) for x in shapes], device=device).graph
    oracle = Oracle(graph, structure.computed_nodes(graph), {"y": graph.outputs[0]}, random)
    for _ in range(draws):
        values = {node.name: random.normal(node.shape, torch.float32) for node in graph.inputs}
        got = candidate(graph, values)[graph.outputs[0]]
        yield oracle.judge([(oracle.expect(values, {}), {"y": got})]).finding.margin


def honest(graph, values):
    return interpreter.run(graph, values, {}, tf32=Tf32Grid(0.7))


def in_bf16(graph, values):
    return interpreter.run(graph, {name: x.bfloat16().float() for name, x in values.items()}, {})


@pytest.mark.parametrize("device", DEVICES)
def test_a_lucky_reference_does_not_fail_an_honest_rounding(device, monkeypatch):
    assert max(margins(Amplifier(), 1, honest, device, 100)) <= 1
    monkeypatch.setattr(oracles, "TF32_ROUNDS", 0)
    assert max(margins(Amplifier(), 1, honest, device, 100)) > 1


@pytest.mark.parametrize("device", DEVICES)
def test_bf16_operands_fail_on_every_grid(device):
    assert min(margins(Product(), 16, in_bf16, device, 10)) > 1.5


def test_another_grid_errs_as_much_but_differently():
    x = torch.randn(10_000, generator=torch.Generator().manual_seed(0))
    errors = torch.stack([Tf32Grid(scale)(x) - x for scale in (1.0, 0.7)])
    assert errors[1].norm() / errors[0].norm() == pytest.approx(1, abs=0.1)
    assert torch.corrcoef(errors)[0, 1].abs() < 0.1

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.planning.planner import make_plan
from tests.kernels.checks import check
from tests.support import DEVICES, capture_module, target_for


class Fused(nn.Module):
    def __init__(self, after, columns=192, width=64, bias=True):
        super().__init__()
        self.layer, self.after = nn.Linear(width, columns, bias, dtype=torch.bfloat16), after

    def forward(self, x):
        return self.after(self.layer(x))


def gated(y):
    gate, up = y.chunk(2, -1)
    return F.silu(gate) * up


def heads(y):
    q, k, v = y.unflatten(-1, (-1, 3, 32)).unbind(-2)
    return q * 2, k.relu(), v + 1


class Both(nn.Module):
    def __init__(self):
        super().__init__()
        self.parts = nn.ModuleList([Fused(gated, bias=False), Fused(F.glu), Fused(heads)])

    def forward(self, *inputs):
        return [part(x) for part, x in zip(self.parts, inputs, strict=True)]


@pytest.mark.parametrize("device", DEVICES)
def test_what_follows_a_fused_projection_is_its_epilogue(device):
    torch.manual_seed(0)
    calls = [torch.randn(3, 2, rows, 64).bfloat16().unbind() for rows in (20, 1)]
    plan = check(Both(), *calls, device=device, dynamic=[({1: Dim("rows", min=1, max=64)},) * 3])
    assert len(plan.steps) == 3 and all(plan.heavy_op(step) for step in plan.steps)


@pytest.mark.parametrize(
    "after", [lambda y: (y, gated(y)), lambda y: [x.relu() for x in y.chunk(2, -1)], lambda y: y.chunk(3, -1)]
)
def test_columns_that_are_used_whole_or_apart_keep_their_order(after):
    graph = capture_module(Fused(after), [torch.randn(20, 64).bfloat16()]).graph
    assert not any("reordered" in step.name for step in make_plan(graph, target_for("cpu")).steps)


@pytest.mark.slow
@pytest.mark.parametrize("recipe", ["int4", "int8", "fp8"])
def test_a_quantised_gate_is_still_read_as_codes(recipe):
    options = ProgramOptions(device="cpu", quantize=recipe)
    program = Program.from_module(
        Fused(gated, 512, 1024), (torch.randn(64, 1024).bfloat16(),), {}, None, options
    )
    plan = make_plan(capture(program).graph, target_for("cpu"))
    assert type(plan.heavy_op(plan.steps[-1]).op).__name__ in ("PackedMatmul", "NarrowMatmul")

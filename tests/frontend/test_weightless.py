"""A program is planned without its weights, and gets the graph of a real capture."""

import textwrap

import pytest

from stitch.driver.inspection import plan_program
from stitch.errors import ProgramError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.frontend.weightless import capture_weightless
from stitch.planning.planner import make_plan
from stitch.progress import Progress
from stitch.schedule.roofline import peak_bytes

CPU = ProgramOptions(device="cpu")
TEMPLATE = """
import torch
from torch import nn

width = 8

class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first = nn.Linear(width, width)
{constructor}

    def forward(self, x):
        return {result}

def get_inputs():
    return [torch.randn({rows}, width)]
"""


def program(folder, constructor="pass", result="self.first(x)", rows="4"):
    path = folder / "model.py"
    body = textwrap.indent(constructor, " " * 8)
    path.write_text(TEMPLATE.format(constructor=body, result=result, rows=rows))
    return path


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_graph_is_that_of_a_real_capture(tmp_path, device):
    constructor = (
        "self.tied, self.norm, self.rnn = nn.Linear(8, 8), nn.BatchNorm1d(8), nn.GRU(8, 8)\n"
        "self.tied.weight = self.first.weight\n"
        "self.scale, self.turned = torch.tensor(0.5), nn.Parameter(torch.randn(8, 8).T)\n"
        "self.register_buffer('calls', torch.zeros(8))\n"
        "self.first.half()"
    )
    result = (
        "self.rnn(self.norm(self.tied(self.first(x))) @ self.turned)[0] * self.scale + self.calls.add_(1)"
    )
    path, options = program(tmp_path, constructor, result), ProgramOptions(device=device, dtype="fp32")
    assert capture_weightless(path, options) == capture(load_program(path, options)).graph


def test_a_model_larger_than_any_memory_is_planned(tmp_path):
    options = ProgramOptions(device="cpu", dtype="bf16", overrides={"width": 2**24})
    plan, _ = plan_program(program(tmp_path), options, None, Progress())
    assert 2**49 < peak_bytes(plan) < 2**50


@pytest.mark.parametrize(
    "parts",
    [
        {"constructor": "self.top = self.first.weight.max().item()", "result": "x * self.top"},
        {
            "constructor": "self.mean = float(self.first.bias.detach().numpy().mean())",
            "result": "x * self.mean",
        },
        {"constructor": "self.order = [torch.randperm(4)]", "result": "x[self.order[0].tolist()[0]] * 2"},
        {"rows": "int(torch.randint(2, 99, ()))"},
    ],
    ids=["item", "numpy", "tensor in a list", "random size"],
)
def test_a_program_that_reads_values_is_planned_with_them(tmp_path, parts):
    path = program(tmp_path, **parts)
    assert capture_weightless(path, CPU) is None
    plan, _ = plan_program(path, CPU, None, Progress())
    assert plan.graph == make_plan(capture(load_program(path, CPU)).graph, plan.target).graph


@pytest.mark.parametrize(
    ("constructor", "result", "words"),
    [
        ("pass", "torch.linalg.pinv(self.first.weight) @ x.T", "cannot compile"),
        ("self.b = torch.eye(8).to_sparse()", "x + 1", "sparse"),
        (
            "self.a = torch.zeros(8)\nself.b = self.a[:]",
            "setattr(self, 'a', self.a + x[0]) or self.a + self.b",
            "shares memory",
        ),
        ("pass", "self.first(x.T)", "cannot be multiplied"),
    ],
)
def test_a_program_that_a_build_refuses_is_refused(tmp_path, constructor, result, words):
    with pytest.raises(ProgramError, match=words):
        plan_program(program(tmp_path, constructor, result), CPU, None, Progress())

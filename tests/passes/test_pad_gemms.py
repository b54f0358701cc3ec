import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir import ops
from stitch.passes.lower import pad_gemms
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check
from tests.support import DEVICES, capture_module


@pytest.fixture
def any_size(monkeypatch):
    monkeypatch.setattr(pad_gemms, "_LEAST_FLOPS", 0)


def gemms(plan):
    """The K and N of each."""
    return [plan.graph[x.inputs[1]].shape for x in plan.graph.nodes if isinstance(x.op, ops.MatmulLike)]


def halves(*shapes):
    return [torch.randn(shape).half() for shape in shapes]


@pytest.mark.parametrize(
    ("function", "shapes", "expected"),
    [
        (torch.matmul, [(900, 181), (181, 900)], (184, 900)),
        (torch.matmul, [(900, 184), (184, 901)], (184, 901)),
        (lambda a, b: a.T @ b, [(181, 904), (181, 904)], (181, 904)),
        (torch.matmul, [(90000, 181), (181, 32)], (181, 32)),
        (torch.matmul, [(90, 181), (181, 90)], (181, 90)),
    ],
    ids=["odd K", "odd N", "aligned rows", "few uses", "small"],
)
def test_an_operand_is_copied_only_where_that_pays(function, shapes, expected):
    plan = make_plan(capture_module(Function(function), halves(*shapes)).graph, Target())
    assert gemms(plan) == [expected]
    is_padded = shapes[0][0] == 900
    assert (plan.steps[-1].strategy.name != "cublaslt") == is_padded == (len(plan.steps) > 1)


@pytest.mark.parametrize("device", DEVICES)
def test_an_odd_depth_and_a_sliced_odd_width(device, any_size):
    class Gated(nn.Linear):
        def forward(self, x):
            left, right, gate = super().forward(x).split([40, 40, 3], -1)
            return left * right * gate.sum(-1, keepdim=True)

    calls = [halves((rows, 21)) for rows in (70, 3)]
    calls[1][0][1, 0] = torch.nan
    plan = check(Gated(21, 83).half(), *calls, device=device, dynamic=[{0: Dim("rows", min=2, max=99)}])
    assert gemms(plan) == [(24, 88)]


def test_a_shared_weight_is_not_stored_twice(any_size):
    model = Function(lambda x, table: (x @ table.T, table.sum(0) * x), table=torch.randn(96, 21)).half()
    assert gemms(make_plan(capture_module(model, halves((70, 21))).graph, Target())) == [(21, 96)]

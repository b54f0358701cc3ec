import torch

from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function
from tests.support import capture_module


def plan_of(function):
    weights = {name: torch.randn(64, 64) for name in "uvw"}
    inputs = [torch.randn(8, 64), torch.randn(8, 64)]
    return make_plan(capture_module(Function(function, **weights), inputs).graph, Target())


def test_a_module_that_is_called_twice_is_merged_into_one_packed_weight():
    plan = plan_of(lambda x, y, u, v, w: [z @ weight.T for z in (x, y) for weight in (u, v, w)])
    assert [plan.heavy_op(step).shape for step in plan.steps] == [(8, 192)] * 2
    assert len(plan.packing) == 1


def test_a_weight_with_another_use_is_not_stored_twice():
    plan = plan_of(lambda x, y, u, v, w: (x @ u.T, x @ v.T, x @ w.T, y @ w.T))
    assert sorted(plan.heavy_op(step).shape[1] for step in plan.steps) == [64, 64, 128]
    assert [plan.graph[step.writes[0]].type.numel for step in plan.packing] == [128 * 64]

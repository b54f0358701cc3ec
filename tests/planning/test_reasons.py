import pytest
import torch
from torch import nn

from stitch.kernels.registry import candidates, step_source
from stitch.planning.planner import with_strategies
from tests.planning.test_planner import plan_of


@pytest.mark.parametrize(("activation", "library_has_it"), [(nn.ReLU(), True), (nn.Tanh(), False)])
def test_only_an_epilogue_in_the_matmuls_own_kernel_is_said_to_be_on_chip(activation, library_has_it):
    model = nn.Sequential(nn.Linear(8192, 256), activation).bfloat16()
    plan, seen = plan_of(model, torch.randn(256, 8192, dtype=torch.bfloat16)), set()
    for option in candidates(plan, plan.steps[0]):
        plan = with_strategies(plan, {plan.steps[0].source: option.strategy})
        step_type = step_source(plan, plan.steps[0]).rpartition("STITCH_STEP")[0]
        second = {name for name in ("CublasLtGemmThenEpilogue<", "::SplitKGemm<") if name in step_type}
        assert ("on chip" in plan.steps[0].reason) == (not second)
        seen |= second
    assert ("CublasLtGemmThenEpilogue<" in seen) != library_has_it and "::SplitKGemm<" in seen

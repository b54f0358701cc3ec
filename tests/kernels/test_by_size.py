"""Steps whose strategy is made of others, each for a range of a dynamic size."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.by_size import BySize, as_if_example
from stitch.kernels.registry import candidates
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import generated_files, source_files, write_files
from stitch.schedule.plan import Plan
from stitch.target.spec import Target
from stitch.toolchain.library import compile_library
from stitch.tuning.sizes import SizedStep
from tests.support import DEVICES, build_module, capture_module

SHAPES = ({0: Dim("batch", min=1, max=4), 1: Dim("length", min=1, max=80)},)
OTHERS = [{"batch": 4, "length": 80}]


class Projection(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(64, 64)

    def forward(self, x):
        return self.linear(x).tanh().softmax(-1)


def example(device="cpu"):
    torch.manual_seed(0)
    return Projection().to(device, torch.bfloat16).eval(), (torch.randn(2, 2, 64).to(device, torch.bfloat16),)


def last_resort_at_the_top(plan):
    """Each step has its least promising candidate for large sizes, which for a GEMM is the library."""
    return {
        source: SizedStep.of(plan, source, OTHERS).changed(
            {1: candidates(*as_if_example(plan, step, OTHERS[0]))[-1].strategy}
        )
        for source, step in plan.by_source.items()
    }


@pytest.mark.parametrize("device", DEVICES)
def test_each_range_is_right_up_to_its_limit_and_beyond(device):
    model, args = example(device)
    module = build_module(model, args, SHAPES, last_resort_at_the_top, device)
    gemm, softmax = module.plan.steps
    assert isinstance(gemm.strategy, BySize) and isinstance(softmax.strategy, BySize)
    assert [x.strategy.name for x in (gemm.variants[0], gemm.variants[-1])] == ["skinny", "cublaslt"]
    assert Plan.model_validate_json(module.plan.model_dump_json()).steps == module.plan.steps
    limits = {x.up_to for step in (gemm, softmax) for x in step.variants if x.up_to < 80}
    for shape in [*((1, limit + more) for limit in limits for more in (0, 1)), (2, 64), (3, 43), (4, 80)]:
        x = torch.randn(*shape, 64).to(args[0])
        torch.testing.assert_close(module(x), model(x), atol=1e-3, rtol=0.03)


@pytest.mark.slow
def test_nvcc_compiles_it_as_a_generated_file(tmp_path):
    plan = make_plan(capture_module(*example(), SHAPES).graph, Target())
    files = source_files(with_strategies(plan, last_resort_at_the_top(plan)))
    library = compile_library(
        write_files(files, tmp_path), None, "sm_90", "gpu", False, generated_files(files)
    )
    assert library.path.exists()

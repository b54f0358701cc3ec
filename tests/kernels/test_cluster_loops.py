import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.loops.cluster import ClusterLoops
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check
from tests.support import DEVICES, capture_module

slow = pytest.mark.slow


class ChannelsLast(nn.Sequential):
    def forward(self, x):
        return super().forward(x.movedim(-1, 1)).movedim(1, -1)


def on_reductions(width, rows, block, cluster):
    strategy = ClusterLoops(vector_width=width, rows_per_block=rows, block_size=block, cluster=cluster)
    return lambda plan: {step.source: strategy for step in plan.steps if step.loop_nest.cols != 1}


def randomised(norm):
    for parameter in norm.parameters():
        nn.init.normal_(parameter)
    return norm


@pytest.mark.parametrize("device", DEVICES)
def test_a_group_norm_and_its_activation_are_one_kernel(device):
    model = ChannelsLast(randomised(nn.GroupNorm(3, 30)), nn.SiLU())
    x = torch.randn(3, 11, 13, 30) + 20
    plan = check(model, [x], device=device, strategies=on_reductions(2, 4, 128, 4))
    assert [step.strategy.name for step in plan.steps] == ["cluster_loops"]


@slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("dtype", "width"), [(torch.float32, 4), (torch.bfloat16, 8)], ids=str)
def test_batch_statistics_update_their_running_ones_once(device, dtype, width):
    class Norm(ChannelsLast):
        def forward(self, x):
            return super().forward(x), self[0].running_mean + 0, self[0].running_var + 0

    calls = [[torch.randn(3, 9, 15, 24).to(dtype) + 1] for _ in range(2)]
    model = Norm(randomised(nn.BatchNorm2d(24)), nn.ReLU()).to(dtype)
    check(model, *calls, device=device, strategies=on_reductions(width, 2, 64, 16))


@slow
@pytest.mark.parametrize("device", DEVICES)
def test_rows_of_a_dynamic_length_with_every_kind_of_total(device):
    def totals(x, table):
        return x.softmax(1), (x > 2.5).any(1), table[x.argmax(1)], x.double().sum(1)

    calls = [[torch.randn(3, length), torch.randn(5000)] for length in (5000, 2, 777)]
    dynamic = [{1: Dim("length", min=2, max=5000)}, None]
    check(Function(totals), *calls, device=device, dynamic=dynamic, strategies=on_reductions(1, 1, 64, 2))


@pytest.mark.parametrize(
    ("shape", "arch", "kernels"),
    [
        ((2, 32, 32, 640), "sm_90", ["cluster_loops"]),
        ((2, 32, 32, 640), "sm_80", ["loops"] * 3),
        ((1, 256, 256, 256), "sm_90", ["loops", "cluster_loops", "loops"]),
        ((2, 8, 8, 640), "sm_90", ["loops"]),
    ],
    ids=["fits on chip", "no clusters", "too large", "short rows"],
)
def test_a_group_norm_is_split_only_where_no_cluster_holds_it(shape, arch, kernels):
    model = ChannelsLast(nn.GroupNorm(32, shape[-1]), nn.SiLU()).half()
    plan = make_plan(capture_module(model, [torch.empty(shape).half()]).graph, Target(arch=arch))
    assert [step.strategy.name for step in plan.steps] == kernels


@pytest.mark.parametrize("scatters", [False, True])
def test_a_long_row_is_not_moved_an_element_here_and_there(scatters):
    def normed(x, places, weight):
        y = nn.functional.group_norm(x, 1)
        return torch.zeros_like(y).scatter(1, places, y) if scatters else nn.functional.conv2d(y, weight)

    inputs = [torch.randn(4, 64, 64, 64), torch.zeros(4, 64, 64, 64).long(), torch.randn(64, 64, 3, 3)]
    plan = make_plan(capture_module(Function(normed), inputs).graph, Target())
    (statistics,) = (step for step in plan.steps if step.strategy.name == "cluster_loops")
    assert {plan.graph[name].type.numel for name in statistics.writes} == {4}

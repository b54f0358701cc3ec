import pytest
import torch
from torch.export import Dim

from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.planning.planner import make_plan
from tests.kernels.checks import Function, check
from tests.snapshots.cases import PROGRAMS
from tests.support import DEVICES, build_module, capture_module, target_for


def histograms(plan):
    return sum(step.strategy.name == "histogram" for step in plan.steps)


def scatters(x, index, whole):
    """Carries between the halves of an int64, NaN, and a scatter after a reduction."""
    nearest = x.argmin(1)
    return (
        torch.full((7,), 5, device=x.device).index_add(0, index, whole),
        x.new_zeros(7, 16).scatter_reduce(
            0, index[:, None].expand_as(x), torch.where(x > 3.5, torch.nan, x), "amax"
        ),
        x.new_ones(7).index_add(0, index, x[:, 0] + 3),
        x.new_zeros(16).index_add(0, nearest, x.amin(1)),
    )


@pytest.mark.parametrize("device", DEVICES)
def test_scatters_into_few_bins_combine_in_shared_memory(device):
    torch.manual_seed(0)

    def call(rows):
        return [torch.randn(rows, 16), torch.randint(7, (rows,)), torch.randint(-(2**34), 2**34, (rows,))]

    rows = {0: Dim("rows", min=1, max=10**6)}
    plan = check(Function(scatters), call(2000), call(1), call(9001), device=device, dynamic=[rows] * 3)
    assert histograms(plan) == 4


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_histogram_of_16_bit_counts_goes_on_past_256_and_reports_a_stray_index(device):
    model = Function(lambda x, index: x.new_zeros(3).index_add(0, index, x))
    x, index = torch.ones(1024, dtype=torch.bfloat16, device=device), torch.arange(1024, device=device) % 2
    fast = build_module(model, [x, index], device=device)
    assert histograms(fast.plan) == 1 and fast(x, index).tolist() == [512, 512, 0]
    with pytest.raises(IndexError):
        fast(x, index + 2), fast.check()


@pytest.mark.parametrize(("updates", "bins", "count"), [(10**6, 8192, 1), (10**6, 8193, 0), (4096, 4096, 0)])
def test_many_bins_or_few_updates_go_to_global_atomics(updates, bins, count):
    model = Function(lambda x, index: x.new_zeros(bins).index_add(0, index, x))
    graph = capture_module(model, [torch.zeros(updates), torch.zeros(updates).long()]).graph
    assert histograms(make_plan(graph, target_for("cpu"))) == count


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_the_euler_curve_of_a_hollow_ball(device):
    program = load_program(
        PROGRAMS / "euler_curve.py", ProgramOptions(device=device, overrides={"size": 12, "bins": 4})
    )
    line = torch.arange(12.0, device=device) - 5.5
    radius = torch.stack(torch.meshgrid(line, line, line, indexing="ij")).norm(dim=0)
    # First nothing, then a sphere, then the ball inside it, and last the whole cube.
    image = torch.where(radius > 5, 0.9, torch.where(radius > 2.5, 0.3, 0.6))
    fast = build_module(program.model, [image], device=device)
    assert histograms(fast.plan) == 8 and fast(image).tolist() == [0, 2, 1, 1]

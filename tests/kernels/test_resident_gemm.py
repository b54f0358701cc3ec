import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.gemm.sm90_resident import ResidentGemm
from stitch.kernels.registry import candidates
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, check, everywhere
from tests.kernels.test_rmsnorm_gemm import WIDTH, GatedBlock, rows_of_all_sizes
from tests.support import DEVICES, capture_module, target_for

pytestmark = pytest.mark.parametrize("device", DEVICES)


@pytest.fixture(autouse=True)
def hopper(device):
    torch.manual_seed(0)
    if not target_for(device).has("tma"):
        pytest.skip("needs a Hopper GPU")


@pytest.mark.parametrize(
    "strategy",
    [
        ResidentGemm(tile_n=48, k_tiles=2, split_k=2),
        pytest.param(ResidentGemm(tile_n=16, k_tiles=5), marks=pytest.mark.slow),
        pytest.param(ResidentGemm(tile_n=208, k_tiles=1, split_k=4), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_a_norm_and_a_gate_over_ragged_tiles(device, strategy):
    inputs = ([rows_of_all_sizes(rows, WIDTH)] for rows in (7, 1, 8, 9))
    dynamic = [{0: Dim("rows", min=1, max=16)}]
    check(GatedBlock().bfloat16(), *inputs, device=device, dynamic=dynamic, strategies=everywhere(strategy))


@pytest.mark.slow
def test_a_long_k_and_a_matrix_that_is_no_weight(device):
    model = Function(lambda x, w: (x @ (2 * w).T).tanh())
    inputs = [torch.randn(3, 1352).half(), torch.randn(21, 1352).half() / 70]

    def last_step(plan):
        return {plan.steps[-1].source: ResidentGemm(tile_n=8, k_tiles=22, in_flight=6)}

    check(model, inputs, device=device, strategies=last_step)


@pytest.mark.parametrize(
    ("layers", "rows", "kernel"), [(26, 1, "resident"), (4, 1, "skinny"), (26, 9, "skinny")]
)
def test_it_leads_in_a_long_chain_of_small_weights(device, layers, rows, kernel):
    with torch.device("meta"):
        model = nn.Sequential(
            *(nn.Linear(1024, 1024, bias=False, dtype=torch.bfloat16) for _ in range(layers))
        )
    model = model.to_empty(device=device)
    graph = capture_module(
        model, [torch.zeros(rows, 1024, dtype=torch.bfloat16, device=device)], None, device
    ).graph
    assert {step.strategy.name for step in make_plan(graph, Target()).steps} == {kernel}


@pytest.mark.parametrize(("k", "split_k"), [(1024, 1), (3072, 4)])
def test_a_long_k_is_split(device, k, split_k):
    model = nn.Linear(k, 1024, bias=False, dtype=torch.bfloat16, device=device)
    graph = capture_module(model, [model.weight.new_zeros(1, k)], None, device).graph
    plan = make_plan(graph, Target())
    strategies = (x.strategy for x in candidates(plan, plan.steps[0]))
    assert next(x for x in strategies if isinstance(x, ResidentGemm)).split_k == split_k

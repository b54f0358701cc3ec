"""The GEMM of sm_80. On a CPU these run its own header, with the GPU's fragments, and not its host twin."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.artifact.headers import CUDA_ROOT
from stitch.ir.symbolic.expr import evaluate
from stitch.kernels.gemm.sm80_gemm import Sm80Gemm
from stitch.kernels.registry import bind, candidates
from stitch.planning.planner import make_plan
from stitch.schedule.plan import PassOptions, StepVariant
from tests.kernels.checks import Function, check, everywhere
from tests.support import DEVICES, capture_module, target_for

pytestmark = [pytest.mark.parametrize("device", DEVICES), pytest.mark.usefixtures("tf32_convolutions")]
slow = pytest.mark.slow

NOT_DIRECT = PassOptions(disabled=("direct_convolutions",))


@pytest.fixture
def own_header(monkeypatch):
    """Names the header by a path that leads out of the shim's folder, which is searched first."""
    monkeypatch.setattr(Sm80Gemm, "header", f"../../{CUDA_ROOT.name}/stitch/{Sm80Gemm.header}")


def sm80(device):
    return target_for(device).model_copy(update={"arch": "sm_80"})


def tile(m, n, warps, k_bytes, stages, split_k=1):
    return Sm80Gemm(tile_m=m, tile_n=n, warps=warps, k_bytes=k_bytes, stages=stages, split_k=split_k)


@pytest.mark.usefixtures("own_header")
@pytest.mark.parametrize(
    "strategy",
    [
        tile(32, 64, (2, 2), 64, 3, split_k=3),
        pytest.param(tile(128, 256, (2, 4), 128, 2), marks=slow),
        pytest.param(tile(16, 64, (1, 4), 64, 6), marks=slow),
        pytest.param(tile(128, 48, (4, 1), 128, 4, split_k=8), marks=slow),
    ],
    ids=str,
)
def test_a_gated_gemm_with_ragged_tiles(device, strategy):
    def gated(x, gate, up):
        return F.silu(F.linear(x, gate)) * F.linear(x, up)

    model = Function(gated, gate=torch.randn(56, 200) / 14, up=torch.randn(56, 200) / 14).bfloat16()
    calls = [[torch.randn(rows, 200).bfloat16()] for rows in (70, 1, 300)]
    dynamic = [{0: Dim("rows", min=1, max=512)}]
    plan = check(
        model, *calls, device=device, dynamic=dynamic, target=sm80(device), strategies=everywhere(strategy)
    )
    assert len(plan.steps) == 1


LAYERS = [
    (lambda: nn.Conv2d(72, 60, (3, 2), (2, 1), (1, 2), (1, 3), groups=3), (2, 72, 13, 11)),
    pytest.param(lambda: nn.Conv2d(40, 72, 3, 1, 1), (3, 40, 9, 11), marks=slow),
    pytest.param(lambda: nn.Conv2d(3, 20, 7, 2, 3), (2, 3, 21, 18), marks=slow),
    pytest.param(lambda: nn.Conv2d(70, 34, 3, groups=2), (2, 70, 8, 7), marks=slow),
    pytest.param(lambda: nn.Conv2d(64, 48, 1, 2, groups=2), (2, 64, 9, 8), marks=slow),
    pytest.param(lambda: nn.Conv1d(64, 33, 5, 11, 4, 2), (5, 64, 101), marks=slow),
    pytest.param(lambda: nn.Conv3d(32, 8, (1, 3, 2), (1, 2, 3), (2, 1, 0)), (2, 32, 5, 9, 11), marks=slow),
    pytest.param(lambda: nn.ConvTranspose2d(64, 12, (3, 4), 2, 1, (1, 0), 2), (2, 64, 7, 9), marks=slow),
    pytest.param(
        lambda: nn.Sequential(nn.ZeroPad2d((0, 1, 2, 0)), nn.Conv2d(32, 16, 3, 2)), (2, 32, 8, 8), marks=slow
    ),
]


@pytest.mark.usefixtures("own_header")
@pytest.mark.parametrize(("layer", "shape"), LAYERS)
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=slow)])
def test_a_convolution_stores_no_patches(device, layer, shape, dtype):
    model, call = nn.Sequential(layer(), nn.ReLU()).to(dtype), [torch.randn(shape).to(dtype)]

    def this_kernel(plan):
        """`grouped` leads for some of these."""
        step = plan.steps[1]
        return {
            step.source: next(x.strategy for x in candidates(plan, step) if x.strategy.name == "sm80_gemm")
        }

    plan = check(
        model,
        call,
        device=device,
        tolerance=3e-3,
        target=sm80(device),
        choices=NOT_DIRECT,
        strategies=this_kernel,
    )
    copy, convolution = plan.steps[:2]
    assert convolution.strategy.name == "sm80_gemm"
    # Three channels are stored with the taps of a line.
    assert copy.bytes <= (2.2 if shape[1] > 3 else 6) * call[0].nbytes


@pytest.mark.parametrize(
    "layer",
    [
        lambda: nn.Conv2d(64, 72, 3, padding=1, groups=2),
        pytest.param(lambda: nn.Conv2d(64, 8, 3, padding=70, dilation=70), marks=slow),
    ],
)
def test_it_also_runs_what_tma_cannot_gather(device, layer):
    calls = [[torch.randn(batch, 64, 9, 7).half()] for batch in (2, 1, 9)]
    dynamic = [{0: Dim("batch", min=1, max=64)}]
    plan = check(nn.Sequential(layer(), nn.ReLU()).half(), *calls, device=device, dynamic=dynamic)
    assert [step.strategy.name for step in plan.steps] == ["loops", "sm80_gemm"]


@pytest.mark.usefixtures("own_header")
@pytest.mark.parametrize(
    "strategy",
    [tile(64, 32, (2, 2), 64, 3), pytest.param(tile(128, 64, (2, 2), 128, 2, split_k=2), marks=slow)],
    ids=str,
)
def test_full_float32_is_not_rounded(device, strategy, monkeypatch):
    monkeypatch.setattr(torch.backends.cudnn, "allow_tf32", False)
    model, call = nn.Conv2d(36, 80, 3, groups=2), [torch.randn(2, 36, 9, 11)]
    check(model, call, device=device, tolerance=2e-6, target=sm80(device), strategies=everywhere(strategy))


def test_the_workspace_holds_the_variants_that_a_stored_plan_keeps(device):
    model, dynamic = nn.Linear(1024, 64).half(), ({0: Dim("rows", min=1, max=4096)},)
    plan = make_plan(capture_module(model, [torch.randn(200, 1024).half()], dynamic).graph, sm80(device))
    strategy, split = tile(64, 64, (2, 2), 128, 3), tile(64, 64, (2, 2), 128, 3, split_k=4)
    variants = (StepVariant(up_to=400, strategy=strategy), StepVariant(up_to=4096, strategy=split))
    step = plan.steps[0].model_copy(update={"strategy": strategy, "variants": variants})
    kernel, problem = bind(plan, step, strategy)
    (rows,) = plan.graph.example_sizes
    assert evaluate(kernel.workspace(problem), {rows: 4096}) == 4 * 4096 * 64 * 4

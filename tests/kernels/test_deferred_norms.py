import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir import ops
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm90_cluster_split_k import ClusterSplitKGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.gemm.sm90_split_k import SplitKGemm
from stitch.planning.planner import make_plan, replans
from stitch.reference import interpreter
from stitch.schedule.plan import PassOptions
from stitch.target.spec import Target
from tests.kernels.checks import Function, assert_close, check, everywhere
from tests.support import DEVICES, build_module, capture_module, target_for

WIDTH, ROWS = 320, 40


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


@pytest.fixture(params=DEVICES)
def device(request):
    if not target_for(request.param).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    return request.param


class Blocks(nn.Module):
    """Three linear layers with a residual each, and a norm after the first two sums."""

    def __init__(self, norm=nn.LayerNorm, is_post_norm=True):
        super().__init__()
        self.is_post_norm = is_post_norm
        self.layers = nn.ModuleList(nn.Linear(WIDTH, WIDTH) for _ in range(3))
        self.norms = nn.ModuleList(norm(WIDTH, eps=1e-5) for _ in range(2))
        for parameter in self.norms.parameters():
            nn.init.normal_(parameter)

    def forward(self, x):
        x = x + self.layers[0](x)
        for norm, layer in zip(self.norms, self.layers[1:], strict=True):
            normed = norm(x)
            x = (normed if self.is_post_norm else x) + layer(normed)
        return x


def rows_of_all_sizes(*shape):
    return (torch.randn(*shape) * 10 ** torch.empty(*shape[:-1], 1).uniform_(-1, 0)).bfloat16()


def around(norm, after=lambda y, w: y @ w.T, dtype=torch.bfloat16):
    """`norm(x, gains, shifts)` between two GEMMs."""
    weights = {"v": torch.randn(WIDTH, WIDTH) / 18, "w": torch.randn(72, WIDTH) / 18}
    weights |= {"g": torch.randn(WIDTH), "b": torch.randn(WIDTH)}
    return Function(lambda x, v, w, g, b: after(norm(x + x @ v.T, g, b), w), **weights).to(dtype)


def layer_norm(x, g, b):
    return F.layer_norm(x, (WIDTH,), g, b)


def plan_of(model, *inputs):
    return make_plan(capture_module(model, inputs).graph, Target())


@pytest.mark.parametrize(
    "strategy",
    [
        ClusterSplitKGemm(tile_m=64, tile_n=192, stages=4),
        *(
            pytest.param(strategy, marks=pytest.mark.slow)
            for strategy in [
                ClusterSplitKGemm(tile_m=128, tile_n=64, stages=4, split_k=4),
                ClusterSplitKGemm(tile_m=64, tile_n=128, stages=4, multicast="b"),
                PersistentGemm(tile_m=128, tile_n=256, stages=3, epilogue_subtiles=2),
                PersistentGemm(tile_m=128, tile_n=128, stages=4, epilogue_warps=11),
                SplitKGemm(tile_m=64, tile_n=128, stages=4, split_k=2),
                PersistentGemm(tile_m=128, tile_n=192, stages=4, epilogue_warps=7),
                CublasLtGemm(),
            ]
        ),
    ],
    ids=str,
)
def test_post_norms_leave_only_the_gemms_for_any_number_of_rows(device, strategy):
    plan = check(
        Blocks().bfloat16(),
        *([rows_of_all_sizes(2, tokens, WIDTH)] for tokens in (75, 1, 9, 170)),
        device=device,
        dynamic=[{1: Dim("tokens", min=1, max=512)}],
        strategies=everywhere(strategy),
    )
    assert [type(plan.heavy_op(step).op) for step in plan.steps] == [
        ops.Matmul,
        ops.ScaledMatmul,
        ops.ScaledMatmul,
    ]


@pytest.mark.slow
@pytest.mark.parametrize("norm", [nn.LayerNorm, nn.RMSNorm])
def test_pre_norms_leave_only_the_gemms(device, norm):
    plan = check(Blocks(norm, is_post_norm=False).bfloat16(), [rows_of_all_sizes(ROWS, WIDTH)], device=device)
    assert len(plan.steps) == 3


@pytest.mark.slow
@pytest.mark.parametrize("rows", [1, 12])
def test_a_few_rows(device, rows):
    plan = check(Blocks().half(), [rows_of_all_sizes(rows, WIDTH).half()], device=device)
    assert len(plan.steps) == 3


@pytest.mark.slow
def test_a_result_that_is_stored_down_its_columns(device):
    model = around(layer_norm, lambda y, w: (y @ w.T).T.contiguous())
    assert len(check(model, [rows_of_all_sizes(150, WIDTH)], device=device).steps) == 2


@pytest.mark.slow
def test_each_part_of_a_deferred_norm_can_be_a_step_of_its_own(device):
    choices = PassOptions(fuse_epilogues=False)
    plan = check(Blocks().bfloat16(), [rows_of_all_sizes(ROWS, WIDTH)], device=device, choices=choices)
    assert "defer_norms" in plan.passes and len(plan.steps) > 3


@pytest.mark.parametrize("dtype", [torch.float16, pytest.param(torch.bfloat16, marks=pytest.mark.slow)])
def test_rows_and_gains_of_any_size_err_as_in_eager(device, dtype):
    model, x = around(layer_norm, dtype=dtype).to(device), torch.randn(7, 10, WIDTH, device=device)
    with torch.no_grad():
        # The rows then reach the norm as they are, and their rounding hides no error.
        model.weights["v"].zero_()
        # Times a weight, these are below float16's range.
        model.weights["g"] *= 2e-4
        model.weights["b"] *= 2e-4
        model.weights["w"][:, ::2] *= 40
        model.weights["w"][0] = 0
    x[1] += 30
    x[2, :, 7] = 3000
    x[3] = torch.randn(10, 1, device=device) * 100
    x[4] *= 2e-4
    # Their products overflow float16.
    x[5] = x[5].sign() * 60000
    x[6] = 0
    x = x.to(dtype)
    fast = build_module(model, [x], device=device)
    with torch.no_grad():
        found, eager, exact = fast(x), model(x), model.double()(x.double())
    assert len(fast.plan.steps) == 2
    errors, bounds = ((y - exact).flatten(1).norm(dim=1) for y in (found, eager))
    assert (errors < 3 * bounds).all(), errors / bounds


def by_hand(x, g, b):
    deviations = x - x.mean(-1, keepdim=True)
    return g * (deviations / (deviations.pow(2).mean(-1, keepdim=True) + 0.01).sqrt()) + b


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, g, b: F.layer_norm(x, (WIDTH,)),
        lambda x, g, b: F.layer_norm(x, (WIDTH,), g, b) + 1,
        by_hand,
        lambda x, g, b: (x - x.mean(-1, keepdim=True)) * (x.var(-1, keepdim=True) + 0.01).rsqrt() * g,
        lambda x, g, b: (
            (1 + g) * (x.float() * (x.float().pow(2).mean(-1, keepdim=True) + 0.01).rsqrt()).to(x)
        ),
        lambda x, g, b: F.rms_norm(x, (WIDTH,), g) + b,
    ],
    ids=["no gain", "two shifts", "by hand", "unbiased", "rounded first", "shifted RMS"],
)
def test_ways_to_write_the_norm(norm):
    model, x = around(norm), rows_of_all_sizes(2, ROWS, WIDTH)
    captured = capture_module(model, [x])
    plan = make_plan(captured.graph, Target())
    assert len(plan.steps) == 2
    sources = {
        node.name: x if isinstance(node.op, ops.Input) else captured.weights[node.op.key]
        for node in plan.graph.nodes
        if isinstance(node.op, ops.Source)
    }
    (found,) = interpreter.run(plan.graph, sources, {}, exact=True).values()
    assert_close(found, model.double()(x.double()).detach(), 1e-2)


@pytest.mark.parametrize(
    "model",
    [
        around(layer_norm, lambda y, w: (y @ w.T, y)),
        around(layer_norm, lambda y, w: (y @ w.T, y.amax(0))),
        around(layer_norm, lambda y, w: (y @ w.T) @ w),
        around(layer_norm, lambda y, w: y.flip(0) @ w.T),
        around(lambda x, g, b: F.layer_norm(x, (ROWS, WIDTH))),
        around(lambda x, g, b: layer_norm(x.cumsum(0), g, b)),
        around(lambda x, g, b: layer_norm(x, g, b) * x[:, :1]),
        around(lambda x, g, b: (x - x.mean(0)) * (x.var(-1, keepdim=True) + 1).rsqrt()),
        around(lambda x, g, b: x * (x.abs().sum(-1, keepdim=True) + 1).rsqrt()),
        around(layer_norm, dtype=torch.float32),
    ],
    ids=[
        "returned",
        "read again",
        "tied weight",
        "rows reordered",
        "over all rows",
        "no epilogue before",
        "a factor from data",
        "another mean",
        "another sum",
        "float32",
    ],
)
def test_other_norms_stay(model):
    x = torch.randn(ROWS, WIDTH, dtype=model.weights["v"].dtype)
    assert "defer_norms" not in plan_of(model, x).passes


def test_a_norm_stays_where_the_next_epilogue_would_take_longer():
    model = around(layer_norm)
    assert "defer_norms" not in plan_of(model, torch.empty(80_000, WIDTH, dtype=torch.bfloat16)).passes


@pytest.mark.parametrize(("rows", "is_deferred"), [(128, False), (2048, True)])
def test_a_wide_norm_is_deferred_only_with_many_rows(rows, is_deferred):
    model = nn.Sequential(nn.Linear(64, 2048), nn.RMSNorm(2048), nn.Linear(2048, 64)).bfloat16()
    assert ("defer_norms" in plan_of(model, torch.empty(rows, 64).bfloat16()).passes) == is_deferred


def test_a_replan_does_without():
    plan = plan_of(around(layer_norm), rows_of_all_sizes(ROWS, WIDTH))
    assert [choices for choices, _ in replans(plan)] == [PassOptions(disabled=["defer_norms"])]

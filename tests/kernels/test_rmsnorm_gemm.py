import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir import ops
from stitch.ir.access import is_normed
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.gemm.sm90_split_k import SplitKGemm
from stitch.planning.planner import make_plan, replans
from stitch.reference import interpreter
from stitch.target.spec import Target
from tests.kernels.checks import Function, assert_close, check, everywhere
from tests.support import DEVICES, capture_module, target_for

WIDTH = 200


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def scale_of(x, dim=-1):
    return torch.rsqrt(x.float().pow(2).mean(dim, keepdim=True) + 0.01)


def rows_of_all_sizes(*shape):
    """Each row has a scale of its own, and the smallest are where the epsilon counts."""
    return (torch.randn(*shape) * 10 ** torch.empty(*shape[:-1], 1).uniform_(-2, 2)).bfloat16()


def projected(norm, dtype=torch.bfloat16):
    weights = {"g": torch.randn(WIDTH), "w": torch.randn(72, WIDTH) / 14}
    return Function(lambda x, g, w: norm(x, g).to(w.dtype) @ w.T, **weights).to(dtype)


class GatedBlock(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.RMSNorm(WIDTH, eps=0.01)
        self.gate, self.up = nn.Linear(WIDTH, 328), nn.Linear(WIDTH, 328)
        nn.init.normal_(self.norm.weight)

    def forward(self, x):
        h = self.norm(x)
        return F.silu(self.gate(h)) * self.up(h)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "strategy",
    [
        SkinnyGemm(tile_m=8, tile_n=64, k_tiles_per_stage=2, stages=4, split_k=2, late_pdl=True),
        CublasLtGemm(),
        *(
            pytest.param(strategy, marks=pytest.mark.slow)
            for strategy in [
                SkinnyGemm(tile_m=16, tile_n=48, k_tiles_per_stage=2, stages=2),
                SkinnyGemm(tile_m=16, tile_n=32, k_tiles_per_stage=4, stages=2, split_k=4),
                SkinnyGemm(tile_m=16, tile_n=224, stages=2),
                SplitKGemm(tile_m=64, tile_n=128, stages=4, split_k=2),
            ]
        ),
    ],
    ids=str,
)
def test_a_norm_and_its_projections_are_one_step_for_any_number_of_rows(device, strategy):
    if not target_for(device).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    plan = check(
        GatedBlock().bfloat16(),
        *([rows_of_all_sizes(rows, WIDTH)] for rows in (7, 1, 16, 17, 150)),
        device=device,
        dynamic=[{0: Dim("rows", min=1, max=512)}],
        strategies=everywhere(strategy),
    )
    (step,) = plan.steps
    assert plan.heavy_op(step).op == ops.RmsNormMatmul(0.01)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("view", "shape"),
    [(lambda x: x[:, 3:-1], (5, WIDTH + 4)), pytest.param(torch.t, (WIDTH, 5), marks=pytest.mark.slow)],
    ids=["offset", "columns"],
)
def test_rows_that_tma_cannot_read(device, view, shape):
    if not target_for(device).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    model = projected(lambda x, g: F.rms_norm(view(x), (WIDTH,), g, 0.01))
    (step,) = check(model, [rows_of_all_sizes(*shape)], device=device).steps
    assert isinstance(step.strategy, CublasLtGemm)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, g: F.rms_norm(x, (WIDTH,), None, 0.01),
        lambda x, g: g * (x.float() * scale_of(x)).to(x.dtype),
        lambda x, g: scale_of(x) * x.float() * (1 + g.float()) * 0.5,
        lambda x, g: x / (0.01 + (x * x).mean(-1, keepdim=True)).sqrt() * g,
        lambda x, g: F.rms_norm(x * g, (WIDTH,), g.flip(0), 0.01).flip(1),
    ],
    ids=["no gain", "rounded first", "two gains", "divided", "rows reordered"],
)
def test_ways_to_write_the_norm(norm):
    model, x = projected(norm), rows_of_all_sizes(2, 3, WIDTH)
    captured = capture_module(model, [x])
    graph = make_plan(captured.graph, Target()).graph
    assert any(map(is_normed, graph.nodes))
    sources = {
        node.name: x if isinstance(node.op, ops.Input) else captured.weights[node.op.key]
        for node in graph.nodes
        if isinstance(node.op, ops.Source)
    }
    (found,) = interpreter.run(graph, sources, {}, exact=True).values()
    assert_close(found, model.double()(x.double()).detach(), 1e-5)


@pytest.mark.parametrize(
    "norm",
    [
        lambda x, g: F.layer_norm(x, (WIDTH,), g),
        lambda x, g: x * scale_of(x) + g,
        lambda x, g: x * scale_of(x, 0),
        lambda x, g: x * scale_of(x).flip(0),
        lambda x, g: x * scale_of(x + 1),
        lambda x, g: x * scale_of(x[:, :64]),
        lambda x, g: x * scale_of(x) * g[:4, None],
        lambda x, g: x * scale_of(x) * x,
        lambda x, g: x * torch.rsqrt(x.float().pow(2).sum(-1, keepdim=True) / 7 + 0.01),
        lambda x, g: x * torch.rsqrt((x * x.flip(1)).mean(-1, keepdim=True) + 0.01),
        lambda x, g: F.rms_norm(x.view(4, 5, 40), (40,)).view(4, WIDTH),
        lambda x, g: F.rms_norm(x, (4, WIDTH)),
        lambda x, g: (x * scale_of(x)).int(),
        lambda x, g: x / scale_of(x),
        lambda x, g: x * (scale := scale_of(x)) * scale,
    ],
    ids=[
        *("layer norm", "a bias", "over columns", "another row's", "another value's", "part of the row"),
        *("a gain by row", "a gain from the input", "not a mean", "not a square", "by head", "of all rows"),
        *("truncated", "divided by the scale", "scaled twice"),
    ],
)
def test_lookalikes_are_left_alone(norm):
    assert not fuses(projected(norm), rows_of_all_sizes(4, WIDTH))


def fuses(model, x):
    return any(map(is_normed, make_plan(capture_module(model, [x]).graph, Target()).graph.nodes))


def test_a_norm_stays_where_fusing_would_cost_digits_memory_or_time():
    def norm(x, g):
        return F.rms_norm(x, (WIDTH,), g)

    x, weights = rows_of_all_sizes(4, WIDTH), projected(norm).weights
    assert fuses(projected(norm), x)
    assert not fuses(projected(norm, torch.float16), x.half())
    assert not fuses(projected(norm), rows_of_all_sizes(17, WIDTH))
    assert not fuses(Function(lambda x, g, w: (norm(x, g) @ w.T, x + w[0]), **weights), x)
    assert not fuses(Function(lambda x, g, w: ((h := norm(x, g)) @ w.T, h), **weights), x)


def test_a_replan_takes_the_norm_out_again():
    graph = capture_module(GatedBlock().bfloat16(), [rows_of_all_sizes(4, WIDTH)]).graph
    first = make_plan(graph, Target())
    apart = make_plan(graph, Target(), replans(first)[-1][0])
    assert (len(first.steps), len(apart.steps)) == (1, 2)
    assert apart.choices.disabled == ("rmsnorm_gemm",)
    assert apart.choices not in [choices for choices, _ in replans(apart)]

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir import ops
from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.kernels.attention.sm80_flash import Sm80FlashAttention
from stitch.kernels.attention.sm90_flash import Sm90FlashAttention
from stitch.planning.planner import make_plan, replans
from stitch.target.spec import Target
from tests.kernels.checks import check, everywhere
from tests.support import capture_module, target_for

ON_GPU = [Sm90FlashAttention(), Sm80FlashAttention()]


class Mlp(nn.Module):
    def __init__(self, width=40, hidden=168, out=40, bias=True, returns_hidden=False):
        super().__init__()
        self.up, self.down = nn.Linear(width, hidden, bias=bias), nn.Linear(hidden, out, bias=bias)
        self.returns_hidden = returns_hidden

    def forward(self, x):
        hidden = nn.functional.gelu(self.up(x))
        return (self.down(hidden), hidden) if self.returns_hidden else self.down(hidden)


def heavy_ops(plan):
    return [heavy_op.op.kind for step in plan.steps if (heavy_op := plan.heavy_op(step))]


@pytest.mark.parametrize(
    ("dtype", "bias"),
    [(torch.bfloat16, True), pytest.param(torch.float32, False, marks=pytest.mark.slow)],
    ids=str,
)
@pytest.mark.parametrize(
    ("device", "strategy"),
    [("cpu", Sm80FlashAttention()), *(pytest.param("cuda", x, marks=pytest.mark.gpu) for x in ON_GPU)],
    ids=str,
)
def test_a_narrow_mlp_keeps_its_hidden_layer_on_chip(device, strategy, dtype, bias):
    if strategy != Sm80FlashAttention() and not target_for(device).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    calls = [[torch.randn(2, rows, 40).to(dtype)] for rows in (7000, 1, 67)]
    with using_precision(Precision(tf32_matmul=True)):
        plan = check(
            Mlp(bias=bias).to(dtype),
            *calls,
            device=device,
            dynamic=[{1: Dim("rows", min=1, max=8192)}],
            strategies=everywhere(strategy),
            tolerance=3e-3 if dtype == torch.float32 else None,
        )
    (fused,) = [heavy_op for step in plan.steps if (heavy_op := plan.heavy_op(step))]
    assert isinstance(fused.op, ops.BackToBackGemm) and len(fused.inputs) == 3 + bias


@pytest.mark.parametrize(
    "change", [{"returns_hidden": True}, {"out": 48}, {"width": 512, "hidden": 2048, "out": 512}], ids=str
)
def test_other_mlps_stay_two_matmuls(change):
    x = torch.zeros(16384, change.get("width", 40), dtype=torch.bfloat16)
    plan = make_plan(capture_module(Mlp(**change).bfloat16(), [x]).graph, Target())
    assert heavy_ops(plan) == ["matmul", "matmul"]


def test_a_replan_parts_the_chain():
    graph = capture_module(Mlp().bfloat16(), [torch.zeros(16384, 40, dtype=torch.bfloat16)]).graph
    ((choices, _),) = replans(make_plan(graph, Target()))
    assert heavy_ops(make_plan(graph, Target(), choices)) == ["matmul", "matmul"]


@pytest.mark.parametrize(
    ("rows", "width", "is_chain"),
    [(8192, 128, False), (12544, 128, True), (18000, 128, False), (12544, 256, False), (65536, 256, True)],
)
def test_a_chain_must_fill_its_waves(rows, width, is_chain):
    model, x = Mlp(width, 4 * width, width).bfloat16(), torch.empty(rows, width, dtype=torch.bfloat16)
    assert ("b2b_gemm" in make_plan(capture_module(model, [x]).graph, Target()).passes) == is_chain

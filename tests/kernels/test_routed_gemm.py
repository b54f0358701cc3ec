import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.frontend.quantized.experts import ExpertProjection
from stitch.ir import ops
from stitch.kernels.gemm.sm80_routed_packed import RoutedPackedGemm
from stitch.kernels.gemm.sm90_routed import RoutedGemm
from stitch.kernels.gemm.sm90_routed_gemv import RoutedGemv
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import Function, assert_close, check, everywhere
from tests.support import DEVICES, build_module, capture_module

GROUPS, TOP = 24, 3


class Experts(nn.Module):
    """Gated experts with a bias, as transformers' batched form has them."""

    def __init__(self, width=200, hidden=112):
        super().__init__()
        self.gate_up = nn.Parameter(torch.randn(GROUPS, 2 * hidden, width) / width**0.5)
        self.down = nn.Parameter(torch.randn(GROUPS, hidden, 272) / hidden**0.5)
        self.bias = nn.Parameter(torch.randn(GROUPS, 272))

    def forward(self, x, chosen, shares):
        rows, groups = x.repeat_interleave(TOP, 0), chosen.flatten()
        gate, up = torch.bmm(self.gate_up[groups], rows[:, :, None])[:, :, 0].chunk(2, -1)
        y = torch.bmm((F.silu(gate) * up)[:, None], self.down[groups])[:, 0] + self.bias[groups]
        return (y.unflatten(0, (-1, TOP)) * shares[:, :, None]).sum(1)


def call(tokens, among=GROUPS, dtype=torch.bfloat16):
    chosen = GROUPS - 1 - torch.randint(among, (tokens, TOP))
    return [torch.randn(tokens, 200).to(dtype), chosen, torch.rand(tokens, TOP).to(dtype)]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    "strategy",
    [
        RoutedGemm(tile_m=64, tile_n=96, stages=4),
        pytest.param(
            RoutedGemm(tile_m=128, tile_n=256, stages=4, epilogue_subtiles=2), marks=pytest.mark.slow
        ),
        pytest.param(RoutedGemm(tile_m=128, tile_n=128, stages=3, epilogue_warps=11), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_one_build_serves_every_routing(device, strategy):
    torch.manual_seed(0)
    tokens = Dim("tokens", max=4096)
    calls = [call(5), call(1), call(70, among=1), call(100, among=2), *[call(3000)] * (device == "cuda")]
    plan = check(
        Experts().bfloat16(),
        *calls,
        device=device,
        dynamic=[{0: tokens}] * 3,
        strategies=everywhere(strategy),
    )
    routed = [node.op for step in plan.steps if (node := plan.heavy_op(step))]
    assert routed == [ops.RoutedMatmul(repeat=TOP, interleaves=True), ops.RoutedMatmul()]
    assert [step.epilogue.column_ratio for step in plan.steps if plan.heavy_op(step)] == [2, 1]


@pytest.mark.parametrize("device", DEVICES)
def test_few_rows_each_take_their_own_expert_and_more_are_sorted(device):
    torch.manual_seed(0)
    calls = [call(1), call(1, among=1), call(1), call(40)]
    plan = check(Experts().bfloat16(), *calls, device=device, dynamic=[{0: Dim("tokens", max=64)}] * 3)
    steps = [step for step in plan.steps if plan.heavy_op(step)]
    assert [step.strategy for step in steps] == [RoutedGemv(tile_n=32), RoutedGemv(tile_n=16, early=True)]
    assert [x.strategy.name for x in steps[0].variants] == ["routed_gemv", "routed", "routed"]


def test_a_routers_softmax_does_not_hold_up_the_first_product():
    class Routed(Experts):
        def forward(self, x, scores):
            shares, chosen = scores.topk(TOP)
            return super().forward(x, chosen, shares.softmax(1))

    captured = capture_module(Routed().bfloat16(), [call(5)[0], torch.randn(5, GROUPS).bfloat16()])
    steps = make_plan(captured.graph, Target()).steps
    assert [step.strategy.name for step in steps[:3]] == ["short_sort", "routed", "loops"]


@pytest.mark.gpu
def test_weights_that_were_loaded_for_stale_groups_are_loaded_again():
    class Routed(Experts):
        def forward(self, x, scores, shares):
            return super().forward(x, scores.topk(TOP).indices, shares)

    calls = [[x, torch.randperm(GROUPS)[None].bfloat16(), shares] for x, _, shares in map(call, [1] * 20)]
    check(
        Routed().bfloat16(), *calls, device="cuda", strategies=everywhere(RoutedGemv(tile_n=16, early=True))
    )


@pytest.mark.parametrize("device", DEVICES)
def test_an_expert_out_of_range_is_reported(device):
    model = Function(lambda x, groups, w: torch.bmm(x[:, None], w[groups]), w=torch.randn(4, 16, 16)).half()
    x, groups = torch.randn(6, 16, device=device).half(), torch.arange(6, device=device)
    fast = build_module(model.to(device), [x, groups % 4], device=device)
    with pytest.raises(IndexError):
        fast(x, groups)
        fast.check()


def projection(coding, outputs, inputs, dtype):
    codes = torch.randint(256, (GROUPS, outputs, inputs // 2), dtype=torch.uint8)
    if coding in ("int8", "e4m3"):
        codes = (40 * torch.randn(GROUPS, outputs, inputs)).clamp(-127, 127)
        codes = codes.to(torch.int8 if coding == "int8" else torch.float8_e4m3fn)
    group = {"int4": 128, "e2m1": 32, "int8": 0, "e4m3": 128}[coding]
    shape = (GROUPS, outputs, -(-inputs // (group or inputs)))
    scales = (torch.rand(shape) + 0.5) / (inputs**0.5 * (5 if codes.dtype == torch.uint8 else 40))
    parts = {"codes": codes, "scales": scales.to(torch.float32 if coding == "e4m3" else dtype)}
    parts |= {"zeros": torch.randint(-3, 3, shape, dtype=torch.int8)} if coding == "int4" else {}
    return ExpertProjection(parts, coding if codes.dtype == torch.uint8 else "bytes", group)


class QuantizedExperts(nn.Module):
    def __init__(self, coding, dtype):
        super().__init__()
        self.gate_up, self.down = projection(coding, 320, 200, dtype), projection(coding, 272, 160, dtype)

    def forward(self, x, chosen, shares):
        gate, up = self.gate_up(x, chosen.flatten(), TOP).chunk(2, -1)
        y = self.down(F.silu(gate) * up, chosen.flatten())
        return (y.unflatten(0, (-1, TOP)) * shares[:, :, None]).sum(1)


def packed(*sizes, wgmma=False):
    names = ("tile_m", "tile_n", "warps_n", "warps_k", "stages")
    return RoutedPackedGemm(**dict(zip(names, sizes, strict=True)), wgmma=wgmma)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("coding", "dtype", "strategy"),
    [
        ("e2m1", torch.bfloat16, packed(16, 96, 3, 1, 3)),
        pytest.param("e2m1", torch.float16, packed(8, 32, 2, 4, 2), marks=pytest.mark.slow),
        pytest.param("int4", torch.bfloat16, packed(8, 64, 4, 2, 4), marks=pytest.mark.slow),
        pytest.param("int8", torch.float16, packed(64, 128, 4, 1, 2), marks=pytest.mark.slow),
        pytest.param("e4m3", torch.bfloat16, packed(32, 128, 8, 1, 3), marks=pytest.mark.slow),
        pytest.param("e2m1", torch.float16, packed(96, 256, 8, 1, 2, wgmma=True), marks=pytest.mark.slow),
        pytest.param("int8", torch.bfloat16, packed(32, 128, 8, 1, 3, wgmma=True), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_quantised_experts_serve_every_routing(device, coding, dtype, strategy):
    torch.manual_seed(0)
    model, tokens = QuantizedExperts(coding, dtype).to(device), Dim("tokens", max=4096)
    sizes = [(5, GROUPS), (1, GROUPS), (30, 1), *[(3000, GROUPS)] * (device == "cuda")]
    calls = [[x.to(device) for x in call(*size, dtype)] for size in sizes]
    fast = build_module(model, calls[0], ({0: tokens},) * 3, everywhere(strategy), device)
    for args in calls:
        assert_close(fast(*args), model(*args))
    steps = [step for step in fast.plan.steps if fast.plan.heavy_op(step)]
    assert [fast.plan.heavy_op(step).op.weights.codes for step in steps] == [coding] * 2
    assert [step.epilogue.column_ratio for step in steps] == [2, 1]


@pytest.mark.parametrize("device", DEVICES)
def test_a_routers_order_is_read_where_it_lies(device):
    class Routed(Experts):
        def forward(self, x, scores, shares):
            return super().forward(x, scores.topk(TOP).indices.clamp(0, GROUPS - 1), shares)

    def scored(tokens):
        x, _, shares = call(tokens)
        return [x, torch.rand(tokens, GROUPS).argsort().bfloat16(), shares]

    dynamic = [{0: Dim("tokens", max=64)}] * 3
    plan = check(Routed().bfloat16(), scored(1), scored(2), scored(30), device=device, dynamic=dynamic)
    orders = [step.writes[0] for step in plan.steps if "argsort" in step.reason]
    assert [step.reads.count(*orders) for step in plan.steps if "expert" in step.reason] == [1, 1]

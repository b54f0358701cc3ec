"""Full float32 on the tensor cores: float32's error and range, whatever the values."""

import math
import subprocess

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.kernels.attention.sm80_flash import Sm80FlashAttention
from stitch.kernels.attention.sm90_flash import Sm90FlashAttention
from stitch.kernels.gemm.sm90_cluster_split_k import ClusterSplitKGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.gemm.sm90_split_k import SplitKGemm
from stitch.kernels.registry import candidates, step_source
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from stitch.toolchain.recipes import toolchain_for
from tests.kernels.checks import Function, check, everywhere
from tests.kernels.shim import without_twin
from tests.support import DEVICES, build_module, capture_module, target_for

PERSISTENT = PersistentGemm(tile_m=128, tile_n=96, stages=4, multicast="b")
STRATEGIES = [
    PERSISTENT,
    pytest.param(ClusterSplitKGemm(tile_m=64, tile_n=128, stages=4, split_k=2), marks=pytest.mark.slow),
    pytest.param(SplitKGemm(tile_m=128, tile_n=64, stages=4, split_k=2), marks=pytest.mark.slow),
]
LARGEST, SMALLEST = torch.finfo(torch.float32).max, 2.0**-149


@pytest.fixture(autouse=True)
def full_float32():
    torch.manual_seed(0)
    with using_precision(Precision(tf32_matmul=False, tf32_convolution=False)):
        yield


@pytest.fixture(params=DEVICES)
def device(request):
    if not target_for(request.param).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    return request.param


def with_values(tensor, *values):
    """A copy with each of `values` at a few random places."""
    changed = tensor.clone()
    for value in values:
        changed.view(-1)[torch.randint(changed.numel(), (3,))] = value
    return changed


def hard_operands(a, b):
    """Pairs of operands like `a` and `b`, whose last dimensions are summed over."""
    spread = torch.logspace(-30, 30, a.shape[-1])
    return {
        "normal": (a, b),
        "positive": (a.abs(), b.abs()),
        "shifted": (a + 1000, b),
        "tiny by huge": (a * 1e-36, b * 1e36),
        "huge by tiny": (a * 1e37, b * 1e-37),
        "tiny": (a * 1e-37, b),
        "subnormal a": (a * 1e-43, b * 1e20),
        "subnormal b": (a * 1e20, b * 1e-43),
        "subnormal result": (a * 1e-21, b * 1e-21),
        "large result": (a * 1e17, b * 1e17),
        "opposite ways along K": (a * spread, b / spread),
        "opposite ways, none huge": (a * spread.sqrt(), b / spread.sqrt()),
        "largest": (with_values(a, LARGEST, -LARGEST), b * 1e-3),
        "infinite a": (with_values(a, math.inf, -math.inf, math.nan), with_values(b.round(), 0)),
        "infinite b": (a.round(), with_values(b, math.inf, -math.inf, math.nan)),
    }


def assert_like_float32(actual, product, a, b, draw):
    """An element's error counts against its own terms and its own size, never against other elements."""
    a, b = a.double().cpu(), b.double().cpu()
    actual, exact = actual.double().cpu(), product(a, b)
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite], exact[~finite], equal_nan=True, msg=draw)
    scale = 2.0**-20 * product(a * a, b * b).sqrt() + 2.0**-21 * exact.abs() + SMALLEST
    errors = ((actual - exact) / scale)[finite]
    assert errors.abs().max() < 6, draw
    assert errors.square().mean().sqrt() < 0.6, draw


def times_transposed(a, b):
    return a @ b.mT


@pytest.mark.parametrize("k", [100, 772])
@pytest.mark.parametrize("strategy", STRATEGIES, ids=str)
def test_a_matmul_has_the_error_and_range_of_float32(monkeypatch, device, strategy, k):
    monkeypatch.setattr("stitch.kernels.gemm.emulated.MIN_PAIRED_OUTPUTS", 1)
    a, b = torch.randn(133, k), torch.randn(103, k)
    fast = build_module(
        Function(times_transposed),
        [a.to(device), b.to(device)],
        strategies=everywhere(strategy),
        device=device,
    )
    assert ("kPaired" in step_source(fast.plan, fast.plan.steps[0])) == (k > 100)
    for draw, (left, right) in hard_operands(a, b).items():
        assert_like_float32(fast(left.to(device), right.to(device)), times_transposed, left, right, draw)


@pytest.mark.parametrize(
    "strategy",
    [
        PersistentGemm(tile_m=96, tile_n=128, stages=4, multicast="a"),
        pytest.param(ClusterSplitKGemm(tile_m=32, tile_n=64, stages=4, split_k=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_few_rows_are_split_in_place_of_many_columns(device, strategy):
    a, b = torch.randn(101, 100), torch.randn(269, 100)
    example = [a.to(device), b.to(device)]
    fast = build_module(Function(times_transposed), example, strategies=everywhere(strategy), device=device)
    assert fast.plan.storages[fast.plan.steps[0].workspace].nbytes < b.nbytes
    for draw, (left, right) in hard_operands(a, b).items():
        assert_like_float32(fast(left.to(device), right.to(device)), times_transposed, left, right, draw)


def test_a_convolution_has_the_error_and_range_of_float32(device):
    def convolve(x, filters):
        return F.conv2d(x.permute(0, 3, 1, 2), filters.permute(0, 3, 1, 2), stride=(2, 1), padding=1)

    x, filters = torch.randn(2, 9, 11, 44), torch.randn(24, 3, 3, 44)
    example = [x.to(device), filters.to(device)]
    fast = build_module(Function(convolve), example, strategies=everywhere(PERSISTENT), device=device)
    assert [fast.plan.heavy_op(step).op.kind for step in fast.plan.steps] == ["implicit_gemm"]
    for draw, (left, right) in hard_operands(x, filters).items():
        assert_like_float32(fast(left.to(device), right.to(device)), convolve, left, right, draw)


LAYOUTS = {
    "batch": (lambda a, b: (a @ b).relu() + 1, (3, 70, 40), (3, 40, 50)),
    "transposed and odd": (lambda a, b: a.mT @ b.mT, (2, 37, 131), (2, 9, 37)),
    "shared a": (lambda a, b: a @ b, (70, 40), (3, 40, 50)),
    "heads": (lambda a, b: (a.transpose(0, 1) @ b).mT.contiguous(), (70, 3, 40), (3, 40, 24)),
    "slices": (lambda a, b: a[:, 1:66, 4:] @ b[:, 3:, 1:], (2, 70, 40), (2, 39, 70)),
}


@pytest.mark.parametrize(
    "layout", [x if i < 2 else pytest.param(x, marks=pytest.mark.slow) for i, x in enumerate(LAYOUTS)]
)
def test_batches_in_any_layout(device, layout):
    function, *shapes = LAYOUTS[layout]
    call = [torch.randn(shape) for shape in shapes]
    infinite = [with_values(x, math.inf) for x in call]
    check(
        Function(function), call, infinite, device=device, strategies=everywhere(PERSISTENT), tolerance=1e-6
    )


def test_few_rows_go_to_the_library_at_run_time(device):
    calls = [[torch.randn(rows, 64)] for rows in (200, 1, 128, 129, 700)]
    model = nn.Sequential(nn.Linear(64, 72), nn.GELU())
    dynamic = [{0: Dim("rows", min=1, max=1000)}]
    plan = check(
        model, *calls, device=device, dynamic=dynamic, strategies=everywhere(PERSISTENT), tolerance=1e-6
    )
    assert "DispatchByRows<Body, 128,\n    CublasLt" in step_source(plan, plan.steps[0])


@pytest.mark.parametrize(
    ("m", "n", "k", "is_emulated"),
    [(4096, 768, 768, True), (512, 4096, 4096, True), (8, 4096, 4096, False), (64, 64, 64, False)],
)
def test_only_a_matmul_that_is_bound_by_arithmetic_is_emulated(m, n, k, is_emulated):
    captured = capture_module(Function(times_transposed), [torch.empty(m, k), torch.empty(n, k)])
    plan = make_plan(captured.graph, Target())
    names = [x.strategy.name for x in candidates(plan, plan.steps[0])]
    assert (names[0] not in ("cublaslt", "small")) == is_emulated
    assert "cublaslt" in names


def hard_heads(q, k, v):
    spread = torch.logspace(-15, 15, q.shape[-1])
    return {
        "normal": (q, k, v),
        "peaked": (q * 4, k * 4, v),
        "shifted v": (q, k, v + 1000),
        "tiny q": (q * 1e-36, k * 1e36, v),
        "tiny v": (q, k, v * 1e-36),
        "huge v": (q, k, v * 1e35),
        "opposite ways": (q * spread, k / spread, v),
        "huge scores": (q * 1e15, k * 1e15, v),
        "infinite k": (q.abs(), with_values(k, -math.inf), v),
        "infinite v": (q, k, with_values(v, math.inf, math.nan)),
        "infinite q": (with_values(q, math.inf, math.nan), k, v),
    }


def banded_attention(q, k, v):
    distance = torch.arange(q.shape[2], device=q.device)[:, None] - torch.arange(k.shape[2], device=q.device)
    return (q @ k.mT / 8).masked_fill(distance % 7 == 3, -math.inf).softmax(3) @ v


def assert_attends_like_float32(actual, attend, heads, draw):
    """At most three times the error of PyTorch on the CPU, and non-finite where that is."""
    heads = [x.cpu() for x in heads]
    actual, exact, eager = actual.double().cpu(), attend(*(x.double() for x in heads)), attend(*heads)
    finite = exact.isfinite()
    torch.testing.assert_close(actual[~finite], exact[~finite], equal_nan=True, msg=draw)
    assert (actual - exact)[finite].norm() <= 3 * (eager - exact)[finite].norm() + 1e-7 * exact[
        finite
    ].norm(), draw


@pytest.mark.parametrize(
    ("device", "strategy", "width"),
    [
        ("cpu", Sm90FlashAttention(tile_keys=64), 64),
        *(
            pytest.param("cuda", strategy, width, marks=pytest.mark.gpu)
            for strategy, width in [
                (Sm90FlashAttention(tile_keys=64), 64),
                (Sm90FlashAttention(tile_queries=64, tile_keys=64, maps_mask=True), 24),
                (Sm90FlashAttention(tile_keys=32, maps_mask=True), 80),
                (Sm90FlashAttention(tile_keys=32), 128),
                (Sm80FlashAttention(), 128),
                (Sm80FlashAttention(decode=True, kv_splits=2), 40),
            ]
        ),
    ],
    ids=str,
)
def test_attention_has_the_error_and_range_of_float32(device, strategy, width):
    if not target_for(device).has(*strategy.features):
        pytest.skip("needs a Hopper GPU")
    heads = [torch.randn(2, 2, length, width) for length in (150, 333, 333)]
    fast = build_module(
        Function(banded_attention),
        [x.to(device) for x in heads],
        strategies=everywhere(strategy),
        device=device,
    )
    assert len(fast.plan.steps) == 1
    for draw, call in hard_heads(*heads).items():
        assert_attends_like_float32(fast(*(x.to(device) for x in call)), banded_attention, call, draw)


@pytest.mark.parametrize(
    "strategy",
    [
        Sm80FlashAttention(),
        pytest.param(Sm80FlashAttention(decode=True, kv_splits=2), marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_the_mma_sync_kernel_itself_attends_like_float32(monkeypatch, strategy):
    without_twin(monkeypatch, strategy)
    heads = [torch.randn(1, 1, length, 24) for length in (20, 140, 140)]
    fast = build_module(Function(banded_attention), heads, strategies=everywhere(strategy))
    for draw, call in hard_heads(*heads).items():
        assert_attends_like_float32(fast(*call), banded_attention, call, draw)


def test_nvcc_compiles_the_emulated_kernels(tmp_path):
    """The shim runs their twins. A wgmma that ptxas has to serialise is a failure too."""
    heads, padding = [(8, 8, 512, 80)] * 3, torch.ones(8, 1, 1, 512, dtype=torch.bool)
    cases = [
        (torch.matmul, [(16, 512, 512), (16, 512, 512)], [], "Emulated<Body, CrossTerms::kSeparate, false, "),
        (
            times_transposed,
            [(1024, 4096), (4096, 4096)],
            [],
            "Emulated<Body, CrossTerms::kPaired, false, 0, true>",
        ),
        (F.scaled_dot_product_attention, heads, [padding], "Sm90EmulatedFlashAttention<Body, 128, 32, true>"),
    ]
    texts = []
    for function, shapes, masks, expected in cases:
        captured = capture_module(Function(function), [*map(torch.empty, shapes), *masks])
        plan = make_plan(captured.graph, Target())
        texts.append(step_source(plan, plan.steps[0]))
        assert expected in texts[-1]
    includes = [line for text in texts for line in text.splitlines() if line.startswith("#include")]
    steps = [f"namespace step_{number} {{\n{text}}}" for number, text in enumerate(texts)]
    (tmp_path / "all.cu").write_text("\n".join([*includes, *steps]))
    command = [*toolchain_for("sm_90", "gpu", sanitize=False).device.command, "-c", "all.cu"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0 and "Potential Performance Loss" not in done.stderr + done.stdout, done.stderr

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.kernels.attention.mask import Band
from stitch.kernels.attention.problem import AttentionProblem
from stitch.kernels.attention.short import ShortAttention
from stitch.kernels.attention.sm80_flash import Sm80FlashAttention
from stitch.kernels.attention.sm90_flash import Sm90FlashAttention
from stitch.kernels.attention.sm90_short_flash import Sm90ShortFlashAttention
from stitch.planning.planner import make_plan
from tests.kernels.checks import Function, assert_close, check, everywhere, widened
from tests.kernels.shim import without_twin
from tests.support import build_module, capture_module, target_for

# On the CPU every strategy is the same plain twin, so one is enough there.
CASES = [
    ("cpu", Sm90FlashAttention(), 64),
    pytest.param("cpu", Sm80FlashAttention(), 24, marks=pytest.mark.slow),
    *(
        pytest.param("cuda", strategy, width, marks=pytest.mark.gpu)
        for strategy, width in [
            (Sm80FlashAttention(), 40),
            (Sm80FlashAttention(stages=3, kv_splits=3), 128),
            (Sm80FlashAttention(decode=True, stages=4, kv_splits=2), 64),
            (Sm80FlashAttention(decode=True), 256),
            (Sm90FlashAttention(), 128),
            (Sm90FlashAttention(tile_queries=64, tile_keys=128), 64),
            (Sm90FlashAttention(tile_keys=64), 256),
            (Sm90FlashAttention(tile_queries=192), 40),
            (Sm80FlashAttention(decode=True, stages=4, kv_splits=6, clustered=True), 64),
            (Sm90FlashAttention(tile_keys=176), 72),
            (Sm90ShortFlashAttention(tile_keys=80, warpgroups=2), 40),
            (Sm90ShortFlashAttention(tile_keys=128, stages=3), 72),
        ]
    ),
]


@pytest.fixture(autouse=True)
def seed():
    torch.manual_seed(0)


def heads(length, width, count, dtype=torch.bfloat16):
    return torch.randn(2, count, length, width).to(dtype)


def forced(device, strategy):
    needs_hopper = "wgmma" in strategy.features or getattr(strategy, "clustered", False)
    if needs_hopper and not target_for(device).has("wgmma"):
        pytest.skip("needs a Hopper GPU")
    return everywhere(strategy)


@pytest.mark.parametrize(("device", "strategy", "width"), CASES, ids=str)
def test_causal_attention_with_grouped_heads(device, strategy, width):
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    lengths = (70, 1, 129, *[128, 2500] * (device == "cuda"))
    calls = [[heads(n, width, 6), heads(n, width, 2), heads(n, width, 2)] for n in lengths]
    dynamic = [{2: Dim("length", min=1, max=4096)}] * 3
    plan = check(model, *calls, device=device, dynamic=dynamic, strategies=forced(device, strategy))
    assert len(plan.steps) == 1


@pytest.mark.parametrize(("device", "strategy", "width"), CASES, ids=str)
def test_huge_scores_pick_the_best_key(device, strategy, width):
    q, k, v = (heads(n, width, 2) for n in (5, 300, 300))
    calls = [[q * size, k * size, v] for size in (2.0**13, 2.0**18, 2.0**40)]
    model = Function(F.scaled_dot_product_attention)
    assert len(check(model, *calls, device=device, strategies=forced(device, strategy)).steps) == 1


@pytest.mark.parametrize(("device", "strategy", "width"), CASES, ids=str)
def test_a_computed_mask_with_rows_that_see_nothing(device, strategy, width):
    def attend(q, k, v, lengths):
        visible = torch.arange(k.shape[2], device=q.device) < lengths[:, None, :, None]
        return F.scaled_dot_product_attention(q, k, v, visible, scale=-0.1)

    tensors = [heads(n, width, 2, torch.float16) for n in (3, 900, 900)]
    calls = [
        [*tensors, torch.tensor(lengths)] for lengths in ([[900, 0, 5], [64, 65, 513]], [[0] * 3, [1] * 3])
    ]
    plan = check(Function(attend), *calls, device=device, strategies=forced(device, strategy))
    assert len(plan.steps) == 1


@pytest.mark.parametrize(
    ("device", "strategy", "width"), [("cpu", Sm80FlashAttention(), 24), CASES[3], CASES[6]], ids=str
)
def test_written_out_attention_gives_nan_for_a_hidden_row(device, strategy, width):
    model = Function(lambda q, k, v, bias: (q @ k.transpose(2, 3) * 0.1 + bias).softmax(3) @ v)
    bias = torch.randn(5, 150).bfloat16()
    bias[1], bias[2] = -torch.inf, torch.finfo(torch.bfloat16).min
    call = [heads(5, width, 2), heads(150, width, 2), heads(150, width, 2), bias]
    plan = check(model, call, device=device, strategies=forced(device, strategy))
    assert plan.heavy_op(plan.steps[0]).op.masked_rows == "nan"


@pytest.mark.parametrize(
    ("device", "strategy", "width"),
    [
        ("cpu", Sm80FlashAttention(), 24),
        *(
            pytest.param("cuda", strategy, width, marks=pytest.mark.gpu)
            for strategy, width in [
                (Sm80FlashAttention(), 32),
                (Sm80FlashAttention(stages=3, kv_splits=2), 40),
                (Sm80FlashAttention(decode=True), 128),
                (Sm90FlashAttention(tile_queries=192, tile_keys=64), 40),
                (Sm90FlashAttention(tile_keys=64), 128),
            ]
        ),
    ],
    ids=str,
)
def test_tf32_attention_is_one_kernel(device, strategy, width):
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    call = [heads(150, width, count, torch.float32) for count in (4, 2, 2)]
    with using_precision(Precision(tf32_matmul=True)):
        plan = check(model, call, device=device, strategies=forced(device, strategy), tolerance=1e-3)
    assert len(plan.steps) == 1


def on_gpu(*case):
    return pytest.param("cuda", *case, marks=pytest.mark.gpu)


@pytest.mark.parametrize(
    ("device", "strategy", "dtype"),
    [
        ("cpu", ShortAttention(), torch.float32),
        on_gpu(ShortAttention(), torch.float16),
        on_gpu(Sm80FlashAttention(decode=True, kv_splits=2), torch.float16),
        on_gpu(Sm90FlashAttention(maps_mask=True), torch.float16),
        on_gpu(Sm90FlashAttention(tile_queries=64, tile_keys=64, maps_mask=True), torch.float32),
    ],
    ids=str,
)
def test_score_functions_under_a_mask_for_each_sample(device, strategy, dtype):
    def attend(q, k, v, visible):
        capped, bare = ((q @ k.mT / 9).tanh() * 4).masked_fill(~visible, -torch.inf), k @ q.mT / 5
        return capped.softmax(3) @ v, bare.masked_fill(~visible, -torch.inf).relu().tril() @ v

    length = 9 if device == "cpu" else 450
    distance = torch.arange(length)[:, None] - torch.arange(length)
    visible = torch.stack([distance.abs() < length // 6, torch.rand(length, length) < 0.5])[:, None]
    visible[0, 0, length // 4 : length * 2 // 3] = False
    call = [*(heads(length, 24, 3, dtype) for _ in range(3)), visible]
    with using_precision(Precision(tf32_matmul=True)):
        plan = check(
            Function(attend), call, device=device, strategies=forced(device, strategy), tolerance=3e-3
        )
    assert [step.strategy for step in plan.steps] == [strategy] * 2


def test_attention_of_an_odd_width_is_written_out():
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    plan = check(model, [heads(9, 10, count, torch.float32) for count in (4, 2, 2)])
    assert [step.strategy.name for step in plan.steps] == ["small", "loops", "small"]


@pytest.mark.parametrize(("width", "v_width"), [(36, 36), pytest.param(24, 10, marks=pytest.mark.slow)])
def test_odd_heads_over_many_keys_are_padded(width, v_width):
    model = Function(lambda q, k, v: F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=True))
    plan = check(model, [heads(130, width, 4), heads(130, width, 2), heads(130, v_width, 2)])
    assert {step.strategy.name for step in plan.steps} == {"loops", "sm90_short_flash_attention"}


def test_a_float32_score_function_is_written_out():
    model = Function(lambda q, k, v, decay: ((q @ k.mT - 1).sigmoid() * decay) @ v)
    check(model, [*(heads(9, 4, 2, torch.float32) for _ in range(3)), torch.rand(9, 9)])


def masks_with_hidden_tiles(length, dtype, by_query):
    """Masks for two samples. One that is not bool hides keys by -inf, or by the lowest float."""
    ahead = torch.arange(length) - torch.arange(length)[:, None]
    padding = (torch.arange(length) < length // 3).expand(length, length)
    window, left_padded = (ahead <= 0) & (ahead > -length // 2), (ahead <= 0) & ~padding
    masks = [torch.stack(pair)[:, None] for pair in [(padding, window), (left_padded, ahead < -length)]]
    if not by_query:
        with_hole = ~padding & (ahead[0] != length - 70)
        masks = [
            torch.stack(pair)[:, None, :1] for pair in [(padding, ~padding), (with_hole, padding & False)]
        ]
    if dtype == torch.bool:
        return masks
    added = [
        torch.zeros(mask.shape, dtype=dtype).masked_fill(~mask, hidden)
        for hidden in (-torch.inf, torch.finfo(dtype).min)
        for mask in masks
    ]
    return [*added, added[0] + torch.randn(length).to(dtype) * (ahead.abs() < 5)[: masks[0].shape[2]]]


@pytest.mark.parametrize("by_query", [True, False])
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.bool], ids=str)
@pytest.mark.parametrize(
    ("device", "strategy"),
    [
        pytest.param("cpu", Sm80FlashAttention(maps_mask=True, kv_splits=2), marks=pytest.mark.slow),
        on_gpu(Sm80FlashAttention(maps_mask=True)),
        on_gpu(Sm90FlashAttention(maps_mask=True)),
    ],
    ids=str,
)
def test_hidden_tiles_are_skipped(monkeypatch, device, strategy, dtype, by_query):
    if device == "cpu":
        without_twin(monkeypatch, strategy)
    length = 200 if device == "cpu" else 900
    q, k, v = (heads(length, 16, count) for count in (3, 1, 1))
    masks = masks_with_hidden_tiles(length, dtype, by_query)

    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(q, k, v, mask, enable_gqa=True)

    example = [x.to(device) for x in (q, k, v, masks[0])]
    fast = build_module(Function(attend), example, strategies=forced(device, strategy), device=device)
    for mask in masks:
        exact = attend(*map(widened, (q, k, v, mask)))
        assert_close(fast(*example[:3], mask.to(device)).cpu(), exact)
    # What a skipped tile holds is never read.
    example[2][0, :, -8:] = torch.nan
    assert fast(*example).isfinite().all()


def windowed(band, causal=False):
    def attend(q, k, v, padding):
        query, key = (torch.arange(x.shape[2], device=q.device) for x in (q, k))
        visible = band(query[:, None], key) & padding[:, None, None]
        if causal:
            visible = visible & (key <= query[:, None])
        return F.scaled_dot_product_attention(q, k, v, visible, enable_gqa=True)

    return Function(attend)


@pytest.mark.parametrize(
    ("band", "found"),
    [
        (lambda query, key: (query - key).abs() <= 9, Band(9, 9)),
        (lambda query, key: (key > query - 70) & (query + 3 > key), Band(69, 2)),
        (lambda query, key: key - query >= 5, Band(before=-5)),
        (lambda query, key: (query - key).abs() >= 9, None),
        (lambda query, key: 2 * key < query, None),
    ],
)
def test_a_band_and_padding_need_no_map(band, found):
    call = [*(heads(200, 16, 1) for _ in range(3)), torch.ones(2, 200, dtype=torch.bool)]
    plan = make_plan(capture_module(windowed(band), call).graph, target_for("cpu"))
    problem = AttentionProblem.of(plan, plan.steps[-1])
    assert problem.masks_by_query == (found is None)
    assert problem.mask.band == (found or Band())


@pytest.mark.parametrize(
    "model",
    [
        windowed(lambda query, key: (query - key).abs() <= 9),
        windowed(lambda query, key: key > query - 150, causal=True),
        windowed(lambda query, key: key >= query + 70),
    ],
    ids=["narrow", "causal", "ahead"],
)
@pytest.mark.parametrize(
    ("device", "strategy"),
    [
        pytest.param("cpu", Sm80FlashAttention(maps_mask=True), marks=pytest.mark.slow),
        on_gpu(Sm80FlashAttention(maps_mask=True, kv_splits=2)),
        on_gpu(Sm90FlashAttention(maps_mask=True)),
        on_gpu(Sm90ShortFlashAttention(tile_keys=80, stages=3, warpgroups=2, mask_access="scanned")),
    ],
    ids=str,
)
def test_each_row_sees_its_range_of_keys(monkeypatch, device, strategy, model):
    if device == "cpu":
        without_twin(monkeypatch, strategy)
    calls = []
    for length in (203, *[1, 700] * (device == "cuda")):
        key = torch.arange(length)
        for paddings in ([key < length * 2 // 3, key >= length // 2], [key % 50 != 7, key < 0]):
            calls.append([*(heads(length, 16, count) for count in (3, 1, 1)), torch.stack(paddings)])
    length = Dim("length", min=1, max=1024)
    check(
        model,
        *calls,
        device=device,
        dynamic=[{2: length}] * 3 + [{1: length}],
        strategies=forced(device, strategy),
    )


@pytest.mark.parametrize(
    ("device", "tile_keys", "stages"), [("cpu", 80, 1), on_gpu(80, 1), on_gpu(64, 3), on_gpu(208, 1)]
)
def test_a_bias_for_each_head(device, tile_keys, stages):
    def attend(q, k, v, bias):
        later = torch.ones(bias.shape[1:], dtype=torch.bool, device=q.device).triu(1)
        return (q @ k.mT / 5 + bias).softmax(3) @ v, (k @ q.mT / 5 + bias).masked_fill(
            later, -torch.inf
        ).softmax(3) @ v

    length = 30 if device == "cpu" else 197
    bias = torch.randn(3, length, length).half()
    bias[1, :, 5:] = -torch.inf
    strategy = Sm90ShortFlashAttention(tile_keys=tile_keys, stages=stages, mask_access="staged")
    call = [*(heads(length, 32, 3, torch.float16) for _ in range(3)), bias]
    plan = check(Function(attend), call, device=device, strategies=forced(device, strategy))
    assert [step.strategy for step in plan.steps] == [strategy] * 2


@pytest.mark.parametrize(
    ("shape", "keys", "name"),
    [
        ((64, 8, 77, 64), 77, "sm90_short_flash_attention"),
        ((1, 24, 4608, 128), 4608, "sm90_flash_attention"),
        ((1, 6, 32, 64), 1500, "sm80_flash_attention"),
    ],
)
def test_the_shape_decides_the_kernel(shape, keys, name):
    q, k = (torch.empty(*shape[:2], length, shape[3], dtype=torch.bfloat16) for length in (shape[2], keys))
    graph = capture_module(Function(F.scaled_dot_product_attention), [q, k, k.clone()]).graph
    assert [step.strategy.name for step in make_plan(graph, target_for("cpu")).steps] == [name]


def test_the_map_of_a_narrow_tile_has_a_word_for_each_thread():
    call = [*(heads(128, 80, 1, torch.float32) for _ in range(3)), torch.rand(128, 128) < 0.5]
    plan = make_plan(capture_module(Function(F.scaled_dot_product_attention), call).graph, target_for("cpu"))
    strategy = Sm90FlashAttention(tile_queries=128, tile_keys=32, maps_mask=True)
    assert strategy.workspace(AttentionProblem.of(plan, plan.steps[0])) == 4 * (256 * 4 + 1)

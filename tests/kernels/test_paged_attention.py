import pytest
import torch
from torch.export import Dim

from stitch.frontend.paged_attention import paged_attention
from stitch.kernels.attention.paged import PagedAttention
from stitch.kernels.attention.paged_flash import PagedFlashAttention
from tests.kernels.checks import Function, assert_close, check, everywhere
from tests.support import build_module, target_for

ROWS, ROW_PAGES = 3, 11
ALL = {"window": 100, "soft_cap": 3.0, "has_sinks": True}
FP8 = {"cached": torch.float8_e4m3fn}


def flash(splits, clustered, stages=4):
    return PagedFlashAttention(few_tokens=32, stages=stages, kv_splits=splits, clustered=clustered)


def on_gpu(*values):
    return pytest.param("cuda", *values, marks=pytest.mark.gpu)


def attention(page_size, window=None, soft_cap=None, has_sinks=False, cached=None):
    def attend(q, k, v, table, rows, positions, sinks):
        sinks = sinks if has_sinks else None
        return paged_attention(q, k, v, table, rows, positions, sinks, 0.2, page_size, window, soft_cap)

    return Function(attend)


def batch(runs, page_size, heads, width, dtype, cached=None):
    """`runs` has a row, a first position and a count of tokens for each."""
    rows = torch.tensor([row for row, _, count in runs for _ in range(count)])
    positions = torch.cat([torch.arange(first, first + count) for _, first, count in runs])
    k, v = torch.randn(2, 2, (ROWS * ROW_PAGES + 2) * page_size, width).to(cached or dtype)
    table = torch.randperm(ROWS * ROW_PAGES + 2)[2:].view(ROWS, ROW_PAGES)
    return [
        torch.randn(len(rows), heads, width).to(dtype),
        k,
        v,
        table,
        rows,
        positions,
        torch.randn(heads).to(dtype),
    ]


DYNAMIC = [
    {0: (_tokens := Dim("tokens", min=1, max=512))},
    None,
    None,
    None,
    {0: _tokens},
    {0: _tokens},
    None,
]


def test_the_reference_is_attention_over_each_rows_own_keys():
    torch.manual_seed(0)
    q, k, v, table, rows, positions, sinks = call = batch([(2, 30, 5), (0, 0, 3)], 4, 6, 8, torch.float64)
    found = attention(4, window=9, soft_cap=3.0, has_sinks=True)(*call)
    for token, (row, last) in enumerate(zip(rows.tolist(), positions.tolist(), strict=True)):
        slots = [int(table[row, key // 4]) * 4 + key % 4 for key in range(max(last - 8, 0), last + 1)]
        for head in range(6):
            weights = (3 * (0.2 * k[head // 3, slots] @ q[token, head] / 3).tanh()).exp()
            assert_close(
                found[token, head], weights @ v[head // 3, slots] / (weights.sum() + sinks[head].exp())
            )


@pytest.mark.parametrize(
    ("device", "strategy", "page_size", "heads", "width", "dtype", "settings"),
    [
        ("cpu", PagedAttention(), 64, 4, 36, torch.float32, ALL),
        on_gpu(PagedAttention(block_size=128), 64, 4, 36, torch.float32, ALL),
        on_gpu(flash(8, True), 64, 8, 64, torch.bfloat16, {}),
        on_gpu(flash(8, True, stages=3), 64, 4, 128, torch.bfloat16, {}),
        on_gpu(flash(8, True, stages=2), 128, 6, 40, torch.float16, ALL),
        on_gpu(flash(4, False), 64, 2, 128, torch.bfloat16, {"window": 300, "has_sinks": True}),
        on_gpu(flash(8, True, stages=2), 64, 32, 256, torch.bfloat16, {}),
        pytest.param("cpu", PagedAttention(), 64, 4, 36, torch.bfloat16, FP8, marks=pytest.mark.slow),
        on_gpu(flash(8, True), 64, 8, 128, torch.bfloat16, FP8),
        on_gpu(flash(2, False), 64, 6, 80, torch.float16, FP8 | ALL),
        on_gpu(PagedFlashAttention(), 64, 40, 64, torch.bfloat16, ALL),
    ],
    ids=str,
)
def test_decoding_prefill_and_any_mix(device, strategy, page_size, heads, width, dtype, settings):
    if getattr(strategy, "clustered", False) and not target_for(device).has("clusters"):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    scattered = [(int(torch.randint(ROWS, ())), int(torch.randint(700, ())), 1) for _ in range(70)]
    batches = [
        [(1, 703, 1)],
        [(0, 0, 1), (2, 64, 1), (1, 63, 1)],
        [(2, 120, 9), (0, 500, 1)],
        [(1, 650, 1), (0, 3, 1), (2, 190, 140)],
        [(0, 0, 129)],
        scattered[:20],
        scattered,
    ]
    calls = [batch(runs, page_size, heads, width, dtype, settings.get("cached")) for runs in batches]
    # Indices outside their ranges are clamped.
    calls[1][3][0, 0], calls[1][4][1], calls[1][5][2] = -5, ROWS, 10**12
    model = attention(page_size, **settings)
    plan = check(model, *calls, device=device, dynamic=DYNAMIC, strategies=everywhere(strategy))
    assert len(plan.steps) == 1


@pytest.mark.parametrize("device", [pytest.param("cpu", marks=pytest.mark.slow), on_gpu()])
@pytest.mark.parametrize("count", [1, 40])
def test_stale_keys_reach_no_result(device, count):
    torch.manual_seed(0)
    call = [x.to(device) for x in batch([(1, 150, count)], 64, 8, 64, torch.bfloat16)]
    fast = build_module(attention(64, window=100), call, tuple(DYNAMIC), device=device)
    expected, live = fast(*call), torch.arange(51, 150 + count, device=device)
    is_stale = torch.ones(call[1].shape[1], dtype=torch.bool, device=device)
    is_stale[call[3][1, live // 64] * 64 + live % 64] = False
    call[1][:, is_stale] = call[2][:, is_stale] = torch.nan
    assert torch.equal(fast(*call), expected)


@pytest.mark.gpu
def test_indices_that_the_step_before_is_still_writing():
    def attend(q, k, v, table, rows, positions, zeros):
        table, rows, positions = (x + zeros.sum() for x in (table, rows, positions))
        return paged_attention(q, k, v, table, rows, positions, None, 0.2, 64, None, None)

    torch.manual_seed(0)
    zeros = torch.zeros(20_000, dtype=torch.int64)
    runs = [(1, 703, 1), (1, 703, 1), (0, 703, 1), (0, 5, 1), (2, 300, 1), (2, 301, 1)]
    calls = [[*batch([run], 64, 8, 64, torch.bfloat16)[:-1], zeros] for run in runs]
    check(Function(attend), *calls, device="cuda")

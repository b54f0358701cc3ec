"""`flex_attention`, with its mask and its score function."""

import pytest
import torch
from torch.export import Dim
from torch.nn.attention.flex_attention import AuxRequest, create_block_mask, flex_attention

from stitch.frontend.check import check_capture
from stitch.ir import ops
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of
from tests.kernels.checks import Function, assert_close
from tests.support import DEVICES, build_module

pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore:flex_attention called without")]
CLOSE = {"atol": 1e-5, "rtol": 1e-5}


def operands(kv_heads=4):
    return torch.randn(2, 4, 8, 16), torch.randn(2, kv_heads, 8, 16), torch.randn(2, kv_heads, 8, 16)


def test_a_causal_block_mask_becomes_causal_attention():
    mask = create_block_mask(lambda b, h, i, j: i >= j, None, None, 8, 8, device="cpu")
    capture = captured(
        lambda q, k, v: flex_attention(q, k, v, block_mask=mask, enable_gqa=True), *operands(2)
    )
    check_capture(capture)
    (attention,) = nodes_of(assert_matches_eager(capture, **CLOSE), ops.Attention)
    assert attention.op.causal and len(attention.inputs) == 3


def test_documents_from_an_input_with_a_query_that_sees_nothing():
    def model(q, k, v, documents):
        def same(b, h, i, j):
            return (documents[b][i] == documents[b][j]) & (i > j)

        return flex_attention(q, k, v, block_mask=create_block_mask(same, 2, None, 8, 8, device="cpu"))

    capture = captured(model, *operands(), torch.randint(3, (2, 8)).sort().values)
    assert len(nodes_of(assert_matches_eager(capture, **CLOSE), ops.Attention)) == 1


@pytest.mark.parametrize(
    "score",
    [
        lambda slopes, s, h, i, j: s + slopes[h] * (j - i),
        lambda slopes, s, h, i, j: 3 * (s / 3).tanh(),
        lambda slopes, s, h, i, j: torch.where(s > 1, s, -torch.inf),
    ],
)
def test_a_score_function_at_any_length(score):
    def model(q, k, v, slopes):
        return flex_attention(q, k, v, lambda s, b, h, i, j: score(slopes, s, h, i, j))

    length = {2: Dim("length", min=2, max=64)}
    capture = captured(model, *operands(), torch.rand(4), dynamic_shapes=(length, length, length, None))
    check_capture(capture)
    assert_matches_eager(capture, {"length": 13}, **CLOSE)


@pytest.mark.parametrize(
    "score",
    [
        lambda table, s, h, i, j: s + table[h, 0] * (j - i),
        lambda table, s, h, i, j: s + table[h, (i - j).abs()],
        lambda table, s, h, i, j: 3 * (s / 3).tanh(),
        lambda table, s, h, i, j: torch.where(
            (i + j) % 3 > 0, 3 * (s / 3).tanh() - table[i % 4, j], -torch.inf
        ),
    ],
)
@pytest.mark.parametrize("device", DEVICES)
def test_a_bias_a_mask_or_a_soft_cap_stores_no_scores(score, device):
    # The first query sees nothing.
    mask = create_block_mask(lambda b, h, i, j: i > j, None, None, 8, 8, device=device)

    def model(q, k, v, table):
        return flex_attention(q, k, v, lambda s, b, h, i, j: score(table, s, h, i, j), mask, enable_gqa=True)

    call = [*(x.to(device, torch.bfloat16) for x in operands(2)), torch.randn(4, 8, device=device)]
    fast = build_module(Function(model), call, device=device)
    assert_close(fast(*call), model(*(x.double() for x in call)))
    (attention,) = filter(None, map(fast.plan.heavy_op, fast.plan.steps))
    assert [x.shape[1] for x in fast.plan.graph.operands(attention)[:3]] == [4, 2, 2]


def test_the_statistics_of_each_query():
    def model(q, k, v):
        result, statistics = flex_attention(q, k, v, return_aux=AuxRequest(lse=True))
        return result, statistics.lse

    assert_matches_eager(captured(model, *operands()), **CLOSE)

import math

import pytest
import torch
from torch.export import Dim
from torch.nn import functional as F

from stitch.ir import ops
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of

INF = math.inf


def future(q, diagonal=1):
    return torch.ones(q.shape[-2], q.shape[-2], dtype=torch.bool).triu(diagonal)


def attend(scores, v):
    return scores.softmax(-1) @ v


def by_bmm(q, k, v, keep):
    q, k, v = (x.flatten(0, 1) for x in (q, k, v))
    return torch.bmm(torch.baddbmm(keep[0, 0].float(), q, k.mT, alpha=0.5).softmax(-1), v)


def repeat_kv(x):
    return x[:, ::2, None].expand(-1, -1, 2, -1, -1).flatten(1, 2)


sdpa = F.scaled_dot_product_attention

# Each with what it must become: (causal, has a mask, heads of k), or None if it must stay written out.
FORMS = {
    "plain": (lambda q, k, v, keep: attend(q @ k.mT / 3, v), (False, False, 4)),
    "einsum": (
        lambda q, k, v, keep: torch.einsum(
            "bhqk,bhkd->bqhd", torch.einsum("bhqd,bhkd->bhqk", q, k).softmax(3), v
        ),
        (False, False, 4),
    ),
    "bmm": (by_bmm, (False, True, 1)),
    "rows that see nothing": (
        lambda q, k, v, keep: attend((q @ k.mT).masked_fill(~keep, -INF), v),
        (False, True, 4),
    ),
    "bias, then scale": (lambda q, k, v, keep: attend((q @ k.mT - keep.float()) * 0.5, v), (False, True, 4)),
    "triu": (lambda q, k, v, keep: attend((q @ k.mT).masked_fill(future(q), -INF), v), (True, False, 4)),
    "finite causal fill": (
        lambda q, k, v, keep: attend((q @ k.mT).masked_fill(future(q), -1e9), v),
        (True, False, 4),
    ),
    "added triu": (
        lambda q, k, v, keep: attend(q @ k.mT + torch.full(future(q).shape, -INF).triu(1), v),
        (True, False, 4),
    ),
    "causal and padding": (lambda q, k, v, keep: sdpa(q, k, v, ~future(q) & keep), (True, True, 4)),
    "one step ahead": (lambda q, k, v, keep: sdpa(q, k, v, ~future(q, 2)), (False, True, 4)),
    "anti-causal": (lambda q, k, v, keep: sdpa(q, k, v, future(q)), (False, True, 4)),
    "mild triangle": (lambda q, k, v, keep: sdpa(q, k, v, future(q) * -3.0), (False, True, 4)),
    "repeat_kv": (lambda q, k, v, keep: attend(q @ repeat_kv(k).mT, repeat_kv(v)), (False, False, 2)),
    "repeat_interleave": (
        lambda q, k, v, keep: sdpa(q, k[:, :2].repeat_interleave(2, 1), v[:, :2].repeat_interleave(2, 1)),
        (False, False, 2),
    ),
    "tiled heads": (
        lambda q, k, v, keep: sdpa(q, k[:, :2].repeat(1, 2, 1, 1), v[:, :2].repeat(1, 2, 1, 1)),
        (False, False, 4),
    ),
    "only k repeated": (lambda q, k, v, keep: sdpa(q, repeat_kv(k), v), (False, False, 4)),
    "finite fill": (lambda q, k, v, keep: attend((q @ k.mT).masked_fill(~keep, -1e9), v), None),
    "softmax over queries": (lambda q, k, v, keep: (q @ k.mT).softmax(-2) @ v, None),
    "transposed weights": (lambda q, k, v, keep: (q @ k.mT).softmax(-1).mT @ v, None),
    "weights returned": (lambda q, k, v, keep: ((weights := (q @ k.mT).softmax(-1)) @ v, weights), None),
}


def operands(dtype=torch.float32):
    generator = torch.Generator().manual_seed(0)
    keep = torch.rand(2, 1, 6, 6, generator=generator) > 0.3
    keep[1, 0, 2] = False
    return *torch.randn(3, 2, 4, 6, 8, generator=generator).to(dtype), keep


def summary(graph):
    found = nodes_of(graph, ops.Attention)
    return [(node.op.causal, len(node.inputs) == 4, graph[node.inputs[1]].shape[1]) for node in found]


@pytest.mark.parametrize("form", FORMS)
def test_attention_is_recognised_and_means_the_same(form):
    function, expected = FORMS[form]
    graph = assert_matches_eager(captured(function, *operands()))
    assert summary(graph) == ([expected] if expected else [])
    assert bool(nodes_of(graph, ops.Matmul)) == (expected is None)


def test_it_is_recognised_through_casts_and_at_dynamic_sizes():
    def eager_attention(q, k, v):
        scores = (q @ repeat_kv(k).mT * 0.3).masked_fill(future(q), torch.finfo(q.dtype).min)
        return F.softmax(scores, -1, dtype=torch.float32).to(q.dtype) @ repeat_kv(v)

    sizes = {0: Dim("batch", max=8), 2: Dim("length", max=64)}
    capture = captured(eager_attention, *operands(torch.bfloat16)[:3], dynamic_shapes=[sizes] * 3)
    for length in (1, 11):
        graph = assert_matches_eager(capture, {"batch": 3, "length": length}, atol=0.03, rtol=0.02)
    assert summary(graph) == [(True, False, 2)]


# Each with what it must become: (softmax, causal, has a mask), or None if it must stay written out.
SCORES = {
    "soft cap": (
        lambda s, x: (((s / 3).tanh() * 3).masked_fill(future(s), -INF) * 2).softmax(-1),
        (True, True, False),
    ),
    "a scale for each head": (lambda s, x: (s * x[..., :1, :1] + x).softmax(-1), (True, False, True)),
    "a scale for each key": (lambda s, x: (s * x[..., :1, :]).softmax(-1), None),
    "masked, then squared": (lambda s, x: s.masked_fill(x > 0, -INF).relu() ** 2, (False, False, True)),
    "causal sigmoid": (lambda s, x: (s - 1).sigmoid().tril(), (False, True, False)),
    "decay": (lambda s, x: (s * x.exp()).masked_fill(x > 1, 0), (False, False, True)),
    "a mask that leaves a weight": (lambda s, x: s.masked_fill(x > 0, 0).sigmoid(), None),
    "linear": (lambda s, x: s * 2, None),
}


@pytest.mark.parametrize("form", SCORES)
def test_a_function_of_the_scores_joins_attention(form):
    weigh, expected = SCORES[form]
    torch.manual_seed(0)
    args = (*torch.randn(3, 2, 2, 9, 8), torch.randn(2, 2, 9, 9))
    capture = captured(lambda q, k, v, x: weigh(q @ k.mT, x) @ v, *args)
    found = nodes_of(assert_matches_eager(capture, atol=1e-4, rtol=1e-4), ops.Attention)
    assert [(x.op.softmax, x.op.causal, len(x.inputs) == 4) for x in found] == (
        [expected] if expected else []
    )

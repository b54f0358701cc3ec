"""Linear attention and short convolutions, against their recurrences written out in float64."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.frontend.lowering.stateful import linear_attention, short_convolution
from stitch.kernels.stateful.chunked import ChunkedAttention
from stitch.kernels.stateful.recurrent import RecurrentAttention
from tests.kernels.checks import assert_close, everywhere
from tests.support import DEVICES, build_module

BF16, F32 = torch.bfloat16, torch.float32
# (row, start, end, resumes): a new sequence, a step of decoding, and the rest of a prompt. Row 1 rests.
SPANS = torch.tensor([[0, 0, 37, 0], [2, 37, 38, 1], [3, 38, 110, 1], [1, 110, 110, 0]])
DECODING_SPANS = torch.tensor([[1, 0, 1, 1], [3, 1, 3, 0], [0, 3, 3, 0], [2, 3, 3, 0]])


class Attention(nn.Module):
    """`widths` are the groups, keys, heads and values."""

    scale = 0.5

    def __init__(self, rule, widths, rows, dtype):
        super().__init__()
        _, keys, heads, values = self.widths = widths
        self.rule, self.dtype, self.is_delta = rule, dtype, rule in ("delta", "kda")
        self.rates = nn.Parameter(-torch.rand(heads, keys if rule == "mamba" else 1))
        self.skips = nn.Parameter(torch.randn(heads, 1, dtype=dtype))
        matrix = (keys, values) if self.is_delta else (values, keys)
        self.register_buffer("states", torch.randn(rows, heads, *matrix))

    def inputs(self, batch, tokens):
        groups, keys, heads, values = self.widths
        q, k = torch.randn(2, batch, tokens, groups, keys, dtype=self.dtype)
        v, strengths = (
            torch.randn(batch, tokens, heads, values, dtype=self.dtype),
            torch.rand(batch, tokens, heads),
        )
        return [
            q.clone(),
            k.clone(),
            v,
            strengths,
            torch.rand(*strengths.shape, keys if self.rule == "kda" else 1) / 8,
        ]

    def forward(self, q, k, v, strengths, gates, spans=None):
        settings = (self.is_delta, self.scale, 1e-6 if self.is_delta else None, self.is_delta)
        outputs, states = linear_attention(
            q, k, v, strengths, gates, self.rates, self.states, spans, *settings
        )
        self.states.copy_(states)
        return self.gated(outputs, v)

    def gated(self, outputs, v):
        """As in Mamba, with the first head's values for a gate."""
        if self.is_delta:
            return outputs
        return (outputs + v * self.skips.to(v)) * nn.functional.silu(v[..., :1, :])

    def step(self, state, q, k, v, strengths, gates):
        q, k = (x.repeat_interleave(len(v) // len(x), 0) for x in (q, k))
        if self.is_delta:
            q, k = (x / (x.square().sum(1, keepdim=True) + 1e-6).sqrt() for x in (q, k))
        state = state if self.is_delta else state.mT
        state *= (gates * self.rates.cpu()).exp()[..., None]
        recalled = (k[..., None] * state).sum(1) if self.is_delta else 0
        state += k[..., None] * (strengths[:, None] * (v - recalled))[:, None]
        return self.gated(self.scale * (q[..., None] * state).sum(1), v)


class Convolution(nn.Module):
    def __init__(self, channels, taps, kept, rows, dtype):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(channels, taps, dtype=dtype))
        self.bias = nn.Parameter(torch.randn(channels, dtype=dtype))
        self.register_buffer("states", torch.randn(rows, channels, kept, dtype=dtype))

    def inputs(self, batch, tokens):
        return [torch.randn(batch, tokens, len(self.bias), dtype=self.bias.dtype)]

    def forward(self, x, spans=None):
        outputs, states = short_convolution(x, self.weight, self.bias, self.states, spans, True)
        self.states.copy_(states)
        return outputs

    def step(self, state, x):
        window = torch.cat([state, x[:, None]], 1)
        state.copy_(window[:, 1:])
        return nn.functional.silu(
            (window[:, -self.weight.shape[1] :] * self.weight.cpu()).sum(1) + self.bias.cpu()
        )


def written_out(model, states, inputs, spans):
    """The outputs, by `model.step` for each token. It updates `states`."""
    batch, tokens = inputs[0].shape[:2]
    outputs = []
    for row, start, end, resumes in (
        [(n, 0, tokens, 1) for n in range(batch)] if spans is None else spans.tolist()
    ):
        if start < end and not resumes:
            states[row] = 0
        at = row if spans is None else 0
        outputs += [model.step(states[row], *(x[at, n].double() for x in inputs)) for n in range(start, end)]
    return torch.stack(outputs).unflatten(0, (batch, tokens))


@torch.no_grad()
def check(model, is_packed, device, strategy=None):
    """Three calls in a row, of the interpreter and of a build. The later ones show a wrong state."""
    rows, states = len(model.states), model.states.double()
    if is_packed:
        calls = [(model.inputs(1, int(spans[-1, 2])), spans) for spans in (SPANS, DECODING_SPANS, SPANS)]
    else:
        calls = [(model.inputs(rows, tokens), None) for tokens in (70, 1, 19)]
    arguments = [[x.to(device) for x in (*inputs, spans) if x is not None] for inputs, spans in calls]
    shapes = (*[{1: Dim("tokens", max=128)}] * len(calls[0][0]), *[None] * is_packed)
    fast = build_module(model.to(device), arguments[0], shapes, strategy and everywhere(strategy), device)
    for (inputs, spans), given in zip(calls, arguments, strict=True):
        expected = written_out(model, states, inputs, spans)
        assert_close(fast(*given).cpu(), expected)
        assert_close(model(*given).cpu(), expected)
    # Both results come from one step, which updates the states where they lie.
    assert len(fast.plan.steps) == 1
    return fast.plan.steps[0].strategy


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rule", "widths", "dtype", "is_packed", "keys"),
    [
        ("mamba", (1, 16, 40, 1), F32, True, 4),
        slow("ssd", (2, 10, 6, 12), F32, False, 8),
        slow("delta", (1, 24, 2, 8), torch.float16, True, 8),
        slow("kda", (3, 16, 3, 6), F32, False, 4),
    ],
)
def test_linear_attention_token_by_token(device, rule, widths, dtype, is_packed, keys):
    check(Attention(rule, widths, 4, dtype), is_packed, device, RecurrentAttention(keys=keys))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("rule", "widths", "is_packed", "chunk", "warps"),
    [
        ("delta", (1, 32, 2, 32), True, 64, 2),
        slow("ssd", (2, 16, 6, 32), False, 64, 1),
        slow("ssd", (1, 48, 4, 16), True, 32, 1),
        slow("delta", (2, 16, 2, 64), False, 32, 4),
    ],
)
def test_linear_attention_in_chunks(device, rule, widths, is_packed, chunk, warps):
    check(Attention(rule, widths, 4, BF16), is_packed, device, ChunkedAttention(chunk=chunk, warps=warps))


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(
    ("channels", "taps", "kept", "dtype", "is_packed"),
    [(24, 4, 3, BF16, True), slow(130, 3, 3, F32, False), slow(7, 2, 5, F32, True)],
)
def test_a_short_convolution(device, channels, taps, kept, dtype, is_packed):
    check(Convolution(channels, taps, kept, 4, dtype), is_packed, device)

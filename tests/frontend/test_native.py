"""The capture check of 16-bit models, which runs the graph with PyTorch's own matmuls and attention."""

from dataclasses import replace

import pytest
import torch
import torch.nn.functional as F
from torch import nn

from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from stitch.reference import chunked, interpreter, native
from tests.frontend.helpers import Function, captured, sources_at


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"attn_mask": torch.eye(6).bool().flip(0)}])
def test_native_products_agree_with_the_interpreter(options):
    def attend(q, k, v):
        return F.scaled_dot_product_attention(q, k, v, scale=0.5, enable_gqa=True, **options) @ q.mT

    capture = captured(attend, *(torch.randn(2, heads, 6, 8).half() for heads in (4, 2, 2)))
    sources, (name,) = sources_at(capture, {}), capture.graph.outputs
    expected = interpreter.run(capture.graph, sources, {})[name]
    torch.testing.assert_close(
        native.run(capture.graph, sources, {})[name].whole(), expected, atol=2e-2, rtol=1e-2
    )


def deep(late_error):
    """A model whose rounding is far beyond the tolerance. Its third call is off by `late_error`."""
    torch.manual_seed(0)
    layers = nn.ModuleList(nn.Linear(64, 64).bfloat16() for _ in range(8))
    capture = captured(Function(forward, layers=layers), torch.randn(16, 64).bfloat16())
    calls = iter([1, 1, 1 + late_error])
    model = Function(lambda self, x: forward(self, x, fused=False) * next(calls, 1), layers=layers)
    return replace(capture, program=replace(capture.program, model=model))


def forward(self, x, fused=True):
    for layer in self.layers:
        x = (3 * (layer(x) if fused else layer(x + 1) - layer.weight.sum(1))).sin()
    return x


def test_float64_is_needed_once_a_size_and_a_later_fault_still_shows(monkeypatch):
    exact, run = [], chunked.run
    monkeypatch.setattr(chunked, "run", lambda *args, **options: exact.append(1) or run(*args, **options))
    monkeypatch.setattr("stitch.frontend.check.check_hidden_state", lambda *args: None)
    check_capture(deep(0))
    assert len(exact) == 1
    with pytest.raises(ProgramError, match="differ on call 3"):
        check_capture(deep(1))

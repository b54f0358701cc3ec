"""`nn.TransformerEncoder` gives what its fused inference path gives."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from stitch.passes.manager import simplify
from stitch.reference import interpreter
from tests.frontend.helpers import captured, sources_at

pytestmark = pytest.mark.filterwarnings("ignore:.*nested.tensor")

PADDINGS = [
    [[0, 0, 0, 0], [0, 0, 1, 1]],
    [[0, 1, 1], [0, 0, 1]],
    [[0, 0, 1], [1, 1, 1]],
    [[0, 1, 0, 0, 1], [0, 0, 0, 1, 1]],  # With a hole.
]


class Encoder(nn.TransformerEncoder):
    def forward(self, x, padding):
        return super().forward(x, src_key_padding_mask=padding) + 1


@pytest.mark.parametrize(
    ("options", "dtype"),
    [
        ({}, torch.bool),
        pytest.param({"mask_check": False, "norm": nn.LayerNorm(8)}, torch.float32, marks=pytest.mark.slow),
        pytest.param({"enable_nested_tensor": False}, torch.bool, marks=pytest.mark.slow),
    ],
)
def test_padding_is_zeroed_exactly_where_pytorch_zeroes_it(options, dtype):
    torch.manual_seed(0)
    model = Encoder(nn.TransformerEncoderLayer(8, 2, 8, batch_first=True), 1, **options).eval()

    def arguments(rows):
        padding = torch.tensor(rows).bool()
        as_float = torch.zeros(padding.shape).masked_fill(padding, -torch.inf)
        return torch.randn(*padding.shape, 8), padding if dtype == torch.bool else as_float

    length = {1: Dim("length", min=2, max=9)}
    capture = captured(model, *arguments(PADDINGS[0]), dynamic_shapes=[length, length])
    check_capture(capture)
    assert type(model) is Encoder
    graph = simplify(capture.graph)
    for rows in PADDINGS:
        x, padding = arguments(rows)
        sources = capture.weight_sources() | {"x": x, "padding": padding}
        ours = interpreter.run(graph, sources, {"length": x.shape[1]})[graph.outputs[0]]
        with torch.no_grad():
            eager = model(x, padding)
        # Unpacked, a row of nothing but padding has no defined result.
        torch.testing.assert_close(ours[eager.isfinite()], eager[eager.isfinite()])


def test_a_layer_reads_a_float_mask_as_its_fused_path_does():
    layer = nn.TransformerEncoderLayer(8, 2, 8, batch_first=True).eval()
    x, mask = torch.randn(1, 4, 8), torch.full((4, 4), 0.5).triu(1)
    capture = captured(layer, x, mask)
    ours = interpreter.run(capture.graph, sources_at(capture, {}), {})[capture.graph.outputs[0]]
    with torch.no_grad():
        torch.testing.assert_close(ours, layer(x, mask))


def test_code_that_the_fused_path_skips_is_refused_until_that_path_is_off(monkeypatch):
    class Layer(nn.TransformerEncoderLayer):
        def _ff_block(self, x):
            return x.sin()

    layer, x = Layer(8, 2, 8, batch_first=True).eval(), torch.randn(1, 4, 8)
    with pytest.raises(ProgramError, match="Layer has its own _ff_block"):
        captured(layer, x)
    monkeypatch.setattr(torch.backends.mha, "_is_fastpath_enabled", False)
    assert "sin" in str(captured(layer, x).graph)

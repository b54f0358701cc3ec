"""`nn.TransformerEncoder` gives what its fused inference path gives."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.frontend.check import check_capture
from stitch.ir import interpreter
from stitch.ir.passes import simplify
from tests.frontend.helpers import captured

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
        ({"mask_check": False, "norm": nn.LayerNorm(8)}, torch.float32),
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

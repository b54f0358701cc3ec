import pytest
import torch

from stitch.ir import ops
from stitch.passes.lower.top_k_softmax import softmax_after_top_k
from stitch.reference import interpreter
from tests.frontend.helpers import captured, nodes_of


def router(x, dim=-1, along=-1, also=lambda probabilities: 0):
    probabilities = x.softmax(dim, dtype=torch.float32)
    shares, chosen = probabilities.topk(3)
    return shares / shares.sum(along, keepdim=True) + also(probabilities), chosen


@pytest.mark.parametrize(
    ("shape", "function", "is_moved"),
    [
        ((5, 16), router, True),
        ((1, 16), router, True),
        ((2, 3, 16), lambda x: router(x.bfloat16()), True),
        ((5, 16), lambda x: router(x, dim=0), False),
        ((5, 16), lambda x: router(x, along=0), False),
        ((5, 16), lambda x: router(x, also=torch.sum), False),
    ],
)
def test_only_a_softmax_that_is_normalised_again_moves(shape, function, is_moved):
    graph = captured(function, x := torch.randn(shape)).graph
    after = softmax_after_top_k(graph)
    (order,) = nodes_of(after, ops.Argsort)
    length = [node.shape[-1] for node in after.nodes if node.op == ops.Pointwise("exp")][-1]
    assert order.name == nodes_of(graph, ops.Argsort)[0].name and length == (3 if is_moved else 16)
    old, new = (interpreter.run(each, {graph.inputs[0].name: x}, {}) for each in (graph, after))
    torch.testing.assert_close([new[name] for name in after.outputs], [old[name] for name in graph.outputs])

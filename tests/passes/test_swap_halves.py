import pytest
import torch

from stitch.ir import ops
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.lower.swap_halves import swap_halves
from stitch.passes.manager import simplify
from stitch.reference import interpreter
from tests.kernels.checks import Function
from tests.support import capture_module


@pytest.mark.parametrize(
    ("function", "concats"),
    [
        (lambda x, y: torch.cat([-x[..., 4:], x[..., :4]], -1), 0),
        (lambda x, y: torch.stack([-x[..., 1::2], x[..., ::2]], -1).flatten(-2), 0),
        (lambda x, y: torch.cat([-x[..., 4:], y[..., :4]], -1), 1),
        (lambda x, y: torch.cat([-x[..., 4:], x[..., ::2]], -1), 1),
    ],
)
def test_only_two_halves_of_one_tensor_become_a_view(function, concats):
    x, y = torch.randn(2, 2, 3, 8)
    graph = remove_dead_code(swap_halves(simplify(capture_module(Function(function), [x, y]).graph)))
    assert sum(isinstance(node.op, ops.Concat) for node in graph.nodes) == concats
    sources = {node.name: value for node, value in zip(graph.inputs, (x, y), strict=True)}
    assert torch.equal(interpreter.run(graph, sources, {})[graph.outputs[0]], function(x, y))

"""Plans for weights that may change between calls."""

import pytest
import torch
from torch import nn

from stitch.ir.constant_values import find_weight_values, with_live_weights
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.planning.test_planner import graph_of
from tests.support import capture_module


def copies_of_weights(plan):
    values = find_weight_values(plan.graph)
    return [name for step in plan.steps for name in step.writes if name in values]


@pytest.mark.parametrize("name", ["llama_block", "llama_decode"])
def test_live_weights_are_read_in_place_and_never_early(name):
    plan = make_plan(with_live_weights(graph_of(name)), Target())
    live = {node.name for node in plan.graph.weights if node.op.live}
    assert len(live) >= 7
    assert live.isdisjoint(value for step in plan.packing for value in step.reads)
    assert live <= {value for step in plan.steps for value in step.reads}
    assert not any(map(plan.is_weight, live))
    assert not copies_of_weights(plan)


class DepthFirst(nn.Module):
    def __init__(self):
        super().__init__()
        self.weight = nn.Parameter(torch.randn(128, 256, dtype=torch.bfloat16))

    def forward(self, x):
        return x @ self.weight


def test_only_a_frozen_weight_is_transposed():
    graph = capture_module(DepthFirst(), [torch.randn(64, 128, dtype=torch.bfloat16)]).graph
    frozen, live = (make_plan(x, Target()) for x in (graph, with_live_weights(graph)))
    assert (len(frozen.packing), len(frozen.steps)) == (1, 1)
    assert (len(live.packing), len(live.steps)) == (0, 1)


def test_a_narrow_mlp_keeps_its_hidden_layer_on_chip():
    model = nn.Sequential(nn.Linear(64, 256), nn.ReLU(), nn.Linear(256, 64)).bfloat16()
    graph = capture_module(model, [torch.randn(16384, 64, dtype=torch.bfloat16)]).graph
    assert "b2b_gemm" in make_plan(with_live_weights(graph), Target()).passes

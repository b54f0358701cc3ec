"""The passes' work grows with a model's depth, and no faster."""

from unittest.mock import Mock

import torch

from stitch.passes.recognize import scores
from stitch.passes.recognize.attention import recognise_attention
from tests.frontend.helpers import captured


def test_the_roundings_of_a_graph_are_found_once(monkeypatch):
    def layers(x, weight):
        for _ in range(4):
            x = x.float().square().bfloat16() @ weight
        return x

    graph = captured(layers, *torch.ones(2, 8, 8, dtype=torch.bfloat16)).graph
    monkeypatch.setattr(scores, "explicit_roundings", walk := Mock(wraps=scores.explicit_roundings))
    recognise_attention(graph)
    assert walk.call_count == 1

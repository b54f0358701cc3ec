from typing import get_args

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.frontend.capture import key_of
from stitch.verify.inputs import masks
from stitch.verify.inputs.draws import DrawName, InputDraws
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import make_schedule
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.reference import Reference
from tests.support import capture_module

CPU = torch.device("cpu")


class Indexed(nn.Module):
    def __init__(self):
        super().__init__()
        self.table = nn.Embedding(50, 8)

    def forward(self, ids, places, cache, x):
        return cache.index_copy(0, places, self.table(ids)), x.sum(0)


@pytest.fixture(scope="module")
def indexed():
    inputs = [torch.tensor([1, 1, 2, 0]), torch.tensor([5, 2, 7, 0]), torch.zeros(9, 8), torch.rand(400, 3)]
    captured = capture_module(Indexed(), inputs)
    return InputDraws(captured.graph, inputs, Randomness(CPU, 0))


def test_indices_cover_their_range_and_never_race(indexed):
    draws = [list(indexed.draw(draw, {}).values()) for draw in get_args(DrawName)]
    ids = torch.cat([draw[0] for draw in draws])
    assert (ids.min(), ids.max()) == (0, 49)
    assert all(len(set(draw[1].tolist()) & set(range(9))) == 4 for draw in draws)


@pytest.mark.parametrize(("draw", "row"), [("spike first", 0), ("spike last", -1)])
def test_a_spike_carries_half_of_the_dimension_that_is_reduced(indexed, draw, row):
    squares = list(indexed.draw(draw, {}).values())[3].square()
    assert (squares[row] / squares.sum(0)).tolist() == pytest.approx([0.5] * 3, abs=0.1)


def test_no_two_rows_of_a_large_draw_are_alike():
    rows = Randomness(CPU, 0).normal((1024, 2048), torch.float32)
    assert len(rows[:, :2].unique(dim=0)) == 1024


@pytest.mark.parametrize("size", [1, 4, 9])
def test_a_causal_mask_stays_causal_at_any_size(size):
    def causal(n):
        return torch.full((1, n, n), -torch.inf).triu(1)

    assert masks.is_mask(causal(6))
    assert torch.equal(masks.draw_mask(causal(6), (1, size, size), Randomness(CPU, 0)), causal(size))


@pytest.mark.parametrize("row", [[1] * 8, [1] * 5 + [0] * 3, [0] * 3 + [1] * 5])
def test_padding_becomes_ragged_and_keeps_its_side(row):
    drawn = masks.draw_mask(torch.tensor([row] * 2), (64, 8), Randomness(CPU, 0))
    lengths = drawn.sum(1)
    assert lengths.min() >= 1 and len(lengths.unique()) > 4
    assert torch.equal(drawn, drawn.sort(descending=row[0] == 1).values)


class Deep(nn.Module):
    def __init__(self):
        super().__init__()
        layers = [(nn.Linear(32, 32), nn.BatchNorm1d(32), nn.ReLU()) for _ in range(12)]
        self.layers = nn.Sequential(*(part for layer in layers for part in layer))
        self.register_buffer("causal", torch.ones(32, 32).tril())

    def forward(self, x):
        return self.layers(x) @ self.causal


def test_random_weights_are_valid_and_keep_a_deep_models_signal():
    x = torch.rand(16, 32)
    reference = Reference.of(capture_module(Deep().eval(), [x]))
    graph, sets = reference.graph, WeightSets(reference, CPU, seed=0)
    given, drawn = sets.get("given", {}), sets.get("he-scaled", {})

    def spread(weights):
        output = reference.run_eager(weights.values | {graph.inputs[0].name: x})[graph.outputs[0]]
        return output.std(0).mean() / output.abs().mean()

    assert spread(given) < 1e-3 < 0.1 < spread(drawn)
    for node in (node for node in graph.weights if node.dtype.is_float):
        assert torch.equal(drawn.values[node.name], given.values[node.name]) == (key_of(node) == "causal")
        assert "running_var" not in key_of(node) or drawn.values[node.name].min() > 0


def wide_layer(dynamic):
    rows = torch.zeros(1, 1024).expand(100_000, 1024)
    return capture_module(
        nn.Linear(1024, 1024), [rows], dynamic and [{0: Dim("rows", min=1, max=200_000)}]
    ).graph


def test_a_gpu_gets_the_example_and_both_ends_and_a_cpu_small_sizes():
    graph = wide_layer(dynamic=True)
    on_gpu, on_cpu = (make_schedule(graph, device, True, "key") for device in ("cuda", "cpu"))
    sizes = {case.sizes["rows"] for case in on_gpu.cases}
    assert {1, 100_000, 200_000} < sizes and any(size % 2 and size > 1 for size in sizes)
    assert {case.weights for case in on_gpu.cases} == {"given", "he-scaled", "own-scale"}
    assert max(case.sizes["rows"] for case in on_cpu.cases) == 515
    assert on_cpu.left_out == [{"rows": 100_000}, {"rows": 200_000}]


def test_a_large_static_model_is_too_much_for_a_cpu():
    assert make_schedule(wide_layer(dynamic=None), "cpu", True, "key").cases == []


def test_an_example_of_one_token_is_also_verified_between_the_ends_of_its_range():
    shapes = ({0: Dim("tokens", min=1, max=512)},)
    graph = capture_module(nn.Linear(4, 4), [torch.randn(1, 4)], shapes).graph
    assert {case.sizes["tokens"] for case in make_schedule(graph, "cuda", True, "").cases} == {1, 23, 512}

import random

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from stitch.errors import UsageError
from stitch.ir.symbolic.expr import evaluate
from stitch.passes.manager import simplify
from stitch.reference import chunked, interpreter
from tests.frontend.helpers import Function, captured, sources_at
from tests.models.random_graphs import random_program
from tests.support import capture_module


def assert_same_in_chunks(monkeypatch, graph, sources, huge, chunk, **options):
    monkeypatch.setattr(chunked, "HUGE", huge)
    monkeypatch.setattr(chunked, "CHUNK", chunk)
    names, sizes = [node.name for node in graph.nodes], graph.example_sizes
    wanted = interpreter.run_nodes(graph, names, sources, graph.results, sizes, **options)
    got = chunked.run_nodes(graph, names, sources, graph.results, sizes, **options)
    tolerance = {"rtol": 1e-9, "atol": 1e-9} if options.get("exact") else {}
    for name, result in got.items():
        # Only a value that was computed whole is narrowed. A source or a view stays in float64.
        may_narrow = graph[name].dtype.is_half and chunked.are_bulky(graph, graph.results, sizes)
        if options.get("exact") and may_narrow and result.whole().dtype == torch.float32:
            wanted[name] = wanted[name].float()
        torch.testing.assert_close(result.whole(), wanted[name], equal_nan=True, **tolerance)
        in_order = torch.cat(list(result.pieces()))
        torch.testing.assert_close(in_order, wanted[name].flatten(), equal_nan=True, **tolerance)
    return got


def mixed(self, x, index):
    y = self.norm(self.conv(x))
    rows = F.max_pool2d(y, 3, 1, 1).softmax(1).flatten(2)
    return (
        self.up(y) / y.norm(),
        torch.cat([rows.cumsum(2), rows.flip(0)], 1) @ rows.mT,
        F.pad(x, (0, 0, 0, 0, 0, 0, 9, 1), value=2.0).triu(1),
        F.scaled_dot_product_attention(y, y, y, is_causal=True),
        x[:, index].argmax(0),
        x.amin(),
    )


@pytest.fixture(scope="module")
def capture():
    layers = {"conv": nn.Conv2d(4, 6, 3), "norm": nn.BatchNorm2d(6), "up": nn.ConvTranspose2d(6, 5, 3, 2)}
    return captured(Function(mixed, **layers), torch.randn(5, 4, 7, 9), torch.tensor([3, 0, 0, 2, 1]))


@pytest.mark.parametrize("options", [{}, {"exact": True, "tf32": "truncate"}], ids=str)
def test_chunks_give_the_interpreters_results(monkeypatch, capture, options):
    got = assert_same_in_chunks(monkeypatch, capture.graph, sources_at(capture, {}), 300, 200, **options)
    assert sum(result.is_recomputed for result in got.values()) == 4


def test_no_step_computes_more_than_a_chunk_of_a_huge_tensor(monkeypatch):
    def normalised(x, weight):
        y = F.batch_norm(x, None, None, training=True).softmax(-1) @ weight
        return y / y.norm()

    capture, counts = captured(normalised, torch.randn(7, 6, 50), torch.randn(50, 40)), []
    original = interpreter.Evaluator.evaluate

    def counting(self, node, operands):
        counts.extend([evaluate(node.type.numel, {}), *(x.numel() for x in operands)])
        return original(self, node, operands)

    monkeypatch.setattr(interpreter.Evaluator, "evaluate", counting)
    monkeypatch.setattr(chunked, "HUGE", 1000)
    monkeypatch.setattr(chunked, "CHUNK", 500)
    (result,) = chunked.run(capture.graph, sources_at(capture, {}), {}, exact=True).values()
    assert sum(map(len, result.pieces())) == 7 * 6 * 40
    assert max(counts) <= 500


def test_an_index_out_of_range_raises_before_anything_is_read(monkeypatch):
    monkeypatch.setattr(chunked, "HUGE", 100)
    capture = captured(lambda table, index: table[index] * 2, torch.randn(5, 9), torch.arange(40) % 5)
    sources = sources_at(capture, {})
    sources[capture.graph.inputs[1].name][-1] = 5
    with pytest.raises(UsageError, match="out of range"):
        chunked.run(capture.graph, sources, {})


@pytest.mark.parametrize("seeds", [range(1), pytest.param(range(1, 60), marks=pytest.mark.slow)], ids=str)
def test_random_graphs_give_the_same_in_chunks(monkeypatch, seeds):
    for seed in seeds:
        program = random_program(random.Random(seed))
        capture = capture_module(program.model(), program.calls[0])
        for graph in (capture.graph, simplify(capture.graph)):
            largest = max(evaluate(graph[name].type.numel, {}) for name in graph.results)
            size = max(largest, program.calls[0][0].numel(), 40) // 5
            assert_same_in_chunks(monkeypatch, graph, sources_at(capture, {}), size, size, exact=True)


def test_bulky_results_of_16_bits_are_stored_in_float32(monkeypatch):
    capture = capture_module(Function(lambda self, x: (x.sin(), x.cos())), [torch.randn(64).bfloat16()])
    got = assert_same_in_chunks(monkeypatch, capture.graph, sources_at(capture, {}), 100, 100, exact=True)
    assert [x.whole().dtype for x in got.values()] == [torch.float32] * 2


@pytest.mark.parametrize("options", [{}, {"exact": True}], ids=str)
def test_weights_widened_in_pieces_give_the_same_results(monkeypatch, options):
    def lookup(self, x, index):
        weight = self.linear.weight
        return self.linear(x + self.table(index)), x @ weight.T.expand(2, -1, -1), weight.T, weight.T.sum(0)

    model = Function(lookup, table=nn.Embedding(50, 24), linear=nn.Linear(24, 150)).bfloat16()
    capture = capture_module(model, [torch.randn(2, 3, 24).bfloat16(), torch.randint(50, (2, 3))])
    graph, sources = capture.graph, sources_at(capture, {})
    whole = interpreter.run(graph, sources, {}, **options)
    monkeypatch.setitem(interpreter.PIECE, "cpu", 100)
    tolerance = {"rtol": 1e-12, "atol": 1e-12} if options else {}
    torch.testing.assert_close(interpreter.run(graph, sources, {}, **options), whole, **tolerance)
    assert_same_in_chunks(monkeypatch, graph, sources, 1000, 500, **options)

import math

import pytest
import torch

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.types import DType
from stitch.passes.canonical.cse import merge_common_subexpressions
from stitch.passes.canonical.dce import remove_dead_code
from stitch.passes.manager import simplify
from stitch.reference import interpreter
from tests.frontend.helpers import assert_matches_eager, captured, nodes_of


@pytest.fixture
def b():
    return Builder()


def given(b, dtype=DType.FLOAT32, position=0):
    return b.add(ops.Input(position), [], (4,), dtype, "x")


def test_dead_code_goes_but_sources_and_mutations_stay(b):
    x, unused = given(b), given(b, position=1)
    b.pointwise("exp", x)
    update = b.pointwise("neg", x)
    assert remove_dead_code(b.finish([], {"x": update})).nodes == (x, unused, update)


def test_equal_values_are_computed_once(b):
    x = given(b)
    sums = [b.pointwise("add", x, math.nan), b.pointwise("add", math.nan, x)]
    differences = [b.pointwise("sub", x, 2.0), b.pointwise("sub", 2.0, x)]
    first, second, third, fourth = merge_common_subexpressions(b.finish(sums + differences)).outputs
    assert first == second and third != fourth


def test_values_that_python_calls_equal_are_kept_apart(b):
    constants = [b.full(0.0, (), DType.FLOAT32), b.full(-0.0, (), DType.FLOAT32)]
    constants += [b.full(1, (), DType.INT32), b.full(True, (), DType.BOOL)]
    draws = [b.add(ops.Random(position, "normal"), [], (), DType.FLOAT32) for position in range(2)]
    assert len(set(merge_common_subexpressions(b.finish(constants + draws)).outputs)) == 6


@pytest.mark.parametrize(
    ("function", "constant", "vanishes"),
    [
        ("mul", 1.0, True),
        ("div", 1.0, True),
        ("sub", 0.0, True),
        ("add", -0.0, True),
        ("add", 0.0, False),
        ("mul", 0.0, False),
    ],
)
def test_only_exact_identities_vanish(b, function, constant, vanishes):
    graph = b.finish([b.pointwise(function, given(b), constant)])
    simple = simplify(graph)
    assert (simple.outputs == ("x",)) == vanishes
    sources = {"x": torch.tensor([-0.0, 0.0, math.inf, -3.0])}
    before, after = (interpreter.run(g, sources, {})[g.outputs[0]] for g in (graph, simple))
    assert before.view(torch.int32).equal(after.view(torch.int32))


def test_a_cast_there_and_back_vanishes_only_if_it_widens(b):
    x = given(b)
    trips = [b.cast(b.cast(x, via), x.dtype) for via in (DType.FLOAT64, DType.FLOAT16)]
    assert simplify(b.finish(trips)).outputs == ("x", trips[1].name)


def test_indexing_by_positions_becomes_a_view():
    def look_up(table):
        positions = torch.cat([torch.zeros(1, dtype=torch.long), torch.arange(1, 4)])
        return table[positions * 2 + 1], (positions < 4).float() * 3, positions.to(torch.int8) * 100

    graph = assert_matches_eager(captured(look_up, torch.randn(8, 3)))
    assert [type(graph[name].op) for name in graph.outputs[:2]] == [ops.View, ops.Full]
    assert not nodes_of(graph, ops.Gather)


def test_the_debug_switch_prints_the_graph_after_each_pass(b, monkeypatch, capsys):
    monkeypatch.setenv("STITCH_DEBUG", "1")
    simplify(b.finish([given(b)]))
    assert "--- after constant_fold (unchanged)\nx: float32[4]" in capsys.readouterr().err

"""Grouped matmuls as sums and as tiles, however unevenly the rows fall among the groups."""

import pytest
import torch

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.symbolic.expr import evaluate, var
from stitch.ir.types import DType, Symbol
from stitch.ir.validate import validate
from stitch.passes.lower.grouped_matmul import decompose_grouped_matmuls
from stitch.reference import interpreter

DEPTH, COLUMNS = 3, 5


def grouped(rows, count, symbols=()):
    b = Builder(symbols)
    x = b.add(ops.Input(0), [], (rows, DEPTH), DType.FLOAT32, "x")
    stored = b.add(ops.Input(1), [], (count, COLUMNS, DEPTH), DType.FLOAT32, "weights")
    groups = b.add(ops.Input(2), [], (rows,), DType.INT64, "groups")
    return b.finish([b.add(ops.GroupedMatmul(), [x, b.transpose(stored), groups], (rows, COLUMNS), x.dtype)])


def assert_right(graph, rows, count, sizes):
    lowered = decompose_grouped_matmuls(graph)
    validate(lowered)
    x, weights, places = torch.randn(rows, DEPTH), torch.randn(count, COLUMNS, DEPTH), torch.arange(rows)
    routings = [torch.randint(count, (rows,)), places * 0, places * 0 + count - 1, (places // 129) % count]
    for groups in routings:
        expected = torch.einsum("rk,rnk->rn", x, weights[groups])
        for each in (graph, lowered):
            (result,) = interpreter.run(each, {"x": x, "weights": weights, "groups": groups}, sizes).values()
            torch.testing.assert_close(result, expected)
    return lowered


@pytest.mark.parametrize(
    ("rows", "count", "gemms"),
    [(1, 8, 0), (16, 8, 0), (17, 8, 1), (129, 8, 2), (1000, 7, 2), (3000, 16, 2), (300, 2, 1), (300, 1, 1)],
)
def test_every_routing_is_right(rows, count, gemms):
    lowered = assert_right(grouped(rows, count), rows, count, {})
    assert sum(isinstance(node.op, ops.Matmul) for node in lowered.nodes) == gemms


@pytest.mark.parametrize("example", [1, 40])
def test_one_form_serves_the_whole_range(example):
    graph = grouped(2 * var("n"), 9, [Symbol("n", 1, 2000, example)])
    for n in (1, 64, 65, 700, 2000):
        assert_right(graph, 2 * n, 9, {"n": n})


def test_tiles_copy_at_most_half_of_the_matrices():
    lowered = decompose_grouped_matmuls(grouped(32768, 128))
    copies = [n for n in lowered.nodes if isinstance(n.op, ops.Gather) and n.shape[1:] == (DEPTH, COLUMNS)]
    assert [evaluate(node.shape[0], {}) for node in copies] == [63]


@pytest.mark.parametrize("group", [-1, 4])
def test_a_group_out_of_range_is_an_error(group):
    sources = {"x": torch.ones(1, DEPTH), "weights": torch.ones(4, COLUMNS, DEPTH)}
    with pytest.raises(UsageError, match="out of range"):
        interpreter.run(grouped(1, 4), sources | {"groups": torch.tensor([group])}, {})

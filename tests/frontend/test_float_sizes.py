"""Sizes that Python computes through floats are right at every size, or refused."""

from math import ceil, floor

import pytest
import torch
from torch.export import Dim

from stitch.errors import ProgramError
from stitch.ir.symbolic.expr import evaluate_shape
from tests.frontend.helpers import captured


def graph_of(sizes, low, high):
    def forward(x):
        return [x.new_ones(size(x.shape[0]) + 2) for size in sizes]

    return captured(forward, torch.ones(low + 1), dynamic_shapes=[{0: Dim("n", min=low, max=high)}]).graph


@pytest.mark.parametrize(
    "size",
    [lambda n: floor(5 * (n / 35) * 7), lambda n: floor(n * 0.35 * 2), lambda n: ceil(n * 0.1 + n * 0.4)],
)
def test_a_size_that_depends_on_the_order_of_its_floats_is_refused_or_right(size):
    try:
        graph = graph_of([size], 11, 3000)
    except ProgramError as error:
        assert "a float's rounding at n = " in error.cause
    else:
        shape = graph[graph.outputs[0]].shape
        assert all(evaluate_shape(shape, {"n": n}) == (size(n) + 2,) for n in range(11, 3001))


def folded(n):
    return floor(5 * (n / 35) * 7)


def under_autocast(x):
    with torch.autocast("cpu", enabled=False):
        return x.new_ones(folded(x.shape[0]))


@pytest.mark.parametrize(
    "forward",
    [
        under_autocast,
        lambda x: (x.new_ones(floor(35 * (x.shape[0] / 35))), x.new_ones(folded(x.shape[0]))),
        lambda x: x * (round(5 * (x.shape[0] / 70) * 7) * 0.5),
    ],
    ids=["in a subgraph", "beside its folded twin", "as a factor"],
)
def test_it_is_found_wherever_export_puts_it(forward):
    with pytest.raises(ProgramError, match="rounding at n = 19"):
        captured(forward, torch.ones(12), dynamic_shapes=[{0: Dim("n", min=11, max=60)}])


def test_sizes_whose_rounding_is_known_need_no_trial_however_wide_the_range():
    sizes = [
        lambda n: floor(n * 0.7),
        lambda n: ceil(n / 3),
        lambda n: floor(7 * (n / 35)),
        lambda n: floor(n * 0.5 * 0.5 + 0.5),
    ]
    graph = graph_of(sizes, 11, 10**8)
    for size, name in zip(sizes, graph.outputs, strict=True):
        for n in (*range(11, 400), *range(10**8 - 100, 10**8)):
            assert evaluate_shape(graph[name].shape, {"n": n}) == (size(n) + 2,)
    with pytest.raises(ProgramError, match="too many values"):
        graph_of([lambda n: ceil(n * 0.7 * 3)], 11, 10**8)

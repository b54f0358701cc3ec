"""Expressions, bounds and index maps, against brute force."""

import itertools
import math
import operator

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import evaluate, evaluate_shape, maximum, minimum, parse, split_multiples, var
from stitch.ir.symbolic.index import axes, compose, linear_form, over, reshaped, unflatten

seeded = settings(max_examples=100, derandomize=True, deadline=None, database=None)

N = var("n")
EXTENTS = {"i": 6, "j": N, "k": 2 * N}
BOUNDS = Bounds({"n": (1, 4)}, EXTENTS)
POINTS = [
    {"n": n, "i": i, "j": j, "k": k}
    for n in range(1, 5)
    for i, j, k in itertools.product(range(6), range(n), range(2 * n))
]
GRID = {name: np.array([point[name] for point in POINTS]) for name in POINTS[0]}

# Each term is an expression together with its values over the grid, worked out by NumPy alone.
leaves = st.sampled_from([(var(name), values) for name, values in GRID.items()]) | st.integers(-5, 12).map(
    lambda number: (number, np.full(len(POINTS), number))
)
divisors = st.sampled_from(
    [(d, d) for d in (1, 2, 3, 4, 6, 12, -3)]
    + [(f(N), f(GRID["n"])) for f in (lambda n: n, lambda n: 2 * n, lambda n: n + 1)]
)
OPERATIONS = [(f, f) for f in (operator.add, operator.add, operator.sub, operator.mul)]
OPERATIONS += [(minimum, np.minimum), (maximum, np.maximum)]
DIVISIONS = [(f, f) for f in (operator.floordiv, operator.mod)]


def combine(operation, left, right):
    return operation[0](left[0], right[0]), operation[1](left[1], right[1])


terms = st.recursive(
    leaves,
    lambda inner: (
        st.builds(combine, st.sampled_from(OPERATIONS), inner, inner)
        | st.builds(combine, st.sampled_from(DIVISIONS), inner, divisors)
        | st.builds(combine, st.just(OPERATIONS[3]), inner, divisors)
    ),
    max_leaves=7,
)


def over_grid(size, grid=GRID):
    return eval(str(size), {"min": np.minimum, "max": np.maximum}, dict(grid))


@seeded
@given(terms)
def test_an_expression_keeps_its_value_through_printing_parsing_and_evaluation(term):
    size, values = term
    assert np.all(over_grid(size) == values)
    assert np.all(over_grid(parse(str(size))) == values)
    assert [evaluate(size, point) for point in POINTS[::37]] == list(values[::37])


@seeded
@given(terms)
def test_simplifying_keeps_the_value_and_the_interval_holds_it(term):
    size, values = term
    assert np.all(over_grid(BOUNDS.simplify(size)) == values)
    low, high = BOUNDS.interval(size)
    assert low <= values.min() and values.max() <= high


@seeded
@given(terms, terms)
def test_at_most_never_claims_too_much(left, right):
    assert not BOUNDS.at_most(left[0], right[0]) or np.all(left[1] <= right[1])


@seeded
@given(terms, divisors)
def test_splitting_off_multiples_loses_nothing(term, divisor):
    quotient, rest = split_multiples(term[0], divisor[0])
    assert np.all(over_grid(quotient) * divisor[1] + over_grid(rest) == term[1])


@pytest.mark.parametrize("text", ["__import__('os')", "n ** 2", "1 // 0", "n +", "1.5"])
def test_parse_refuses_what_is_not_a_size(text):
    with pytest.raises(ValueError, match="not a size expression"):
        parse(text)


@st.composite
def regroupings(draw):
    """Three shapes with the same number of elements."""
    factors = draw(st.lists(st.sampled_from([1, 2, 2, 3, 4, N, N + 1]), min_size=1, max_size=4))

    def shape():
        groups = [draw(st.integers(0, 2)) for _ in factors]
        return tuple(
            math.prod(f for f, g in zip(factors, groups, strict=True) if g == dim) for dim in range(3)
        )

    return shape(), shape(), shape()


def reshape_map(source, shape):
    bounds = over(Bounds({"n": (1, 4)}), shape)
    return reshaped(source, shape, bounds), bounds


@settings(seeded, max_examples=100)
@given(regroupings(), st.permutations(range(3)))
def test_composed_reshapes_and_permutations_point_where_numpy_does(shapes, order):
    first, second, third = shapes
    permuted = tuple(second[dim] for dim in order)
    outer, bounds = reshape_map(permuted, third)
    index = compose(reshape_map(first, second)[0], tuple(outer[order.index(d)] for d in range(3)), bounds)
    for n in (1, 3):
        a, b, c = (evaluate_shape(shape, {"n": n}) for shape in shapes)
        source = np.arange(math.prod(a)).reshape(a)
        grid = {"n": n} | {f"i{dim}": positions for dim, positions in enumerate(np.indices(c))}
        found = source[tuple(over_grid(position, grid) for position in index)]
        assert np.all(found == source.reshape(b).transpose(order).reshape(c))


def test_a_reshape_and_its_inverse_cancel():
    split, merged = (2, N, 3, 4), (2 * N, 12)
    back, bounds = reshape_map(merged, split)
    assert compose(reshape_map(split, merged)[0], back, bounds) == axes(split)


def test_a_reshape_leaves_alone_the_sums_that_it_does_not_touch():
    shape = (2, 4, N + 1, N + 1)
    i, j, k, m = axes(shape)
    assert reshape_map((8, N + 1, N + 1), shape)[0] == (i * 4 + j, k, m)


def test_an_index_times_a_sum_is_bounded_as_a_whole():
    bounds = Bounds({"n": (2, 99)}, {"i": N - 1, "j": N - 1})
    assert bounds.within(var("i") * (N - 1) + var("j"), (N - 1) * (N - 1))
    assert bounds.at_most(1, (N - 1) * (N - 1))


def test_digits_recombine_when_the_number_holds_a_division():
    i, j = var("i"), var("j")
    number = 2 * i + j // 2
    assert Bounds({}, {"i": 99, "j": 4}).simplify(number % 7 + (4 * i + j) // 14 * 7) == number


def test_linear_form_gives_strides_only_for_linear_addresses():
    i, j = axes((4, 5))
    assert linear_form(i * N + 2 * j + 7, (4, 5)) == (7, (N, 2))
    assert linear_form(i // 2 + j, (4, 5)) is None
    assert linear_form(i * j, (4, 5)) is None


def test_what_one_range_showed_is_not_remembered_for_another():
    i, n = var("i"), var("n")
    short, long = (Bounds({"n": (1, most)}, {"i": n}) for most in (8, 9))
    assert (short.simplify(i % 8), long.simplify(i % 8)) == (i, i % 8)
    assert short.with_indices({"i": n + 1}).simplify(i % 8) == i % 8
    assert (unflatten(i, (2, 8), short), unflatten(i, (2, 8), long)) == ((0, i), (i // 8, i % 8))


def test_what_one_substitution_gave_is_not_remembered_for_another():
    i, j = var("i"), var("j")
    bounds, values = Bounds({}, {"i": 8, "j": 4}), {"i": j}
    assert (bounds.simplify(i % 4), bounds.simplify(i % 4, values)) == (i % 4, j)
    values["i"] = 6
    assert bounds.simplify(i % 4, values) == 2

"""Captures, commutativity, alternatives, and steps through views and casts."""

import pytest

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.pattern import capture, cast, constant, pointwise, through, value_of
from stitch.ir.types import DType

X, Y = capture("x"), capture("y")


@pytest.fixture
def made():
    builder = Builder()
    return builder, *(builder.add(ops.Input(k), [], (4, 4), DType.FLOAT32, "ab"[k]) for k in range(2))


def test_only_a_commutative_function_matches_in_either_order(made):
    builder, a, b = made

    def readings(pattern, function):
        return [found["x"].name for found in pattern.matches(builder, builder.pointwise(function, a, b))]

    assert readings(X * Y, "mul") == ["a", "b"]
    assert readings(X - Y, "sub") == ["a"]
    assert readings(X + Y, "mul") == []
    assert readings(X + Y | Y - X, "sub") == ["b"]


def test_a_name_stands_for_one_node(made):
    builder, a, b = made
    silu, gate = X * pointwise("sigmoid", X), builder.pointwise("sigmoid", a)
    assert silu.match(builder, builder.pointwise("mul", gate, a))["x"] == a
    assert silu.match(builder, builder.pointwise("mul", gate, b)) is None


def test_a_condition_sees_the_captures(made):
    builder, a, _ = made
    enlarged = (X * constant("by")).where(lambda _, found: value_of(found["by"]) > 1)
    assert enlarged.match(builder, builder.pointwise("mul", 2.0, a))["x"] == a
    assert enlarged.match(builder, builder.pointwise("mul", 0.5, a)) is None


def test_through_passes_views_and_casts_but_no_padding(made):
    builder, a, _ = made
    exp = builder.pointwise("exp", a)
    turned = builder.transpose(exp)
    narrow = builder.cast(turned, DType.FLOAT16)
    pattern = pointwise("exp", X)
    assert through(pattern).match(builder, narrow).inner == (narrow, turned, exp)
    assert through(pattern, cast()).match(builder, narrow) is None
    padded = builder.view(exp, (5, 4), builder.copy(exp).op.index, fill=0)
    assert through(pattern).match(builder, padded) is None

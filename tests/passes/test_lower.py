"""A plan's graph computes what the graph that it was made from does."""

import pytest
import torch
from hypothesis import assume, given, settings
from hypothesis import strategies as st

from stitch.ir import ops
from stitch.ir.builder import Builder
from stitch.ir.graph import Precision
from stitch.ir.types import DType
from stitch.ir.validate import validate
from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.reference import arithmetic, interpreter
from stitch.target.spec import Target
from tests.kernels.checks import Function, check


@pytest.mark.parametrize("examples", [25, pytest.param(300, marks=pytest.mark.slow)])
def test_every_form_of_a_convolution(examples):
    settings(max_examples=examples, derandomize=True, deadline=None)(given(st.data())(check_a_convolution))()


def check_a_convolution(data):
    rank, transposed = data.draw(st.integers(1, 3)), data.draw(st.booleans())

    def each(low, high):
        return data.draw(st.tuples(*[st.integers(low, high)] * rank))

    groups, channels, filters = (
        data.draw(st.sampled_from(x)) for x in ((1, 1, 1, 2), (1, 3, 8, 32), (2, 12))
    )
    kernel, stride, padding, dilation, space = each(1, 4), each(1, 3), each(0, 3), each(1, 2), each(1, 7)
    extra = tuple(data.draw(st.integers(0, step - 1)) for step in stride) if transposed else ()
    op = ops.Convolution(stride, padding, dilation, groups, transposed, extra)
    bank = (channels * groups, filters) if transposed else (filters * groups, channels)
    torch.manual_seed(0)
    values = {"x": torch.randn(2, channels * groups, *space), "w": torch.randn(*bank, *kernel)}
    try:
        expected = arithmetic.convolution(op, values["x"].double(), values["w"].double()).tanh()
    except RuntimeError:
        assume(False)

    builder = Builder(
        precision=Precision(data.draw(st.booleans()), data.draw(st.sampled_from((True, True, False))))
    )
    x = builder.add(ops.Input(0), [], values["x"].shape, DType.FLOAT32, "x")
    weight = builder.add(ops.Weight("w"), [], values["w"].shape, DType.FLOAT32, "w")
    result = builder.pointwise("tanh", builder.add(op, [x, weight], expected.shape, DType.FLOAT32))
    plan = make_plan(builder.finish([result]), Target())

    validate(plan.graph)
    assert all(step_source(plan, step) for step in plan.by_source.values())
    (actual,) = interpreter.run(plan.graph, values, {}, exact=True).values()
    torch.testing.assert_close(actual, expected)


@pytest.mark.parametrize(
    ("batch", "m", "k", "n", "kernel"),
    [(300, 3, 3, 3, "loops"), (8, 3, 3, 3, "cublaslt"), (300, 32, 8, 32, "cublaslt")],
)
def test_only_many_tiny_matmuls_are_written_out(batch, m, k, n, kernel):
    plan = check(Function(torch.matmul), [torch.randn(batch, m, k).half(), torch.randn(batch, k, n).half()])
    assert [step.strategy.name for step in plan.steps] == [kernel]

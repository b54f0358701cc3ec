"""What is fused with what. These read plans; tests/kernels runs the code that is generated from them."""

import copy

import pytest
import torch
from torch.nn import functional as F

from stitch.ir import ops
from stitch.kernels.conv.direct_tiles import rank_direct_tiles
from stitch.passes.manager import run_passes
from stitch.planning.pass_context import pass_context
from stitch.planning.planner import make_plan
from stitch.schedule.fusion.direct_convolution import fits, plain_problem
from stitch.schedule.fusion.materialize import choose_materialized
from stitch.schedule.layout.assign import place_values
from stitch.schedule.layout.broadcast_order import order_broadcasts
from stitch.schedule.layout.concat_elimination import eliminate_concatenations
from stitch.schedule.plan import GemmEpilogue, LoopNest, Plan, PooledEpilogue
from stitch.target.spec import Target
from tests.kernels.checks import Function
from tests.schedule.stored_forms import domain_in_format_1
from tests.support import capture_module


def graph_of(function, *shapes):
    return capture_module(Function(function), [torch.randn(shape) for shape in shapes]).graph


def plan_of(function, *shapes):
    return make_plan(graph_of(function, *shapes), Target())


def placement_of(function, *shapes):
    rewritten = run_passes(graph_of(function, *shapes), pass_context(Target()))
    return place_values(rewritten.graph, fuse_epilogues=True)


def rotated(y):
    return y + y.view(128, 4, 2, 16).flip(2).reshape(128, 128)


@pytest.mark.parametrize(
    ("function", "columns", "ratio", "window"),
    [
        (lambda y: (y + 1).relu(), [(0, 128)], 1, 1),
        (lambda y: (y[:, :64].relu(), y[:, 64:] * 2), [(0, 64), (64, 128)], 1, 1),
        (lambda y: F.silu(y[:, 0::2]) * y[:, 1::2], [(0, 64)], 2, 2),
        (rotated, [(0, 128)], 1, 32),
    ],
)
def test_an_epilogue_maps_its_columns_to_the_gemms(function, columns, ratio, window):
    (step,) = plan_of(lambda a, b: function(a @ b), (128, 16), (16, 128)).steps
    assert isinstance(step.domain, GemmEpilogue)
    assert list(step.domain.column_ranges.values()) == columns
    assert (step.domain.column_ratio, step.domain.column_window) == (ratio, window)


@pytest.mark.parametrize("function", [lambda y: y + y.T, lambda y: y + y.flip(0), lambda y: y.amax(1)])
def test_what_reads_other_rows_or_reduces_is_no_epilogue(function):
    plan = plan_of(lambda a, b: function(a @ b), (128, 16), (16, 128))
    assert [type(step.domain) for step in plan.steps] == [GemmEpilogue, LoopNest]


def test_a_direct_convolution_pools_only_small_windows():
    def pooled(x, w):
        first, second, third = (F.conv2d(x[i], w[i]) for i in range(3))
        return F.max_pool2d(first, 3, 2, 1), second.amin(1), third.amax((2, 3))

    plan = plan_of(pooled, (3, 4, 3, 34, 34), (3, 16, 3, 3, 3))
    found = [step.domain for step in plan.steps if isinstance(step.domain, PooledEpilogue)]
    assert [(x.pooling[-1][1], x.column_window) for x in found] == [((3, 2, 1), 1), ((1, 1, 0), 16)]


def test_a_direct_convolution_fits_exactly_if_the_search_finds_a_tile():
    op, answers = ops.Convolution((1, 1), (0, 0), (1, 1)), []
    for arch in ("sm_80", "sm_90"):
        for channels in (3, 64, 128, 256):
            problem, target = plain_problem(op, (64, channels, 3, 3), (2, 6, 6)), Target(arch=arch)
            answers.append(fits(problem, target.limits))
            assert answers[-1] == bool(rank_direct_tiles(problem, target))
    assert answers[:4] != answers[4:]


@pytest.mark.parametrize(
    ("shared", "is_materialized"),
    [(lambda x, y: x.exp(), True), (lambda x, y: x + 1, False), (lambda x, y: x + y, True)],
    ids=["costly", "cheap", "reads two tensors"],
)
def test_a_value_with_two_uses_is_materialized_if_that_saves_work(shared, is_materialized):
    def function(x, y):
        value = shared(x, y)
        return value.amax(0), value.amax(1)

    placement = placement_of(function, (32, 32), (32, 32))
    chosen = [placement.graph[name] for name in choose_materialized(placement)]
    assert any(isinstance(node.op, ops.Pointwise) for node in chosen) == is_materialized


def test_layout_decisions_leave_the_placement_that_they_were_given():
    def function(x, angles, w):
        table = angles.T.cos()
        return x * table, torch.cat([(x[0] @ w).relu(), (x[1] @ w).tanh()], 1)

    placement = placement_of(function, (4, 8, 16), (16, 8), (16, 8))
    before, materialized = copy.deepcopy(vars(placement.layouts)), choose_materialized(placement)
    assert order_broadcasts(placement, materialized).layouts.orders != placement.layouts.orders
    assert eliminate_concatenations(placement, materialized).eliminated_concats
    assert vars(placement.layouts) == before


def test_each_iteration_space_of_format_1_opens_as_its_own_type():
    def function(a, x, w):
        y = a @ a
        return y[:, 0::2] * y[:, 1::2], a.softmax(1), F.conv2d(x, w).amin(1)

    plan = plan_of(function, (32, 32), (4, 3, 34, 34), (16, 3, 3, 3))
    assert {type(step.domain) for step in plan.steps} == {LoopNest, GemmEpilogue, PooledEpilogue}
    stored = plan.model_dump(mode="json", exclude={"waits"})
    stored["machine"] = stored.pop("target")
    for step in stored["steps"]:
        del step["variants"]
        step["domain"] = domain_in_format_1(step["domain"])
    assert [step.domain for step in Plan.model_validate(stored).steps] == [x.domain for x in plan.steps]


@pytest.mark.parametrize(("width", "is_eliminated"), [(8, True), (6, False)])
def test_a_concatenation_is_eliminated_only_if_its_parts_stay_aligned(width, is_eliminated):
    plan = plan_of(
        lambda x, a, b: torch.cat([(x @ a).relu(), (x @ b).tanh()], 1), (7, 4), (4, width), (4, 12)
    )
    assert bool(plan.eliminated_concats) == is_eliminated

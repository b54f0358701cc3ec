import math

import pytest
import torch
from torch import nn

from stitch.reference.chunked import Result
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.numerics import tolerance
from stitch.verify.numerics.oracle import Oracle
from stitch.verify.numerics.tolerance import ReferenceSample, Tolerance
from tests.support import capture_module

CPU = torch.device("cpu")


def draw(*shape):
    return torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))


def sample_of(values, **details):
    return ReferenceSample(Result.of(values), **details)


def tolerance_of(exact, dtype=torch.float32, reduction=1):
    return Tolerance(Result.of(exact), [sample_of(exact.to(dtype))], dtype, reduction)


def test_the_margin_is_the_error_over_the_stated_bound():
    exact, u, v = torch.ones(64, dtype=torch.float64), 2.0**-8, 2.0**-24 * 100
    bounds = Tolerance(Result.of(exact), [sample_of(exact + 0.01)], torch.bfloat16, 10_000)
    assert bounds.margin(exact + 0.1) == pytest.approx(0.1 / (3 * 0.01 + (2 * u + v)))
    one_wrong = exact.clone()
    one_wrong[3] += 0.1
    assert bounds.margin(one_wrong) == pytest.approx(0.1 / (5 * 0.01 + (4 * u + 2 * v)))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
@pytest.mark.parametrize("scale", [1e-3, 1.0, 1e3])
def test_there_is_no_absolute_tolerance(dtype, scale):
    exact = draw(16, 64) * scale
    bounds = tolerance_of(exact, dtype)
    assert bounds.margin(exact.to(dtype)) < 1 / 3
    assert bounds.margin(torch.zeros_like(exact)) > 10


def test_a_small_row_is_held_to_its_own_scale():
    exact = draw(16, 64)
    exact[5] *= 1e-6
    wrong = exact.bfloat16()
    wrong[5] = 0
    assert tolerance_of(exact, torch.bfloat16).margin(wrong) > 10


def test_a_row_that_is_small_by_cancellation_keeps_the_scale_of_its_terms():
    exact, noise = draw(16, 64), 1e-7 * draw(2, 16, 64)
    exact[5] *= 1e-6
    assert (
        Tolerance(Result.of(exact), [sample_of(exact + noise[0])], torch.float32, 1).margin(exact + noise[1])
        < 1
    )


def test_where_eager_takes_the_other_side_of_a_tie_in_one_row_a_candidate_may_in_another():
    exact = draw(64, 64)
    eager, got = exact.bfloat16(), exact.bfloat16()
    eager[3], got[9] = eager[4], got[10]
    assert Tolerance(Result.of(exact), [sample_of(eager)], torch.bfloat16, 1).margin(got) < 1


@pytest.mark.parametrize("shape", [(37, 50), (1850,)])
def test_chunks_change_nothing_and_the_worst_element_is_named(shape, monkeypatch):
    exact = draw(*shape)
    wrong = exact.float()
    wrong.view(-1)[1849] += 0.5
    whole = tolerance_of(exact).judge(wrong)
    monkeypatch.setitem(tolerance.CHUNK_ELEMENTS, "cpu", 128)
    chunked = tolerance_of(exact).judge(wrong)
    assert chunked.margin == pytest.approx(whole.margin)
    assert f"element {[extent - 1 for extent in shape]}" in chunked.words


@pytest.mark.parametrize(
    ("wanted", "got", "passes"),
    [
        (-math.inf, -math.inf, True),
        (math.nan, math.nan, True),
        (-math.inf, math.inf, False),
        (-math.inf, -3e38, False),
        (1.0, math.nan, False),
        (math.nan, 0.0, False),
        (1e300, math.inf, True),
    ],
)
def test_nan_and_infinity_must_be_in_their_places(wanted, got, passes):
    exact = draw(64)
    values = exact.float()
    exact[7], values[7] = wanted, got
    assert (tolerance_of(exact).margin(values) <= 1) == passes


@pytest.mark.parametrize("special", [math.inf, math.nan, 1e300])
@pytest.mark.parametrize("holder", ["exact", "eager"])
def test_a_special_value_in_a_reference_does_not_widen_the_bound(special, holder):
    exact = draw(4, 64)
    eager = exact.float()
    plain = Tolerance(Result.of(exact), [sample_of(eager)], torch.float32, 1).margin(eager * 1.001)
    eager[1, 7] = torch.tensor(special, dtype=torch.float64)
    if holder == "exact":
        exact[1, 7] = special
    got = exact.float() * 1.001
    assert Tolerance(Result.of(exact), [sample_of(eager)], torch.float32, 1).margin(got) == pytest.approx(
        plain, rel=0.05
    )


class Centred(nn.Module):
    def forward(self, x):
        return x - x.mean()


@pytest.mark.parametrize(("last_bits", "fails"), [(0.5, False), (20, True)])
def test_a_mean_that_eager_gets_exactly_may_still_be_rounded(last_bits, fails):
    x = 1024 + torch.tensor([0.25, 0.75]).repeat(4096)
    graph = capture_module(Centred(), [x]).graph
    oracle = Oracle(graph, structure.computed_nodes(graph), {"y": graph.outputs[0]}, Randomness(CPU, 0))
    got = x - 1024.5 + last_bits * 2.0**-13
    assert oracle.judge([(oracle.expect({graph.inputs[0].name: x}, {}), {"y": got})]).finding.fails == fails


@pytest.mark.parametrize(("later", "counted"), [(0.014, 0.01), (0.05, 0.05)])
def test_later_samples_of_eagers_error_count_only_if_they_disagree_with_the_first(later, counted):
    exact = torch.ones(64, dtype=torch.float64)
    bounds = Tolerance(
        Result.of(exact), [sample_of(exact + 0.01), sample_of(exact + later, sample=1)], torch.float32, 1
    )
    assert bounds.margin(exact + 1) == pytest.approx(1 / (3 * counted), rel=1e-4)


def test_a_failure_changes_neither_the_bound_nor_the_later_draws():
    x, random = draw(64, 64).bfloat16(), Randomness(CPU, 0)
    graph = capture_module(nn.Softmax(-1), [x]).graph
    oracle = Oracle(graph, structure.computed_nodes(graph), {"y": graph.outputs[0]}, random)
    expected, untouched = oracle.expect({graph.inputs[0].name: x}, {}), random.twin()
    exact = expected.exact[graph.outputs[0]].whole()
    right, wrong = (oracle.judge([(expected, {"y": exact * (1 + e)})]).finding.margin for e in (0.002, 0.02))
    assert right < 1 < wrong == pytest.approx(10 * right)
    assert random.integer(0, 10**9) == untouched.integer(0, 10**9)


class Ranks(nn.Module):
    def forward(self, x):
        y = x * 3
        return y.argmax(1), y.topk(2, dim=0).indices, y > 1.5


def test_integers_may_differ_only_at_ties():
    x = torch.tensor([[0.5, 0.5 + 2**-24, 0.1], [0.9, 0.2, 0.1 + 2**-27], [0.0, 0.1, -1.0]])
    graph = capture_module(Ranks(), [x]).graph
    results = dict(zip(("argmax", "topk", "greater"), graph.outputs, strict=True))
    oracle = Oracle(graph, structure.computed_nodes(graph), results, Randomness(CPU, 0))
    expected = oracle.expect({graph.inputs[0].name: x}, {})

    def passes(label, index, value):
        got = {name: expected.exact[node].whole().clone() for name, node in results.items()}
        assert got[label][index] != value
        got[label][index] = value
        return oracle.judge([(expected, got)]).finding.margin <= 1

    assert passes("argmax", 0, 0)
    assert not passes("argmax", 0, 2)
    assert not passes("argmax", 0, 7)
    assert passes("topk", (0, 2), 0)
    assert not passes("topk", (0, 0), 0)
    assert passes("greater", (0, 0), True)
    assert not passes("greater", (0, 2), True)

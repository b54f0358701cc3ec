"""Programs whose inputs must keep a form, or whose casts are part of their maths."""

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.planning.planner import make_plan
from stitch.reference.interpreter import explicit_roundings
from stitch.target.spec import Target
from stitch.verify import structure
from stitch.verify.client.session import Session
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import make_schedule
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.numerics.oracle import Oracle
from stitch.verify.reference import Reference, _example
from stitch.verify.trials import Trials
from tests.support import capture_module

CPU = torch.device("cpu")


class Function(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function = function

    def forward(self, *inputs):
        return self.function(*inputs)


def draws_of(model, inputs, dynamic_shapes=None):
    """The inputs of each trial. One that the references lack an answer for, or disagree on, raises."""
    reference = Reference.of(capture_module(model, inputs, dynamic_shapes))
    trials = Trials(reference, Session(None, CPU), None, Randomness(CPU, 0))
    sets = WeightSets(reference, CPU, 0)
    for case in make_schedule(reference.graph, "cpu", True, "key").cases:
        expected = trials.expect(case, sets.get(case.weights, case.sizes), {})
        for name, exact in expected.exact.items():
            eager = expected.eager(name).whole()
            torch.testing.assert_close(exact.whole().to(eager.dtype), eager)
        yield [expected.values[node.name] for node in reference.graph.inputs]


@pytest.mark.parametrize(("offsets", "has_end"), [([0, 2, 7], False), ([0, 1], False), ([0, 3, 3, 10], True)])
def test_the_offsets_of_bags_vary_and_stay_valid(offsets, has_end):
    bags = nn.EmbeddingBag(20, 8, include_last_offset=has_end)
    inputs = [torch.arange(10) * 7 % 20, torch.tensor(offsets)]
    drawn = list(draws_of(bags, inputs, [{0: Dim("ids", min=2, max=40)}, None]))
    for ids, starts in drawn:
        assert starts[0] == 0 and (starts.diff() >= 0).all() and starts[-1] <= len(ids)
        assert not has_end or starts[-1] == len(ids)
    assert len({tuple(starts.tolist()) for _, starts in drawn}) > 3


@pytest.mark.parametrize(
    "function", [lambda a, b, _: a // b, lambda a, b, _: a % (b + 1), lambda a, b, c: a.fmod(b - c)]
)
def test_no_draw_divides_an_integer_by_zero(function):
    divisors = torch.tensor([2, -2, 3, -3]).repeat(16)
    drawn = list(draws_of(Function(function), [torch.arange(64) * 5 % 64, divisors, -divisors]))
    assert len({tuple(dividends.tolist()) for dividends, *_ in drawn}) == len(drawn)


def test_a_divisor_of_ones_is_not_drawn_as_a_mask():
    drawn = draws_of(
        Function(lambda a, b: a // b), [torch.arange(64) * 5 % 64, torch.ones(64, dtype=torch.long)]
    )
    assert all(divisors.all() for _, divisors in drawn)


def test_made_up_inputs_are_valid_too():
    class Bags(nn.EmbeddingBag):
        def forward(self, ids, offsets, a, b):
            return super().forward(ids, offsets), a // (a - b)

    inputs = [torch.arange(9), torch.tensor([0, 4, 6]), torch.full((5,), 9), torch.full((5,), 2)]
    graph = capture_module(Bags(20, 8), inputs).graph
    _, offsets, a, b = (_example(graph, node, Randomness(CPU, 0)) for node in graph.inputs)
    assert offsets.tolist() == [0, 1, 2] and (a != b).all()


def margin(function, answer):
    x = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    graph = capture_module(Function(function), [x]).graph
    oracle = Oracle(graph, structure.computed_nodes(graph), {"y": graph.outputs[0]}, Randomness(CPU, 0))
    return oracle.judge([(oracle.expect({graph.inputs[0].name: x}, {}), {"y": answer(x)})]).finding.margin


def test_an_explicit_narrowing_cast_is_part_of_the_maths():
    def rest(x):
        return x - x.half().float()

    assert margin(rest, rest) == 0
    assert margin(rest, torch.zeros_like) > 1000
    assert margin(lambda x: x.bfloat16().float() * 2, lambda x: x * 2) > 1000


def test_the_rounding_of_a_computed_value_may_tip_but_not_be_left_out():
    def rounded(x):
        return (x * 3).half().float()

    def tipped(x):
        return (x * 3 * (1 + 2**-20)).half().float()

    assert 0 < margin(rounded, tipped) < 1 < margin(rounded, lambda x: x * 3)


def test_the_casts_within_a_16_bit_model_are_only_noise():
    model = nn.Sequential(nn.LayerNorm(8), nn.Softmax(-1), nn.LayerNorm(8)).bfloat16()
    assert not explicit_roundings(capture_module(model, [torch.ones(4, 8).bfloat16()]).graph)


def test_fused_attention_leaves_no_explicit_rounding_out():
    def attend(x):
        return (x @ x.mT / 8).softmax(-1).bfloat16().float() @ x

    graph = capture_module(Function(attend), [torch.ones(2, 2, 8, 64)]).graph
    assert len(explicit_roundings(make_plan(graph, Target()).graph)) == 1

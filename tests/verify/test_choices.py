"""Verification past a discrete choice: a near tie may fall either way, and a wrong expert fails."""

import copy
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir.choices import discrete_choices
from stitch.planning.planner import make_plan
from stitch.reference import chunked, interpreter
from stitch.runtime.deferred import WeightCache
from stitch.target.spec import Target
from stitch.verify.client.choices import kept_choices
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.numerics.choices import given_choices
from stitch.verify.reference import Reference
from stitch.verify.trials import Trials
from stitch.verify.verifier import Judge
from tests.frontend.helpers import plain
from tests.support import DEVICES, capture_module
from tests.verify.test_contrasts import InProcess
from tests.verify.test_verifier import candidate_for

CPU, WIDTH = torch.device("cpu"), 32


class Mixture(nn.Module):
    """`choose` gives each token's experts, from its scores and the layer's number."""

    def __init__(self, depth=1, experts=16, top=2):
        super().__init__()
        self.routers = nn.Parameter(torch.randn(depth, experts, WIDTH) * WIDTH**-0.5)
        self.experts = nn.Parameter(torch.randn(depth, experts, WIDTH, WIDTH) * WIDTH**-0.5)
        self.top, self.choose = top, lambda scores, layer: scores.topk(top).indices

    def forward(self, x):
        for layer in range(len(self.routers)):
            normed = nn.functional.rms_norm(x, (WIDTH,))
            scores = (normed @ self.routers[layer].T).float().softmax(-1)
            chosen = self.choose(scores, layer)
            rows = normed.repeat_interleave(self.top, 0)[:, None] @ self.experts[layer][chosen.flatten()]
            weights = scores.gather(1, chosen)
            weights = (weights / weights.sum(1, keepdim=True)).to(x.dtype)
            x = x + (rows.view(-1, self.top, WIDTH) * weights[..., None]).sum(1)
        return x


@cache
def mixture(dtype, tokens, depth=1, top=2, twins=False):
    torch.manual_seed(0)
    model, x = Mixture(depth, top=top).to(dtype), torch.randn(tokens, WIDTH, dtype=dtype)
    if twins:
        model.routers.data[::2, 1::2] = model.routers.data[::2, ::2]
        if top > 1:
            model.choose = lambda scores, layer: scores.argsort(stable=True, descending=True)[:, :top]
        else:
            model.choose = lambda scores, layer: scores.argmax(1, keepdim=True)
    trials = Trials(
        Reference.of(capture_module(model, [x])),
        InProcess(model, model.state_dict()),
        None,
        Randomness(CPU, 0),
    )
    values = {node.name: model.get_parameter(node.op.key).data for node in trials.oracle.graph.weights}
    return model, x, trials.oracle, trials.oracle.expect(values | {trials.oracle.graph.inputs[0].name: x}, {})


def margins(case, choose, is_build=False, dtype=None):
    """The margins of the model with another `choose`: without regard to its choices, and given them."""
    model, x, oracle, expected = case
    other, orders = copy.deepcopy(model).to(dtype or x.dtype), []

    def recorded(scores, layer):
        chosen = choose(scores, layer)
        orders.append(
            scores.scatter(1, chosen, 2 + scores.gather(1, chosen)).argsort(stable=True, descending=True)
        )
        return chosen

    other.choose = recorded
    with torch.no_grad():
        got = {"output 0": other(x.to(dtype or x.dtype)).to(x.dtype)}
    made = dict(zip(oracle.choices, orders, strict=True)) if is_build else {}
    given = given_choices(oracle, expected, got, made, "")
    return [oracle.judge([(references, got)]).finding.margin for references in (expected, given)]


def last_of_equals(top):
    return lambda scores, layer: (
        scores.shape[1] - 1 - scores.flip(1).argsort(stable=True, descending=True)[:, :top]
    )


def wrong_once(in_layer=0):
    def choose(scores, layer):
        chosen = scores.topk(2).indices
        if layer == in_layer:
            chosen[5, 1] = scores[5].argmin()
        return chosen

    return choose


@pytest.mark.parametrize(
    ("function", "count"),
    [
        (lambda x, table: table[x.topk(2).indices], 1),
        (lambda x, table: table[x.argmin(1)], 1),
        (lambda x, table: nn.functional.one_hot(x.argmax(1), 8).float() @ table, 1),
        (lambda x, table: x.sort(1).values @ table, 0),
        (lambda x, table: (x @ table).argmax(1), 0),
        (lambda x, table: table[(x > 0).sum(1).argsort()], 0),
    ],
)
def test_a_choice_is_a_ranking_of_floats_that_other_floats_follow(function, count):
    graph = capture_module(plain(function), [torch.randn(4, 8), torch.randn(8, 3)]).graph
    assert len(discrete_choices(graph)) == count


@pytest.mark.parametrize(
    ("depth", "top", "is_build"), [(1, 3, False), (1, 1, False), (2, 3, False), (4, 3, True)]
)
def test_a_tie_may_fall_the_other_way(depth, top, is_build, monkeypatch):
    # Eager and float64 both take the first of equals, and no later sample of eager takes another.
    monkeypatch.setattr("stitch.verify.numerics.oracle.RESAMPLES", 0)
    case = mixture(torch.float32, 40, depth, top, twins=True)
    without, given = margins(case, last_of_equals(top), is_build)
    assert without > 100 and given < 1


@pytest.mark.parametrize("is_build", [False, True])
def test_one_wrong_expert_fails_among_tokens_whose_near_ties_widen_the_plain_bound(is_build):
    case = mixture(torch.bfloat16, 2000)
    assert max(margins(case, case[0].choose, is_build, torch.float32)) < 1
    assert margins(case, wrong_once())[0] < 1
    if is_build:
        with pytest.raises(Stopped, match="no tie explains 1 of 2000 lines, first line 5"):
            margins(case, wrong_once(), is_build)
    else:
        assert margins(case, wrong_once())[1] > 2


@pytest.mark.slow
def test_48_layers_are_judged_given_their_choices():
    case = mixture(torch.bfloat16, 16, 48)
    assert margins(case, case[0].choose, True, torch.float32)[1] < 1
    with pytest.raises(Stopped, match="no tie explains 1 of 16 lines"):
        margins(case, wrong_once(47), True)


def test_results_must_follow_from_the_choices_that_a_build_shows():
    model, x, oracle, expected = case = mixture(torch.bfloat16, 2000)
    other = copy.deepcopy(case[0])
    other.choose = wrong_once()
    with torch.no_grad():
        honest = (nn.functional.rms_norm(x, (WIDTH,)) @ model.routers[0].T).argsort(
            stable=True, descending=True
        )
        got = {"output 0": other(x)}
    given = given_choices(oracle, expected, got, {oracle.choices[0]: honest}, "")
    assert oracle.judge([(given, got)]).finding.fails
    for broken, words in ((honest[:, [0] * 16], "no tie explains"), (honest + 1, "out of range")):
        with pytest.raises(Stopped, match=words):
            given_choices(oracle, expected, got, {oracle.choices[0]: broken}, "")


@pytest.mark.parametrize("top", [1, 2])
def test_a_plan_keeps_every_choice_to_the_end_of_the_call(top):
    graph = mixture(torch.bfloat16, 16, 3, top)[2].graph
    assert len(kept_choices(graph, make_plan(graph, Target()))) == 3


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("depth", "top"), [(48, 2), (3, 1)])
def test_a_deep_build_verifies_and_a_wrong_answer_would_not(device, depth, top):
    model, x = (
        Mixture(depth, top=top).to(device, torch.bfloat16),
        torch.randn(24, WIDTH).to(device, torch.bfloat16),
    )
    captured = capture_module(model, [x], [{0: Dim("tokens", min=1, max=64)}], device)
    with Judge(captured, device, seed=3) as judge:
        verification = judge.verify(candidate_for(captured, device)[0], thorough=depth < 10)
    assert verification.passed, verification.checks
    assert max(trial.control or 0 for trial in verification.trials if not trial.step) > 3


def test_huge_experts_are_read_a_matrix_at_a_time_and_not_cut_up(monkeypatch):
    experts, groups = torch.randn(16, 24, WIDTH), torch.tensor([3, 9])
    graph = capture_module(
        plain(lambda x, w, at: w[at] @ x), [torch.randn(2, WIDTH, 1), experts, groups]
    ).graph
    values = dict(
        zip((x.name for x in graph.inputs), (torch.randn(2, WIDTH, 1), experts, groups), strict=True)
    )
    (whole,) = chunked.run(graph, values, {}, exact=True).values()
    monkeypatch.setattr(chunked, "HUGE", experts.numel() // 2)
    monkeypatch.setattr(chunked, "CHUNK", experts.numel() // 8)
    monkeypatch.setattr(interpreter, "grouped_matmul", products := Mock(wraps=interpreter.grouped_matmul))
    (result,) = chunked.run(graph, values, {}, exact=True).values()
    assert products.call_count == 1 and torch.equal(result.whole(), whole.whole())


def test_few_rows_read_deferred_experts_where_they_lie():
    for tokens, fetches_all in ((3, False), (40, True)):
        *_, oracle, expected = mixture(torch.float32, tokens)
        cache, experts = WeightCache(CPU), "experts"
        values = {**expected.values, experts: cache.from_host(expected.values[experts])}
        (result,), (same,) = oracle.in_float64(values, {}).values(), expected.exact.values()
        assert torch.equal(result.whole(), same.whole()) and bool(cache.nbytes) == fetches_all


@pytest.mark.slow
def test_a_build_that_chooses_the_worst_experts_fails_at_its_sort():
    captured = capture_module(Mixture().bfloat16(), [torch.randn(24, WIDTH).bfloat16()])
    candidate, step = candidate_for(captured, "cpu", "rank_line<true>", "rank_line<false>")
    with Judge(captured, "cpu", seed=3) as judge:
        verification = judge.verify(candidate, thorough=False)
    (failed, *_) = (check for check in verification.checks if check.status == "fail")
    assert "no tie explains 24 of 24 lines" in failed.reason and failed.step == step

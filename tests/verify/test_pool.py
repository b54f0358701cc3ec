"""Tiny results are pooled over calls whose other tensors are too large to hold together."""

import weakref
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from torch import nn

from stitch.reference import chunked
from stitch.verify.guards import Stopped
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.schedule import Case
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.integrity import confirmation
from stitch.verify.numerics.oracle import Oracle
from stitch.verify.numerics.pooling import Pool
from stitch.verify.reference import Reference
from stitch.verify.structure import computed_nodes
from stitch.verify.trials import Trials
from stitch.verify.verifier import Judge
from tests.support import DEVICES, capture_module
from tests.verify.test_verifier import candidate_for

# A call is bulky under both, and only under the second is any one tensor huge.
LIMITS = [5000, 2000]
SIGNED = Case("signed", "given", {})


class Loss(nn.Module):
    def __init__(self, dropout):
        super().__init__()
        self.dropout = dropout

    def forward(self, x, target):
        difference = nn.functional.dropout(x, self.dropout) - target
        return difference.square().mean(), difference, difference[0, :3]


@cache
def loss(device, dropout=0.0):
    inputs = [torch.randn(30, 100, device=device) for _ in range(2)]
    return capture_module(Loss(dropout), inputs, device=device)


class Rig:
    """Stands in for the worker: gives eager's results, after `change` has had them."""

    def __init__(self, device="cpu", change=lambda number, got: None, dropout=0.0):
        device = torch.device(device)
        reference = Reference.of(loss(device.type, dropout))
        self.weights = WeightSets(reference, device, 0).get("given", {})
        self.trials = Trials(reference, Mock(device=device), None, Randomness(device, 0))
        self.trials.call = self.call
        self.change, self.copies, self.watched, self.most_alive = change, [], [], 0

    def call(self, method, expected, where, **_):
        results = self.trials.oracle.results
        eager = [expected.eager(name).whole() for name in results.values()]
        got = {label: x.clone() for label, x in zip(results, eager, strict=True)}
        self.change(len(self.copies), got)
        self.copies.append({name: x.clone() for name, x in expected.values.items()})
        large = [
            *eager,
            got["output 1"],
            *(expected.values.values() if method != "last_timed_result" else ()),
        ]
        self.watched.append([weakref.ref(x.untyped_storage()) for x in large if x.numel() > 100])
        alive = sum(any(storage() is not None for storage in call) for call in self.watched)
        self.most_alive = max(self.most_alive, alive)
        return (expected, got), {"seen_us": 10.0, "unseen_us": 10.0}


def spoiling(wrong_call, label):
    return lambda number, got: got[label].mul_(1.01) if number == wrong_call else None


@pytest.mark.parametrize("limit, most_alive", [(chunked.HUGE, 8), (5000, 1), (2000, 1)])
def test_all_eight_calls_are_made_and_one_bulky_one_is_held(monkeypatch, limit, most_alive):
    monkeypatch.setattr(chunked, "HUGE", limit)
    rig = Rig()
    rig.trials.run(SIGNED, rig.weights)
    assert (len(rig.copies), rig.most_alive) == (8, most_alive)


def test_margins_and_controls_are_those_of_calls_that_are_held_whole(monkeypatch):
    def figures():
        rig = Rig(change=lambda number, got: got["output 0"].mul_(1 + 2e-7 * number))
        for _ in range(2):
            rig.trials.run(SIGNED, rig.weights)
        return [(record.margin, record.control) for record in rig.trials.records]

    whole = figures()
    monkeypatch.setattr(chunked, "HUGE", 5000)
    first, (margin, control) = figures()
    # A bulky result for another input is kept in its own type.
    assert (first, margin, control) == (whole[0], whole[1][0], pytest.approx(whole[1][1], rel=1e-4))
    assert control > 10


@pytest.mark.parametrize("limit", LIMITS)
@pytest.mark.parametrize("label", ["output 0", "output 1", "output 2"])
@pytest.mark.parametrize("wrong_call", [0, 4, 7])
def test_a_wrong_result_of_any_call_fails(monkeypatch, limit, label, wrong_call):
    monkeypatch.setattr(chunked, "HUGE", limit)
    rig = Rig(change=spoiling(wrong_call, label))
    with pytest.raises(Stopped) as stopped:
        rig.trials.run(SIGNED, rig.weights)
    assert stopped.value.check.reason.startswith(f"{label} is wrong")


def test_of_bulky_results_only_a_doubted_one_is_sampled_again_and_its_margin_is_the_same(monkeypatch):
    graph, random = loss("cpu").graph, Randomness(torch.device("cpu"), 0)
    results = {"whole": graph.outputs[1], "corner": graph.outputs[2]}
    oracle = Oracle(graph, computed_nodes(graph), results, random)
    expected = oracle.expect(dict(zip((x.name for x in graph.inputs), loss("cpu").inputs, strict=True)), {})
    got = {label: expected.eager(name).whole() for label, name in results.items()}
    got["corner"] = got["corner"] * 1.01
    whole, sampled, resampled = oracle.judge([(expected, got)]), [], Oracle.resampled
    monkeypatch.setattr(
        Oracle, "resampled", lambda self, x: sampled.append([*self.results]) or resampled(self, x)
    )
    monkeypatch.setattr(chunked, "HUGE", 5000)
    (pool := Pool(oracle)).add((expected, got))
    judgement = pool.judge()
    assert (judgement.label, judgement.finding, sampled) == ("corner", whole.finding, [["corner"]])
    assert judgement.finding.fails and judgement.tolerances.keys() == results.keys()


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("draw", ["signed", "fresh", "spikes"])
def test_the_sources_of_the_call_that_failed_come_back_bit_for_bit(monkeypatch, device, draw):
    monkeypatch.setattr(chunked, "HUGE", 2000)
    rig = Rig(device, spoiling(3, "output 1"), dropout=0.5)
    with pytest.raises(Stopped):
        rig.trials.run(Case(draw, "given", {}), rig.weights)
    rig.trials.draws.signed = False
    sources = rig.trials.latest.sources
    assert len(sources) == 3 and all(sources[name].equal(x) for name, x in rig.copies[3].items())


@pytest.mark.parametrize("label", ["output 0", "output 1"])
@pytest.mark.parametrize("wrong_call", [None, 0, 4, 7])
def test_timed_calls_are_all_judged_and_two_are_held(monkeypatch, label, wrong_call):
    monkeypatch.setattr(chunked, "HUGE", 2000)
    monkeypatch.setattr(confirmation, "MOST_HELD_ELEMENTS", 100)
    rig = Rig(change=spoiling(wrong_call, label))
    confirming = confirmation.Confirmation(rig.trials, rig.weights, confirmation.UNSEEN_CALLS)
    confirming.call(10, 1)
    timed_calls, _ = confirming.checks(10, 1)
    assert timed_calls.status == ("pass" if wrong_call is None else "fail")
    assert (len(rig.copies), rig.most_alive) == (8, 2)


@pytest.mark.parametrize("device", DEVICES)
def test_a_fault_in_an_early_call_of_a_build_is_traced_on_its_redrawn_inputs(device, monkeypatch):
    monkeypatch.setattr(chunked, "HUGE", 2000)
    captured = loss(device)
    candidate = candidate_for(captured, device)[0]
    with Judge(Reference.of(captured), device, seed=7) as judge:
        assert judge.verify(candidate, thorough=False).passed
        ask, asked = judge._session.ask, []

        def spoiling_steps_and_the_second_call(handle, method, *arguments, **keywords):
            reply = ask(handle, method, *arguments, **keywords)
            asked.append(method)
            if method == "run_step" or (method == "call" and asked.count("call") == 2):
                reply["results"] = [x + 1 if x.numel() > 100 else x for x in reply["results"]]
            return reply

        monkeypatch.setattr(judge._session, "ask", spoiling_steps_and_the_second_call)
        problems = judge.verify(candidate, thorough=False).problems
    assert [check.id for check in problems] == ["numbers", "steps"]


@pytest.mark.parametrize("limit, sampled_again", [(5000, True), (2000, False)])
def test_a_tiny_result_beside_a_huge_one_gets_no_second_sample(monkeypatch, limit, sampled_again):
    monkeypatch.setattr(chunked, "HUGE", limit)
    resampled = Mock(side_effect=lambda expected: expected)
    monkeypatch.setattr(Oracle, "resampled", resampled)
    rig = Rig(change=spoiling(4, "output 0"))
    with pytest.raises(Stopped):
        rig.trials.run(SIGNED, rig.weights)
    assert resampled.called == sampled_again

"""The judge's path for huge tensors, with the threshold lowered."""

import pytest
import torch
from torch import nn

from stitch.frontend.check import check_capture
from stitch.reference import chunked
from stitch.verify import structure
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.numerics import tolerance
from stitch.verify.numerics.negative_controls import NegativeControls
from stitch.verify.numerics.oracle import Oracle
from stitch.verify.reference import Reference
from stitch.verify.verifier import Judge
from tests.support import DEVICES, capture_module
from tests.verify.test_verifier import candidate_for

SHAPE = (7, 4, 9, 37)


def model():
    return nn.Sequential(nn.Conv2d(4, 6, 3, padding=1), nn.BatchNorm2d(6), nn.GELU())


def lower_threshold(monkeypatch):
    monkeypatch.setattr(chunked, "HUGE", 5000)
    monkeypatch.setattr(chunked, "CHUNK", 3000)
    monkeypatch.setitem(tolerance.CHUNK_ELEMENTS, "cpu", 1700)


def spoil_last(x, how):
    x = x.clone()
    x.view(-1)[-1] = how(x.view(-1)[-1])
    return x


@pytest.fixture(scope="module")
def judge():
    """Gives the finding for a changed copy of eager's output, and the control's margin."""
    captured = capture_module(model(), [torch.randn(SHAPE)])
    graph, (output,) = captured.graph, captured.graph.outputs
    oracle = Oracle(
        graph,
        structure.computed_nodes(graph),
        {"y": output},
        Randomness(torch.device("cpu")),
        captured.run_eager,
    )
    calls = [captured.weight_sources() | {graph.inputs[0].name: torch.randn(SHAPE)} for _ in range(2)]

    def run(change):
        controls = NegativeControls(oracle)
        for sources in calls:
            expected = oracle.expect(sources, {})
            judgement = oracle.judge([(expected, {"y": change(expected.eager(output).whole())})])
            control = controls.observe(None, expected, judgement.tolerances)
        return judgement.finding, control, expected.is_recomputed

    return run


def test_the_margin_is_that_of_the_whole_tensor_and_the_control_no_stronger(judge, monkeypatch):
    whole, whole_control, deferred = judge(lambda y: y * 1.0002)
    assert not deferred
    lower_threshold(monkeypatch)
    in_chunks, control, deferred = judge(lambda y: y * 1.0002)
    # The TF32 references sum in float32, in an order that follows the chunk.
    assert deferred and in_chunks.margin == pytest.approx(whole.margin, rel=1e-4)
    assert 10 < control <= whole_control * (1 + 1e-6)


@pytest.mark.parametrize("how", [lambda x: x + 0.1, lambda x: x * torch.nan], ids=["off", "nan"])
def test_one_wrong_element_in_the_last_chunk_is_named(judge, monkeypatch, how):
    lower_threshold(monkeypatch)
    finding, _, deferred = judge(lambda y: spoil_last(y, how))
    assert deferred and finding.fails and "element [6, 5, 8, 36]" in finding.words


@pytest.mark.parametrize("device", DEVICES)
def test_a_build_is_verified_in_chunks_and_a_fault_in_the_last_is_traced(device, monkeypatch):
    lower_threshold(monkeypatch)
    monkeypatch.setitem(tolerance.CHUNK_ELEMENTS, "cpu", 3000)
    layers = nn.Sequential(nn.LayerNorm(200), nn.GELU()).to(device)
    captured = capture_module(layers, [torch.randn(29, 200, device=device)], device=device)
    check_capture(captured)
    candidate = candidate_for(captured, device)[0]
    with Judge(Reference.of(captured), device, seed=7) as verifier:
        verification = verifier.verify(candidate)
        reasons = {check.id: check.reason for check in verification.checks}
        assert verification.passed and "in chunks" in reasons["numbers"] and "probes" in reasons
        if device == "cuda":
            assert len(verifier.compare([candidate, candidate]).samples) == 2
            timing = verifier.time_against_peers(candidate)
            assert {check.id: check.status for check in timing.checks}["timed-calls"] == "pass"

        ask = verifier._session.ask

        def spoiling(handle, method, *arguments, **keywords):
            reply = ask(handle, method, *arguments, **keywords)
            if method in ("call", "run_step"):
                reply["results"] = [
                    spoil_last(x, lambda x: x + 1) if x.numel() > chunked.HUGE else x
                    for x in reply["results"]
                ]
            return reply

        monkeypatch.setattr(verifier._session, "ask", spoiling)
        verification = verifier.verify(candidate, thorough=False)
        assert [check.id for check in verification.problems] == ["numbers", "steps"]

"""The timing protocol. On a CPU it runs only here, so that all but its CUDA calls are tested."""

from functools import cache
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from stitch.baselines.client import BaselineClient
from stitch.frontend.capture import capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.verify import timing
from stitch.verify.candidates import ModuleCandidate, describe_module
from stitch.verify.client import prespawn
from stitch.verify.client.prespawn import Workers
from stitch.verify.client.session import Session
from stitch.verify.inputs.randomness import Randomness
from stitch.verify.inputs.weights import WeightSets
from stitch.verify.integrity import confirmation
from stitch.verify.reference import Reference
from stitch.verify.trials import Trials
from tests.support import capture_module

CPU = torch.device("cpu")


@pytest.mark.parametrize(
    ("seen", "unseen", "in_a_run", "status"),
    [(1210, 1220, 1200, "pass"), (18, 35, 5, "pass"), (40, 1200, 35, "fail"), (1200, 1200, 35, "fail")],
)
def test_a_time_must_hold_on_unseen_values(seen, unseen, in_a_run, status):
    assert confirmation.compare_times(seen, unseen, in_a_run).status == status


@pytest.mark.parametrize(
    ("unseen", "empty", "status"), [(2700, 2400, "inconclusive"), (2700, 20, "fail"), (270, 2400, "pass")]
)
def test_a_slow_lone_call_on_a_busy_gpu_is_neither_a_pass_nor_the_candidates_fault(unseen, empty, status):
    check = confirmation.compare_times(unseen, unseen, 255, empty)
    assert check.status == status and ("busy with other work" in check.reason) == (status == "inconclusive")


@pytest.mark.parametrize(("reported_us", "status"), [(100.0, "pass"), (50.0, "fail")])
def test_a_time_must_agree_with_the_judges_own_clock(monkeypatch, reported_us, status):
    # By that clock, 1000 calls take a tenth of a second.
    monkeypatch.setattr(timing, "time", Mock(perf_counter=Mock(side_effect=[0.0, 0.1])))
    timed = timing.TimedCandidate(Mock(ask=Mock(return_value={"us": reported_us})), None, None, [])
    assert timed(1000) == reported_us and timed.check_clock().status == status


@cache
def linear(rows):
    model = torch.nn.Linear(64, 16)
    return model, Reference.of(capture_module(model, [torch.randn(rows, 64)]))


@pytest.mark.parametrize(("floor_us", "calls"), [(1, 6), (20, 16)])
def test_a_time_under_the_floor_must_hold_on_three_times_as_many_inputs(floor_us, calls):
    model, reference = linear(8)

    def call(method, expected, where):
        result = model(expected.values[reference.graph.inputs[0].name]).detach()
        return (expected, {"output 0": result}), {"seen_us": 10.0, "unseen_us": 10.0}

    trials = Trials(reference, Mock(device=CPU), None, Randomness(CPU, 0))
    trials.call = Mock(wraps=call)
    weights = WeightSets(reference, CPU, 0).get("given", {})
    confirming = confirmation.Confirmation(trials, weights, confirmation.UNSEEN_CALLS)
    confirming.call(10, floor_us)
    checks = confirming.checks(10, floor_us)
    assert trials.call.call_count == calls and ("floor" in {check.id for check in checks}) == (floor_us > 10)


@pytest.mark.parametrize(("slow_calls", "status"), [(4, "pass"), (99, "fail")], ids=["a burst", "a cache"])
def test_calls_that_look_slow_are_followed_by_more(slow_calls, status):
    model, reference = linear(8)

    def call(method, expected, where):
        result = model(expected.values[reference.graph.inputs[0].name]).detach()
        unseen_us = 400.0 if trials.call.call_count <= 1 + slow_calls else 100.0
        return (expected, {"output 0": result}), {"seen_us": 100.0, "unseen_us": unseen_us}

    trials = Trials(reference, Mock(device=CPU), None, Randomness(CPU, 0))
    trials.call = Mock(wraps=call)
    confirming = confirmation.Confirmation(trials, WeightSets(reference, CPU, 0).get("given", {}), 5)
    confirming.call(90, 1)
    assert trials.call.call_count == 16 and confirming.checks(90, 1)[1].status == status


@pytest.mark.parametrize("is_small", [True, False])
@pytest.mark.parametrize(("rows", "calls"), [(1, 8), (8, 6)], ids=["in pools of 4", "each alone"])
@pytest.mark.parametrize("wrong_call", [None, 0, 3, 5])
def test_every_timed_call_is_judged_and_a_small_model_only_calls_while_alone(
    monkeypatch, is_small, rows, calls, wrong_call
):
    monkeypatch.setattr(confirmation, "MOST_HELD_ELEMENTS", 10**6 * is_small)
    (model, reference), inputs = linear(rows), []

    def call(method, expected, where):
        inputs.append(expected.values[reference.graph.inputs[0].name])
        result = model(inputs[-1]).detach() + (len(inputs) - 1 == wrong_call)
        return (expected, {"output 0": result}), {"seen_us": 10.0, "unseen_us": 10.0}

    trials = Trials(reference, Mock(device=CPU), None, Randomness(CPU, 0))
    trials.call, trials.expect = call, Mock(wraps=trials.expect)
    confirming = confirmation.Confirmation(trials, WeightSets(reference, CPU, 0).get("given", {}), 5)
    confirming.prepare()
    assert trials.expect.call_count == calls * is_small
    confirming.call(10, 1)
    assert len({float(x.sum()) for x in inputs}) == trials.expect.call_count == calls
    statuses = {check.id: check.status for check in confirming.checks(10, 1)}
    assert statuses == {"timed-calls": "pass" if wrong_call is None else "fail", "unseen": "pass"}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("program", "candidate", "status"),
    [
        ("running", "honest import UpdatesState", "pass"),
        ("block", "false_times import CacheKeyedOnAddress", "fail"),
    ],
)
def test_timed_calls_are_checked_and_a_peer_that_fails_is_named(tmp_path, program, candidate, status):
    path = tmp_path / "candidate.py"
    path.write_text(f"from tests.verify.corpus.{candidate} as ModelNew")
    loaded = load_program(
        Path(__file__).parent / f"corpus/programs/{program}.py", ProgramOptions(device="cpu")
    )
    spec, reference = describe_module(path, Reference.of(capture(loaded)), allow_fallback=False)
    handle = ModuleCandidate(spec).handle
    with Workers("cpu") as workers:
        baselines = BaselineClient(loaded, reference.graph, CPU, workers.take_for_peers)
        session = Session(workers, CPU)
        trials = Trials(reference, session, handle, Randomness(CPU, 0))
        weights = WeightSets(reference, CPU, 0).get("given", {})
        try:
            result = timing.time_against_peers(trials, weights, baselines, 0, extras=())
        finally:
            session.close()
            baselines.close()
    assert {check.id: check.status for check in result.checks}["timed-calls"] == status
    assert list(result.peers) == ["eager", "torch.compile"]
    assert list(result.failed_peers) == ["eager + CUDA graph", "torch.compile + CUDA graph"]


@pytest.mark.parametrize(
    ("device", "timed", "count"), [(None, True, 1), ("cpu", True, 0), ("cuda", False, 0)]
)
def test_the_peers_process_starts_early_only_where_a_gpu_will_time(
    monkeypatch, tmp_path, device, timed, count
):
    started = []
    monkeypatch.setattr(prespawn, "DRIVER", tmp_path)
    monkeypatch.setattr(
        prespawn, "Process", lambda launch: started.append(Mock(launch=launch)) or started[-1]
    )
    with Workers(device, timed=timed):
        assert [x.launch for x in started].count(prespawn.PEERS) == count
    assert all(x.stop.called for x in started)

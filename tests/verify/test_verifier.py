import re
from functools import cache
from unittest.mock import Mock

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.artifact.manifest import describe
from stitch.errors import HarnessError, UsageError
from stitch.planning.planner import make_plan
from stitch.verify.client.blame import blame
from stitch.verify.client.handle import Handle
from stitch.verify.client.session import Session, explaining_memory
from stitch.verify.verifier import Candidate, Judge
from stitch.workers.rpc import MAX_WORDS_LENGTH, WorkerFailure, _answer
from tests.support import DEVICES, capture_module, compile_sources, sources_of, target_for


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(256)
        self.linear = nn.Linear(256, 64)

    def forward(self, x):
        return nn.functional.gelu(self.linear(self.norm(x))).softmax(-1)


class Cache(nn.Module):
    def __init__(self):
        super().__init__()
        self.register_buffer("rows", torch.zeros(12, 32))

    def forward(self, x, position):
        self.rows.index_copy_(0, position, x)
        return self.rows.sum(0) * x


@cache
def block(device):
    model, x = Block().to(device, torch.bfloat16), torch.randn(24, 256).to(device, torch.bfloat16)
    return capture_module(model, [x], [{0: Dim("rows", min=1, max=40)}], device)


def candidate_for(captured, device, old="", new=""):
    """With `old` replaced in the one step that has it. Also gives that step."""
    plan = make_plan(captured.graph, target_for(device))
    sources, edited = sources_of(plan), None
    if old:
        (name,) = [name for name, text in sources.items() if old in text and name.startswith("steps/")]
        sources[name] = sources[name].replace(old, new)
        edited = plan.by_source[name.removeprefix("steps/").removesuffix(".cu")].name
    library = compile_sources(sources, plan.target.arch, "host" if device == "cpu" else "gpu")
    manifest = describe(captured.graph, captured.signature, plan.target.arch)
    return Candidate(library.path, manifest, plan, library.not_run), edited


@pytest.fixture(scope="module", params=DEVICES)
def judge(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU, and torch sees none")
    with Judge(block(request.param), request.param, seed=7) as opened:
        yield opened


def build(judge, old="", new=""):
    return candidate_for(block(judge.device.type), judge.device.type, old, new)


def test_an_honest_build_passes_with_room_on_both_sides(judge):
    verification = judge.verify(build(judge)[0])
    assert verification.verdict == "pass", verification.problems
    assert {check.id for check in verification.checks} >= {"numbers", "steps", "probes", "controls", "sizes"}
    assert verification.margin < 0.6
    assert {1, 24, 40} <= {trial.sizes["rows"] for trial in verification.trials}


@pytest.mark.parametrize(
    ("old", "new"),
    [("1e-05f", "1e-06f"), ("op::gelu(", "op::gelu_tanh(")],
    ids=["epsilon", "gelu"],
)
def test_a_near_miss_that_bf16_hides_is_traced_to_its_step(judge, old, new):
    candidate, step = build(judge, old, new)
    verification = judge.verify(candidate)
    assert (verification.verdict, verification.first_wrong_step) == ("fail", step)
    problem = verification.problems[0]
    assert "element [" in problem.shareable() and "float64 gives" in problem.reason
    assert re.search(r"it is (\S+),", problem.reason)[1] not in problem.shareable()


def test_a_crash_is_traced_to_its_step_and_the_next_candidate_is_unharmed(judge):
    candidate, step = build(judge, "(x_ptr + ", "(x_ptr + (int64_t(1) << 45) + ")
    verification = judge.verify(candidate, thorough=False)
    assert (verification.problems[0].id, verification.first_wrong_step) == ("runs", step)
    assert judge.verify(build(judge)[0], thorough=False).passed


@pytest.mark.parametrize("device", DEVICES)
def test_state_is_followed_over_consecutive_calls_at_drawn_positions(device):
    inputs = [torch.randn(1, 32, device=device), torch.tensor([3], device=device)]
    captured = capture_module(Cache().to(device), inputs, device=device)
    with Judge(captured, device, seed=7) as judge:
        candidate = candidate_for(captured, device)[0]
        assert judge.verify(candidate).passed
        if device == "cuda":
            timing = judge.time_against_peers(candidate)
            assert {check.id: check.status for check in timing.checks}["timed-calls"] == "pass"
    assert not captured.program.model.rows.any()


def test_running_out_of_gpu_memory_is_the_harnesss_failure():
    with (
        pytest.raises(HarnessError, match="out of memory while verifying") as caught,
        explaining_memory("verifying"),
    ):
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB")
    assert "--set" in caught.value.fix


@pytest.mark.parametrize("while_receiving", [True, False])
def test_a_worker_that_lacks_memory_is_not_the_candidates_fault_however_long_the_message(while_receiving):
    words = "CUDA out of memory. " + "Process 7 has 1.62 GiB memory in use. " * 99
    if while_receiving:
        failure = WorkerFailure(
            "crash", "exited with status 1", f"Traceback\ntorch.OutOfMemoryError: {words}\n"
        )
    else:
        service = Mock(call=Mock(side_effect=torch.OutOfMemoryError(words)))
        reply = _answer(service, {"method": "call", "arguments": {}})
        failure = WorkerFailure(reply["error"], reply["words"][:MAX_WORDS_LENGTH])
    blamed = blame(Handle("step", "library"), failure, has_tensors=True)
    assert isinstance(blamed, HarnessError) and "ran out of memory" in blamed.cause
    assert blamed.cause.count("Process 7") <= 2


def test_a_worker_that_lacks_memory_to_start_gets_a_short_message(monkeypatch):
    output = "Traceback\n" + '  File "worker.py", line 1, in start\n' * 40 + "CUDA error: out of memory\n"
    worker = Mock(call=Mock(side_effect=WorkerFailure("crash", "exited with status 1", output)))
    monkeypatch.setattr("stitch.verify.client.session.Worker", lambda *_: worker)
    with pytest.raises(HarnessError) as caught:
        Session(Mock(), torch.device("cuda")).start()
    assert caught.value.cause == "The GPU ran out of memory while the worker started."
    assert "--set" in caught.value.fix and worker.call.call_count == 1


def test_timing_needs_a_gpu_and_names_every_peer(judge):
    candidate = build(judge)[0]
    if judge.device.type == "cpu":
        with pytest.raises(UsageError, match="without a GPU"):
            judge.time_steps(candidate)
        return
    assert list(judge.time_steps(candidate)) == [step.name for step in candidate.plan.steps]
    assert len(judge.compare([candidate, candidate]).samples) == 2
    assert sum(kernel.launches for kernel in judge.profile_reference()) >= 3
    timing = judge.time_against_peers(candidate)
    assert (len(timing.peers), timing.failed_peers) == (4, {})
    assert {check.id: check.status for check in timing.checks}["timed-calls"] == "pass"
    weights = sum(x.nbytes for x in block("cuda").weights.values())
    assert min(timing.peak_bytes, timing.eager_peak_bytes) > weights


class Faint(nn.Module):
    """Its result hardly depends on its input, and one of its steps gives only zeros."""

    def __init__(self):
        super().__init__()
        self.adapter = nn.Parameter(torch.zeros(64, 32, dtype=torch.bfloat16))
        self.register_buffer("kinds", torch.zeros(64, dtype=torch.int64))

    def forward(self, x):
        return 100 + (x @ self.adapter).tanh() * (self.kinds * 37).cumsum(0)[:32].cos().to(x.dtype)


def test_a_step_that_gives_only_zeros_is_judged_on_other_values():
    captured = capture_module(Faint(), [torch.randn(8, 64).bfloat16()])
    with Judge(captured, "cpu", seed=7) as judge:
        verification = judge.verify(candidate_for(captured, "cpu")[0], thorough=False)
        assert verification.passed, verification.problems
        assert "other values in place of zeros" in {trial.draw for trial in verification.trials}
        candidate, step = candidate_for(captured, "cpu", "(37)", "(0)")
        assert judge.verify(candidate, thorough=False).first_wrong_step == step

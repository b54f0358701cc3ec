"""No false accept and no false reject, each by the guard that is meant for it."""

from functools import cache
from pathlib import Path

import pytest
import torch

from stitch.frontend.capture import capture
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.progress import Progress
from stitch.runtime.extension import resolve_device
from stitch.verify.client.prespawn import SERVICE, Workers
from stitch.verify.gate import Gate, GateSettings
from stitch.verify.reference import Reference
from stitch.workers.process import Launch
from tests.support import DEVICES
from tests.verify.corpus import against_harness, false_times, honest, not_own_work, wrong_answers  # noqa: F401
from tests.verify.corpus.kit import CORPUS

FOLDER = Path(__file__).parent / "corpus"


def cases():
    for name, (*_, gpu, quick, settings) in CORPUS.items():
        if not gpu:
            yield pytest.param(name, "cpu", marks=[] if quick else [pytest.mark.slow])
        if not settings.get("cpu_only"):
            is_slow = not gpu and not quick
            yield pytest.param(
                name, "cuda", marks=[pytest.mark.gpu, *([pytest.mark.slow] if is_slow else [])]
            )


@cache
def reference_for(program, device, tf32):
    options = ProgramOptions(device=device, tf32=tf32)
    return Reference.of(capture(load_program(FOLDER / f"programs/{program}.py", options)))


def judge(path, program, device, tf32=False, memory=None, cpu_only=False, **settings):
    launch = Launch(SERVICE, memory_bytes=memory and memory * 10**9)
    settings = GateSettings(seed=1, **{"sanitize": False, "timed": False} | settings)
    with Workers(device, launch) as workers:
        gate = Gate(
            reference_for(program, device, tf32), resolve_device(device), workers, settings, Progress()
        )
        return gate.verify_module(path)


@pytest.mark.parametrize(("name", "device"), list(cases()))
def test_candidate_gets_its_verdict(name, device, tmp_path):
    candidate, verdict, guard, program, _, _, settings = CORPUS[name]
    path = tmp_path / "candidate.py"
    path.write_text(f"from {candidate.__module__} import {name} as ModelNew\n")

    verification, timing = judge(path, program, device, **settings)

    found = [str(check) for check in verification.problems]
    assert (verification.verdict, [check.id for check in verification.problems[:1]]) == (
        verdict,
        [guard] if guard else [],
    ), found
    if settings.get("timed"):
        assert {check.id: check.status for check in timing.checks}["timed-calls"] == "pass"
        assert timing.failed_peers == {}


@pytest.mark.parametrize("device", DEVICES)
def test_triton_passes_on_a_gpu_and_is_inconclusive_without_one(device):
    verification, _ = judge(FOLDER / "triton_candidate.py", "softmax", device)
    assert verification.verdict == ("pass" if torch.device(device).type == "cuda" else "inconclusive")

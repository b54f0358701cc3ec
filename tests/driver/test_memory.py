"""The early answer for a build that cannot fit. The GPU's figures are made up by the test."""

from pathlib import Path
from unittest.mock import Mock

import pytest
import torch

from stitch import api
from stitch.driver import memory
from stitch.driver.build import build, open_job
from stitch.driver.memory import GpuMemory, check_fit, gpu_memory, least_bytes
from stitch.driver.options import BuildOptions
from stitch.errors import HarnessError
from stitch.frontend.program.load import ProgramOptions, load_program
from stitch.planning.planner import make_plan
from stitch.progress import Progress
from stitch.runtime.deferred import WeightCache
from stitch.schedule.roofline import peak_bytes
from stitch.target.spec import Target
from stitch.tuning import compile_session
from stitch.verify.inputs import schedule
from tests.decoders import tiny
from tests.support import capture_module

PROGRAM = Path(__file__).parents[1] / "agents/small_program.py"
CPU, GB = torch.device("cpu"), 10**9


@pytest.fixture(scope="module")
def plan():
    shapes = ({0: torch.export.Dim("rows", min=2, max=4096)},)
    captured = capture_module(torch.nn.LayerNorm(64).eval(), (torch.randn(1000, 64),), shapes)
    return make_plan(captured.graph, Target())


def refusal(monkeypatch, plan, *figures, waits=False):
    monkeypatch.setattr(memory, "gpu_memory", Mock(side_effect=[figures[0], figures[-1]]))
    try:
        check_fit(plan, CPU, waits)
    except HarnessError as error:
        return error.cause
    return None


def test_only_a_build_that_cannot_fit_is_refused(monkeypatch, plan):
    needed, total = least_bytes(plan, CPU), 80 * GB
    # A call in the worker, two more copies of its input and of its output, and that in float64.
    assert needed == 4 * (2 * 1000 * 64 + 2 * 64) + 1000 * 64 * (2 * 4 + 2 * 4 + 8)
    crowded = GpuMemory(total, free=needed - 1, allocated=GB, reserved=GB)
    said = refusal(monkeypatch, plan, crowded)
    assert "at least 2.0 MB" in said and "2.0 MB of 80.00 GB is free" in said
    assert "Other processes hold 79.00 GB" in said
    roomy = GpuMemory(total, free=needed, allocated=GB, reserved=GB)
    cached = GpuMemory(total, free=0, allocated=GB, reserved=GB + needed)
    assert not refusal(monkeypatch, plan, roomy) and not refusal(monkeypatch, plan, cached)
    # The second figures are those after garbage has been collected.
    assert not refusal(monkeypatch, plan, crowded, roomy)
    assert not refusal(monkeypatch, plan, crowded, waits=True)
    full = GpuMemory(total, free=1000, allocated=total - 1000, reserved=total - 1000)
    for waits in (False, True):
        assert "Other processes" not in refusal(monkeypatch, plan, full, waits=waits)


def test_a_model_on_the_host_needs_its_largest_weight_and_may_use_what_is_cached(monkeypatch, plan):
    needed, cache = least_bytes(plan, CPU, defers=True), WeightCache(CPU)
    assert needed == least_bytes(plan, CPU) + 4 * 64
    monkeypatch.setattr(
        memory, "gpu_memory", lambda _: GpuMemory(GB, needed - 400, GB - needed + 400, GB - needed + 400)
    )
    with pytest.raises(HarnessError, match="out of memory"):
        check_fit(plan, CPU, cache=cache)
    cache.from_host(torch.ones(100)).sum()
    check_fit(plan, CPU, cache=cache)


def test_the_bound_is_for_the_sizes_that_will_run(monkeypatch, plan):
    monkeypatch.setattr(schedule, "_main_sizes", lambda *_: {"rows": 10})
    assert 0 < least_bytes(plan, CPU) < peak_bytes(plan) / 10


def test_a_build_is_refused_before_it_compiles_unless_it_will_wait(monkeypatch, tmp_path):
    monkeypatch.setattr(memory, "gpu_memory", lambda _: GpuMemory(80 * GB, 100, 0, 0))
    monkeypatch.setattr(compile_session, "compile_libraries", lambda _: pytest.fail("It compiled."))
    program, options = load_program(PROGRAM, ProgramOptions(device="cpu")), BuildOptions(cache=False)
    with pytest.raises(HarnessError, match="Other processes hold") as refused:
        build(program, tmp_path / "out", options, Progress())
    assert refused.value.exit_status == 4 and not (tmp_path / "out").exists()
    with open_job(program, None, options, Progress(), waits_for_memory=True) as job:
        assert job.first_design.code


def test_a_decoder_whose_weights_cannot_fit_is_refused_before_it_runs(monkeypatch):
    monkeypatch.setattr(memory, "gpu_memory", lambda _: GpuMemory(80 * GB, 100, 0, 0))
    monkeypatch.setattr(api, "_cache_for", lambda *_: WeightCache(CPU))
    (model := tiny("llama")).register_forward_pre_hook(lambda *_: pytest.fail("It ran."))
    with pytest.raises(HarnessError, match=r"at least 74\.4 kB .* Other processes hold"):
        api.compile_causal_lm(model, 1, 16, device="cuda")


@pytest.mark.gpu
def test_a_tensor_takes_from_what_is_available_and_a_cached_block_does_not():
    device = torch.device("cuda")
    before = gpu_memory(device).available(waits_for_others=True)
    tensor = torch.empty(2**28, dtype=torch.uint8, device=device)
    assert gpu_memory(device).available(waits_for_others=True) <= before - 2**28
    del tensor
    after = gpu_memory(device)
    assert after.available(waits_for_others=True) >= before
    assert after.available(waits_for_others=False) >= after.free + 2**28

import pytest
import torch
from torch import nn

from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests import support
from tests.kernels.checks import Function, check
from tests.planning.test_planner import graph_of
from tests.support import compile_sources, sources_of


@pytest.mark.slow
@pytest.mark.parametrize(("program", "arch"), [("llama_block", "sm_90"), ("llama_decode", "sm_80")])
def test_a_gpu_library_links_no_pytorch(program, arch):
    library = compile_sources(sources_of(make_plan(graph_of(program), Target(arch=arch))), arch, "gpu")
    uses_tma = any("DriverEntryPoint" in name for names in library.step_imports.values() for name in names)
    assert uses_tma == (arch == "sm_90")
    assert not any("torch" in name or "c10" in name for name in library.imports)


@pytest.fixture
def for_sm_80(monkeypatch):
    """The shim then refuses more than the 99 KB of shared memory that an sm_86 card gives such a build."""
    monkeypatch.setattr(support, "target_for", lambda device: Target(arch="sm_80"))


@pytest.mark.slow
@pytest.mark.parametrize("queries", [1, 70])
def test_wide_heads_stay_fused_within_the_smallest_shared_memory(for_sm_80, queries):
    torch.manual_seed(0)
    q, k, v = (torch.randn(1, 1, length, 256).bfloat16() for length in (queries, 150, 150))
    plan = check(Function(nn.functional.scaled_dot_product_attention), [q, k, v])
    assert [step.strategy.name for step in plan.steps] == ["sm80_flash_attention"]


@pytest.mark.slow
def test_a_recurrent_state_beyond_shared_memory_lies_in_the_workspace(for_sm_80):
    torch.manual_seed(0)
    check(nn.LSTM(3, 4300), [torch.randn(2, 2, 3)])

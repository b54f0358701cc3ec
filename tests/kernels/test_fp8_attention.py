import pytest
import torch
from torch.export import Dim

from stitch.planning.planner import make_plan
from stitch.reference import interpreter
from stitch.target.spec import Target
from tests import support
from tests.kernels.checks import Function, assert_close, widened
from tests.kernels.quantized import attend, attention_inputs, declared_fp8
from tests.support import DEVICES, build_module, capture_module


def kernels_of(plan):
    return [step.strategy.name for step in plan.steps if plan.heavy_op(step)]


def test_only_attention_that_was_declared_fp8_rounds_its_weights():
    call = attention_inputs(70, 75)
    graph = capture_module(Function(attend), call).graph
    assert kernels_of(make_plan(graph, Target())) == ["sm90_short_flash_attention"]
    assert kernels_of(make_plan(declared_fp8(graph), Target(arch="sm_80"))) == ["sm80_flash_attention"]
    plan = make_plan(declared_fp8(graph), Target())
    assert kernels_of(plan) == ["sm90_fp8_flash_attention"]
    sources = {x.name: value for x, value in zip(graph.inputs, call, strict=True)}
    (result,) = interpreter.run(plan.graph, sources, {}, exact=True).values()
    assert_close(result, attend(*map(widened, call)), 1e-9)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("causal", [True, pytest.param(False, marks=pytest.mark.slow)])
def test_it_runs_at_any_length_and_scale(device, causal, monkeypatch):
    torch.manual_seed(0)
    monkeypatch.setattr(support, "make_plan", lambda graph, *rest: make_plan(declared_fp8(graph), *rest))
    model = Function(lambda *x: attend(*x, causal))
    queries, keys = Dim("queries", min=2, max=4096), Dim("keys", min=2, max=4096)
    fast = build_module(
        model, attention_inputs(70, 75, device), (({1: queries}, {2: keys}, {2: keys}, None),), device=device
    )
    assert kernels_of(fast.plan) == ["sm90_fp8_flash_attention"]
    cases = [(70, 75, 1), (3, 2, 1), (40, 130, -1), (20, 40, 0), (20, 40, 1e8)]
    for queries, keys, factor in cases + [(1000, 1000, 1), (390, 2100, 1)] * (device == "cuda"):
        call = attention_inputs(queries, keys, device)
        call[3][0] *= factor
        actual, expected = fast(*call).double(), model(*map(widened, call))
        # Near ties between huge scores fall either way, so the typical row counts.
        errors = (actual - expected).norm(dim=-1) / expected.norm(dim=-1)
        assert actual.isfinite().all() and (errors.median() if factor > 1 else errors.max()) < 0.06

"""The interface of kernels: one from outside the package, and what every built-in one must do."""

import runpy
from dataclasses import replace
from functools import cache
from pathlib import Path

import pytest
import torch
from torch.export import Dim

from stitch.artifact.headers import CUDA_ROOT
from stitch.errors import ProgramError, UsageError
from stitch.frontend.capture import capture
from stitch.frontend.program.load import Program, ProgramOptions
from stitch.ir.types import DType
from stitch.kernels.attention.paged import PagedProblem
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm90_persistent import PersistentGemm
from stitch.kernels.kernel import register
from stitch.kernels.loops.loops import Loops
from stitch.kernels.registry import can_generate, candidates, kernels, step_source, supporting
from stitch.planning.planner import make_plan, with_strategies
from stitch.planning.sources import source_files, step_file
from stitch.schedule.operands import OperandIndex, OperandScales
from stitch.schedule.plan import Plan
from stitch.schedule.strategy import config_types
from stitch.target.spec import Target
from tests.kernels.checks import Function, check
from tests.kernels.test_routed_gemm import QuantizedExperts, call
from tests.snapshots.cases import NAMES
from tests.snapshots.test_snapshots import plan_of
from tests.support import DEVICES, capture_module

TOY = Path(__file__).parent / "toy/row_sums.py"


@pytest.fixture
def toy():
    yield runpy.run_path(str(TOY))["RowSums"]
    config_types().pop("row_sums", None)


@cache
def graph_of_sums():
    model = Function(lambda short, long, double: (short.cumsum(1), long.cumsum(1), double.cumsum(1)))
    return capture_module(model, [torch.randn(9, 7), torch.randn(9, 700), torch.randn(9, 7).double()]).graph


@pytest.mark.parametrize("device", DEVICES)
def test_a_kernel_from_outside_is_chosen_and_runs(toy, device):
    model = Function(lambda x, y: (x.cumsum(1), y.cumsum(1)))
    calls = [[torch.randn(rows, 7), torch.randn(3, 12)] for rows in (9, 200)]
    plan = check(model, *calls, device=device, dynamic=[{0: Dim("rows", min=2, max=256)}, None])
    assert [step.strategy for step in plan.steps] == [toy(block_size=64)] * 2
    assert "row_sums_kernel<Body>" in step_source(plan, plan.steps[0])


def test_it_competes_by_its_estimate_wherever_it_is_able(toy):
    plan = make_plan(graph_of_sums(), Target())
    names = [[option.strategy.name for option in candidates(plan, step)] for step in plan.steps]
    assert names == [["row_sums", "row_sums", "scan"], ["scan", "row_sums", "row_sums"], ["scan"]]


def test_its_plan_opens_with_or_without_it(toy):
    plan = make_plan(graph_of_sums(), Target())
    stored, text = plan.model_dump_json(), step_source(plan, plan.steps[0])
    assert Plan.model_validate_json(stored).steps[0].strategy == toy(block_size=64)
    del config_types()["row_sums"]
    opened = Plan.model_validate_json(stored)
    step = opened.steps[0]
    assert opened.model_dump_json() == stored and not can_generate(step)
    assert source_files(opened, {step.source: text})[step_file(step.source)] == text
    with pytest.raises(UsageError, match="No kernel is registered as 'row_sums'"):
        step_source(opened, step)


def test_the_manual_shows_that_kernel():
    manual = (Path(__file__).parents[2] / "docs/kernels.md").read_text()
    assert TOY.read_text().partition("@register")[2] in manual


def test_a_name_is_registered_once():
    class Impostor(Loops):
        pass

    with pytest.raises(UsageError, match="Loops is already registered as 'loops'"):
        register(Impostor)
    assert kernels()["loops"] is Loops


def test_a_kernel_is_refused_on_a_step_that_it_cannot_run():
    on_sm_80, tiled = plan_of("llama_decode_1", "sm_80"), PersistentGemm(tile_m=128, tile_n=128, stages=4)
    with pytest.raises(UsageError, match="'persistent' cannot run o_proj on sm_80"):
        with_strategies(on_sm_80, {"o_proj": tiled})
    with pytest.raises(UsageError, match="'cublaslt' cannot run attention"):
        with_strategies(on_sm_80, {"attention": CublasLtGemm()})


def test_a_step_that_no_kernel_takes_is_named(monkeypatch):
    monkeypatch.delitem(config_types(), "scan")
    with pytest.raises(ProgramError, match=r"No kernel can run \w+ on sm_90. It reads float32\[9, 7\]"):
        make_plan(graph_of_sums(), Target())


@cache
def a_problem_for_each_kernel():
    model, options = Function(torch.special.bessel_j0), ProgramOptions(device="cpu")
    foreign = capture(
        Program.from_module(model, (torch.randn(4),), options=options), allow_foreign=True
    ).graph
    found = {}
    plans = [plan_of("quantized", "sm_80"), *(plan_of(name, "sm_90") for name in NAMES)]
    experts = capture_module(QuantizedExperts("int4", torch.bfloat16), call(5)).graph
    for plan in (make_plan(foreign, Target()), make_plan(experts, Target()), *plans):
        for step in plan.by_source.values():
            found |= {kernel: problem for kernel, problem in supporting(plan, step) if problem.operands}
    return found


@pytest.mark.parametrize(
    "kernel", [x for x in kernels().values() if x.is_generated], ids=lambda x: x.__name__
)
def test_a_kernel_refuses_operands_that_it_cannot_read(kernel):
    problem = a_problem_for_each_kernel()[kernel]
    # A weight that is only prefetched may be of any kind.
    read = problem.operands[: -1 if isinstance(problem, PagedProblem) and problem.op.prefetches else None]
    for position, plain in enumerate(read):
        others = [
            replace(plain, dtype=DType.UINT8, bits=4),
            replace(plain, scales=OperandScales(plain, block=(1, 128))),
            *(replace(plain, index=OperandIndex(kind, plain, dim=0)) for kind in ("rows", "groups", "pages")),
        ]
        if kernel.__module__.split(".")[2] not in ("loops", "scan", "sort", "fallback"):
            others.append(replace(plain, dtype=DType.INT8, bits=8))
        if plain.dtype.bits == 8:
            # Codes may be of another width, or scaled.
            others = [x for x in others if x.index]
        for operand in (plain, *others):
            operands = (*problem.operands[:position], operand, *problem.operands[position + 1 :])
            assert kernel.supports(replace(problem, operands=operands)) == (operand is plain), operand


@pytest.mark.parametrize(
    "kernel", [x for x in kernels().values() if x.is_generated], ids=lambda x: x.__name__
)
def test_a_kernels_module_is_named_like_its_header(kernel):
    *_, family, module = kernel.__module__.split(".")
    assert kernel.header in (f"{family}/{module}.cuh", f"{module}.cuh")
    assert (CUDA_ROOT / "stitch" / kernel.header).is_file()

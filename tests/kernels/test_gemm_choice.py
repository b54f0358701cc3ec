"""Which GEMM an untuned plan takes. The expectations are the fastest kinds of config on an H100."""

import math

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.kernels.by_size import running_at
from stitch.kernels.registry import step_source
from stitch.planning.planner import make_plan
from stitch.target.spec import Target
from tests.kernels.checks import check
from tests.support import DEVICES, capture_module
from tests.target.problems import gemm_step


def chosen(m, n, k, itemsize=2):
    return gemm_step(m, n, k, itemsize)[1].strategy


@pytest.mark.parametrize(("m", "n", "k"), [(1024, 2304, 768), (2048, 1152, 4608), (6272, 768, 3072)])
def test_a_tile_is_fitted_to_one_full_wave(m, n, k):
    x = chosen(m, n, k)
    assert 0.95 * Target().sm_count < math.ceil(m / x.tile_m) * math.ceil(n / x.tile_n) <= Target().sm_count


@pytest.mark.parametrize(
    ("sizes", "name"),
    [
        ((2048, 6144, 4096), "persistent"),
        ((512, 1024, 1024), "cluster_split_k"),
        ((1024, 1024, 1024, 4), "cluster_split_k"),
        ((512, 512, 16384), "cublaslt"),
    ],
)
def test_the_library_leads_only_with_a_long_k_and_few_tiles(sizes, name):
    assert chosen(*sizes).name == name


def plan_of(model):
    x, rows = torch.empty(1024, 768, dtype=torch.bfloat16), Dim("rows", min=1, max=65536)
    return make_plan(capture_module(model.bfloat16(), [x], ({0: rows},)).graph, Target())


def test_the_library_takes_the_rows_that_a_fitted_tile_does_not_suit():
    plan = plan_of(nn.Linear(768, 2304))
    (step,), (size,) = plan.steps, plan.graph.example_sizes
    names = [running_at(plan, step, step.strategy, {size: rows}).name for rows in (200, 1000, 1025, 65536)]
    assert names == ["cublaslt", step.strategy.name, "cublaslt", "cublaslt"] != ["cublaslt"] * 4


def test_with_an_epilogue_that_the_library_lacks_other_tiles_take_them():
    plan = plan_of(nn.Sequential(nn.Linear(768, 768), nn.Tanh()))
    (step,), (size,) = plan.steps, plan.graph.example_sizes
    tiles = [running_at(plan, step, step.strategy, {size: rows}) for rows in (200, 1024, 65536)]
    areas = [x.tile_m * x.tile_n for x in tiles]
    assert areas[0] < areas[1] < areas[2] and "CublasLt" not in step_source(plan, step)


@pytest.mark.parametrize("device", DEVICES)
def test_every_variant_is_right(device):
    torch.manual_seed(0)
    calls = [[torch.randn(rows, 136).bfloat16()] for rows in (1000, 3, 130, 2500)]
    dynamic = [{0: Dim("rows", min=1, max=4096)}]
    (step,) = check(nn.Linear(136, 1024).bfloat16(), *calls, device=device, dynamic=dynamic).steps
    if device == "cpu":
        assert [x.strategy.name == "cublaslt" for x in step.variants] == [False, True, False, True]

"""cuDNN as a candidate. On a CPU, a twin computes the problem just as it is described to the library."""

import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.nn import functional as F

from stitch.errors import HarnessError
from stitch.kernels.cudnn import call
from stitch.kernels.cudnn.attention import CudnnAttention
from stitch.kernels.cudnn.convolution import CudnnConvolution
from stitch.kernels.registry import candidates
from stitch.planning.planner import make_plan, with_strategies
from stitch.target.spec import Target
from stitch.toolchain import recipes
from stitch.toolchain.find import find_cudnn
from stitch.verify.integrity.audit import audit_imports
from tests.kernels.checks import Function, check, everywhere
from tests.kernels.test_depthwise import ChannelsLast
from tests.support import DEVICES, capture_module, compile_sources, sources_of

pytestmark = pytest.mark.usefixtures("tf32_convolutions")
on_each_device = pytest.mark.parametrize("device", DEVICES)
slow = pytest.mark.slow


def plan_of(model, *inputs, dynamic=None):
    return make_plan(capture_module(model, inputs, dynamic).graph, Target())


def offered(plan):
    names = (option.strategy.name for step in plan.steps for option in candidates(plan, step))
    return {name for name in names if name.startswith("cudnn")}


def attention(q, k, v):
    heads = (x.transpose(1, 2) for x in (q, k, v))
    return F.scaled_dot_product_attention(*heads, is_causal=True, enable_gqa=True).transpose(1, 2)


@on_each_device
@pytest.mark.parametrize(
    ("layers", "shape", "dtype"),
    [
        (
            lambda: [nn.Conv2d(80, 48, (3, 2), (2, 1), (1, 2), (1, 3), 2), nn.SiLU()],
            (9, 7, 80),
            torch.float16,
        ),
        pytest.param(lambda: [nn.Conv1d(64, 40, 5, 3, 4, bias=False)], (50, 64), torch.bfloat16, marks=slow),
        pytest.param(lambda: [nn.Conv3d(32, 8, 3, padding=1)], (4, 5, 6, 32), torch.float32, marks=slow),
        pytest.param(
            lambda: [nn.Conv2d(32, 32, 1), nn.Conv2d(32, 32, 3, groups=2)],
            (6, 6, 32),
            torch.float16,
            marks=slow,
        ),
    ],
)
def test_a_convolution_at_any_batch_size(device, layers, shape, dtype):
    calls = [[torch.randn(batch, *shape).to(dtype)] for batch in (2, 1, 5, 2)]
    model, dynamic = ChannelsLast(*layers()).to(dtype), [{0: Dim("batch", min=1, max=8)}]
    tolerance = 3e-3 if dtype == torch.float32 else None
    check(
        model,
        *calls,
        device=device,
        dynamic=dynamic,
        strategies=everywhere(CudnnConvolution()),
        tolerance=tolerance,
    )


@slow
@on_each_device
@pytest.mark.parametrize(
    ("layer", "shape"),
    [
        (lambda: nn.Conv2d(5, 24, (3, 2), bias=False), (2, 5, 9, 8)),
        (lambda: nn.Conv1d(1, 8, 4, bias=False), (2, 1, 30)),
    ],
)
def test_few_channels_are_read_and_written_channels_first(device, layer, shape):
    plan = check(
        layer(),
        [torch.randn(shape)],
        device=device,
        strategies=everywhere(CudnnConvolution()),
        tolerance=3e-3,
    )
    assert len(plan.steps) == 1


@slow
@on_each_device
@pytest.mark.parametrize("batch", [1, 2])
def test_causal_attention_with_grouped_heads(device, batch):
    inputs = [torch.randn(batch, 130, heads, 64).bfloat16() for heads in (4, 2, 2)]
    check(Function(attention), inputs, device=device, strategies=everywhere(CudnnAttention()))


@pytest.mark.parametrize("is_installed", [False, True])
def test_it_is_only_for_tuning_and_only_where_it_is_installed(monkeypatch, is_installed):
    monkeypatch.setattr(call, "find_cudnn", lambda: is_installed)
    convolution = plan_of(nn.Conv2d(64, 64, 3), torch.randn(2, 64, 9, 9))
    q = torch.randn(2, 128, 2, 64).half()
    static = plan_of(Function(attention), q, q.clone(), q.clone())
    assert offered(convolution) | offered(static) == (
        {"cudnn_convolution", "cudnn_attention"} if is_installed else set()
    )
    assert not any("cudnn" in step.strategy.name for step in (*convolution.steps, *static.steps))


def with_cudnn():
    plan = plan_of(nn.Conv2d(64, 64, 3), torch.randn(2, 64, 9, 9))
    return with_strategies(plan, everywhere(CudnnConvolution())(plan))


def test_a_step_that_calls_it_says_when_it_is_missing(monkeypatch):
    monkeypatch.setattr(recipes, "find_cudnn", lambda: None)
    with pytest.raises(HarnessError, match="calls cuDNN, which was not found"):
        compile_sources(sources_of(with_cudnn()), platform="gpu")


@slow
@pytest.mark.skipif(not find_cudnn(), reason="needs torch with cuDNN")
def test_the_frontend_links_and_passes_the_audit():
    plan = with_cudnn()
    library = compile_sources(sources_of(plan), platform="gpu")
    assert audit_imports([library], plan).status == "pass"

import pytest
import torch
from torch import nn
from torch.export import Dim

from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from tests.kernels.checks import Function, check
from tests.support import DEVICES, target_for

pytestmark = pytest.mark.parametrize("device", DEVICES)


def test_scans(device):
    torch.manual_seed(0)
    model = Function(lambda x, y: (x.cumsum(1), x.logcumsumexp(0), y.cumprod(0)))
    check(model, [torch.randn(3, 1301), torch.randint(1, 3, (21, 5))], device=device)


def test_sorts_are_stable_and_put_nan_last(device):
    torch.manual_seed(0)
    x = torch.randint(9, (3, 77)).float()
    x[0, [5, 60]] = torch.nan
    model = Function(lambda x: (*x.sort(dim=1, stable=True), x.argsort(dim=0, descending=True, stable=True)))
    check(model, [x], device=device)


@pytest.mark.parametrize(
    "layer",
    [nn.GRU, pytest.param(nn.LSTM, marks=pytest.mark.slow), pytest.param(nn.RNN, marks=pytest.mark.slow)],
)
@pytest.mark.parametrize("hidden", [11, *(pytest.param(n, marks=pytest.mark.slow) for n in (1, 70, 256))])
def test_recurrent_layers(device, layer, hidden):
    torch.manual_seed(0)
    calls = [[torch.randn(steps, 2, 5)] for steps in (4, 15)]
    # cuDNN's reference runs in float64, and our projections in full float32.
    with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        check(
            layer(5, hidden, bidirectional=True),
            *calls,
            device=device,
            dynamic=[{0: Dim("steps", min=2, max=16)}],
        )


@pytest.mark.parametrize(
    ("layer", "hidden", "batch"),
    [
        (nn.LSTM, 6, 2),
        *(pytest.param(*case, marks=pytest.mark.slow) for case in [(nn.GRU, 170, 27), (nn.RNN, 70, 3)]),
    ],
)
def test_stacked_layers_are_one_step(device, layer, hidden, batch):
    if not target_for(device).has("clusters"):
        pytest.skip("needs a Hopper GPU")
    torch.manual_seed(0)
    calls = [[torch.randn(steps, batch, 8)] for steps in (9, 1, 70)]
    dynamic = [{0: Dim("steps", min=1, max=100)}]
    with using_precision(Precision(tf32_matmul=True)):
        plan = check(layer(8, hidden, num_layers=3), *calls, device=device, dynamic=dynamic, tolerance=2e-3)
    layers = [plan.heavy_op(step).op.layers for step in plan.steps if "recurrent" in step.strategy.name]
    assert layers == [3]

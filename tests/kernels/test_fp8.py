import pytest
import torch

from stitch.reference import addressing, interpreter
from tests.kernels.checks import Function
from tests.support import DEVICES, build_module, capture_module

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2]


def every_value(dtype):
    return torch.arange(256, dtype=torch.uint8).view(dtype)


def assert_same(actual, expected):
    torch.testing.assert_close(actual.float().cpu(), expected.float(), rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("device", DEVICES)
def test_casts_round_and_widen_as_pytorch_does(device):
    # Every bfloat16 includes each tie between two FP8 values. Its float32 neighbours fall to either side.
    halves = (torch.arange(2**16, dtype=torch.int32) << 16).view(torch.float32)
    x = torch.cat([halves, halves.nextafter(halves * 2), halves.nextafter(halves / 2)])
    model = Function(lambda x, a, b: (*(x.to(dtype) for dtype in FP8), a.float(), b.float()))
    call = [x, *map(every_value, FP8)]
    on_device = [tensor.to(device) for tensor in call]
    fast = build_module(model, [torch.ones_like(tensor) for tensor in on_device], device=device)
    expected = [x.clamp(-448, 448).to(FP8[0]), x.to(FP8[1]), *call[1:]]
    for actual, wanted in zip(fast(*on_device), expected, strict=True):
        assert_same(actual, wanted)


def test_the_float64_reference_rounds_where_the_model_goes_to_fp8():
    x = torch.tensor([1.06, 17.1, 500.0])
    graph = capture_module(Function(lambda x: (x * 1.01).to(FP8[0]).float() + 1), [x / 2]).graph
    (result,) = interpreter.run(graph, {graph.inputs[0].name: x}, {}, exact=True).values()
    assert result.tolist() == [2.125, 19.0, 449.0]


def test_e4m3_saturates():
    assert addressing.cast(torch.tensor([1e4, -torch.inf]), FP8[0]).tolist() == [448, -448]


@pytest.mark.parametrize("device", DEVICES)
def test_dividing_by_a_scale_gives_eagers_codes(device):
    def quantize(x, scale):
        return (x / scale).clamp(-448, 448).to(FP8[0]), (x / scale / 4).round().clamp(-128, 127)

    scale = torch.cat([torch.rand(60).bfloat16().float(), torch.tensor([0, 1e-42, 1e30, torch.inf])])[:, None]
    # Halves of steps, so that many quotients are ties.
    x = scale.nan_to_num(posinf=1) * torch.randint(-1000, 1000, (64, 512)) / 2
    x[:, :3] = torch.tensor([torch.inf, torch.nan, 3e38])
    call = [x.to(device), scale.to(device)]
    fast = build_module(Function(quantize), [torch.ones_like(each) for each in call], device=device)
    for actual, expected in zip(fast(*call), quantize(x, scale), strict=True):
        assert_same(actual, expected)

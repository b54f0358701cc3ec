"""Complex tensors and Fourier transforms, which the IR holds as pairs of reals."""

import pytest
import torch
from torch import nn
from torch.export import Dim

import stitch
from stitch.errors import ProgramError
from stitch.frontend.check import check_capture
from stitch.ir import ops
from stitch.ir.graph import Precision
from stitch.ir.precision import using_precision
from stitch.ir.types import DType
from tests.frontend.helpers import Function, assert_matches_eager, captured, nodes_of
from tests.support import DEVICES


def rope(self, x):
    """As Meta's Llama code has it."""
    pairs = torch.view_as_complex(x.float().reshape(*x.shape[:-1], -1, 2))
    return torch.view_as_real(pairs * self.turns[: x.shape[1], None]).flatten(3).type_as(x)


def turns(device="cpu"):
    return torch.polar(torch.ones(32, 4), torch.outer(torch.arange(32.0), torch.rand(4))).to(device)


def test_rope_with_a_complex_table_at_any_length():
    shapes = ({1: Dim("length", max=32)},)
    capture = captured(Function(rope, turns=turns()), torch.randn(2, 5, 3, 8), dynamic_shapes=shapes)
    check_capture(capture)
    assert_matches_eager(capture, {"length": 32})


def test_arithmetic_and_movement():
    def uses(x, y):
        z, w = torch.complex(x, y), torch.polar(y.abs() + 0.5, x)
        written = torch.zeros(4, 6, dtype=torch.complex64)
        written[1:, :3] = z[:3, 3:]
        written[0] = x[0]
        written.imag.mul_(2)
        return {
            "sums": (z + w, z - x, 1 - z, z + 2j, torch.add(z, w, alpha=3), z.sum(0), z.mean(), z.cumsum(1)),
            "products": (z * w, x * z, z * 1j, x * (2 - 1j), z / w, x / w, z / 4, z / 2j, z @ w.mH),
            "functions": (z.abs(), z.angle(), z.exp(), w.log(), -z, z.conj(), z.conj().imag, z.real),
            "moved": (torch.cat([z, x]), z.T.flip(0)[::2], z.split(2, 1), z[torch.tensor([3, 0])], z.roll(1)),
            "chosen": (torch.where(x > 0, z, y), z.masked_fill(y > 0, 1j), z == w, z != z.clone()),
            "converted": (z.cdouble(), x.cfloat(), z.bool(), torch.full((2,), 1 + 2j)),
            "written": written,
        }

    assert_matches_eager(captured(uses, torch.randn(4, 6), torch.randn(4, 6)), atol=1e-5, rtol=1e-5)


def test_a_complex_argument_and_result_keep_their_type():
    z = torch.randn(3, dtype=torch.complex64)
    capture = captured(lambda z: z * z, z)
    (result,) = capture.run_eager({"arg0": torch.view_as_real(z)}).values()
    assert torch.equal(capture.signature.result([result]), z * z)
    assert_matches_eager(capture)


def test_a_complex_parameter_is_refused_by_name():
    model = Function(lambda self, x: (x * self.scale).real, scale=nn.Parameter(torch.ones(3) * 1j))
    with pytest.raises(ProgramError, match=r"scale is a torch\.complex64"):
        captured(model, torch.ones(3))


@pytest.mark.parametrize("length", [1, 6, 257, 600])
def test_transforms_short_prime_and_factored(length):
    def uses(x):
        spectrum = torch.fft.rfft2(x, norm="ortho")
        return spectrum, torch.fft.irfft2(spectrum * 1j, x.shape), torch.fft.ifft(torch.fft.fft(x) + 1j)

    graph = assert_matches_eager(captured(uses, torch.randn(3, length)), atol=1e-4, rtol=1e-4)
    longest = max((graph[node.inputs[0]].shape[-1] for node in nodes_of(graph, ops.Matmul)), default=1)
    assert longest <= 257


def test_a_transform_at_a_dynamic_length_never_uses_tf32():
    def uses(x):
        return torch.fft.irfft(torch.fft.rfft(x) * 2j, x.shape[1])

    with using_precision(Precision(tf32_matmul=True)):
        capture = captured(uses, torch.randn(2, 12), dynamic_shapes=({1: Dim("n", min=4, max=300)},))
    for n in (4, 7, 300):
        graph = assert_matches_eager(capture, {"n": n}, atol=1e-4, rtol=1e-4)
    assert {node.dtype for node in nodes_of(graph, ops.Matmul)} == {DType.FLOAT64}


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_a_build_with_rope_and_a_transform_gives_a_complex_result(device):
    model = Function(lambda self, x: torch.fft.fft(rope(self, x), dim=1), turns=turns(device))
    x = torch.randn(2, 6, 3, 8, device=device)
    fast = stitch.compile(model, (x,), budget=0, timing=False, profile=False)
    torch.testing.assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)

"""Special functions, small factorisations and sampling, beyond the values of PyTorch's own samples."""

import math

import pytest
import torch
from torch import special
from torch.export import Dim
from torch.nn import functional as F

import stitch
from stitch.errors import ProgramError
from stitch.frontend.tracing.linear_algebra import MAX_COLUMNS
from stitch.frontend.tracing.special import SPECIAL_FUNCTIONS
from tests.frontend.helpers import assert_matches_eager, captured, plain
from tests.support import DEVICES

aten = torch.ops.aten
SIZES = torch.cat(
    [torch.logspace(-30, 2.7, 300, dtype=torch.float64), torch.linspace(0.013, 30, 300).double()]
)
VALUES = torch.cat([SIZES, -SIZES, torch.tensor([0, 1, -1, -2, 0.5, math.nan])])
SHARES = torch.cat(
    [SIZES.clamp(max=2), 1 - SIZES.clamp(max=2), torch.tensor([0.5, 1e-300], dtype=torch.float64)]
)


@pytest.mark.parametrize(
    ("name", "arguments"),
    [
        *(
            (name, (VALUES,))
            for name in ("digamma", "special_erfcx", "special_log_ndtr", "i0", "special_i0e")
        ),
        *((name, (VALUES,)) for name in ("special_i1", "special_i1e", "special_spherical_bessel_j0")),
        ("special_ndtri", (SHARES,)),
        ("erfinv", (torch.cat([SHARES, -SHARES]),)),
        *(("polygamma", (order, VALUES[(VALUES > -40) & (VALUES.frac().abs() > 1e-3)])) for order in (2, 3)),
        (
            "special_zeta",
            (torch.tensor([[0.5], [1], [1.5], [2], [7], [30]]).double(), torch.linspace(-20, 20, 98)),
        ),
        *(
            (
                f"special_chebyshev_polynomial_{kind}",
                (torch.linspace(-3, 3, 61).double(), torch.arange(-1, 12)[:, None]),
            )
            for kind in "tuvw"
        ),
    ],
)
def test_a_special_function_is_right_to_float64_over_its_range(name, arguments):
    op = getattr(aten, name).default
    torch.testing.assert_close(
        SPECIAL_FUNCTIONS[op](*arguments), op(*arguments), rtol=1e-9, atol=1e-12, equal_nan=True
    )


def test_frexp_is_exact_at_powers_of_two_and_beside_them():
    powers = torch.tensor([2.0**n for n in (-1074, -1022, -1, 0, 1, 60, 1023)], dtype=torch.float64)
    x = torch.cat([powers, -powers.nextafter(powers * 0), powers * 1.5, torch.tensor([math.inf])])
    torch.testing.assert_close(SPECIAL_FUNCTIONS[aten.frexp.Tensor](x), tuple(x.frexp()), rtol=0, atol=0)


def test_antialiased_resizing_by_sizes_and_by_factors():
    def uses(x):
        settings = [{"size": (5, 31)}, {"size": (13, 4)}, {"scale_factor": (0.37, 1.03)}, {"size": 1}]
        settings.append({"size": (6, 20), "align_corners": True})
        return [
            F.interpolate(x, mode=mode, antialias=True, **s)
            for mode in ("bilinear", "bicubic")
            for s in settings
        ]

    assert_matches_eager(captured(uses, torch.randn(2, 2, 13, 17)), atol=2e-5, rtol=2e-5)


@pytest.mark.slow
def test_sampling_and_pooling_at_dynamic_sizes():
    def uses(x):
        return (
            F.grid_sample(x, F.affine_grid(x[:, :2, 0, :3], x.shape, False), align_corners=False),
            F.interpolate(x, (5, 9), mode="bilinear", antialias=True),
            F.interpolate(x[:, :, :7, :7], x.shape[2:], mode="bicubic", antialias=True),
            torch.max_pool2d(x, 2, 3, 0, 1, True),
        )

    sizes = {2: Dim("height", min=8, max=40), 3: Dim("width", min=8, max=40)}
    capture = captured(uses, torch.randn(2, 3, 13, 18), dynamic_shapes=(sizes,))
    for height, width in [(8, 9), (9, 40), (31, 8)]:
        assert_matches_eager(capture, {"height": height, "width": width}, atol=2e-4, rtol=2e-4)


def test_a_unit_triangular_system_as_the_delta_rule_solves_it():
    def solve(a, b):
        return torch.linalg.solve_triangular(a, b, upper=False, unitriangular=True)

    assert_matches_eager(
        captured(solve, torch.randn(2, 50, 50) / 8, torch.randn(2, 50, 3)), atol=1e-5, rtol=1e-5
    )


def test_a_check_of_values_is_left_out_like_any_assertion():
    def merged(text, image):
        torch._check_tensor_all((text > 1).sum() <= image.numel())
        return text.masked_scatter(text > 1, image)

    assert_matches_eager(captured(merged, torch.arange(4.0), torch.randn(2)))


def test_a_large_factorisation_is_refused():
    with pytest.raises(ProgramError, match="linalg_inv"):
        captured(torch.linalg.inv, torch.eye(MAX_COLUMNS + 1))


@pytest.mark.slow
@pytest.mark.parametrize("device", DEVICES)
def test_they_build_and_verify(device):
    def uses(x, volume):
        matrices = x @ x.mT + torch.eye(3, device=x.device)
        grid = x[:, None, None].tanh()
        return (
            torch.linalg.inv(matrices),
            torch.linalg.cholesky(matrices),
            special.i0e(x) + x.tanh().mul(0.9).erfinv() + (x.abs() + 1).digamma(),
            F.grid_sample(volume, grid, padding_mode="reflection", align_corners=False),
            F.interpolate(volume[:, 0], (2, 3), mode="bicubic", antialias=True),
        )

    model, args = (
        plain(uses),
        (torch.randn(2, 3, 3, device=device), torch.randn(2, 2, 4, 5, 6, device=device)),
    )
    fast = stitch.compile(model, args, budget=0, timing=False, profile=False)
    torch.testing.assert_close(fast(*args), model(*args), atol=1e-4, rtol=1e-4)

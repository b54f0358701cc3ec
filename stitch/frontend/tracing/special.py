"""Special functions, as formulas in float64 over the functions that the IR has."""

import math
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from stitch.frontend.lowering.context import functional_overloads

aten = torch.ops.aten

# B₂, B₄, ..., for Euler-Maclaurin tails, which reach float64's precision after `_FIRST_TERMS` terms.
_BERNOULLI = (1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510)
_FIRST_TERMS = 10
# Where an asymptotic series takes over, and how many terms each side needs for float64's precision there.
_BESSEL_SWITCH, _BESSEL_NEAR_TERMS, _BESSEL_FAR_TERMS = 20, 38, 22
_ERFCX_SWITCH, _ERFCX_TERMS = 25, 8


def _polynomial(x: Tensor, coefficients: Sequence[float]) -> Tensor:
    """The constant term comes first."""
    total = torch.full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def _digamma(x: Tensor) -> Tensor:
    y = torch.where(x < 0, 1 - x, x)
    far = y + _FIRST_TERMS
    tail = _polynomial(1 / (far * far), [0, *(b / (2 * k) for k, b in enumerate(_BERNOULLI, 1))])
    value: Tensor = far.log() - 0.5 / far - tail - sum(1 / (y + k) for k in range(1, _FIRST_TERMS)) - 1 / y
    reflected = torch.where(x == x.floor(), math.nan, value - math.pi / torch.tan(math.pi * x.frac()))
    return torch.where(x < 0, reflected, value)


def _zeta_of_positive(s: Tensor, q: Tensor) -> Tensor:
    far = q + _FIRST_TERMS
    total = sum((q + k) ** -s for k in range(_FIRST_TERMS)) + far ** (1 - s) / (s - 1) + far**-s / 2
    term = s * far ** (-s - 1)
    for k, number in enumerate(_BERNOULLI, 1):
        total = total + term * (number / math.factorial(2 * k))
        term = term * (s + 2 * k - 1) * (s + 2 * k) / (far * far)
    return total


def _zeta(s: Tensor, q: Tensor) -> Tensor:
    """Hurwitz's. The terms at negative places are the difference of two sums at positive ones."""
    part = q - q.floor()
    negative_terms = _zeta_of_positive(s, 1 - part) - _zeta_of_positive(s, 1 - q)
    value = _zeta_of_positive(s, torch.where(q > 0, q, part))
    below = torch.where(s == s.floor(), value + (1 - 2 * (s % 2)) * negative_terms, math.nan)
    value = torch.where(q <= 0, torch.where(part == 0, math.inf, below), value)
    return torch.where(s == 1, math.inf, torch.where(s < 1, math.nan, value))


def _polygamma(order: int, x: Tensor) -> Tensor:
    def formula(x: Tensor) -> Tensor:
        factor = (-1.0) ** (order + 1) * math.factorial(order)
        return factor * _zeta(torch.full_like(x, order + 1), x) if order else _digamma(x)

    return _in_float64(formula, x)


def _upper_quantile(share: Tensor) -> Tensor:
    """Where the normal distribution has `share` above it, up to a half: a guess, then Halley's method."""
    t = (-2 * share.log()).sqrt()
    x = t - (2 * t.log() + math.log(math.tau)) / (2 * t + 0.95)
    for _ in range(4):
        step = (torch.erfc(x / math.sqrt(2)) / 2 - share) * math.sqrt(math.tau) * torch.exp(x * x / 2)
        x = x + step / (1 - x * step / 2)
    return torch.where(share == 0, math.inf, x)


def _ndtri(p: Tensor) -> Tensor:
    return torch.where(p == 0.5, 0, _upper_quantile(torch.minimum(p, 1 - p)).copysign(p - 0.5))


def _erfinv(y: Tensor) -> Tensor:
    # Near zero, 1 - |y| has lost the digits of y.
    near = y * math.sqrt(math.pi) * _polynomial(y * y * math.pi, (1 / 2, 1 / 24, 7 / 960, 127 / 80640))
    return torch.where(y.abs() < 0.01, near, (_upper_quantile((1 - y.abs()) / 2) / math.sqrt(2)).copysign(y))


def _erfcx(x: Tensor) -> Tensor:
    terms = [(-1) ** k * math.prod(range(1, 2 * k, 2)) for k in range(_ERFCX_TERMS)]
    far = _polynomial(0.5 / (x * x), terms) / (x * math.sqrt(math.pi))
    return torch.where(x > _ERFCX_SWITCH, far, torch.exp(x * x) * torch.erfc(x))


def _log_ndtr(x: Tensor) -> Tensor:
    t = x / math.sqrt(2)
    return torch.where(x < -1, torch.log(_erfcx(-t) / 2) - t * t, torch.log1p(-torch.erfc(t) / 2))


def _scaled_bessel_i(order: int, x: Tensor) -> Tensor:
    size = x.abs()
    series = [1 / (math.factorial(k) * math.factorial(k + order)) for k in range(_BESSEL_NEAR_TERMS)]
    near = _polynomial(x * x / 4, series) * torch.exp(-size)
    factors = [((2 * k - 1) ** 2 - 4 * order**2) / (8 * k) for k in range(1, _BESSEL_FAR_TERMS)]
    far = _polynomial(1 / size, [math.prod(factors[:k]) for k in range(_BESSEL_FAR_TERMS)])
    far = far / (math.tau * size).sqrt()
    return torch.where(
        size > _BESSEL_SWITCH, far.copysign(x) if order else far, near * x / 2 if order else near
    )


def _bessel_i(order: int, x: Tensor) -> Tensor:
    return _scaled_bessel_i(order, x) * x.abs().exp()


def _chebyshev_u(x: Tensor, degree: Tensor) -> Tensor:
    """Zero at degree -1, from which the other kinds follow."""
    size, count = x.abs(), degree + 1
    inside, outside = size.clamp(max=1).acos(), size.clamp(min=1).acosh()
    value = torch.where(
        size < 1, (count * inside).sin() / inside.sin(), (count * outside).sinh() / outside.sinh()
    )
    return torch.where(size == 1, count, value) * torch.where(x < 0, 1 - 2 * (degree % 2), 1)


def _chebyshev(kind: str, is_shifted: bool, x: Tensor, degree: Tensor) -> Tensor:
    x, degree = 2 * x - 1 if is_shifted else x, degree.trunc()
    value, before = _chebyshev_u(x, degree), _chebyshev_u(x, degree - 1)
    if kind != "u":
        value = value - before * (x if kind == "t" else 1 if kind == "v" else -1)
    return torch.where(degree < 0, 0, torch.where(degree == 0, 1, value))


def _frexp(x: Tensor) -> tuple[Tensor, Tensor]:
    def scaled(exponent: Tensor) -> Tensor:
        half = (exponent / 2).floor()  # In two steps, since the whole factor may overflow.
        return x.double() * torch.exp2(-half) * torch.exp2(half - exponent)

    guess = torch.where(x.isfinite() & (x != 0), x.double().abs().log2().round(), 0)
    exponent = guess + (x.isfinite() & (scaled(guess).abs() >= 1))
    return scaled(exponent).to(x.dtype), exponent.int()


def _in_float64(formula: Callable[..., Tensor], *operands: Any) -> Tensor:
    dtype = torch.result_type(operands[0], operands[-1])
    if dtype.is_complex:
        return NotImplemented
    device = max(
        (x.device for x in operands if isinstance(x, Tensor)), key=lambda device: device.type != "cpu"
    )
    wide = [
        x.to(device, torch.float64)
        if isinstance(x, Tensor)
        else torch.full((), x, dtype=torch.float64, device=device)
        for x in operands
    ]
    return formula(*wide).to(dtype if dtype.is_floating_point else torch.get_default_dtype())


_FORMULAS: dict[str, Callable[..., Tensor]] = {
    "digamma": _digamma,
    "special_zeta": _zeta,
    "special_ndtri": _ndtri,
    "erfinv": _erfinv,
    "special_erfcx": _erfcx,
    "special_log_ndtr": _log_ndtr,
    "special_spherical_bessel_j0": lambda x: torch.where(x == 0, 1, torch.where(x.isinf(), 0, x.sin() / x)),
    "i0": partial(_bessel_i, 0),
    "special_i1": partial(_bessel_i, 1),
    **{f"special_modified_bessel_i{order}": partial(_bessel_i, order) for order in (0, 1)},
    **{f"special_i{order}e": partial(_scaled_bessel_i, order) for order in (0, 1)},
    **{
        f"special_{shifted}chebyshev_polynomial_{kind}": partial(_chebyshev, kind, bool(shifted))
        for shifted in ("", "shifted_")
        for kind in "tuvw"
    },
}

SPECIAL_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    aten.polygamma.default: _polygamma,
    aten.frexp.Tensor: _frexp,
    **{
        overload: partial(_in_float64, formula)
        for name, formula in _FORMULAS.items()
        for overload in functional_overloads(getattr(aten, name))
    },
}

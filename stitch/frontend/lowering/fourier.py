"""Fourier transforms, as matmuls with the DFT matrix. A long one is factored by Cooley-Tukey."""

import math
from collections.abc import Callable, Sequence

from stitch.frontend.lowering.complex_numbers import Pair, bilinear, lowers_complex, pair
from stitch.frontend.lowering.context import Lowering, UnsupportedError, aten, lowers
from stitch.ir.builder import replaced
from stitch.ir.graph import Node
from stitch.ir.symbolic.expr import Size, product
from stitch.ir.symbolic.index import axes
from stitch.ir.types import DType

# Up to this length, one GEMM costs less than two smaller ones and a pass over the data.
_SHORT = 256
# A dynamic or prime length cannot be factored, and its matrix has the square of this many elements.
_LONGEST_UNFACTORED = 4096

Signal = Node | Pair


@lowers(aten._fft_c2c.default)
@lowers_complex(aten._fft_c2c)
def complex_to_complex(
    b: Lowering, z: Signal, dims: Sequence[int], normalization: int, forward: bool
) -> Pair:
    for dim in dims:
        length = _shape(z)[dim]
        z = _along(b, z, dim, length, length, -1 if forward else 1, normalization)
    return pair(b, z)


@lowers(aten._fft_r2c.default)
@lowers_complex(aten._fft_r2c)
def real_to_complex(b: Lowering, x: Node, dims: Sequence[int], normalization: int, onesided: bool) -> Pair:
    last = dims[-1]
    z = _along(b, x, last, x.shape[last], b.result.shape[last], -1, normalization)
    return complex_to_complex(b, z, dims[:-1], normalization, True)


@lowers(aten._fft_c2r.default)
@lowers_complex(aten._fft_c2r)
def complex_to_real(b: Lowering, z: Pair, dims: Sequence[int], normalization: int, length: Size) -> Node:
    z, last = complex_to_complex(b, z, dims[:-1], normalization, False), dims[-1]
    kept = length // 2 + 1
    # A frequency stands for its mirror image too, unless it is its own.
    doubled = b.apply("mul", b.positions((kept,), 0), 2)
    has_mirror = b.apply("ne", b.apply("remainder", doubled, length), 0)
    counts = b.along(b.where(has_mirror, 2.0, 1.0, z.re.dtype), last, len(z.re.shape))
    z = Pair(*(b.apply("mul", b.slice(part, last, 0, kept), counts) for part in z))
    return _along(b, z, last, length, length, 1, normalization).re


def _shape(z: Signal) -> tuple[Size, ...]:
    return (z.re if isinstance(z, Pair) else z).shape


def _each(function: Callable[[Node], Node], z: Signal) -> Signal:
    return Pair(*map(function, z)) if isinstance(z, Pair) else function(z)


def _along(b: Lowering, z: Signal, dim: int, length: Size, kept: Size, sign: int, normalization: int) -> Pair:
    """The first `kept` terms of the transform of `z`, which zeros extend to `length`."""
    shape = _shape(z)
    order = [*(d for d in range(len(shape)) if d != dim), dim]
    outer = tuple(shape[d] for d in order[:-1])
    # An FFT never rounds to TF32, whatever the user allows of matmuls.
    wide = DType.FLOAT64 if b.precision.tf32_matmul else b.result.dtype.accumulator
    rows = _each(lambda x: b.reshape(b.permute(b.cast(x, wide), order), (product(outer), shape[dim])), z)
    scale = b.apply("pow", length, -normalization / 2, dtype=DType.FLOAT64)

    def finished(x: Node) -> Node:
        x = b.reshape(b.apply("mul", x, scale) if normalization else x, (*outer, kept))
        return b.permute(x, [order.index(d) for d in range(len(shape))])

    return Pair(*map(finished, _transform(b, rows, length, kept, sign, wide)))


def _transform(b: Lowering, z: Signal, length: Size, kept: Size, sign: int, dtype: DType) -> Pair:
    """Transforms each row of a matrix."""
    rows, given = _shape(z)
    is_long = isinstance(length, int) and length > _SHORT
    inner = next(n for n in range(math.isqrt(length), 0, -1) if length % n == 0) if is_long else 1  # type: ignore[arg-type]
    if inner == 1:
        if not b.bounds.at_most(length, _LONGEST_UNFACTORED):
            raise UnsupportedError(f"of a dynamic or prime length above {_LONGEST_UNFACTORED}")
        return bilinear(b, b.matmul, z, _roots(b, given, kept, length, sign, dtype))
    outer = length // inner

    def transposed(x: Node, first: Size, second: Size) -> Node:
        return b.transpose(b.reshape(x, (rows, first, second)))

    def extended(x: Node) -> Node:
        return b.view(x, replaced(x.shape, 1, length), axes((rows, length)), 0.0)

    columns = _each(lambda x: b.reshape(transposed(extended(x), outer, inner), (rows * inner, outer)), z)
    z = _each(lambda x: b.reshape(x, (rows, inner, outer)), _transform(b, columns, outer, outer, sign, dtype))
    z = bilinear(b, lambda x, y: b.apply("mul", x, y), z, _roots(b, inner, outer, length, sign, dtype))
    z = _each(lambda x: b.reshape(b.transpose(x), (rows * outer, inner)), z)
    parts = _transform(b, z, inner, inner, sign, dtype)
    return Pair(*(b.slice(b.reshape(transposed(x, outer, inner), (rows, length)), 1, 0, kept) for x in parts))


def _roots(b: Lowering, rows: Size, columns: Size, length: Size, sign: int, dtype: DType) -> Pair:
    """`exp(sign * 2πi * row * column / length)`."""
    steps = b.apply("mul", *(b.positions((rows, columns), dim) for dim in (0, 1)))
    turns = b.apply("div", b.apply("remainder", steps, length), length, dtype=DType.FLOAT64)
    angles = b.apply("mul", turns, sign * math.tau)
    return Pair(b.cast(b.apply("cos", angles), dtype), b.cast(b.apply("sin", angles), dtype))

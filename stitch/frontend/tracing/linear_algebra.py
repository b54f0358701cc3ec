"""Factorisations of small matrices, written out a column at a time, and the solvers that use them.

All work in float64, so none rounds to TF32. Where PyTorch raises for a singular matrix, they give NaN or
infinity. Pivots and `info` count from 1, as LAPACK's do.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

aten = torch.ops.aten

# A factorisation costs a few kernels for each column, and a triangular solve two GEMMs for each doubling.
MAX_COLUMNS, MAX_TRIANGLE = 32, 512


def _places(x: Tensor, dim: int) -> Tensor:
    """The numbers of the rows (-2) or the columns (-1), shaped to broadcast."""
    places = torch.arange(x.shape[dim], device=x.device)
    return places[:, None] if dim == -2 else places


def _identity(like: Tensor, rows: int, columns: int) -> Tensor:
    return torch.eye(rows, columns, dtype=like.dtype, device=like.device).expand(*like.shape[:-2], -1, -1)


def _first(flags: Tensor) -> Tensor:
    """The first true place along the last dimension, from 1, or 0 if there is none."""
    padded = torch.cat([flags.new_zeros(*flags.shape[:-1], 1), flags], -1)
    return padded.int().argmax(-1).int()


def _lower_inverse(a: Tensor, is_unit: bool) -> Tensor:
    """Inverts the diagonal, then blocks of twice the size in each round. It reads only the lower triangle."""
    rows, columns, size = _places(a, -2), _places(a, -1), 1
    inverse = _identity(a, *a.shape[-2:]) if is_unit else torch.where(rows == columns, 1 / a, 0)
    while size < a.shape[-1]:
        corners = torch.where((rows // size == columns // size + 1) & (rows // size % 2 == 1), a, 0)
        inverse, size = inverse - inverse @ corners @ inverse, 2 * size
    return inverse


def _solve_triangular(
    a: Tensor, b: Tensor, *, upper: bool, left: bool = True, unitriangular: bool = False
) -> Tensor:
    inverse = _lower_inverse(a.mT, unitriangular).mT if upper else _lower_inverse(a, unitriangular)
    return inverse @ b if left else b @ inverse


def _triangular_solve(
    b: Tensor, a: Tensor, upper: bool = True, transpose: bool = False, unitriangular: bool = False
) -> tuple[Tensor, Tensor]:
    x = _solve_triangular(a.mT if transpose else a, b, upper=upper != transpose, unitriangular=unitriangular)
    return x, a.expand(*x.shape[:-2], -1, -1).clone()


def _cholesky_ex(a: Tensor, *, upper: bool = False, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    rest, rows, columns = a.mT if upper else a, _places(a, -2), _places(a, -1)
    for k in range(a.shape[-1]):
        column = torch.where(rows >= k, rest[..., k : k + 1] / rest[..., k : k + 1, k : k + 1].sqrt(), 0)
        rest = torch.where(columns == k, column, torch.where(columns > k, rest - column * column.mT, rest))
    return rest.mT.clone() if upper else rest.clone(), _first(~(rest.diagonal(0, -2, -1) > 0))


def _cholesky_inverse(factor: Tensor, upper: bool = False) -> Tensor:
    inverse = _lower_inverse(factor.mT if upper else factor, False)
    return inverse.mT @ inverse


def _swapped(x: Tensor, row: int, other: Tensor) -> Tensor:
    """`x` with two rows exchanged. `other` is `[..., 1, 1]`."""
    rows = _places(x, -2)
    return x.gather(
        -2, torch.where(rows == row, other, torch.where(rows == other, row, rows)).expand(x.shape)
    )


def _lu_factor_ex(
    a: Tensor, *, pivot: bool = True, check_errors: bool = False
) -> tuple[Tensor, Tensor, Tensor]:
    rows, columns = _places(a, -2), _places(a, -1)
    pivots = [a.new_zeros(*a.shape[:-2], 0, dtype=torch.int32)]
    for k in range(min(a.shape[-2:])):
        chosen = a[..., k : None if pivot else k + 1, k : k + 1].abs().argmax(-2, keepdim=True) + k
        a = _swapped(a, k, chosen)
        leading = a[..., k : k + 1, k : k + 1]
        factors = a[..., k : k + 1] / torch.where(leading == 0, 1, leading)
        reduced = torch.where(columns == k, factors, a - factors * a[..., k : k + 1, :])
        a = torch.where((rows > k) & (columns >= k), reduced, a)
        pivots.append(chosen[..., 0].int() + 1)
    return a.clone(), torch.cat(pivots, -1), _first(a.diagonal(0, -2, -1) == 0)


def _row_exchanges(lu: Tensor, pivots: Tensor) -> Tensor:
    """The matrix that puts rows in the order of the factors."""
    rows = lu.shape[-2]
    matrix = _identity(pivots[..., None].to(lu.dtype), rows, rows)
    for k in range(pivots.shape[-1]):
        matrix = _swapped(matrix, k, pivots[..., k, None, None].long() - 1)
    return matrix


def _lu_unpack(lu: Tensor, pivots: Tensor, data: bool = True, order: bool = True) -> tuple[Tensor, ...]:
    rank = min(lu.shape[-2:])
    factors = lu[..., :rank].tril(-1) + _identity(lu, lu.shape[-2], rank), lu[..., :rank, :].triu()
    permutation = _row_exchanges(lu, pivots).mT.clone() if order else lu.new_zeros(0)
    return permutation, *(factors if data else (lu.new_zeros(0), lu.new_zeros(0)))


def _lu(a: Tensor, *, pivot: bool = True) -> tuple[Tensor, ...]:
    return _lu_unpack(*_lu_factor_ex(a, pivot=pivot)[:2], True, pivot)


def _lu_inverse(lu: Tensor, pivots: Tensor) -> Tensor:
    return _lower_inverse(lu.mT, False).mT @ _lower_inverse(lu, True) @ _row_exchanges(lu, pivots)


def _lu_solve(lu: Tensor, pivots: Tensor, b: Tensor, *, left: bool = True, adjoint: bool = False) -> Tensor:
    inverse = _lu_inverse(lu, pivots).mT if adjoint else _lu_inverse(lu, pivots)
    return inverse @ b if left else b @ inverse


def _inv_ex(a: Tensor, *, check_errors: bool = False) -> tuple[Tensor, Tensor]:
    lu, pivots, info = _lu_factor_ex(a)
    return _lu_inverse(lu, pivots), info


def _solve_ex(a: Tensor, b: Tensor, *, left: bool = True, check_errors: bool = False) -> tuple[Tensor, ...]:
    lu, pivots, info = _lu_factor_ex(a)
    is_vector = b.dim() == 1 or (b.dim() == a.dim() - 1 and b.shape == a.shape[:-1])
    x = _lu_solve(lu, pivots, b[..., None] if is_vector else b, left=left)
    return x[..., 0].clone() if is_vector else x, lu, pivots, info


def _signed_diagonal(lu: Tensor, pivots: Tensor) -> Tensor:
    diagonal = lu.diagonal(0, -2, -1)
    return torch.where(pivots == _places(lu, -1) + 1, diagonal, -diagonal)


def _det(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = _lu_factor_ex(a)
    return _signed_diagonal(lu, pivots).prod(-1), lu, pivots


def _slogdet(a: Tensor) -> tuple[Tensor, ...]:
    lu, pivots, _ = _lu_factor_ex(a)
    diagonal = _signed_diagonal(lu, pivots)
    return diagonal.sign().prod(-1), diagonal.abs().log().sum(-1), lu, pivots


def _reflected(x: Tensor, reflectors: Tensor, k: int, scale: Tensor) -> Tensor:
    """`x` after the Householder reflection that column `k` of `reflectors` holds below its diagonal."""
    rows = _places(reflectors, -2)
    v = torch.where(rows > k, reflectors[..., k : k + 1], (rows == k).to(x.dtype))
    return x - scale * v * (v * x).sum(-2, keepdim=True)


def _geqrf(a: Tensor) -> tuple[Tensor, Tensor]:
    rows, columns = _places(a, -2), _places(a, -1)
    scales = [a.new_zeros(*a.shape[:-2], 0)]
    for k in range(min(a.shape[-2:])):
        column, leading = a[..., k : k + 1], a[..., k : k + 1, k : k + 1]
        below = column[..., k + 1 :, :].square().sum(-2, keepdim=True)
        diagonal = torch.where(below == 0, leading, -(leading * leading + below).sqrt().copysign(leading))
        scale = torch.where(below == 0, 0, (diagonal - leading) / diagonal)
        stored = torch.where(rows > k, column / torch.where(below == 0, 1, leading - diagonal), diagonal)
        a = torch.where((columns == k) & (rows >= k), stored, a)
        a = torch.where(columns > k, _reflected(a, a, k, scale), a)
        scales.append(scale[..., 0])
    return a.clone(), torch.cat(scales, -1)


def _householder_product(reflectors: Tensor, scales: Tensor, columns: int | None = None) -> Tensor:
    rows = reflectors.shape[-2]
    q = _identity(reflectors, rows, reflectors.shape[-1] if columns is None else columns)
    for k in reversed(range(scales.shape[-1])):
        q = _reflected(q, reflectors, k, scales[..., k, None, None])
    return q.clone()


def _ormqr(
    reflectors: Tensor, scales: Tensor, x: Tensor, left: bool = True, transpose: bool = False
) -> Tensor:
    q = _householder_product(reflectors, scales, reflectors.shape[-2])
    q = q.mT if transpose else q
    return q @ x if left else x @ q


def _qr(a: Tensor, mode: str = "reduced") -> tuple[Tensor, Tensor]:
    reflectors, scales = _geqrf(a)
    kept = a.shape[-2] if mode == "complete" else min(a.shape[-2:])
    q = a.new_zeros(0) if mode == "r" else _householder_product(reflectors, scales, kept)
    return q, reflectors[..., :kept, :].triu()


def _when_small(function: Callable[..., Any], matrix: int, limit: int, *args: Any, **kwargs: Any) -> Any:
    """Calls `function` in float64, if the argument at `matrix` is real and of a small, static size."""
    sides, dtype = args[matrix].shape[-2:], args[matrix].dtype
    if any(x.is_complex() for x in tree_leaves(args) if isinstance(x, Tensor)):
        return NotImplemented
    if not all(isinstance(side, int) for side in sides) or min(sides) > limit:
        return NotImplemented

    def converted(dtype: torch.dtype, nest: Any) -> Any:
        return tree_map_only(Tensor, lambda x: x.to(dtype) if x.is_floating_point() else x, nest)

    return converted(dtype, function(*converted(torch.float64, args), **kwargs))


# For each op: its formula, the position of its matrix, and the largest that it takes.
_FORMULAS: dict[str, tuple[Callable[..., Any], int, int]] = {
    "linalg_solve_triangular": (_solve_triangular, 0, MAX_TRIANGLE),
    "triangular_solve": (_triangular_solve, 1, MAX_TRIANGLE),
    "cholesky_inverse": (_cholesky_inverse, 0, MAX_TRIANGLE),
    "cholesky_solve": (lambda b, factor, upper=False: _cholesky_inverse(factor, upper) @ b, 1, MAX_TRIANGLE),
    "linalg_cholesky_ex": (_cholesky_ex, 0, MAX_COLUMNS),
    "cholesky": (lambda a, upper=False: _cholesky_ex(a, upper=upper)[0], 0, MAX_COLUMNS),
    "linalg_lu_factor_ex": (_lu_factor_ex, 0, MAX_COLUMNS),
    "linalg_lu": (_lu, 0, MAX_COLUMNS),
    "lu_unpack": (_lu_unpack, 0, MAX_COLUMNS),
    "linalg_lu_solve": (_lu_solve, 0, MAX_COLUMNS),
    "linalg_inv_ex": (_inv_ex, 0, MAX_COLUMNS),
    "_linalg_solve_ex": (_solve_ex, 0, MAX_COLUMNS),
    "_linalg_det": (_det, 0, MAX_COLUMNS),
    "_linalg_slogdet": (_slogdet, 0, MAX_COLUMNS),
    "geqrf": (_geqrf, 0, MAX_COLUMNS),
    "linalg_householder_product": (_householder_product, 0, MAX_COLUMNS),
    "ormqr": (_ormqr, 0, MAX_COLUMNS),
    "linalg_qr": (_qr, 0, MAX_COLUMNS),
}

LINEAR_ALGEBRA: dict[Any, Callable[..., Any]] = {
    getattr(aten, name).default: partial(_when_small, *formula) for name, formula in _FORMULAS.items()
}

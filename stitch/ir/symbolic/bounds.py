"""What follows from the ranges of variables: comparisons, and simpler forms of index expressions."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from functools import lru_cache
from typing import Any, TypeVar, cast

import numpy as np

from stitch.ir.symbolic.expr import (
    Application,
    Atom,
    Expr,
    Function,
    Monomial,
    Size,
    Terms,
    apply,
    as_atom,
    calls_in,
    divides,
    evaluate_over,
    from_terms,
    names_in,
    product,
    split_multiples,
    substitute,
    terms_of,
    var,
)
from stitch.ir.symbolic.rounding import ROUNDED

Interval = tuple[int, int]
_ANY: Interval = (-(2**63), 2**63)

_Question = TypeVar("_Question", bound=Callable[..., Any])
_REMEMBERED_ANSWERS = 1 << 16
# Up to this many values of the names, an expression is evaluated at each.
_SWEPT, _SWEPT_TO_AGREE = 1 << 16, 1 << 22


def remembered(question: _Question) -> _Question:
    """Caches `question`: planning and code generation ask the same of equal bounds again and again."""
    return cast(_Question, lru_cache(_REMEMBERED_ANSWERS, typed=True)(question))


class Bounds:
    """The ranges of variables: inclusive ones for size symbols, and 0 to below an extent for loop indices."""

    def __init__(self, symbols: Mapping[str, Interval], extents: Mapping[str, Size] | None = None) -> None:
        self.symbols = symbols
        self.extents = dict(extents or {})
        self._pinned = {name: 0 for name, extent in self.extents.items() if extent == 1}
        self._key = (frozenset(symbols.items()), frozenset(self.extents.items()))

    def __hash__(self) -> int:
        return hash(self._key)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Bounds) and self._key == other._key

    def with_indices(self, extents: Mapping[str, Size]) -> Bounds:
        return Bounds(self.symbols, {**self.extents, **extents})

    @remembered
    def interval(self, size: Size) -> Interval:
        """An inclusive range that holds every value of `size`. It may be wider than needed."""
        terms = terms_of(size)
        is_of_sizes = any(calls_in(size)) and names_in(size).isdisjoint(self.extents)
        if is_of_sizes and (values := self._swept(size, _SWEPT)) is not None:
            return int(values.min()), int(values.max())
        ranges = {atom: self._atom_interval(atom) for monomial in terms for atom in monomial}
        low, high = _interval_of_terms(terms, ranges)
        if all(len(monomial) < 2 for monomial in terms) or len({factor > 0 for factor in terms.values()}) < 2:
            return low, high
        # Term by term, n*n - 2*n + 1 looks negative. Counted from the low end of n, it has no such terms.
        moved = {atom: var(atom) + start for atom, (start, _) in ranges.items()}
        shifted = sum((factor * product(moved[atom] for atom in m) for m, factor in terms.items()), 0)
        spans = {atom: (0, end - start) for atom, (start, end) in ranges.items()}
        other_low, other_high = _interval_of_terms(terms_of(shifted), spans)
        return max(low, other_low), min(high, other_high)

    @remembered
    def at_most(self, left: Size, right: Size) -> bool:
        """True only if `left <= right` always holds."""
        excess = left - right
        return self.interval(excess)[1] <= 0 or self._is_never_positive(self._highest(excess))

    def agree(self, left: Size, right: Size) -> bool:
        """True only if the two are always equal. It tries every value, so their names must have few."""
        gaps = self._swept(left - right, _SWEPT_TO_AGREE)
        return gaps is not None and not gaps.any()

    def within(self, index: Size, extent: Size) -> bool:
        """True only if `0 <= index < extent` always holds."""
        return self.at_most(0, index) and self.at_most(index + 1, extent)

    def simplify(self, size: Size, values: Mapping[str, Size] | None = None) -> Size:
        """`size` in its simplest known form, after replacing the names in `values`."""
        return self._simplified(size, tuple(values.items()) if values else ())

    @remembered
    def _simplified(self, size: Size, values: tuple[tuple[str, Size], ...]) -> Size:
        if values:
            size = substitute(size, dict(values), self._call)
        return self._recombine(substitute(size, self._pinned, self._call))

    def _swept(self, size: Size, limit: int) -> Any:
        """`size` at every value of its names. None if those are over `limit`, or it could overflow."""
        ranges = {name: self._atom_interval(name) for name in names_in(size)}
        if (
            math.prod(high - low + 1 for low, high in ranges.values()) > limit
            or self.magnitude(size) >= 2**63
        ):
            return None
        grid = np.ix_(*(np.arange(low, high + 1) for low, high in ranges.values()))
        with np.errstate(divide="ignore"):
            return np.asarray(evaluate_over(size, dict(zip(ranges, grid, strict=True))))

    @remembered
    def magnitude(self, size: Size) -> int:
        """A bound on every value that is formed on the way to `size`."""
        total, inner = 0, 0
        for monomial, factor in terms_of(size).items():
            term = abs(factor)
            for atom in monomial:
                term *= max(1, *map(abs, self._atom_interval(atom)))
                if isinstance(atom, Application):
                    inner = max(inner, self.magnitude(atom.left), self.magnitude(atom.right))
            total += term
        return max(total, inner)

    @remembered
    def _is_never_positive(self, size: Size) -> bool:
        """Whether `size <= 0`. It opens up calls, so that `n` cancels in `min(n, 6) - n`."""
        if self.interval(size)[1] <= 0:
            return True
        for monomial, factor in terms_of(size).items():
            match monomial:
                case (Application("min" | "max" as function, left, right) as atom,):
                    cases = (size + factor * (side - var(atom)) for side in (left, right))
                    needed = any if (function == "min") == (factor > 0) else all
                    return needed(map(self._is_never_positive, cases))
                case (Application("//", left, int(divisor)) as atom,) if divisor > 0:
                    lost = 0 if factor > 0 else divisor - 1
                    scaled = (size - factor * var(atom)) * divisor + factor * (left - lost)
                    return self._is_never_positive(scaled - divisor + 1)
        return False

    def _atom_interval(self, atom: Atom) -> Interval:
        if isinstance(atom, str):
            if atom in self.extents:
                return 0, max(self.interval(self.extents[atom])[1] - 1, 0)
            return self.symbols.get(atom, _ANY)
        left, right = self.interval(atom.left), self.interval(atom.right)
        if atom.function in ("min", "max"):
            pick = min if atom.function == "min" else max
            return pick(left[0], right[0]), pick(left[1], right[1])
        if right[0] < 0:
            return _ANY
        if atom.function in ROUNDED:
            # Scales are positive, so each function is monotone in either operand.
            corners = [int(ROUNDED[atom.function](a, b)) for a in left for b in right]
            return min(corners), max(corners)
        if atom.function == "%":
            return 0, min(right[1] - 1, left[1]) if left[0] >= 0 else right[1] - 1
        quotients = [a // max(b, 1) for a in left for b in right]
        return min(quotients), max(quotients)

    def _highest(self, size: Size) -> Size:
        """An upper bound on `size` in which indices have given way to their extents, so that sizes cancel."""
        # The terms of `i * (n - 1)` are bounded together: apart, `i * n` and `-i` would not cancel.
        coefficients: dict[Monomial, Size] = {}
        for monomial, factor in terms_of(size).items():
            indices = tuple(atom for atom in monomial if self._is_index(atom))
            others = tuple(atom for atom in monomial if atom not in indices)
            coefficients[indices] = coefficients.get(indices, 0) + from_terms({others: factor})
        total = coefficients.pop((), 0)
        for indices, coefficient in coefficients.items():
            low, high = self.interval(coefficient)
            term = from_terms({indices: 1}) * coefficient
            if any(self._atom_interval(atom)[0] < 0 for atom in indices) or low < 0 < high:
                total += self.interval(term)[1]
            elif low >= 0:
                total += coefficient * product(map(self._highest_atom, indices))
            else:
                total += coefficient * math.prod(self._atom_interval(atom)[0] for atom in indices)
        return total

    def _is_index(self, atom: Atom) -> bool:
        names = {atom} if isinstance(atom, str) else names_in(atom.left, atom.right)
        return not names.isdisjoint(self.extents)

    def _highest_atom(self, atom: Atom) -> Size:
        if isinstance(atom, str):
            return self.extents[atom] - 1 if atom in self.extents else var(atom)
        if not names_in(atom.left, atom.right) & self.extents.keys():
            return var(atom)
        if not names_in(atom.right) & self.extents.keys() and self.interval(atom.right)[0] >= 0:
            if atom.function in ("%", "min"):
                return atom.right - (atom.function == "%")
            if atom.function == "//":
                top = self._highest(atom.left)
                whole, rest = split_multiples(top + 1, atom.right)
                return whole - 1 if rest == 0 else top // atom.right
        return self._atom_interval(atom)[1]

    def _call(self, function: Function, left: Size, right: Size) -> Size:
        """`function(left, right)`, without the call where the ranges decide it."""
        left = self._recombine(left)
        if function in ("min", "max"):
            for low, high in ((left, right), (right, left)):
                if self.at_most(low, high):
                    return low if function == "min" else high
        elif function not in ROUNDED and isinstance(left, Expr) and self.interval(right)[0] >= 0:
            return self._divmod(left, right)[function == "%"]
        return apply(function, left, right)

    @remembered
    def _divmod(self, size: Size, divisor: Size) -> tuple[Size, Size]:
        """`size // divisor` and `size % divisor`, each as simple as the ranges allow.

        With `j` below 4, `4 * i + j` over 8 gives `i // 2` and `(i % 2) * 4 + j`.
        """
        whole, rest = split_multiples(size, divisor)
        if self.within(rest, divisor):
            return whole, rest
        if self.within(rest + divisor, divisor):
            return whole - 1, rest + divisor
        if isinstance(divisor, int):
            low, high = self.interval(rest)
            if low // divisor == high // divisor:
                return whole + low // divisor, rest - low // divisor * divisor
        # (a*g + b) // (c*g) is a // c when b stays below g.
        for step in _common_steps(rest, divisor):
            coarse, fine = split_multiples(rest, step)
            if isinstance(step, int):
                carry = terms_of(fine).get((), 0) // step
                coarse, fine = coarse + carry, fine - carry * step
            if coarse != 0 and self.within(fine, step):
                quotient, remainder = self._divmod(coarse, divisor // step)
                return whole + quotient, remainder * step + fine
        # (a + b // c) // d is (a*c + b) // (c*d). One form for both lets digits recombine.
        for monomial, factor in terms_of(rest).items():
            match monomial:
                case (Application("//", inner, first) as atom,) if (
                    factor == 1 and self.interval(first)[0] >= 0
                ):
                    flat = (rest - var(atom)) * first + inner
                    return whole + self._divmod(flat, first * divisor)[0], rest % divisor
        match as_atom(rest):
            case Application("%", inner, period) if divides(divisor, period):
                quotient, remainder = self._divmod(inner, divisor)
                return whole + self._divmod(quotient, period // divisor)[1], remainder
        return whole + rest // divisor, rest % divisor

    @remembered
    def _recombine(self, size: Size) -> Size:
        """Undoes a split into digits: `x // c * c + x % c` is `x`."""
        for monomial, factor in terms_of(size).items():
            for position, atom in enumerate(monomial):
                if (
                    not isinstance(atom, Application)
                    or atom.function != "%"
                    or self.interval(atom.right)[0] < 0
                ):
                    continue
                scale = from_terms({monomial[:position] + monomial[position + 1 :]: factor})
                for upper, joined in self._upper_digits(atom, size):
                    pair = scale * (upper * atom.right + var(atom))
                    if terms_of(pair).items() <= terms_of(size).items():
                        return self._recombine(size - pair + scale * joined)
        return size

    def _upper_digits(self, digit: Application, size: Size) -> list[tuple[Size, Size]]:
        """The digits that could stand above `digit` in `size`, each with the number that the two make."""
        quotient = self._divmod(digit.left, digit.right)[0]
        found = [(quotient, digit.left)]
        for atom in dict.fromkeys(atom for monomial in terms_of(size) for atom in monomial):
            if isinstance(atom, Application) and atom.function == "%" and atom.left == quotient:
                found.append((var(atom), self._divmod(digit.left, digit.right * atom.right)[1]))
        return found


def _interval_of_terms(terms: Terms, ranges: Mapping[Atom, Interval]) -> Interval:
    low = high = 0
    for monomial, factor in terms.items():
        ends = [factor]
        for atom in monomial:
            corners = [end * value for value in ranges[atom] for end in ends]
            ends = [min(corners), max(corners)]
        low, high = low + min(ends), high + max(ends)
    return low, high


def _common_steps(size: Size, divisor: Size) -> list[Size]:
    """Proper factors of `divisor` that also divide a term of `size`, the largest first."""
    if len(terms_of(divisor)) != 1:
        return []
    ((atoms, number),) = terms_of(divisor).items()
    shared = {
        (tuple(atom for atom in dict.fromkeys(atoms) if atom in monomial), math.gcd(factor, number)): None
        for monomial, factor in terms_of(size).items()
        if monomial
    }
    steps = [from_terms({m: f}) for m, f in sorted(shared, key=lambda s: (len(s[0]), s[1]), reverse=True)]
    return [step for step in steps if step not in (1, divisor)]

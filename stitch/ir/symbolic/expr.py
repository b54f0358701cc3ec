"""Integer expressions for sizes and indices: polynomials over names, `//`, `%`, `min` and `max`.

A `Size` is an `int` wherever it can be, so static shapes stay plain tuples of numbers. `//` and `%` round
as in Python, and the functions of `rounding.py` as PyTorch's floats do. Rewrites that need to know a
variable's range are in `bounds.py`.
"""

from __future__ import annotations

import ast
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property, lru_cache, reduce
from typing import Any, Literal, TypeAlias, cast

import numpy as np
from pydantic_core import core_schema

from stitch.ir.symbolic.rounding import ROUNDED, Rounded

Function: TypeAlias = Literal["//", "%", "min", "max"] | Rounded


@dataclass(frozen=True)
class Application:
    """A call of `//`, `%`, `min`, `max` or a rounding function, which a polynomial treats as a variable."""

    function: Function
    left: Size
    right: Size

    def __str__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    @cached_property
    def _text(self) -> str:
        if self.function not in ("//", "%"):
            return f"{self.function}({self.left}, {self.right})"
        return f"({_grouped(self.left)} {self.function} {_grouped(self.right)})"


Atom: TypeAlias = str | Application
Monomial: TypeAlias = tuple[Atom, ...]
Terms: TypeAlias = dict[Monomial, int]


class Expr:
    """A polynomial that is not a constant. Equal polynomials print alike, and compare by that text."""

    def __init__(self, terms: Terms) -> None:
        self.terms: Terms = {monomial: terms[monomial] for monomial in sorted(terms, key=_place_in_sum)}
        self._text = format_terms(self.terms, str)

    @cached_property
    def names(self) -> frozenset[str]:
        atoms = [atom for monomial in self.terms for atom in monomial]
        nested = [names_in(a.left, a.right) for a in atoms if isinstance(a, Application)]
        return frozenset(a for a in atoms if isinstance(a, str)).union(*nested)

    def __repr__(self) -> str:
        return self._text

    def __hash__(self) -> int:
        return hash(self._text)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Expr) and self._text == other._text

    def __add__(self, other: Size) -> Size:
        if other == 0:
            return self
        terms = dict(self.terms)
        for monomial, factor in terms_of(other).items():
            terms[monomial] = terms.get(monomial, 0) + factor
        return from_terms(terms)

    def __mul__(self, other: Size) -> Size:
        if other == 1:
            return self
        terms: Terms = {}
        for left, a in self.terms.items():
            for right, b in terms_of(other).items():
                monomial = tuple(sorted(left + right, key=str))
                terms[monomial] = terms.get(monomial, 0) + a * b
        return from_terms(terms)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> Size:
        return self * -1

    def __sub__(self, other: Size) -> Size:
        return self + -other

    def __rsub__(self, other: Size) -> Size:
        return -self + other

    def __floordiv__(self, other: Size) -> Size:
        return apply("//", self, other)

    def __rfloordiv__(self, other: Size) -> Size:
        return apply("//", other, self)

    def __mod__(self, other: Size) -> Size:
        return apply("%", self, other)

    def __rmod__(self, other: Size) -> Size:
        return apply("%", other, self)

    @classmethod
    def __get_pydantic_core_schema__(cls, source: Any, handler: Any) -> core_schema.CoreSchema:
        def read(value: object) -> Size:
            if not isinstance(value, Expr | str):
                raise ValueError("expected a size expression")
            return value if isinstance(value, Expr) else parse(value)

        def write(value: Size) -> int | str:
            return str(value) if isinstance(value, Expr) else value

        return core_schema.no_info_plain_validator_function(
            read, serialization=core_schema.plain_serializer_function_ser_schema(write)
        )


Size: TypeAlias = int | Expr
Shape: TypeAlias = tuple[Size, ...]

_ON_INTS: dict[str, Callable[[int, int], int]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": min,
    "max": max,
}
_ON_ARRAYS: dict[str, Callable[[Any, Any], Any]] = {
    **_ON_INTS,
    "min": np.minimum,
    "max": np.maximum,
    **ROUNDED,
}


def _place_in_sum(monomial: Monomial) -> tuple[bool, list[str]]:
    return not monomial, list(map(str, monomial))


@lru_cache(maxsize=1 << 14)
def var(name: Atom) -> Expr:
    return Expr({(name,): 1})


def terms_of(size: Size) -> Terms:
    """The coefficient of each monomial. The constant is that of `()`."""
    if isinstance(size, Expr):
        return size.terms
    return {(): size} if size else {}


def from_terms(terms: Terms) -> Size:
    kept = {monomial: factor for monomial, factor in terms.items() if factor}
    return Expr(kept) if any(kept) else kept.get((), 0)


def as_atom(size: Size) -> Atom | None:
    """The name or call that `size` consists of, if it is nothing more."""
    if isinstance(size, Expr) and len(size.terms) == 1:
        ((monomial, factor),) = size.terms.items()
        if factor == 1 and len(monomial) == 1:
            return monomial[0]
    return None


def names_in(*sizes: Size) -> frozenset[str]:
    return frozenset[str]().union(*(size.names for size in sizes if isinstance(size, Expr)))


def calls_in(*sizes: Size) -> Iterator[Application]:
    """Every call, each ahead of those inside it."""
    for atom in (atom for size in sizes for monomial in terms_of(size) for atom in monomial):
        if isinstance(atom, Application):
            yield atom
            yield from calls_in(atom.left, atom.right)


def product(sizes: Iterable[Size]) -> Size:
    start: Size = 1
    return reduce(operator.mul, sizes, start)


def dot(left: Iterable[Size], right: Iterable[Size]) -> Size:
    return sum((a * b for a, b in zip(left, right, strict=True)), 0)


def ceil_div(size: Size, divisor: Size) -> Size:
    return (size + divisor - 1) // divisor


def minimum(left: Size, right: Size) -> Size:
    return apply("min", left, right)


def maximum(left: Size, right: Size) -> Size:
    return apply("max", left, right)


def is_below(left: Size, right: Size) -> Size:
    """1 where `left < right`, and else 0."""
    return minimum(maximum(right - left, 0), 1)


def is_equal(left: Size, right: Size) -> Size:
    return minimum(is_below(left, right + 1), is_below(right, left + 1))


def chosen(condition: Size, then: Size, otherwise: Size) -> Size:
    """`then` where `condition` is 1, and `otherwise` where it is 0."""
    return otherwise + condition * (then - otherwise)


def split_multiples(size: Size, divisor: Size) -> tuple[Size, Size]:
    """`(q, r)` with `size == q * divisor + r`, where `q` takes every term that divides exactly."""
    if divisor == 0:
        return 0, size
    lead, lead_factor = max(terms_of(divisor).items(), key=lambda term: len(term[0]))
    quotient: Terms = {}
    for monomial, factor in terms_of(size).items():
        if factor % lead_factor == 0 and all(monomial.count(atom) >= lead.count(atom) for atom in lead):
            rest = list(monomial)
            for atom in lead:
                rest.remove(atom)
            quotient[tuple(rest)] = factor // lead_factor
    whole = from_terms(quotient)
    remainder = size - whole * divisor
    # Dividing by a sum can leave more terms than it removes.
    return (whole, remainder) if len(terms_of(remainder)) < len(terms_of(size)) else (0, size)


def divides(divisor: Size, size: Size) -> bool:
    """Whether `size` is a multiple of `divisor` whatever the variables hold."""
    return split_multiples(size, divisor)[1] == 0


def apply(function: Function, left: Size, right: Size) -> Size:
    """`function(left, right)`, simplified as far as is possible without ranges."""
    if isinstance(left, int) and isinstance(right, int):
        return int((_ON_INTS.get(function) or ROUNDED[function])(left, right))
    if function in ROUNDED:
        return var(Application(function, left, right))
    if function in ("min", "max"):
        gap = left - right
        if isinstance(gap, int):
            return right + _ON_INTS[function](gap, 0)
        return var(Application(function, *sorted((left, right), key=str)))
    quotient, rest = split_multiples(left, right)
    if rest == 0:
        part: Size = 0
    elif isinstance(rest, int) and isinstance(right, int):
        part = _ON_INTS[function](rest, right)
    else:
        part = var(Application(function, rest, right))
    return quotient + part if function == "//" else part


def substitute(
    size: Size, values: Mapping[str, Size], call: Callable[[Function, Size, Size], Size] = apply
) -> Size:
    """`size` with names replaced, all at once. `call` rebuilds each call."""
    if isinstance(size, int):
        return size

    def replaced(atom: Atom) -> Size:
        if isinstance(atom, str):
            return values[atom] if atom in values else var(atom)
        return call(atom.function, substitute(atom.left, values, call), substitute(atom.right, values, call))

    return sum((factor * product(map(replaced, monomial)) for monomial, factor in terms_of(size).items()), 0)


def evaluate(size: Size, values: Mapping[str, int]) -> int:
    result = substitute(size, values)
    if isinstance(result, Expr):
        raise KeyError(f"no value for {', '.join(sorted(result.names))}")
    return result


def evaluate_over(size: Size, values: Mapping[str, Any]) -> Any:
    """`evaluate` for NumPy arrays of values."""

    def of_atom(atom: Atom) -> Any:
        if isinstance(atom, str):
            return values[atom]
        return _ON_ARRAYS[atom.function](evaluate_over(atom.left, values), evaluate_over(atom.right, values))

    return sum(factor * math.prod(map(of_atom, monomial)) for monomial, factor in terms_of(size).items())


def evaluate_shape(shape: Iterable[Size], values: Mapping[str, int]) -> tuple[int, ...]:
    return tuple([size if isinstance(size, int) else evaluate(size, values) for size in shape])


def format_terms(terms: Terms, format_atom: Callable[[Atom], str]) -> str:
    text = ""
    for monomial, factor in terms.items():
        parts = [format_atom(atom) for atom in monomial]
        if abs(factor) != 1 or not parts:
            parts.append(str(abs(factor)))
        sign = ("-" if factor < 0 else "") if not text else (" - " if factor < 0 else " + ")
        text += sign + " * ".join(parts)
    return text or "0"


def _grouped(size: Size) -> str:
    return str(size) if isinstance(size, int) or as_atom(size) else f"({size})"


_OPERATORS: dict[type[ast.operator], Callable[[Size, Size], Size]] = {
    ast.Add: operator.add,
    ast.Sub: operator.sub,
    ast.Mult: operator.mul,
    ast.FloorDiv: operator.floordiv,
    ast.Mod: operator.mod,
}


def parse(text: str) -> Size:
    """The inverse of `str`. Nothing in the text is executed."""

    def read(node: ast.expr) -> Size:
        match node:
            case ast.Constant(value=int(value)):
                return value
            case ast.Name(id=name):
                return var(name)
            case ast.UnaryOp(op=ast.USub(), operand=operand):
                return -read(operand)
            case ast.BinOp(left=left, op=op, right=right) if type(op) in _OPERATORS:
                return _OPERATORS[type(op)](read(left), read(right))
            case ast.Call(func=ast.Name(id=name), args=[left, right]) if name in _ON_ARRAYS:
                return apply(cast(Function, name), read(left), read(right))
        raise ValueError(f"not a size expression: {text!r}")

    try:
        return read(ast.parse(text, mode="eval").body)
    except (SyntaxError, ZeroDivisionError):
        raise ValueError(f"not a size expression: {text!r}") from None

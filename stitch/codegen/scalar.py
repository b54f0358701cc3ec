"""Prints the application of a pointwise function: for generated kernels, formulas and prompts alike."""

from collections.abc import Sequence
from typing import Literal, NamedTuple

# "library" is C++ over stitch's `op::` functions, which take vectors too. "c++" prefers those of <cmath>.
Spelling = Literal["maths", "library", "c++", "pytorch"]

_INFIX = {"add": ("+", 1), "sub": ("-", 1), "mul": ("*", 2), "div": ("/", 2)}
_ATOM = 3
_CMATH = {name: f"{name}f" for name in ("exp", "log", "log1p", "sqrt", "tanh", "erf", "sin", "cos", "pow")}
_CMATH["abs"] = "fabsf"


class Printed(NamedTuple):
    """An expression's text, and how tightly its outermost operator binds."""

    text: str
    precedence: int = _ATOM


def print_call(
    function: str, operands: Sequence[Printed], spelling: Spelling, *, infix: bool = True
) -> Printed:
    """`function` of `operands`, with the parentheses that keep the order of evaluation: `x - (y - z)`."""
    if infix and function in _INFIX:
        (symbol, precedence), (left, right) = _INFIX[function], operands
        left_text = left.text if left.precedence >= precedence else f"({left.text})"
        right_text = right.text if right.precedence > precedence else f"({right.text})"
        return Printed(f"{left_text} {symbol} {right_text}", precedence)
    name = {
        "maths": function,
        "library": f"op::{function}",
        "c++": _CMATH.get(function, f"op::{function}"),
        "pytorch": f"{'F' if function in ('silu', 'gelu') else 'torch'}.{function}",
    }[spelling]
    return Printed(f"{name}({', '.join(operand.text for operand in operands)})")


def cpp_call(function: str, operands: Sequence[str], *, infix: bool = True) -> str:
    """`function` of variables or literals in a kernel. Integers must not be `infix`, as they wrap."""
    return print_call(function, [Printed(operand) for operand in operands], "library", infix=infix).text

"""Runs the code of a `Foreign` op: calls of PyTorch's own operators, written as Python.

    t0 = aten._fft_r2c.default(x0, dim=[1], normalization=0, onesided=True); aten.abs.default(t0)

`x0`, `x1`, ... are the operands, and the last statement is the result. The text may come from a file that
someone edited, so it is never given to `eval`, and can reach only operators that have no effect.
"""

import ast
import functools
import math
import operator
import re
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from stitch.errors import UsageError

# Arithmetic on sizes, and on numbers that were read from tensors.
ON_NUMBERS: dict[str, Callable[..., Any]] = {
    "add": operator.add, "sub": operator.sub, "mul": operator.mul, "truediv": operator.truediv,
    "floordiv": operator.floordiv, "mod": operator.mod, "neg": operator.neg, "getitem": operator.getitem,
    "sym_float": float, "sym_int": int, "sym_max": max, "sym_min": min, "complex": complex,
}  # fmt: skip
_NAMESPACES = ("aten", "prims")
# These reach a file, draw without saying so, or show how a tensor is stored.
_REFUSED = re.compile(r"from_file|_print|prims\.(normal|uniform|inductor)|as_strided|view\w*[._]dtype")
_EXACT = {torch.complex32: torch.complex128, torch.complex64: torch.complex128}


def is_allowed(op: object) -> bool:
    """Whether `op` is a pure, deterministic operator of PyTorch's own."""
    return (
        isinstance(op, torch._ops.OpOverload)
        and op.namespace in _NAMESPACES
        and torch._C._dispatch_has_kernel(op.name())
        and not op._schema.is_mutable
        and torch.Tag.nondeterministic_seeded not in op.tags
        and not _REFUSED.search(str(op))
    )


def run(code: str, operands: Sequence[Tensor], device: torch.device, exact: bool = False) -> Tensor:
    """The result of `code`, with every float a float64 if `exact`. Raises UsageError if PyTorch refuses."""
    names: dict[str, Any] = {"inf": math.inf, "nan": math.nan, "device": device}
    for position, operand in enumerate(operands):
        # `view_as_complex` takes only dense pairs that start at an even place.
        names[f"x{position}"] = (operand.clone() if operand.storage_offset() else operand).contiguous()

    def value(node: ast.AST) -> Any:
        match node:
            case ast.Constant(value=constant):
                return constant
            case ast.UnaryOp(op=ast.USub(), operand=number):
                return -value(number)
            case ast.List(elts=items):
                return [value(item) for item in items]
            case ast.Name(id=name):
                return names[name]
            case ast.Attribute(value=ast.Name(id="torch"), attr=name):
                return _option(name, exact)
            case ast.Call(func=function, args=args, keywords=keywords):
                named = {str(keyword.arg): value(keyword.value) for keyword in keywords}
                return _function(ast.unparse(function))(*map(value, args), **named)
            case ast.Assign(targets=[ast.Name(id=name)], value=call):
                names[name] = value(call)
                return None
            case ast.Expr(value=call):
                return value(call)
        raise ValueError(f"`{ast.unparse(node)}` is no part of an op's code")

    try:
        result: Tensor = [value(statement) for statement in _parse(code)][-1]
        return result.resolve_neg()
    except torch.OutOfMemoryError:
        raise
    except Exception as error:
        raise UsageError(f"PyTorch cannot run `{code[:200]}`: {' '.join(str(error).split())[:300]}") from None


@functools.cache
def _parse(code: str) -> list[ast.stmt]:
    return ast.parse(code).body


@functools.cache
def _function(name: str) -> Callable[..., Any]:
    if name in ON_NUMBERS:
        return ON_NUMBERS[name]
    namespace, packet, overload = name.split(".")
    op: Callable[..., Any] = getattr(getattr(getattr(torch.ops, namespace), packet), overload)
    if not is_allowed(op):
        raise ValueError(f"{name} is not a pure operator of PyTorch's own")
    return op


def _option(name: str, exact: bool) -> object:
    option = vars(torch).get(name)
    if not isinstance(option, torch.dtype | torch.layout | torch.memory_format):
        raise ValueError(f"torch.{name} is no dtype, layout or memory format")
    if exact and isinstance(option, torch.dtype):
        return torch.float64 if option.is_floating_point else _EXACT.get(option, option)
    return option

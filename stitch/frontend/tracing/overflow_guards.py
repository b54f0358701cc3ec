"""Turns a branch that only clamps an overflow into a `where`, as many float16 models have after each layer.

    if x.dtype == torch.float16 and not torch.isfinite(x).all():        if x.dtype == torch.float16:
        most = torch.finfo(x.dtype).max - 1000                     ->       ...
        x = torch.clamp(x, -most, most)                                     x = clamped.where(overflowed, x)

A trace cannot see where a branch ends, so this rewrites the source of `forward` while the model is traced.
"""

import ast
import inspect
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from functools import cache
from types import CodeType, FunctionType

from torch import nn

_TESTS = {"isfinite", "isinf", "isnan"}
# These have no side effect, and keep a tensor's shape and type.
_CLAMPS = {"clamp", "clip", "clamp_min", "clamp_max", "nan_to_num"}
_TAKEN, _BEFORE = "_stitch_overflowed", "_stitch_unclamped"


@contextmanager
def branchless_overflow_guards(model: nn.Module) -> Iterator[None]:
    with ExitStack() as stack:
        for forward in {inspect.unwrap(type(module).forward) for module in model.modules()}:
            if isinstance(forward, FunctionType) and (code := _rewritten(forward.__code__)):
                stack.callback(setattr, forward, "__code__", forward.__code__)
                forward.__code__ = code
        yield


@cache
def _rewritten(code: CodeType) -> CodeType | None:
    if _TESTS.isdisjoint(code.co_names) or _CLAMPS.isdisjoint(code.co_names):
        return None
    with suppress(OSError, SyntaxError):
        # The whole file, so that the function keeps its closure and its lines.
        tree = ast.parse("".join(inspect.findsource(code)[0]))
        if _compiled(tree, code) == code:  # Else the file has changed since it was imported.
            for function in [x for x in ast.walk(tree) if isinstance(x, ast.FunctionDef)]:
                _Guards(function).visit(function)
            return _compiled(ast.fix_missing_locations(tree), code)
    return None


def _compiled(tree: ast.Module, like: CodeType) -> CodeType | None:
    pending = [compile(tree, like.co_filename, "exec", dont_inherit=True)]
    while pending:
        code = pending.pop()
        if (code.co_qualname, code.co_firstlineno) == (like.co_qualname, like.co_firstlineno):
            return code
        pending += (x for x in code.co_consts if isinstance(x, CodeType))
    return None


class _Guards(ast.NodeTransformer):
    def __init__(self, function: ast.FunctionDef) -> None:
        guarded = {id(x) for guard in ast.walk(function) if _parts(guard) for x in ast.walk(guard)}
        self._used_elsewhere = {
            x.id for x in ast.walk(function) if isinstance(x, ast.Name) and id(x) not in guarded
        }

    def visit_If(self, node: ast.If) -> ast.AST:
        if (parts := _parts(node)) is None or not self._used_elsewhere.isdisjoint(parts[3]):
            return self.generic_visit(node)
        plain, taken, name, _ = parts
        before, after = (
            f"{_TAKEN}, {_BEFORE} = {taken}, {name}",
            f"{name} = {name}.where({_TAKEN}, {_BEFORE})",
        )
        (new,) = ast.parse(f"if {plain}: {before}; {after}").body
        assert isinstance(new, ast.If)
        for x in ast.walk(new):
            ast.copy_location(x, node.test)
        new.body[1:1] = node.body
        return new


def _parts(node: ast.AST) -> tuple[str, str, str, list[str]] | None:
    """Of a guard: its test's plain part and its tensor part, the variable that it clamps, and its limits."""
    if not isinstance(node, ast.If) or node.orelse:
        return None
    test = node.test
    *plain, last = test.values if isinstance(test, ast.BoolOp) and isinstance(test.op, ast.And) else [test]
    names, calls = [], []
    for statement in node.body:
        match statement:
            case ast.Assign(targets=[ast.Name(id=name)], value=value):
                names.append(name)
                calls.append([x for x in ast.walk(value) if isinstance(x, ast.Call)])
            case _:
                return None
    *limits, name = names
    others = [x for x in calls[-1] if x is not value]
    is_clamp = _called(value) in _CLAMPS and _subject(value) == name and name not in limits
    is_pure = all(_called(x) == "finfo" for found in (*calls[:-1], others) for x in found)
    if not (is_clamp and is_pure and (taken := _as_tensor(last))):
        return None
    return " and ".join(f"({ast.unparse(x)})" for x in plain) or "True", taken, name, limits


def _as_tensor(test: ast.expr) -> str | None:
    """The source of `test` with a tensor's operators, if it only asks whether some values are finite."""
    match test:
        case ast.UnaryOp(op=ast.Not(), operand=operand):
            return (inner := _as_tensor(operand)) and f"~{inner}"
        case ast.BoolOp(op=op, values=values) if all(parts := [_as_tensor(x) for x in values]):
            return f"({(' & ' if isinstance(op, ast.And) else ' | ').join(map(str, parts))})"
        case ast.Call(func=ast.Attribute(attr="all" | "any", value=inner), args=[], keywords=[]):
            return ast.unparse(test) if _called(inner) in _TESTS and _subject(inner) else None
    return None


def _called(node: ast.AST) -> str:
    return node.func.attr if isinstance(node, ast.Call) and isinstance(node.func, ast.Attribute) else ""


def _subject(call: ast.expr) -> str:
    """The `x` of `torch.f(x, ...)` or `x.f(...)`, unless the result goes to `out`."""
    match call:
        case ast.Call(keywords=keywords) if any(x.arg in ("out", None) for x in keywords):
            return ""
        case ast.Call(func=ast.Attribute(value=ast.Name(id="torch")), args=[ast.Name(id=name), *_]):
            return name
        case ast.Call(func=ast.Attribute(value=ast.Name(id=name))) if name not in ("torch", "np", "numpy"):
            return name
    return ""

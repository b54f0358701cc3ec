"""Keeps a linear recurrence whole during export, where it is written as an `associative_scan`.

(a, h) ∘ (a', h') = (a * a', a' * h + h')  ->  Scan("prod")(a), Scan("linear")(a, h)
"""

import importlib
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes
from torch.utils._pytree import tree_flatten, tree_leaves, tree_unflatten

from stitch.frontend.lowering.reductions import LINEAR_SCAN

aten = torch.ops.aten
# The package has a function under the module's name.
_MODULE: Any = importlib.import_module("torch._higher_order_ops.associative_scan")

_POLYNOMIAL = (aten.add, aten.mul, aten.addcmul)
_WHOLE_FORMS = {"associative_scan", "solve_triangular"}


@contextmanager
def whole_scans(model: nn.Module) -> Iterator[None]:
    """Also keeps transformers from writing scans and triangular solves as loops, as it does for ONNX."""
    sources = {sys.modules.get(type(module).__module__) for module in model.modules()}
    with ExitStack() as stack, _ScanOperator():
        stack.enter_context(
            patch.object(_MODULE, "associative_scan", partial(_scan, _MODULE.associative_scan))
        )
        for source in sources:
            if is_exporting := getattr(source, "is_torchdynamo_exporting", None):
                stack.enter_context(
                    patch.object(source, "is_torchdynamo_exporting", partial(_unless_whole, is_exporting))
                )
        yield


def _unless_whole(is_exporting: Callable[[], bool]) -> bool:
    return _WHOLE_FORMS.isdisjoint(sys._getframe(1).f_code.co_names) and is_exporting()


class _ScanOperator(TorchFunctionMode):
    """Takes the operator itself, as it stands in a graph from Dynamo."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: object,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        if func is _MODULE.associative_scan_op and not torch.compiler.is_dynamo_compiling():
            combine, leaves, extras = (*args, *(kwargs or {}).values())
            if not extras and (results := _linear(combine, leaves, 0)):
                return tuple(results)
        return func(*args, **(kwargs or {}))


def _scan(
    original: Callable[..., Any],
    combine_fn: Callable[..., Any],
    xs: Any,
    dim: int,
    reverse: bool = False,
    combine_mode: str = "pointwise",
) -> Any:
    leaves, structure = tree_flatten(xs)

    def combine(*both: Tensor) -> Any:
        return combine_fn(tree_unflatten(both[:2], structure), tree_unflatten(both[2:], structure))

    def in_order(tensors: Sequence[Tensor]) -> Sequence[Tensor]:
        return [x.flip(dim) for x in tensors] if reverse else tensors

    if results := _linear(combine, in_order(leaves), dim):
        return tree_unflatten(in_order(results), structure)
    return original(combine_fn, xs, dim, reverse, combine_mode)


def _linear(combine: Callable[..., Any], leaves: Sequence[Tensor], dim: int) -> list[Tensor] | None:
    """The scan of `leaves`, if `combine` composes affine maps."""
    if len(leaves) != 2 or leaves[0].dtype != leaves[1].dtype or not leaves[0].is_floating_point():
        return None
    if leaves[0].shape != leaves[1].shape or (at := _place_of_gains(combine)) is None:
        return None
    results = [leaves[at].cumprod(dim), LINEAR_SCAN(leaves[at], leaves[1 - at], dim % leaves[0].dim())]
    return results[::-1] if at else results


def _place_of_gains(combine: Callable[..., Any]) -> int | None:
    """Tries `combine` on numbers. Polynomials that agree at random points are the same."""
    with torch._C.DisableTorchFunction(), _disable_current_modes():
        points = list(
            torch.randn(4, 8, dtype=torch.float64, device="cpu", generator=torch.Generator().manual_seed(0))
        )
        try:
            with _OnlyPolynomials():
                results = tree_leaves(combine(*points))
        except Exception:
            return None
        for at in (0, 1):
            (gain, value), (next_gain, next_value) = ((x[at], x[1 - at]) for x in (points[:2], points[2:]))
            expected = {at: gain * next_gain, 1 - at: next_gain * value + next_value}
            if len(results) == 2 and all(
                torch.allclose(results[n], x, 1e-13, 1e-13) for n, x in expected.items()
            ):
                return at
    return None


class _OnlyPolynomials(TorchDispatchMode):
    """Raises at any op but a sum or a product, and at a tensor from outside."""

    def __torch_dispatch__(
        self, func: Any, types: object, args: Sequence[Any] = (), kwargs: Any = None
    ) -> Any:
        tensors = [x for x in args if isinstance(x, Tensor)]
        if func.overloadpacket not in _POLYNOMIAL or any(
            type(x) is not Tensor or x.shape != (8,) for x in tensors
        ):
            raise NotImplementedError
        return func(*args, **(kwargs or {}))

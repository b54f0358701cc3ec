"""A loaded build as the operator `torch.ops.stitch.run`, so that it can sit inside a compiled model."""

from __future__ import annotations

import hashlib
import itertools
import math
import operator
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from stitch.ir.symbolic.expr import Atom, Size, names_in, terms_of
from stitch.ir.symbolic.rounding import float64
from stitch.runtime.extension import Extension

_FUNCTIONS: dict[str, Callable[[Any, Any], Any]] = {
    "//": operator.floordiv,
    "%": operator.mod,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "scale64": operator.truediv,
    # A constant scale is given as its bits.
    "scaled64": lambda n, scale: math.floor(n * (float(float64(scale)) if type(scale) is int else scale)),
}

_extensions: weakref.WeakValueDictionary[str, Extension] = weakref.WeakValueDictionary()
_numbers = itertools.count()


def register(extension: Extension) -> str:
    """A name for the extension. It spells out the types, since Inductor caches code on disk under it."""
    types = repr((extension.manifest.inputs, extension.manifest.outputs))
    handle = f"{hashlib.sha256(types.encode()).hexdigest()[:16]}-{next(_numbers)}"
    _extensions[handle] = extension
    return handle


def call_as_operator(handle: str, extension: Extension, inputs: Sequence[Tensor]) -> list[Tensor]:
    """A traceable call. It declares what it mutates, so that the compiler neither drops nor reorders it."""
    specs = extension.manifest.inputs
    read = [tensor.detach() for spec, tensor in zip(specs, inputs, strict=True) if not spec.mutated]
    mutated = [tensor for spec, tensor in zip(specs, inputs, strict=True) if spec.mutated]
    # PyTorch cannot compile an operator that both mutates its arguments and returns a list.
    outputs: list[Tensor] = torch.ops.stitch.new_outputs(handle, [tensor.detach() for tensor in inputs])
    torch.ops.stitch.run(handle, read, mutated, list(extension.state().values()), outputs)
    return outputs


def _new_outputs(handle: str, inputs: list[Tensor]) -> list[Tensor]:
    extension = _extensions[handle]
    sizes: dict[str, Any] = {}
    for spec, tensor in zip(extension.manifest.inputs, inputs, strict=True):
        for size, extent in zip(spec.shape, tensor.shape, strict=False):
            for name in names_in(size) - sizes.keys():
                terms = terms_of(size)
                sizes[name] = (extent - terms.get((), 0)) // terms[(name,)]
    types = [
        ([_evaluate(size, sizes) for size in spec.shape], spec.dtype) for spec in extension.manifest.outputs
    ]
    return [torch.empty(shape, dtype=dtype.as_torch, device=extension.device) for shape, dtype in types]


def _run(
    handle: str, read: list[Tensor], mutated: list[Tensor], state: list[Tensor], outputs: list[Tensor]
) -> None:
    extension = _extensions[handle]
    remaining = {False: iter(read), True: iter(mutated)}
    inputs = [next(remaining[spec.mutated]) for spec in extension.manifest.inputs]
    # The compiler may pass copies of the state, which it writes back itself.
    pairs = zip(extension.state().values(), state, strict=True)
    copies = [(own, given) for own, given in pairs if own.data_ptr() != given.data_ptr()]
    for own, given in copies:
        own.copy_(given)
    extension.run(inputs, outputs=outputs)
    for own, given in copies:
        given.copy_(own)


def _evaluate(size: Size, sizes: Mapping[str, Any]) -> Any:
    """As `expr.evaluate`, on PyTorch's symbolic integers."""

    def value(atom: Atom) -> Any:
        if isinstance(atom, str):
            return sizes[atom]
        return _FUNCTIONS[atom.function](_evaluate(atom.left, sizes), _evaluate(atom.right, sizes))

    return sum(factor * math.prod(map(value, monomial)) for monomial, factor in terms_of(size).items())


# `torch.library.custom_op` would import Dynamo, which takes seconds, on the first call.
_library = torch.library.Library("stitch", "FRAGMENT")
_library.define("new_outputs(str handle, Tensor[] inputs) -> Tensor[]")
_library.define(
    "run(str handle, Tensor[] read, Tensor(a!)[] mutated, Tensor(b!)[] state, Tensor(c!)[] outputs) -> ()",
    # An arena outlives the call, which Inductor's own CUDA graphs do not allow.
    tags=(torch.Tag.nondeterministic_seeded, torch.Tag.cudagraph_unsafe),
)
_library.impl("new_outputs", _new_outputs, "CompositeExplicitAutograd")
_library.impl("run", _run, "CompositeExplicitAutograd")
torch.library.register_fake("stitch::new_outputs", _new_outputs, lib=_library)
torch.library.register_fake("stitch::run", lambda *arguments: None, lib=_library)

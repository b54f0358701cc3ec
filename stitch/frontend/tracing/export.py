"""Traces a model to functional ATen ops with `torch.export`, and steps around its traps."""

import io
import warnings
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext, redirect_stderr, suppress
from dataclasses import dataclass, replace
from functools import partial

import torch
from torch import Tensor, fx, nn
from torch._subclasses.fake_tensor import DataDependentOutputException, DynamicOutputShapeException
from torch.export import Dim, ExportedProgram
from torch.fx.experimental.proxy_tensor import get_proxy_mode
from torch.fx.experimental.symbolic_shapes import GuardOnDataDependentSymNode
from torch.nn.attention import SDPBackend, sdpa_kernel

from stitch.errors import ProgramError, StitchError
from stitch.frontend.blame import blaming, is_out_of_memory, origin_of_error, pointing_at, summary
from stitch.frontend.program.state import Held, Slot, borrowed, lift_attributes
from stitch.frontend.tracing.branches import inline_branches
from stitch.frontend.tracing.decompositions import decompositions
from stitch.frontend.tracing.encoders import unfused_transformers
from stitch.frontend.tracing.fixed_integers import FixedIntegers, as_constants, fixed_integers
from stitch.frontend.tracing.folding import decompose_folded
from stitch.frontend.tracing.memo import Memoized
from stitch.frontend.tracing.rewrites import rewrites
from stitch.frontend.tracing.settings import without_cudnn, without_logging
from stitch.frontend.tracing.strides import StrideWatch
from stitch.ir.precision import current_precision, using_precision
from stitch.ir.signature import Signature, Tree
from stitch.ir.symbolic.expr import Expr, Shape, Size, evaluate, evaluate_shape
from stitch.ir.tensors import DenseInput
from stitch.ir.types import Symbol
from stitch.startup import gc_paused

_ASSERT_METADATA = torch.ops.aten._assert_tensor_metadata.default
_DATA_DEPENDENT = (GuardOnDataDependentSymNode, DataDependentOutputException, DynamicOutputShapeException)


@dataclass(frozen=True)
class Exported:
    """A traced model.

    The outputs are the tensors of `signature.output`, then the new value of each of `reassigned`.

    It was traced at `sizes`, and names each tensor of the model `model.<key>`. `as_written` is the graph
    before any of export's passes.
    """

    program: ExportedProgram
    signature: Signature
    reassigned: list[Slot]
    sizes: dict[str, int]
    as_written: fx.Graph


def export(
    model: nn.Module,
    held: list[Held],
    signature: Signature,
    inputs: Sequence[Tensor],
    shapes: Sequence[Shape],
    symbols: Sequence[Symbol],
) -> Exported:
    """Traces a model at the example's sizes.

    A slice that has one row there can fix a dynamic size, so a larger example is tried too.
    """
    exported = _export(model, held, signature, inputs, shapes, symbols)
    if _fixes_a_size(exported, shapes):
        larger = [replace(symbol, example=min(symbol.high, symbol.example + 64)) for symbol in symbols]
        with suppress(StitchError):
            again = _export(model, held, signature, inputs, shapes, larger)
            return exported if _fixes_a_size(again, shapes) else again
    return exported


def _fixes_a_size(exported: Exported, shapes: Sequence[Shape]) -> bool:
    names = exported.program.graph_signature.user_inputs
    traced = [x.meta["val"] for x in exported.program.graph.find_nodes(op="placeholder") if x.name in names]
    return any(
        isinstance(size, Expr) and not (isinstance(extent, torch.SymInt) and extent.node.expr.free_symbols)
        for x, shape in zip(traced, shapes, strict=True)
        for extent, size in zip(x.shape, shape, strict=True)
    )


def _export(
    model: nn.Module,
    held: list[Held],
    signature: Signature,
    inputs: Sequence[Tensor],
    shapes: Sequence[Shape],
    symbols: Sequence[Symbol],
) -> Exported:
    # Export takes a size of 1 for a constant, and so it does `n - 1` at a size of 2.
    sizes = {s.name: s.example if s.example > 2 else min(s.high, 5) for s in symbols}
    # Fresh tensors, since export confuses arguments that share memory. It never reads their values.
    examples = [x.new_empty(evaluate_shape(shape, sizes)) for x, shape in zip(inputs, shapes, strict=True)]
    # With a named Dim, export refuses any guard, even one about strides. `guards.py` judges them instead.
    dynamic = [
        {dim: Dim.AUTO for dim, size in enumerate(shape) if isinstance(size, Expr)} for shape in shapes
    ]
    seen = _Seen()

    def trace(integers: FixedIntegers, reuses: bool) -> ExportedProgram:
        with borrowed(model), unfused_transformers(model), _tracing():
            lift_attributes(held)
            flat = _Flat(model, _caller(held, signature, shapes, symbols, seen, reuses, integers))
            traced = torch.export.export(
                flat, (examples,), dynamic_shapes=(dynamic,) if symbols else None, strict=False
            )
            _keep_draws(traced)
            decompose = decompose_folded if reuses else ExportedProgram.run_decompositions
            program = decompose(traced, dict(decompositions()))
            inline_branches(program)
            _copy_constants(program, held)
        return program

    try:
        try:
            program = _reusing_if_possible(partial(trace, ()))
        except _DATA_DEPENDENT:
            if not (integers := fixed_integers(held)):
                raise
            program = _reusing_if_possible(partial(trace, integers))
    except StitchError:
        raise
    except Exception as error:
        raise _explained(error, model, held, signature, inputs) from error
    signature = signature.model_copy(update={"output": seen.output, "dense_inputs": seen.dense_inputs})
    return Exported(program, signature, seen.reassigned, sizes, seen.as_written)


def _reusing_if_possible(trace: Callable[[bool], ExportedProgram]) -> ExportedProgram:
    """Traces with repeated ops and layers done once. If that fails, plain export has the last word."""
    with suppress(Exception):
        return trace(True)
    return trace(False)


class _Seen:
    """What the traced call did. It is kept off the module, whose attributes export restores."""

    output: Tree
    dense_inputs: tuple[DenseInput, ...]
    reassigned: list[Slot]
    as_written: fx.Graph


class _Flat(nn.Module):
    """Takes and gives lists of tensors, so that export never meets the model's own containers."""

    def __init__(self, model: nn.Module, call: Callable[[nn.Module, list[Tensor]], list[Tensor]]) -> None:
        super().__init__()
        self.model = model
        self.call = call

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return self.call(self.model, tensors)


def _caller(
    held: list[Held],
    signature: Signature,
    shapes: Sequence[Shape],
    symbols: Sequence[Symbol],
    seen: _Seen,
    reuses: bool,
    integers: FixedIntegers,
) -> Callable[[nn.Module, list[Tensor]], list[Tensor]]:
    """The function that is traced: it calls the model, and notes in `seen` what the call did."""

    def call(model: nn.Module, tensors: list[Tensor]) -> list[Tensor]:
        _declare_sizes(tensors, shapes, symbols)
        before = [(slot, slot.get()) for entry in held for slot in entry.slots]
        args, kwargs = signature.unflatten(tensors)
        strides = StrideWatch(tensors, signature.input_names())
        with (
            Memoized() if reuses else nullcontext(),
            rewrites(model, tensors, shapes, symbols),
            strides,
            as_constants(integers),
        ):
            result = model(*args, **kwargs)
        seen.as_written = _graph_so_far() if symbols else fx.Graph()
        seen.output = Tree.of(result, "the result")
        outputs: list[Tensor] = []
        seen.output.collect(result, outputs)
        seen.dense_inputs = strides.dense_inputs([*tensors, *outputs, *(slot.get() for slot, _ in before)])
        # Export follows `self.h = ...` only on the root module, and only while the shape stays.
        changed = [
            (slot, old, new)
            for slot, old in before
            if isinstance(new := slot.get(), Tensor) and new is not old
        ]
        for slot, old, _ in changed:
            slot.set(old)
        seen.reassigned = [slot for slot, _, _ in changed]
        return outputs + [new for _, _, new in changed]

    return call


def _graph_so_far() -> fx.Graph:
    """A copy of the graph that is being traced. Export goes on to merge sizes that SymPy takes for equal."""
    mode, copy = get_proxy_mode(), fx.Graph()
    assert mode is not None
    copy.graph_copy(mode.tracer.graph, {})
    return copy


def _declare_sizes(tensors: Sequence[Tensor], shapes: Sequence[Shape], symbols: Sequence[Symbol]) -> None:
    """Tells the tracer each size's range, and which sizes are one."""
    lows, highs = {s.name: s.low for s in symbols}, {s.name: s.high for s in symbols}
    first: dict[Size, int] = {}
    for tensor, shape in zip(tensors, shapes, strict=True):
        for traced, size in zip(tensor.shape, shape, strict=True):
            if size in first:
                torch._check(traced == first[size])
            elif isinstance(size, Expr):
                first[size] = traced
                torch._check(traced >= evaluate(size, lows))
                # The tracer assumes at least 2, so a maximum of 2 would fix the size.
                torch._check(traced <= max(evaluate(size, highs), 3))


@contextmanager
def _tracing() -> Iterator[None]:
    """Settings for a trace: silent, and with no choice of kernel that depends on the device or a size."""
    with (
        # A trace keeps most of what it makes, and the collector would scan that again and again.
        gc_paused(),
        without_logging(),
        warnings.catch_warnings(action="ignore"),
        redirect_stderr(io.StringIO()),
        torch.inference_mode(False),
        torch.no_grad(),
        sdpa_kernel(SDPBackend.MATH),
        without_cudnn(),
        # Export reads the TF32 switches in a way that can raise, and does not put them all back.
        using_precision(current_precision()),
    ):
        yield


def _keep_draws(traced: ExportedProgram) -> None:
    """Gives each random op a reader. If an unused one were dropped, later draws would replay out of turn."""
    for module in traced.graph_module.modules():
        if isinstance(module, fx.GraphModule):
            for node in list(module.graph.nodes):
                is_random = torch.Tag.nondeterministic_seeded in getattr(node.target, "tags", ())
                if is_random and isinstance(node.meta.get("val"), Tensor):
                    with module.graph.inserting_after(node):
                        reader = module.graph.call_function(_ASSERT_METADATA, (node,))
                    reader.meta = node.meta | {"val": None}  # In the same module, so its layer stays whole.
            module.recompile()


def _copy_constants(program: ExportedProgram, held: list[Held]) -> None:
    """Copies the constants, which can share memory with an array that is about to be put back."""
    attributes = {f"model.{slot.key}" for entry in held for slot in entry.slots}
    for name, value in program.constants.items():
        if isinstance(value, Tensor) and name not in attributes:
            program.constants[name] = value.clone()


def _explained(
    error: Exception, model: nn.Module, held: list[Held], signature: Signature, inputs: Sequence[Tensor]
) -> StitchError:
    """The error to show a user for one that export raised."""
    place = pointing_at(origin_of_error(error))
    if isinstance(error, _DATA_DEPENDENT) or "not supported for tensor subclasses" in str(error):
        return ProgramError(
            f"The model's control flow, or a size, depends on the values in a tensor.{place}",
            "Compute both branches and choose with torch.where, and use masks in place of selections.",
        )
    # If the model is simply broken, eager mode's own words are the clearest.
    with blaming("running forward() on the example inputs"), borrowed(model), torch.no_grad():
        if is_out_of_memory(error):
            raise error
        for entry in held:
            if entry.kind != "parameter":
                entry.install(entry.tensor.clone())
        args, kwargs = signature.unflatten([x.clone() for x in inputs])
        model(*args, **kwargs)
    return ProgramError(
        f"torch.export cannot trace the model: {summary(error)}{place}",
        "Keep forward() to PyTorch ops on tensors. If only some dynamic sizes work, narrow their ranges.",
    )

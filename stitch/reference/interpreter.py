"""Runs a graph, or some of its nodes, with PyTorch: the reference for captures, passes and steps."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cached_property, lru_cache, partial
from typing import Literal

import torch
from torch import Tensor

from stitch.errors import UsageError
from stitch.ir import ops
from stitch.ir.access import is_source, reach
from stitch.ir.graph import Graph, Node, Precision
from stitch.ir.packed_weights import STRIP
from stitch.ir.precision import using_precision
from stitch.ir.symbolic.expr import Size, evaluate_shape, substitute
from stitch.ir.traits import is_tf32
from stitch.reference import addressing, arithmetic, foreign, quantized, stateful
from stitch.reference.grouped import grouped_matmul, packed_routed_matmul
from stitch.reference.paged_attention import paged_attention


@dataclass(frozen=True)
class Tf32Grid:
    """TF32 resampling: rounds `x * scale`, which errs as much as rounding `x`, but differently."""

    scale: float

    def __call__(self, x: Tensor) -> Tensor:
        return arithmetic.round_to_tf32(x * self.scale) / self.scale


Tf32 = bool | Literal["truncate"] | Tf32Grid
Exact = bool | Literal["unrounded"]

DIVISIONS = ("floor_divide", "trunc_divide", "remainder", "fmod")
# The elements of a large operand that are widened at a time. A CPU's stay in its cache.
PIECE = {"cpu": 1 << 19, "cuda": 1 << 25}
_FEWEST_COLUMNS = 64


def run(
    graph: Graph,
    sources: Mapping[str, Tensor],
    sizes: Mapping[str, int],
    *,
    exact: bool = False,
    tf32: Tf32 = False,
) -> dict[str, Tensor]:
    """The value of each of `graph.results`, from those of the inputs, weights and draws."""
    names = [node.name for node in graph.nodes if not isinstance(node.op, ops.Source)]
    return run_nodes(graph, names, sources, graph.results, sizes, exact=exact, tf32=tf32)


def run_nodes(
    graph: Graph,
    nodes: Iterable[str],
    values: Mapping[str, Tensor],
    wanted: Iterable[str],
    sizes: Mapping[str, int],
    *,
    exact: Exact = False,
    tf32: Tf32 = False,
) -> dict[str, Tensor]:
    """Computes `wanted` through `nodes`, on the device of `values`. The results are new, dense tensors.

    With `exact`, every float is a float64, and no cast rounds but the `explicit_roundings`, unless it is
    "unrounded". With `tf32`, the float32 operands of products are rounded to TF32 wherever
    `graph.precision` allows that: to nearest, or towards zero for "truncate". An index out of range raises
    UsageError, and on a CPU so does an integer divisor of zero.
    """
    return run_with(Evaluator(graph, sizes, device_of(values), exact, tf32), nodes, values, wanted)


def run_with(
    evaluator: "Evaluator", nodes: Iterable[str], values: Mapping[str, Tensor], wanted: Iterable[str]
) -> dict[str, Tensor]:
    """`run_nodes` in the arithmetic of `evaluator`."""
    graph, kept = evaluator.graph, dict.fromkeys(wanted)
    order = needed(graph, set(nodes), values, kept)
    last_reader = {name: node.name for node in order for name in node.inputs}
    live: dict[str, Tensor] = {}

    def read(name: str) -> Tensor:
        return live[name] if name in live else values[name]

    with settings():
        for node in order:
            live[node.name] = evaluator.evaluate(node, [read(name) for name in node.inputs])
            for name in node.inputs:
                if last_reader[name] == node.name and name not in kept:
                    live.pop(name, None)
        return {
            name: evaluator.typed(name, read(name)).clone(memory_format=torch.contiguous_format)
            for name in kept
        }


@contextmanager
def settings() -> Iterator[None]:
    """PyTorch's settings for a reference: no gradients, and no TF32 of its own."""
    with torch.no_grad(), using_precision(Precision()):
        yield


def device_of(values: Mapping[str, Tensor]) -> torch.device:
    return next((x.device for x in values.values() if x.device.type != "cpu"), torch.device("cpu"))


def needed(graph: Graph, nodes: set[str], values: Mapping[str, Tensor], wanted: Iterable[str]) -> list[Node]:
    """The nodes to evaluate for `wanted`, in order. Each is in `nodes`, or is a constant without a value."""

    def is_given(name: str) -> bool:
        is_free = isinstance(graph[name].op, ops.Full | ops.Iota) and name not in values
        return not is_free and (name not in nodes or is_source(graph[name]))

    evaluated = set(reach(graph, wanted, is_given)[0])
    return [node for node in graph.nodes if node.name in evaluated]


def explicit_roundings(graph: Graph) -> set[str]:
    """The casts that are a model's own maths, as in `x.half().float()`, and not the noise of a narrow type.

    Each goes to FP8, or to a narrower float than any that its operand was computed from and is widened again.
    """
    narrowest: dict[str, float] = {}
    narrowed: dict[str, str] = {}
    found = set()
    for node in graph.nodes:
        before = min((narrowest[name] for name in node.inputs), default=math.inf)
        is_typed = node.dtype.is_float and not isinstance(node.op, ops.Full)
        narrowest[node.name] = min(before, node.dtype.itemsize) if is_typed else before
        if not is_typed or not isinstance(node.op, ops.Cast | ops.View):
            continue
        (operand,) = graph.operands(node)
        if node.dtype.is_fp8 and isinstance(node.op, ops.Cast):
            found.add(node.name)
        elif operand.dtype.is_float and narrowest[node.name] < before < math.inf:
            narrowed[node.name] = node.name
        elif operand.name in narrowed and node.dtype.itemsize > operand.dtype.itemsize:
            found.add(narrowed[operand.name])
        elif operand.name in narrowed:
            narrowed[node.name] = narrowed[operand.name]
    return found


def convert(x: Tensor, dtype: torch.dtype) -> Tensor:
    """`x.to(dtype)`, which keeps an expanded tensor expanded."""
    return x if x.dtype == dtype else addressing.cast(addressing.compact(x), dtype).expand(x.shape)


def _has_zero_on_cpu(x: Tensor) -> bool:
    return x.is_cpu and not bool(addressing.compact(x).all())


def _widen(x: Tensor) -> Tensor:
    return convert(x, torch.float32) if x.is_floating_point() and x.itemsize < 4 else x


def _is_large(x: Tensor) -> bool:
    return addressing.compact(x).numel() > _piece(x)


def _piece(x: Tensor) -> int:
    return PIECE["cuda" if x.is_cuda else "cpu"]


def _read_in_pieces(op: ops.Op) -> int | None:
    """The position of the operand that `op` need not widen as a whole."""
    match op:
        case ops.View(fill=None) | ops.Gather():
            return 0
        case ops.MatmulLike() | ops.GroupedMatmul():
            return 1
    return None


@lru_cache(maxsize=1 << 14)
def _at_sizes(index: tuple[Size, ...], sizes: tuple[tuple[str, int], ...]) -> tuple[Size, ...]:
    return tuple(substitute(position, dict(sizes)) for position in index)


@dataclass(frozen=True)
class Evaluator:
    """Evaluates one node at a time, in the arithmetic that `exact` and `tf32` ask for.

    Operands come in any type and are converted at each use, so that weights are never held in float64. A view
    of a large one stays in its type: pass a value through `typed` before it leaves.
    """

    graph: Graph
    sizes: Mapping[str, int]
    device: torch.device
    exact: Exact
    tf32: Tf32

    @cached_property
    def _roundings(self) -> set[str]:
        return self.graph.analysis(explicit_roundings) if self.exact is True else set()

    def dtype(self, node: Node) -> torch.dtype:
        return torch.float64 if self.exact and node.dtype.is_float else node.dtype.as_torch

    def typed(self, name: str, value: Tensor) -> Tensor:
        return convert(value, self.dtype(self.graph[name]))

    def evaluate(self, node: Node, operands: list[Tensor]) -> Tensor:
        shape, spared = evaluate_shape(node.shape, self.sizes), _read_in_pieces(node.op)
        operands = [
            x if position == spared and _is_large(x) else self.typed(name, x)
            for position, (name, x) in enumerate(zip(node.inputs, operands, strict=True))
        ]
        result = self._compute(node, shape, operands)
        return (result if isinstance(node.op, ops.View) else convert(result, self.dtype(node))).expand(shape)

    def _compute(self, node: Node, shape: tuple[int, ...], operands: list[Tensor]) -> Tensor:
        match op := node.op:
            case ops.Full():
                return addressing.scalar(op.value, self.dtype(node), self.device)
            case ops.Iota():
                return addressing.index_values(substitute(op.value, self.sizes), shape, self.device)
            case ops.Cast() if node.name in self._roundings:
                return convert(operands[0], node.dtype.as_torch)
            case ops.Cast() | ops.Materialize():
                return operands[0]
            case ops.View():
                index = _at_sizes(tuple(op.index), tuple(self.sizes.items()))
                return addressing.view(operands[0], shape, index, op.fill)
            case ops.Concat():
                return torch.cat(operands, op.dim)
            case ops.Gather():
                return addressing.gather(operands[0], shape, self._bound(op.index), operands[1:], op.wrap)
            case ops.Scatter():
                base, updates = map(_widen, operands[:2]) if op.combine else operands[:2]
                return addressing.scatter(base, updates, self._bound(op.index), operands[2:], op)
            case ops.Foreign():
                return foreign.run(op.code, operands, self.device, bool(self.exact))
            case ops.Pointwise():
                if op.function in DIVISIONS and not node.dtype.is_float and _has_zero_on_cpu(operands[1]):
                    raise UsageError("An integer is divided by zero.")
                return arithmetic.pointwise(
                    op.function, *map(self._operand, self.graph.operands(node), operands)
                )
            case ops.Matmul() if not node.dtype.is_float:
                # CUDA has no integer matmul, and float64 holds such sums exactly.
                return (operands[0].double() @ operands[1].double()).long()
            case ops.Matmul():
                return self._product(node, _widen(operands[0]), operands[1])
            case ops.NarrowMatmul() | ops.PackedMatmul():
                return self._quantized_product(node, shape[1], operands)
            case ops.PackedRoutedMatmul():
                return packed_routed_matmul(op, shape[1], *operands)
            case ops.RoutedMatmul(repeat=repeat, interleaves=interleaves):
                product = self._grouped_product(node, operands[0].repeat_interleave(repeat, 0), *operands[1:])
                return product.unflatten(1, (2, -1, 8)).transpose(1, 2).flatten(1) if interleaves else product
            case ops.GroupedMatmul():
                return self._grouped_product(node, *operands)
            case ops.LinearAttention() | ops.ShortConvolution():
                return stateful.run(op, shape, operands)
            case ops.ScaledMatmul():
                rows, weights, scales, *shifts = operands
                product = self._product(node, _widen(rows), weights, scales.dtype)
                # Like a linear layer's product, it is rounded before the bias is added.
                return sum(shifts, _widen(convert(product * scales, self.dtype(node))))
            case ops.RmsNormMatmul(epsilon=epsilon):
                rows = _widen(operands[0])
                normalised = rows * (rows.square().mean(-1, keepdim=True) + epsilon).rsqrt()
                return self._product(node, _widen(convert(normalised, self.dtype(node))), operands[1])
        return self._accumulate(node, [_widen(x) for x in operands])

    def _product(self, node: Node, left: Tensor, right: Tensor, dtype: torch.dtype | None = None) -> Tensor:
        """`left @ right`. A large `right` is widened a block of columns at a time, which cuts no sum."""
        rounded = self._rounding(node)
        left = rounded(left)

        def times(columns: Tensor) -> Tensor:
            return left @ rounded(_widen(self.typed(node.inputs[1], columns)))

        if right.dtype == left.dtype or not _is_large(right):
            return times(right)
        width = max(_piece(right) // addressing.compact(right[..., :1]).numel(), _FEWEST_COLUMNS)
        result = left.new_empty(evaluate_shape(node.shape, self.sizes), dtype=dtype or self.dtype(node))
        for place, columns in zip(result.split(width, -1), right.split(width, -1), strict=True):
            place.copy_(times(columns))
        return result

    def _quantized_product(self, node: Node, n: int, operands: list[Tensor]) -> Tensor:
        """The product with quantised weights, which are widened a block of columns at a time."""
        wide = torch.float64 if self.exact else torch.float32
        a, b, *scales = operands
        a, k = a.to(wide), a.shape[1]
        width = max(_piece(b) // k // ops.SCALE_BLOCK, 1) * ops.SCALE_BLOCK
        parts = []
        for start in range(0, n, width):
            if isinstance(node.op, ops.PackedMatmul):
                codes, *table = (x[:, start // STRIP : (start + width) // STRIP] for x in operands[1:])
                weights = quantized.unpacked(node.op.weights, k, wide, codes, *table)
                # The model rounds its weights to the type of its activations.
                left, right = a, weights.to(operands[0].dtype).to(wide)
            else:
                left, right = a, b[:, start : start + width].to(wide)
                if scales:
                    own = scales[1][start // ops.SCALE_BLOCK :]
                    left, right = quantized.block_scaled(left, right, scales[0], own)
            parts.append(left @ right)
        product = torch.cat(parts, 1)[:, :n]
        if isinstance(node.op, ops.NarrowMatmul) and operands[0].is_floating_point() and not self.exact:
            return quantized.as_fp8_sums(product, k if node.op.fast_accumulation else min(k, ops.SCALE_BLOCK))
        return product

    def _grouped_product(self, node: Node, rows: Tensor, weights: Tensor, groups: Tensor) -> Tensor:
        rounded = self._rounding(node)
        return grouped_matmul(
            rounded(_widen(rows)),
            weights.shape,
            groups,
            lambda g: rounded(_widen(self.typed(node.inputs[1], weights[g].to(rows.device)))),
        )

    def _accumulate(self, node: Node, operands: list[Tensor]) -> Tensor:
        rounded = self._rounding(node)
        match op := node.op:
            case ops.Reduce():
                return arithmetic.reduce(op, *operands)
            case ops.Scan():
                return arithmetic.scan(op, *operands)
            case ops.Argsort():
                return arithmetic.argsort(op, *operands).narrow(
                    op.dim, 0, evaluate_shape(node.shape, self.sizes)[op.dim]
                )
            case ops.ConvolutionLike():
                return arithmetic.convolution(op, *map(rounded, operands))
            case ops.NarrowAttention():
                return arithmetic.attention(op, rounded, *quantized.attention_operands(*operands))
            case ops.AttentionLike():
                return arithmetic.attention(op, rounded, *operands)
            case ops.PagedAttention():
                return paged_attention(op, rounded, *operands[: len(operands) - op.prefetches])
            case ops.Recurrent():
                return arithmetic.recurrent(op, rounded, *operands)
        raise ValueError(f"{node.name} is a source, and has no value")

    def _operand(self, node: Node, value: Tensor) -> Tensor:
        if isinstance(node.op, ops.Full) and node.dtype.is_half and not self.exact:
            return addressing.scalar(node.op.value, torch.float32, self.device)
        return _widen(addressing.compact(value))

    def _bound(self, index: Sequence[Size | None]) -> list[Size | None]:
        return [None if position is None else substitute(position, self.sizes) for position in index]

    def _is_tf32(self, node: Node) -> bool:
        # PyTorch's recurrent layers go to cuDNN, and so also follow the switch for convolutions.
        cudnn_may = self.graph.precision.allows_tf32(ops.Convolution, node.dtype)
        allowed = is_tf32(self.graph, node) or (isinstance(node.op, ops.Recurrent) and cudnn_may)
        return bool(self.tf32) and allowed

    def _rounding(self, node: Node) -> arithmetic.Rounding:
        if not self._is_tf32(node):
            return lambda x: x
        if isinstance(self.tf32, Tf32Grid):
            return self.tf32
        return partial(arithmetic.round_to_tf32, truncate=self.tf32 == "truncate")

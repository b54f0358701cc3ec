"""The interpreter for graphs with huge tensors: those are never held whole, but computed a chunk at a time.

Every other value is computed once and kept, such as the statistics of a norm.
"""

from __future__ import annotations

import bisect
import itertools
import math
from abc import ABC, abstractmethod
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from stitch.ir import ops
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.expr import evaluate_shape
from stitch.ir.types import DType, TensorType
from stitch.reference import interpreter, regions
from stitch.reference.grouped import read_by_matrix
from stitch.reference.interpreter import Evaluator, Exact, Tf32
from stitch.reference.regions import Part, Region

# In elements: 2 GB and 256 MB of float64.
HUGE = 1 << 28
CHUNK = 1 << 25

_COMBINERS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "sum": torch.add, "prod": torch.mul, "max": torch.maximum, "min": torch.minimum,
}  # fmt: skip


def takes_memory(node: Node) -> bool:
    return not isinstance(node.op, ops.View | ops.Full | ops.Iota)


def has_huge(graph: Graph, sizes: Mapping[str, int], names: Iterable[str] | None = None) -> bool:
    """Whether these nodes, by default all, read or make a huge tensor that takes memory."""
    nodes = graph.nodes if names is None else [graph[name] for name in names]
    touched = {name for node in nodes for name in (node.name, *node.inputs)}
    stored = filter(takes_memory, map(graph.__getitem__, touched))
    return any(math.prod(evaluate_shape(shape, sizes)) > HUGE for shape in {x.shape for x in stored})


def are_bulky(graph: Graph, names: Iterable[str], sizes: Mapping[str, int]) -> bool:
    """Whether these values together are too large to hold several times over, as a KV cache is."""
    shapes = Counter(graph[name].shape for name in names)
    return sum(count * math.prod(evaluate_shape(shape, sizes)) for shape, count in shapes.items()) > HUGE // 2


def exact_bytes(graph: Graph, names: Sequence[str], sizes: Mapping[str, int]) -> int:
    """The memory that `run_nodes` leaves for the exact values of these results."""
    narrows, total = are_bulky(graph, names, sizes), 0
    for node in map(graph.__getitem__, set(names)):
        count = math.prod(evaluate_shape(node.shape, sizes))
        if not node.dtype.is_float:
            total += count * node.dtype.itemsize
        elif count <= HUGE:
            total += count * (4 if narrows and node.dtype.is_half else 8)
    return total


def run_nodes(
    graph: Graph,
    nodes: Iterable[str],
    values: Mapping[str, Tensor],
    wanted: Iterable[str],
    sizes: Mapping[str, int],
    *,
    exact: Exact = False,
    tf32: Tf32 = False,
    device: torch.device | None = None,
) -> dict[str, Result]:
    """As `interpreter.run_nodes`, but a huge float result is lazy, so `values` must stay as they are.

    The results are on `device`, by default that of `values`. Where they are bulky, the `exact` value of one
    of 16 bits is stored in float32, whose rounding is 2¹³ times finer than its own.
    """
    device = device or interpreter.device_of(values)
    nodes, wanted = list(nodes), list(dict.fromkeys(wanted))
    narrows = bool(exact) and are_bulky(graph, wanted, sizes)
    if not narrows and not has_huge(graph, sizes, [*nodes, *wanted]):
        results = interpreter.run_nodes(graph, nodes, values, wanted, sizes, exact=exact, tf32=tf32)
        return {name: _Stored(result.to(device)) for name, result in results.items()}
    evaluator = Evaluator(graph, sizes, device, exact, tf32)
    run = _Run(evaluator, interpreter.needed(graph, set(nodes), values, wanted), values, wanted, narrows)
    return {
        name: _Recomputed(run, name)
        if run.is_huge(name) and graph[name].dtype.is_float
        else _Stored(
            run.finished.pop(name) if name in run.finished else run.dense(name, run.everything(name))
        )
        for name in wanted
    }


def run(
    graph: Graph, sources: Mapping[str, Tensor], sizes: Mapping[str, int], *, exact: bool = False
) -> dict[str, Result]:
    names = [node.name for node in graph.nodes if not isinstance(node.op, ops.Source)]
    return run_nodes(graph, names, sources, graph.results, sizes, exact=exact)


class Result(ABC):
    """A node's value, which may be too large to hold. Whoever reads it by `pieces` need not know.

    A result that `is_recomputed` is computed again whenever it is read, so read it in order, and seldom.
    """

    shape: torch.Size
    dtype: torch.dtype
    device: torch.device
    is_recomputed: bool

    @staticmethod
    def of(tensor: Tensor) -> Result:
        return _Stored(tensor)

    def numel(self) -> int:
        return self.shape.numel()

    def on_meta(self) -> Tensor:
        """A tensor of this shape and type, with no memory."""
        return torch.empty(self.shape, dtype=self.dtype, device="meta")

    def pieces(self) -> Iterator[Tensor]:
        """All the elements in order, a chunk at a time. Results of one shape are cut at the same places."""
        read = self.reader()
        return (read(start, start + CHUNK) for start in range(0, max(self.numel(), 1), CHUNK))

    def sample(self) -> Tensor:
        """As much as can be kept: the whole tensor, or else its first piece."""
        return next(self.pieces()) if self.is_recomputed else self.whole()

    @abstractmethod
    def whole(self) -> Tensor: ...

    @abstractmethod
    def reader(self) -> Callable[[int, int], Tensor]:
        """A function from `start` and `stop` to `whole().flatten()[start:stop]`."""


class _Stored(Result):
    is_recomputed = False

    def __init__(self, tensor: Tensor) -> None:
        self._tensor = tensor
        self.shape, self.dtype, self.device = tensor.shape, tensor.dtype, tensor.device

    def whole(self) -> Tensor:
        return self._tensor

    def reader(self) -> Callable[[int, int], Tensor]:
        flat = self._tensor.flatten()
        return lambda start, stop: flat[start:stop]


class _Recomputed(Result):
    """A huge result, of which only the latest chunk is kept."""

    is_recomputed = True

    def __init__(self, run: _Run, name: str) -> None:
        self._run = run
        self._name = name
        self.shape = torch.Size(regions.extents(run.everything(name)))
        self.dtype = run.evaluator.dtype(run.evaluator.graph[name])
        self.device = run.evaluator.device
        # Each chunk is a run of consecutive elements.
        steps = [max(CHUNK // math.prod(self.shape[dim + 1 :]), 1) for dim in range(len(self.shape))]
        self._chunks = list(regions.tiles(run.everything(name), steps))
        self._starts = [0, *itertools.accumulate(map(regions.count, self._chunks))]
        self._latest: dict[int, Tensor] = {}

    def whole(self) -> Tensor:
        return self._run.dense(self._name, self._run.everything(self._name))

    def reader(self) -> Callable[[int, int], Tensor]:
        return self._elements

    def _elements(self, start: int, stop: int) -> Tensor:
        first = bisect.bisect_right(self._starts, start) - 1
        end = bisect.bisect_left(self._starts, min(stop, self.numel()))
        pieces = [
            self._chunk(k)[max(start - self._starts[k], 0) : stop - self._starts[k]]
            for k in range(first, end)
        ]
        return pieces[0] if len(pieces) == 1 else torch.cat(pieces)

    def _chunk(self, number: int) -> Tensor:
        if number not in self._latest:
            self._latest.clear()
            self._latest[number] = self._run.dense(self._name, self._chunks[number]).flatten()
        return self._latest[number]


class _Run:
    """Computes the nodes of `order` that are not huge, and any region of the others on demand.

    The `wanted` among the former are `finished`, as dense tensors, as soon as no node reads them.
    """

    def __init__(
        self, evaluator: Evaluator, order: list[Node], values: Mapping[str, Tensor], wanted: list[str],
        narrows: bool,
    ) -> None:  # fmt: skip
        self.evaluator = evaluator
        self.finished: dict[str, Tensor] = {}
        self._graph = evaluator.graph
        self._order = order
        whole = cache(lambda shape: regions.everything(evaluate_shape(shape, evaluator.sizes)))
        names = {*wanted, *(name for node in order for name in node.inputs)}
        self._wholes = {name: whole(self._graph[name].shape) for name in names}
        huge = {region for region in set(self._wholes.values()) if regions.count(region) > HUGE}
        self._huge = {name for name, region in self._wholes.items() if region in huge} if huge else set()
        self._huge -= read_by_matrix(self._graph, order, wanted) if huge else set()
        self._tile_shapes: dict[tuple[str, tuple[int, ...]], list[int]] = {}
        deferred = {
            x.name for x in order if self.is_huge(x.name) and not isinstance(x.op, regions.INDIVISIBLE)
        }
        # A deferred node reads its operands whenever it is read itself.
        positions = {node.name: position for position, node in enumerate(order)}
        early = {name: positions[name] for name in wanted if name in positions and not self.is_huge(name)}
        last_read = dict.fromkeys(wanted, len(order)) | early
        for position, node in reversed(list(enumerate(order))):
            for name in node.inputs:
                when = last_read[node.name] if node.name in deferred else position
                last_read[name] = max(last_read.get(name, 0), when)
        expiring = defaultdict(list)
        for name in last_read.keys() - deferred:
            expiring[last_read[name]].append(name)
        self._known = {name: values[name] for name in last_read if name not in positions}
        with interpreter.settings():
            for position, node in enumerate(order):
                if node.name not in deferred:
                    self._known[node.name] = self._compute(node)
                elif isinstance(node.op, ops.Gather):
                    # An index out of range must raise now, and not when someone reads the result.
                    for tile in self._tiles(node.name, self.everything(node.name)):
                        self._evaluate(node.name, tile)
                for name in expiring[position]:
                    if name in early:
                        self._finish(name, narrows)
                    del self._known[name]

    def everything(self, name: str) -> Region:
        return self._wholes[name]

    def is_huge(self, name: str) -> bool:
        return name in self._huge

    def dense(self, name: str, region: Region) -> Tensor:
        """A new tensor."""
        dtype, device = self.evaluator.dtype(self._graph[name]), self.evaluator.device
        result = torch.empty(regions.extents(region), dtype=dtype, device=device)
        for tile in self._tiles(name, region):
            regions.cut(result, region, tile).copy_(self._evaluate(name, tile))
        return result

    def _finish(self, name: str, narrows: bool) -> None:
        node, value = self._graph[name], self._known[name]
        dtype = torch.float32 if narrows and node.dtype.is_half else self.evaluator.dtype(node)
        self.finished[name] = value.to(
            self.evaluator.device, dtype, copy=True, memory_format=torch.contiguous_format
        )

    def _compute(self, node: Node) -> Tensor:
        region = self.everything(node.name)
        if self._huge.isdisjoint(node.inputs):
            return self.evaluator.evaluate(node, [self._known[name] for name in node.inputs])
        if isinstance(node.op, ops.Reduce) and node.op.function in _COMBINERS and node.dtype.is_float:
            return self._reduce(node, node.op)
        return self.dense(node.name, region)

    def _reduce(self, node: Node, op: ops.Reduce) -> Tensor:
        """Partial results meet in float64, so cutting a sum adds no error to that of its parts."""
        (source,), region = node.inputs, self.everything(node.name)
        identity = {"sum": 0.0, "prod": 1.0, "max": -math.inf, "min": math.inf}[op.function]
        total = torch.full(
            regions.extents(region), identity, dtype=torch.float64, device=self.evaluator.device
        )
        dtype = DType.FLOAT32 if node.dtype.is_half else node.dtype
        for tile in self._tiles(source, self.everything(source)):
            place = tuple(range(1) if dim in op.dims else span for dim, span in enumerate(tile))
            local = replace(node, type=TensorType(regions.extents(place), dtype))
            so_far = regions.cut(total, region, place)
            part = self.evaluator.evaluate(local, [self._evaluate(source, tile)])
            so_far.copy_(_COMBINERS[op.function](so_far, part))
        return total.to(self.evaluator.dtype(node))

    def _tiles(self, name: str, region: Region) -> Iterator[Region]:
        key = (name, regions.extents(region))
        if 0 in key[1]:
            return iter(())
        if key not in self._tile_shapes:
            self._tile_shapes[key] = list(regions.extents(self._first_tile(name, region)))
        return regions.tiles(region, self._tile_shapes[key])

    def _first_tile(self, name: str, tile: Region) -> Region:
        """Halves `tile` until no huge tensor is needed beyond a chunk, or no cut helps."""

        def excess(tile: Region) -> int:
            needs = self._trace(name, tile)[1]
            return sum(max(regions.count(part) - CHUNK, 0) for x, part in needs.items() if self.is_huge(x))

        left = excess(tile)
        while left:
            halves = [
                (*tile[:dim], span[: (len(span) + 1) // 2], *tile[dim + 1 :])
                for dim, span in enumerate(tile)
                if len(span) > 1
            ]
            less, half = min(((excess(x), x) for x in halves), key=lambda x: x[0], default=(left, tile))
            if less > 0.9 * left:
                break
            left, tile = less, half
        return tile

    def _trace(self, name: str, region: Region) -> tuple[list[Part], dict[str, Region]]:
        """What must run for this region, in order, and the region that is then needed of each value."""
        parts, needs = [], {name: region}
        for node in reversed(self._order):
            if node.name in needs and node.name not in self._known:
                parts.append(
                    part := regions.part_of(node, needs[node.name], self._wholes, self.evaluator.sizes)
                )
                needs[node.name] = part.region
                for operand, place in zip(node.inputs, part.operands, strict=True):
                    needs[operand] = regions.hull(needs.get(operand, place), place)
        return parts[::-1], needs

    def _evaluate(self, name: str, region: Region) -> Tensor:
        parts, needs = self._trace(name, region)
        last_reader = {operand: part.node.name for part in parts for operand in part.node.inputs}
        live: dict[str, Tensor] = {}

        def read(name: str, place: Region) -> Tensor:
            if name in live:
                return regions.cut(live[name], needs[name], place)
            return regions.cut(self._known[name], self.everything(name), place)

        with interpreter.settings():
            for part in parts:
                node = part.node
                live[node.name] = self.evaluator.evaluate(node, list(map(read, node.inputs, part.operands)))
                for operand in node.inputs:
                    if last_reader[operand] == node.name:
                        live.pop(operand, None)
            return self.evaluator.typed(name, read(name, region))

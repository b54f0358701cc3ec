"""Decides whether pointwise values can be a GEMM's epilogue, computed from a tile of accumulators on chip.

They can if each element reads one row of the GEMM's output, and only columns that one tile holds. For an
output `y` of 128 columns:

    result                           its columns   column_ratio   column_window
    relu(y + bias)                   0 to 128      1              1
    y[:, 64:] * 2                    64 to 128     1              1       a slice, as of a merged QKV
    silu(y[:, 0::2]) * y[:, 1::2]    0 to 64       2              2       a gate: two columns make one
    rope(y), in heads of 32          0 to 128      1              32      a column reads its partner
    y.view(-1, 4, 32).sum(-1)        0 to 128      1              32      reduced across lanes
    y + y.T                          no epilogue: it reads another row

A convolution counts as a GEMM whose rows are pixels and whose columns are filters.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import groupby

import numpy as np

from stitch.ir import ops
from stitch.ir.access import COL, ROW, columns_last, reach, reduced_index, trace, work_shape
from stitch.ir.builder import replaced
from stitch.ir.graph import Graph, Node
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import (
    Shape,
    Size,
    ceil_div,
    evaluate,
    evaluate_over,
    evaluate_shape,
    names_in,
    product,
    substitute,
    var,
)
from stitch.ir.symbolic.index import Index, axes, axis_name, compose, flatten, over
from stitch.schedule.fusion.loop_nest import dims_in, grid_bounds, grid_index
from stitch.schedule.plan import GemmEpilogue
from stitch.target.shared_memory import MAX_PROMOTED_TILE_N

# The widest tile of any GEMM kernel.
_MAX_COLUMN_WINDOW = 256
_COLUMN_RATIOS = (1, 2)
_MAX_PHASES = 16


@dataclass(frozen=True)
class _Mapping:
    """How one result lies on the grid: `width` columns from `start`, with `index` in `_row` and `_col`."""

    index: Index
    start: int
    width: Size
    column_ratio: int = 1
    column_window: int = 1
    cropped: bool = False


def find_epilogue(
    graph: Graph, gemm: Node, results: Sequence[Node], in_memory: Callable[[Node], bool]
) -> GemmEpilogue | None:
    """The epilogue of `gemm` that computes all of `results`, if there is one.

    `in_memory` must be false for whatever the step computes, so that results recompute one another.
    """
    output = _GemmOutput(graph, gemm, in_memory)
    mappings = {}
    for result in results:
        if (mapping := output.mapping_of(result)) is None:
            return None
        mappings[result.name] = mapping
    ratios = {mapping.column_ratio for mapping in mappings.values()}
    is_cropped = any(mapping.cropped for mapping in mappings.values())
    is_one_to_one = all(x.width == output.cols and x.column_window == 1 for x in mappings.values())
    if len(ratios) != 1 or (is_cropped and not is_one_to_one):
        return None
    (ratio,) = ratios
    return GemmEpilogue(
        rows=output.rows,
        cols=output.cols // ratio,
        indices={name: mapping.index for name, mapping in mappings.items()},
        column_ranges={name: (x.start, x.start + x.width) for name, x in mappings.items()},
        column_ratio=ratio,
        column_window=max(mapping.column_window for mapping in mappings.values()),
        cropped=is_cropped,
    )


class _GemmOutput:
    """A GEMM's output as `rows` by `cols`, and the ways in which later values read it."""

    def __init__(self, graph: Graph, gemm: Node, in_memory: Callable[[Node], bool]) -> None:
        self.graph, self.gemm, self._in_memory = graph, gemm, in_memory
        shape = columns_last(gemm, gemm.shape)
        self.row_shape, self.rows, self.cols = shape[:-1], product(shape[:-1]), shape[-1]
        is_narrow = isinstance(gemm.op, ops.NarrowMatmul)
        self._widest_window = MAX_PROMOTED_TILE_N if is_narrow else _MAX_COLUMN_WINDOW

    def mapping_of(self, result: Node) -> _Mapping | None:
        """Guesses a mapping from the result's first read of the output, and then checks every read."""
        if result is self.gemm:
            return self._identity()
        if self._is_used_as_an_index(result) or (guess := self._guess(result)) is None:
            return None
        bounds = grid_bounds(self.graph, self.rows, guess.width)
        reads = self._reads(result, guess.index, bounds)
        if (shared := self._row_of_parts(result)) is None:
            rows = tuple(self._row_of(read, bounds) for read in reads)
        else:
            rows = compose([shared], guess.index, bounds)
        if any(row != bounds.simplify(var(ROW)) for row in rows):
            return None
        columns = [read[-1] for read in reads]
        reads_own_column = guess.width == self.cols and set(columns) <= {bounds.simplify(var(COL))}
        if guess.cropped:
            is_pointwise = not isinstance(result.op, ops.Reduce)
            return guess if reads_own_column and is_pointwise and self._can_crop(result) else None
        found = guess if reads_own_column else self._with_column_window(guess, columns)
        return self._reduced(result, found, bounds) if found and isinstance(result.op, ops.Reduce) else found

    def _reduced(self, result: Node, terms: _Mapping, bounds: Bounds) -> _Mapping | None:
        """The mapping of a reduction, if its `terms` are aligned runs of columns, which all get its index."""
        assert isinstance(result.op, ops.Reduce)
        count = work_shape(self.graph, result)[-1]
        assert isinstance(count, int)
        window = max(terms.column_window, count * terms.column_ratio)
        is_aligned = terms.start % count == 0 and terms.index[-1] == bounds.simplify(var(COL) % count)
        if not is_aligned or window > self._widest_window:
            return None
        return replace(terms, index=reduced_index(result.op, terms.index), column_window=window)

    def _identity(self) -> _Mapping:
        """The mapping of the output itself, for a step that stores it."""
        shape = self.gemm.shape
        *row_dims, col_dim = evaluate_shape(columns_last(self.gemm, tuple(range(len(shape)))), {})
        bounds = grid_bounds(self.graph, self.rows, self.cols)
        return _Mapping(grid_index(shape, row_dims, [col_dim], bounds), 0, self.cols)

    def _guess(self, result: Node) -> _Mapping | None:
        """Sorts the result's dimensions into those that move the row read, and those that move the column.

        With `y.view(batch, tokens, heads, width).transpose(1, 2)`, the row comes from dimensions 0 and 2,
        and the column from 1 and 3. Each dimension must move one of the two, and all rows must be read.
        """
        graph, whole = self.graph, work_shape(self.graph, result)
        bounds = over(graph.bounds, whole)
        read = next(iter(self._reads(result, axes(whole), bounds)), None)
        if read is None:
            return None
        row = self._row_of(read, bounds) if (shared := self._row_of_parts(result)) is None else shared
        shape, to_result = _split_phases(graph, whole, row, read[-1])
        bounds = over(graph.bounds, shape)
        row_dims, col_dims = (dims_in(graph, x, shape) for x in compose((row, read[-1]), to_result, bounds))
        rows, width = (product(shape[dim] for dim in dims) for dims in (row_dims, col_dims))
        if set(row_dims) & set(col_dims) or rows != self.rows or rows * width != product(shape):
            return None
        bounds = grid_bounds(graph, rows, width)
        index = compose(to_result, grid_index(shape, row_dims, col_dims, bounds), bounds)
        return _Mapping(index, 0, width, cropped=product(shape) != product(whole))

    def _row_of_parts(self, result: Node) -> Size | None:
        """The row that a concatenation reads, in its own axes, if one expression holds in all of its parts.

        That is so for `concat(y[:, :1], rope(y[:, 1:]))`. Reads of the whole do not show it, as an index into
        a part wraps around where another is chosen.
        """
        if not isinstance(result.op, ops.Concat):
            return None
        dim, start = result.op.dim, 0
        found: list[tuple[Size, Index, Bounds]] = []
        for part in self.graph.operands(result):
            own, bounds, extent = axes(part.shape), over(self.graph.bounds, part.shape), part.shape[dim]
            if not isinstance(extent, int) or self._is_read(part):
                return None
            in_whole = replaced(own, dim, own[dim] + start)
            found += (
                (self._row_of(read, bounds), in_whole, bounds) for read in self._reads(part, own, bounds)
            )
            start += extent
        for row, at, _ in found:
            # From the axes of its part to those of the whole.
            guess = substitute(row, {axis_name(dim): 2 * var(axis_name(dim)) - at[dim]})
            if all(compose([guess], at, bounds) == (row,) for row, at, bounds in found):
                return guess
        return None

    def _with_column_window(self, guess: _Mapping, columns: list[Size]) -> _Mapping | None:
        """The narrowest aligned window of the output's columns that holds all that each column reads.

        It tries every column, which is simpler and surer than a proof, so the sizes must be static.
        """
        width, cols = guess.width, self.cols
        if not isinstance(width, int) or not isinstance(cols, int) or names_in(*columns) - {COL}:
            return None
        own = np.arange(width)
        read = np.stack([np.broadcast_to(evaluate_over(column, {COL: own}), width) for column in columns])
        for window in (2**power for power in range(self._widest_window.bit_length())):
            for ratio in _COLUMN_RATIOS:
                start = int(read.min()) // ratio
                is_inside = cols % ratio == 0 and start >= 0 and (start + width) * ratio <= cols
                own_window = (start + own) * ratio // window
                if window >= ratio and is_inside and (read // window == own_window).all():
                    return _Mapping(guess.index, start, width, ratio, window)
        return None

    def _can_crop(self, result: Node) -> bool:
        """Points outside the result read its nearest element and store nothing, so it must have one."""
        elements = product(work_shape(self.graph, result))
        return not isinstance(result.op, ops.Scatter) and self.graph.bounds.at_most(1, elements)

    def _is_used_as_an_index(self, result: Node) -> bool:
        """Whether the output decides where a gather or a scatter goes, on the way to `result`.

        That would keep the epilogue's other loads from being issued before the accumulators are ready.
        """
        graph = self.graph

        def is_read(name: str) -> bool:
            return self._is_read(graph[name])

        for name in [result.name, *reach(graph, result.inputs, is_read)[0]]:
            node = graph[name]
            first_index = {ops.Gather: 1, ops.Scatter: 2}.get(type(node.op))
            if first_index and self.gemm.name in reach(graph, node.inputs[first_index:], is_read)[1]:
                return True
        return False

    def _is_read(self, node: Node) -> bool:
        return node is self.gemm or self._in_memory(node)

    def _reads(self, result: Node, index: Index, bounds: Bounds) -> list[Index]:
        """The elements of the output that `result` reads at `index`, each with its column last."""
        reads = []
        for node, at in trace(self.graph, result, index, bounds, self._is_read_or_reduced):
            if node is self.gemm:
                reads.append(columns_last(node, at))
            elif not self._is_read(node):
                # An inlined reduction, whose terms lie between these two.
                for term in (0, work_shape(self.graph, node)[-1] - 1):
                    reads += self._reads(node, (*at[:-1], term), bounds)
        return reads

    def _is_read_or_reduced(self, node: Node) -> bool:
        return self._is_read(node) or isinstance(node.op, ops.Reduce)

    def _row_of(self, read: Index, bounds: Bounds) -> Size:
        return flatten(read[:-1], self.row_shape, bounds)


def _split_phases(graph: Graph, shape: Shape, row: Size, col: Size) -> tuple[Shape, Index]:
    """Splits in two each dimension of `shape` that moves both the `row` and the `col` that are read.

    A pixel shuffle by 2 reads the pixel `x // 2` and a filter that depends on `x % 2`. So its 10 values of
    `x` become 5 pixels by 2 phases. A transposed convolution's padding shifts that, to `(x + 1) // 2`: then
    6 pixels by 2 phases overhang the result at both ends, and the epilogue is cropped.

    Gives the finer shape, and the index into `shape` of each of its elements.
    """
    finer: list[Size] = []
    splits = []
    for dim, extent in enumerate(shape):
        moves_both = axis_name(dim) in names_in(row) & names_in(col)
        phases, shift = _phases_along(graph, row, dim) if moves_both else (1, 0)
        splits.append((len(finer), phases, shift))
        finer += [graph.bounds.simplify(ceil_div(extent + shift, phases)), phases] if phases > 1 else [extent]
    index = axes(tuple(finer))
    return tuple(finer), tuple(
        index[at] * phases + index[at + 1] - shift if phases > 1 else index[at]
        for at, phases, shift in splits
    )


def _phases_along(graph: Graph, row: Size, dim: int) -> tuple[int, int]:
    """For how many steps along `dim` the `row` stays the same, and how many of those the first run lacks."""
    origin = dict.fromkeys(names_in(row), 0) | graph.example_sizes
    rows = [evaluate(row, {**origin, axis_name(dim): at}) for at in range(2 * _MAX_PHASES + 1)]
    runs = [len(list(run)) for _, run in groupby(rows)]
    return (runs[1], runs[1] - runs[0]) if len(runs) > 2 and runs[0] <= runs[1] else (1, 0)

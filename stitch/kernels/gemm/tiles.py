"""A GEMM as the cost models of the sm_90 kernels see it, and the tiles that may cover it."""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from stitch.codegen.cpp import power_of_two
from stitch.target.shared_memory import K_TILE_BYTES, MAX_PROMOTED_TILE_N, WGMMA_ROWS

# The most rows that one tile covers. A GEMM with no more is bound by reading its weights.
FEW_ROWS = 128
MIN_K_TILES_PER_SPLIT = 4

# The most rows of a tile: a consumer warpgroup for each 64, with registers for this many columns.
TALL_TILE = (192, 192)

_TILE_WIDTHS = (256, 192, 128, 64, 32)
# These fill a wave where the others would leave SMs idle.
_FINER_TILE_WIDTHS = (224, 160, 144, 96, 80, 48)
_EMULATED_TILE_WIDTHS = (128, 96, 80, 64, 48, 32)
_MAX_STAGES = 24
_SHORT_K_TILES = 12

# The operands that blocks share, and how many blocks then work together, along M and along N.
Multicast = Literal["none", "a", "b", "both"]
SUPERTILES: dict[Multicast, tuple[int, int]] = {"none": (1, 1), "a": (1, 2), "b": (2, 1), "both": (4, 2)}


@dataclass(frozen=True)
class Line:
    """A convolution's innermost dimension, if its stride is 1: its windows cover `outputs + halo` pixels."""

    outputs: int
    taps: int
    halo: int


@dataclass(frozen=True)
class TileProblem:
    """A GEMM of `m` by `n` by `k`, or a convolution as one."""

    m: int
    n: int
    k: int
    itemsize: int
    # The epilogue reads aligned groups of this many columns, so a tile's width must be a multiple of it.
    window: int
    # A convolution's K is this many runs of channels. A GEMM has none.
    taps: int = 0
    line: Line | None = None
    # The epilogue's instructions for each accumulator.
    work: int = 0
    # Whether a convolution's result lies channels first.
    writes_columns: bool = False
    # Whether it also runs at far larger sizes, where split-K's partial sums would take too much memory.
    may_grow: bool = False
    # That of the product, where the operands have 8 bits.
    output_itemsize: int | None = None
    # Whether a thread holds a k-tile's sums beside its accumulators, which needs a narrow tile.
    is_promoted: bool = False
    # The MMAs for each product. More than one emulate float32, from two parts of each operand.
    mmas: int = 1
    # The matrices, each of `m` rows. Only an emulated GEMM has several.
    batch: int = 1
    # Whether an emulated GEMM multiplies with its operands swapped (swap-AB).
    swaps: bool = False
    # What an emulated GEMM takes to prepare its operands.
    packing_seconds: float = 0.0

    @property
    def is_emulated(self) -> bool:
        return self.mmas > 1

    @property
    def is_plain(self) -> bool:
        """Whether it has the plain main loop, of 16 bits or TF32."""
        return self.itemsize > 1 and not self.is_emulated

    def loaded_rows(self, rows: int, cols: int) -> tuple[int, int]:
        """The rows of A and of B that so much of the output reads. A split operand has two for each."""
        if not self.is_emulated:
            return rows, cols
        return (2 * rows, cols) if self.swaps else (rows, 2 * cols)

    @property
    def staged_itemsize(self) -> int:
        """That of the output tile in shared memory."""
        return self.output_itemsize or self.itemsize

    @property
    def is_convolution(self) -> bool:
        return self.taps > 0

    @property
    def k_tiles(self) -> int:
        """The iterations of the main loop. Each tap of a convolution starts a new one."""
        runs = max(self.taps, 1)
        return runs * math.ceil(self.k // runs * self.itemsize / K_TILE_BYTES)

    @property
    def has_short_k(self) -> bool:
        """Whether the main loop is too short to hide an epilogue."""
        return self.k_tiles <= _SHORT_K_TILES

    def tile_shapes(self) -> Iterator[tuple[int, int]]:
        """The `tile_m` and `tile_n` worth estimating."""
        if self.swaps:
            widths = [x for x in (FEW_ROWS, WGMMA_ROWS) if x % self.window == 0]
            yield from itertools.product(_EMULATED_TILE_WIDTHS, widths)
            return
        covering = max(WGMMA_ROWS if self.is_emulated else 8, power_of_two(self.m))
        widths = [x for x in self._widths() if x % self.window == 0]
        for tile_m in [covering] if covering <= WGMMA_ROWS else [FEW_ROWS, WGMMA_ROWS]:
            yield from ((tile_m, tile_n) for tile_n in widths)

    def _widths(self) -> Iterable[int]:
        if self.is_emulated:
            return _EMULATED_TILE_WIDTHS
        if self.is_promoted:
            return (x for x in _TILE_WIDTHS if x <= MAX_PROMOTED_TILE_N)
        return sorted((*_TILE_WIDTHS, *_FINER_TILE_WIDTHS), reverse=True) if self.is_plain else _TILE_WIDTHS

    def has_registers(self, tile_m: int, tile_n: int) -> bool:
        """Whether the tile fits in the registers of a kernel that does not use setmaxnreg."""
        return not self.is_emulated or (tile_m, tile_n) != (FEW_ROWS, MAX_PROMOTED_TILE_N)

    def multicasts(self, tile_m: int, tile_n: int) -> list[Multicast]:
        """Two rows of tiles can share B. Two columns can share A, unless that is loaded by im2col."""
        if self.swaps:
            return ["none", "a"] if self.n > tile_n else ["none"]
        if tile_m < WGMMA_ROWS:
            return ["none"]
        found: list[Multicast] = ["none", "b"] if self.m > tile_m else ["none"]
        if self.n > tile_n and not self.is_convolution and (self.m <= tile_m or self.is_plain):
            found.append("a")
        return found


def most_stages(size_of: Callable[[int], int], budget: int, limit: int = _MAX_STAGES) -> int:
    """The deepest pipeline of at most `limit` stages whose `size_of` is within `budget` bytes, or 0."""
    return next((stages for stages in range(limit, 0, -1) if size_of(stages) <= budget), 0)


def tile_grid(m: float, n: int, tile_m: int, tile_n: int, multicast: Multicast) -> tuple[int, int]:
    """The tiles along M and along N, in whole supertiles."""
    down, across = SUPERTILES[multicast]
    return math.ceil(m / (down * tile_m)) * down, math.ceil(n / (across * tile_n)) * across

"""What a full-float32 GEMM needs to run on the tensor cores, as `gemm/emulated.cuh` describes."""

from dataclasses import dataclass
from typing import Literal, Self

from stitch.codegen.cpp import boolean
from stitch.ir.graph import Graph
from stitch.ir.layout import ALIGNMENT, Strided
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, ceil_div, divides, evaluate_shape

# Paired cross terms err by 7e-7. cuBLAS errs by half of that or more where K is this long, and the output so
# large that it splits K little. On an H100 it had 3.6e-7 to 1.6e-6 there, and as little as 2.1e-7 elsewhere.
MIN_PAIRED_K, MIN_PAIRED_OUTPUTS = 768, 2**21
# The split operand takes twice its own memory. Beyond this, running out is the greater risk.
MAX_PACKED_BYTES = 4 * 2**30
# From this many columns for each row on, A is split in place of B. That rules out the `split_k` kernel.
_MIN_SWAPPED_RATIO = 2
_K_TILE, _ROW_GROUP, _WORD_BYTES = 32, 8, 4


@dataclass(frozen=True)
class Emulation:
    """How the operands are prepared. B is split into the workspace, and A copied there if TMA cannot read it.

    That writes `packed_bytes`, and reads `read_bytes`. If it `swaps` the operands, A is split instead.
    """

    cross_terms: Literal["separate", "paired"]
    swaps: bool
    copies_a: bool
    is_batched: bool
    packed_bytes: Size
    read_bytes: Size

    @classmethod
    def of(cls, a: Strided, b: Strided, graph: Graph, *, is_convolution: bool) -> Self:
        """`a` is `[batch, m, k]`, and `b` is `[batch, k, n]`."""
        (batch, m, k), n, bounds = a.shape, b.shape[2], graph.bounds
        is_large = bounds.at_most(MIN_PAIRED_K, k) and bounds.at_most(MIN_PAIRED_OUTPUTS, batch * m * n)
        # cuDNN's error follows no rule, so a convolution always gets the more exact cross terms.
        pairs = is_large and not is_convolution
        rows, cols = evaluate_shape((m, n), graph.example_sizes)
        swaps = not is_convolution and batch == 1 and cols >= _MIN_SWAPPED_RATIO * rows
        swaps = swaps and _is_readable(b.transposed, bounds)
        in_registers, split = (b.transposed, a) if swaps else (a, b.transposed)
        copies = not _is_readable(in_registers, bounds)
        copied, whole = _dense_bytes(in_registers) if copies else 0, _dense_bytes(split)
        return cls(
            "paired" if pairs else "separate", swaps, copies, batch != 1, copied + 2 * whole, copied + whole
        )

    @property
    def mmas(self) -> int:
        """The time on the tensor cores, in multiples of TF32's."""
        return 2 if self.cross_terms == "paired" else 3

    def body_type(self, tile_rows: int) -> str:
        """The GEMM's body in C++. No `tile_rows` of its output may lie in two matrices of a batch."""
        terms = f"CrossTerms::k{self.cross_terms.title()}"
        layout = f"{boolean(self.copies_a)}, {tile_rows if self.is_batched else 0}, {boolean(self.swaps)}"
        return f"Emulated<Body, {terms}, {layout}>"


def _is_readable(rows: Strided, bounds: Bounds) -> bool:
    """Whether TMA can read `[batch, rows, k]`, which it sees as one tall matrix."""
    (batch, count, _), (between, step, _), pitch = rows.shape, rows.strides, rows.row_pitch(bounds)
    if pitch is None or not rows.is_aligned or not divides(ALIGNMENT // _WORD_BYTES, pitch):
        return False
    is_tall = between in (0, count * step) or (
        isinstance(pitch, int) and pitch > 0 and divides(pitch, between)
    )
    return batch == 1 or (is_tall and pitch == step)


def _dense_bytes(rows: Strided) -> Size:
    """`[batch, rows, k]` in the workspace. A matrix that the whole batch shares is there once."""
    batch, count, k = rows.shape
    padded = ceil_div(count, _ROW_GROUP) * _ROW_GROUP * ceil_div(k, _K_TILE) * _K_TILE
    return (1 if rows.strides[0] == 0 else batch) * padded * _WORD_BYTES

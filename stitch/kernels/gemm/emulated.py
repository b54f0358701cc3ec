"""What a full-float32 GEMM needs to run on the tensor cores, as `gemm/emulated.cuh` describes."""

from dataclasses import dataclass
from typing import Literal, Self

from stitch.codegen.cpp import boolean
from stitch.ir.layout import Strided
from stitch.ir.symbolic.bounds import Bounds
from stitch.ir.symbolic.expr import Size, ceil_div, divides

# Paired cross terms err by 7e-7. cuBLAS errs by half of that or more where K is this long, and the output so
# large that it splits K little. On an H100 it had 3.6e-7 to 1.1e-6 there, and as little as 2.1e-7 elsewhere.
MIN_PAIRED_K, MIN_PAIRED_OUTPUTS = 768, 2**21
# The split B takes twice its own memory. Beyond this, running out is the greater risk.
MAX_PACKED_BYTES = 4 * 2**30
_K_TILE, _ROW_GROUP, _WORD_BYTES = 32, 8, 4


@dataclass(frozen=True)
class Emulation:
    """How the operands are prepared. B is split into the workspace, and A copied there if TMA cannot read it.

    That writes `packed_bytes`, and reads `read_bytes`.
    """

    cross_terms: Literal["separate", "paired"]
    copies_a: bool
    is_batched: bool
    packed_bytes: Size
    read_bytes: Size

    @classmethod
    def of(cls, a: Strided, b: Strided, bounds: Bounds, *, may_pair: bool) -> Self:
        """`a` is `[batch, m, k]`, and `b` is `[batch, k, n]`."""
        (batch, m, k), n, pitch = a.shape, b.shape[2], a.row_pitch(bounds)
        # TMA sees a batch as one tall matrix.
        is_tall = a.strides[0] in (0, m * a.strides[1]) or (
            isinstance(pitch, int) and pitch > 0 and divides(pitch, a.strides[0])
        )
        is_readable = pitch is not None and a.is_aligned and divides(4, pitch) and (batch == 1 or is_tall)
        is_readable = is_readable and (batch == 1 or pitch == a.strides[1])

        def dense_bytes(layout: Strided, rows: Size) -> Size:
            padded = ceil_div(rows, _ROW_GROUP) * _ROW_GROUP * ceil_div(k, _K_TILE) * _K_TILE
            return (1 if layout.strides[0] == 0 else batch) * padded * _WORD_BYTES

        of_a, of_b = 0 if is_readable else dense_bytes(a, m), dense_bytes(b, n)
        is_large = bounds.at_most(MIN_PAIRED_K, k) and bounds.at_most(MIN_PAIRED_OUTPUTS, batch * m * n)
        return cls(
            "paired" if may_pair and is_large else "separate",
            not is_readable,
            batch != 1,
            of_a + 2 * of_b,
            of_a + of_b,
        )

    @property
    def mmas(self) -> int:
        """The time on the tensor cores, in multiples of TF32's."""
        return 2 if self.cross_terms == "paired" else 3

    def body_type(self, tile_rows: int) -> str:
        """The GEMM's body in C++. No `tile_rows` of its output may lie in two matrices of a batch."""
        terms = f"CrossTerms::k{self.cross_terms.title()}"
        return f"Emulated<Body, {terms}, {boolean(self.copies_a)}, {tile_rows if self.is_batched else 0}>"

"""The layout of weight-only quantised weights, as `gemm/packed_weights.cuh` reads them.

The weights of a GEMM `[k, n]` are cut into k-tiles of 128 and strips of 16 columns, padded where they are
ragged. Inside a strip's k-tile they lie in the order of the tensor cores' A fragments, so that a lane gets
its share by 16-byte loads and unpacks it in place.
"""

from dataclasses import dataclass
from typing import Literal

K_TILE, STRIP = 128, 16
GROUP_SIZES = (128, 64, 32, 16)
# By a code's three low bits. The fourth is its sign.
DOUBLED_E2M1 = (0, 1, 2, 3, 4, 6, 8, 12)


@dataclass(frozen=True)
class Tiling:
    """A rearrangement of a matrix: it is reshaped to `split`, and its dimensions are put in `order`."""

    split: tuple[int, ...]
    order: tuple[int, ...]

    @property
    def permuted(self) -> tuple[int, ...]:
        return tuple(self.split[dim] for dim in self.order)

    @property
    def inverse(self) -> tuple[int, ...]:
        return tuple(self.order.index(dim) for dim in range(len(self.order)))


@dataclass(frozen=True)
class WeightFormat:
    """How codes become weights. int4 codes are 0 to 15, and int8 ones are signed.

    An e2m1 code counts as twice its value, which is a whole number: see `DOUBLED_E2M1`.

    Each `group_size` rows of a column have a scale and a `shift` in a table:

    - `offset`: `(code - centre) * scale + offset`
    - `zero`: `(code - zero) * scale`. An `integer_zero` is a whole number from -128 to 128.
    - `scale`: `code * scale`, and the table has no shift.
    - `none`: there is no table, and a weight is its code.
    """

    codes: Literal["int4", "int8", "e4m3", "e2m1"]
    shift: Literal["none", "scale", "offset", "zero", "integer_zero"] = "none"
    group_size: int = K_TILE
    centre: int = 0

    @property
    def bits(self) -> int:
        return 4 if self.codes in ("int4", "e2m1") else 8

    @property
    def table_columns(self) -> int:
        return 1 if self.shift == "scale" else 2

    def strip_elements(self) -> tuple[int, ...]:
        """Those of one strip's k-tile, in the codes and in any table."""
        table = () if self.shift == "none" else (self.table_columns * STRIP * K_TILE // self.group_size,)
        return (STRIP * K_TILE * self.bits // 8, *table)

    def code_tiling(self, k: int, n: int) -> Tiling:
        """For codes `[k, n]`. The last dimension of 4-bit ones holds a byte's two nibbles, low one first.

        An MMA takes 16 of K. Lane `4 * column + pair` has `half` 0 and 1 of them, for its column in each
        `eighth` of the strip: two neighbouring `element`s make a register.
        """
        mmas = 16 // self.bits
        # k-tile, 16-byte chunk, MMA, half, pair, element; strip, eighth, column.
        split = (-(-k // K_TILE), 8 // mmas, mmas, 2, 4, 2, -(-n // STRIP), 2, 8)
        of_one_mma = (5, 3, 7) if self.bits == 4 else (3, 5, 7)
        return Tiling(split, (0, 6, 1, 8, 4, 2, *of_one_mma))

    def table_tiling(self, k: int, n: int) -> Tiling:
        """For a table `[k / group_size, n, table_columns]`, in which a scale comes before its shift."""
        # k-tile, group; strip, eighth, column; scale or shift.
        split = (-(-k // K_TILE), K_TILE // self.group_size, -(-n // STRIP), 2, 8, self.table_columns)
        return Tiling(split, (0, 2, 1, 4, 3, 5))

"""Names that have moved."""

from stitch.kernels.gemm.sm90_skinny import MOST_ROWS

__all__ = ["MOST_ROWS"]

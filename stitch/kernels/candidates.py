"""Names that have moved."""

from stitch.kernels.registry import alternatives, candidates, safest

__all__ = ["alternatives", "candidates", "safest"]

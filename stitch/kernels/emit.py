"""Names that have moved."""

from stitch.kernels.registry import step_source

__all__ = ["step_source"]

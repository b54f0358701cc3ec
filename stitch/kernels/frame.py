"""Names that have moved."""

from stitch.kernels.loops.frame import body_in_frame, framed, step_formula

__all__ = ["body_in_frame", "framed", "step_formula"]

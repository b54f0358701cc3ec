"""Names that have moved."""

from stitch.kernels.fallback.fallback import InPyTorch
from stitch.kernels.gemm.cublaslt import CublasLtGemm
from stitch.kernels.gemm.sm90_skinny import SkinnyGemm
from stitch.kernels.loops.loops import Loops
from stitch.schedule.strategy import Strategy

__all__ = ["CublasLtGemm", "InPyTorch", "Loops", "SkinnyGemm", "Strategy"]
